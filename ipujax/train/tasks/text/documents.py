"""What the tasks on plain documents share: reading them, holding some out, and packing them in rows."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ipujax import data
from ipujax.data import Tokenizer
from ipujax.data.text.documents import cut
from ipujax.data.text.rows import Batch, Ragged, best_fit
from ipujax.reading import MAX_FILE_BYTES
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Fitted, LazyRows, Names, Source
from ipujax.train.tasks.duplicates import same_texts
from ipujax.train.tasks.holdout import VALIDATION_SHARE, Splits, is_split_at_random, lacks_validation
from ipujax.train.tasks.text.base import TextData, TextTask, joined, numbered

_LEAST_PART = 200  # characters
_MOST_DOCUMENT_CHARS = 2**20  # A document is encoded on one core, and all at once.
_MOST_VOCABULARY_CHARS = 2**23  # A vocabulary is built from an even sample of a larger corpus.


class DocumentParts(NamedTuple):
    """Documents, among which one that is too long to be held out whole is in several parts."""

    texts: list[str]
    continues: np.ndarray  #: whether each text goes on from the one before


class DocumentTask(TextTask):
    """A task without labels. It reads `DocumentParts`, and its data set's items are sequences of tokens."""

    keys = (*TextTask.keys, "text_column", "packing")

    @abc.abstractmethod
    def sequences(
        self, config: RunConfig, tokenizer: Tokenizer, documents: Iterable[str]
    ) -> Iterator[np.ndarray]:
        """Encode documents as sequences that fit a row. A long document becomes several."""

    def read_texts(self, config: RunConfig, names: Names) -> Source:
        splits = {"train": data.python_documents()} if config.data is None else self._documents(config, names)
        continues = np.zeros(sum(map(len, splits.values())), bool)
        longest, size = _cutting(config, splits["train"])
        places = numbered(splits)
        is_any_held_out = is_split_at_random(config, places) or lacks_validation(config, places)
        if is_any_held_out and max(map(len, joined(splits))) > longest:
            parts = {
                name: [
                    cut(document, size) if len(document) > longest else [document] for document in documents
                ]
                for name, documents in splits.items()
            }
            continues = np.array([at > 0 for texts in joined(parts) for at in range(len(texts))])
            splits = {name: list(itertools.chain(*documents)) for name, documents in parts.items()}
        return Source(config=config, items=DocumentParts(joined(splits), continues), splits=numbered(splits))

    def _documents(self, config: RunConfig, names: Names) -> dict[str, list[str]]:
        """Keep a decoder's indented block in one document, unless the run's items are whole `paragraphs`."""
        return data.read_documents(
            config.need("data"),
            config.text_column,
            whole_blocks=self.generates and not names.get("paragraphs"),
            most_chars=MAX_FILE_BYTES if names.get("paragraphs") else _MOST_DOCUMENT_CHARS,
            encoding=config.encoding,
        )

    def groups(self, source: Source) -> np.ndarray:
        return same_texts(source.items.texts)

    def fit(self, source: Source, items: np.ndarray) -> Fitted:
        chars = sum(len(source.items.texts[item]) for item in items.tolist())
        return super().fit(source, items[:: math.ceil(chars / _MOST_VOCABULARY_CHARS) or 1])

    def texts_of(self, source: Source, items: np.ndarray) -> list[str]:
        """Return these items' documents. Parts that follow each other are joined again."""
        texts = [source.items.texts[item] for item in items.tolist()]
        is_joined = source.items.continues[items] & (np.diff(items, prepend=-2) == 1)
        if not is_joined.any():
            return texts
        starts = np.flatnonzero(~is_joined).tolist()
        return ["".join(texts[start:stop]) for start, stop in itertools.pairwise([*starts, None])]

    def encoded(
        self, config: RunConfig, source: Source, splits: Splits, tokenizer: Tokenizer
    ) -> tuple[Ragged, Splits]:
        """Return the sequences of all splits, and the places of each split's among them."""
        counts = dict.fromkeys(splits, 0)

        def sequences() -> Iterator[np.ndarray]:
            for name, items in splits.items():
                for sequence in self.sequences(config, tokenizer, self.texts_of(source, items)):
                    counts[name] += 1
                    yield sequence

        ragged = Ragged.of(sequences(), np.min_scalar_type(config.need("vocab_size")))
        return ragged, numbered({name: range(count) for name, count in counts.items()})


@dataclasses.dataclass(kw_only=True, eq=False)
class SequenceData(TextData):
    """Sequences of tokens, which each epoch packs afresh."""

    sequences: Ragged
    only_labels: int = 0  #: so many tokens of each sequence take no room in a row
    most_held_tokens: float = 2**21  #: the rows of a larger epoch are made as they are wanted

    @abc.abstractmethod
    def laid_out(self, members: Ragged, rng: np.random.Generator) -> Batch:
        """Return rows, given the numbers of the sequences in each."""

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        members = self._members(items)
        if len(members) * self.config.need("sequence_length") <= self.most_held_tokens:
            return self.laid_out(members, rng)
        seed = int(rng.integers(2**63))

        def make(numbers: np.ndarray) -> Batch:
            """Give each row its own random stream, so that it is the same in any batch or process."""
            rows = [
                self.laid_out(Ragged.of([members[number]]), np.random.default_rng([seed, number]))
                for number in numbers.tolist()
            ]
            return {key: np.concatenate([row[key] for row in rows]) for key in rows[0]}

        return LazyRows(np.arange(len(members)), make, (members.values, *self.contents(items.max() + 1)))

    def evaluation_rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        return self.laid_out(self._members(items), rng)

    def contents(self, count: int) -> tuple[np.ndarray, ...]:
        """Return all that the rows of the first sequences are made from."""
        return self.sequences.bounds[: count + 1], self.sequences.values[: self.sequences.bounds[count]]

    def _members(self, items: np.ndarray) -> Ragged:
        sizes = self.sequences.sizes[items] - self.only_labels
        rows = best_fit(sizes, self.config.need("sequence_length"), None if self.config.packing else 1)
        return Ragged(items[rows.values], rows.bounds)


def _cutting(config: RunConfig, documents: Sequence[str]) -> tuple[float, int]:
    """Return the most characters of a document that stays whole, and those of a part of a longer one.

    Documents stay whole unless they are too few to hold one out, or one is far more than should be.
    """
    share = 1 / config.folds if config.folds else config.holdout or VALIDATION_SHARE
    wanted = share * sum(map(len, documents))
    size = max(int(wanted / 2), _LEAST_PART)
    return (size if share * len(documents) < 1 else max(2 * wanted, size)), size
