"""What all tasks on text share: finding the task, the tokenizer, the length of a row, and the export."""

import abc
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ipujax import data
from ipujax.data import Tokenizer, WordPiece
from ipujax.data.tokenizers.tokenizer import Text, halves
from ipujax.models import family_of, load_head
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Dataset, Fitted, Names, Source
from ipujax.train.tasks.holdout import Splits
from ipujax.train.tasks.registry import task_of
from ipujax.train.tasks.task import Task
from ipujax.train.tasks.text.packing import row_length

_BUILT_VOCAB_SIZE = 4096
_USUAL_LENGTH = 128  # where there is no data to tell
_USUAL_LEARNING_RATE = 1e-3  # for a family that gives none
_LISTED_CLASSES = 6


@dataclasses.dataclass(kw_only=True, eq=False)
class TextData(Dataset):
    """Texts with the tokenizer that encoded them, which goes into the export."""

    tokenizer: Tokenizer

    def export(self, folder: Path, params: Any) -> None:
        super().export(folder, params)
        self.save_tokenizer(folder)

    def token_ids(self) -> dict[str, int]:
        return {} if self.config.pretrained else {"pad": self.tokenizer.pad_id}

    def save_tokenizer(self, folder: Path) -> None:
        """Write the tokenizer's files, with the settings that give `transformers` the same tokens."""
        self.tokenizer.save(folder, max_length(self.config))


class TextTask(Task):
    """A task of an encoder or a decoder."""

    inputs = "text"
    keys = ("vocab_size", "sequence_length")
    defaults: ClassVar[dict[str, Any]] = dict(
        optimizer="adamw", decay="linear", warmup=0.05, weight_decay=0.01
    )

    @abc.abstractmethod
    def read_texts(self, config: RunConfig, names: Names) -> Source:
        """Read the items, once the configuration is known to be for this task."""

    @abc.abstractmethod
    def texts_of(self, source: Source, items: np.ndarray) -> Iterable[Text]:
        """Return the text of these items, to build a vocabulary from."""

    def resolve(self, config: RunConfig) -> RunConfig:
        config = super().resolve(config)
        config = config.with_defaults(vocab_size=_BUILT_VOCAB_SIZE, learning_rate=_USUAL_LEARNING_RATE)
        return config.with_defaults(sequence_length=min(_USUAL_LENGTH, max_length(config)))

    def read(self, config: RunConfig, names: Names) -> Source:
        max_length(config)  # a model that cannot be used is refused before any data is read
        if config.task is None and config.data is not None and len(family_of(config).tasks) > 1:
            config = config.replace(task=self.task_for_data(config))
            return task_of(config).read(config, names)
        vocab_size = None if config.pretrained else _BUILT_VOCAB_SIZE
        source = self.read_texts(config.with_defaults(task=self.name, vocab_size=vocab_size), names)
        if config.pretrained:
            source.notes += self.head_notes(source)
        return source

    def task_for_data(self, config: RunConfig) -> str:
        """Return the task that the configured files are for."""
        columns = config.text_column, config.label_column, config.pair_column
        return data.text_task(config.need("data"), *columns, encoding=config.encoding)

    def data_path(self, config: RunConfig) -> str:
        """Return where the labelled data is, and refuse a configuration that gives none."""
        if config.data is None:
            raise ValueError(f"task {self.name} needs data: the built-in text has no labels")
        return config.data

    def fit(self, source: Source, items: np.ndarray) -> Fitted:
        if source.config.pretrained is not None:
            return Fitted(source.names, pretrained_tokenizer(source.config))
        texts = self.texts_of(source, items)
        return Fitted(source.names, self.build_tokenizer(texts, source.config.need("vocab_size")))

    def build_tokenizer(self, texts: Iterable[Text], size: int) -> Tokenizer:
        """Build the vocabulary of a model that is trained from scratch."""
        return padded_wordpiece(texts, size, lowercase=False)

    def for_prediction(self, config: RunConfig, names: Names) -> tuple[RunConfig, Names]:
        """Leave the shape of the rows to the new input, so that none of its text is cut."""
        return config.replace(sequence_length=None, pack_texts=None, batch_size=None), names

    def prepare_new(self, source: Source, names: Names) -> Any:
        """Encode unlabelled items with a trained model's tokenizer."""
        return self.prepare(source, source.splits, Fitted(names, pretrained_tokenizer(source.config)))

    def head_notes(self, source: Source) -> list[str]:
        """Say what becomes of the pretrained head, unless it is kept whole or was only for pretraining."""
        head, classes = load_head(source.config.need("pretrained")), source.names.get("classes", ())
        if head.task != self.name and {head.task, self.name} != {"classification", "multilabel"}:
            return [] if head.is_for_pretraining else [fresh_head_note(head.description)]
        outputs = head.outputs_for(classes)
        fresh = [name for name, output in zip(classes, outputs) if output is None]
        dropped = [name for output, name in enumerate(head.classes) if output not in outputs]
        if fresh and len(fresh) == len(classes):
            return [
                f"The pretrained head's classes ({listed(head.classes)}) are not the data's "
                f"({listed(classes)}), so it starts afresh. To keep it, give the labels its names."
            ]
        notes = []
        if fresh:
            notes.append(f"These classes are new to the pretrained head, and start afresh: {listed(fresh)}.")
        if dropped:
            notes.append(f"The pretrained head loses the classes that the data lacks: {listed(dropped)}.")
        return notes


def fresh_head_note(description: str) -> str:
    """Say that a pretrained model's head is for another task."""
    return f"The pretrained model is a {description}, so the head starts afresh."


def padded_wordpiece(texts: Iterable[Text], size: int, *, lowercase: bool) -> WordPiece:
    """Build a WordPiece vocabulary, and fill it with unused tokens to exactly `size`."""
    vocab = WordPiece.build(texts, size, lowercase).vocab
    return WordPiece([*vocab, *(f"[unused{i}]" for i in range(size - len(vocab)))], lowercase)


def joined(splits: dict[str, list[Any]]) -> list[Any]:
    """Return the items of all splits, end to end."""
    return list(itertools.chain(*splits.values()))


def numbered(splits: Mapping[str, Sized]) -> Splits:
    """Return the places of each split's items in `joined(splits)`."""
    ends = np.cumsum([len(items) for items in splits.values()])
    return dict(zip(splits, np.split(np.arange(ends[-1]), ends[:-1])))


def source_of(config: RunConfig, splits: dict[str, list[Any]], **fields: Any) -> Source:
    """Return the source whose items are those of all splits, end to end."""
    return Source(config=config, items=joined(splits), splits=numbered(splits), **fields)


def pretrained_tokenizer(config: RunConfig) -> Tokenizer:
    """Load the tokenizer of `config.pretrained`, and refuse one that is too large for its model."""
    vocab_size = family_of(config).vocab_size(config)
    tokenizer = Tokenizer.load(config.need("pretrained"))
    if len(tokenizer) > vocab_size:
        cause = f"its tokenizer has {len(tokenizer):,} tokens, but its model has room for {vocab_size:,}"
        raise data.DataError(config.need("pretrained"), cause)
    return tokenizer


def text_sizes(tokenizer: Tokenizer, texts: Sequence[Text]) -> np.ndarray:
    """Return how many tokens each text needs in a row."""
    frames = (tokenizer.frame(len(halves(text))) for text in texts)
    return np.array([len(ids) + frame.size for ids, frame in zip(tokenizer.encode(texts), frames)])


def max_length(config: RunConfig) -> int:
    """Return the most tokens that the model can hold."""
    return family_of(config).max_length(config)


def length_limit(config: RunConfig) -> int:
    """Return the most tokens that a row may have: the configured length, or all that the model can hold."""
    return config.sequence_length or max_length(config)


def with_length(config: RunConfig, tokens: int) -> RunConfig:
    """Give the rows room for so many tokens, or for all that the model can hold, unless a length is set."""
    return config.with_defaults(sequence_length=row_length(tokens, max_length(config)))


def cut_notes(config: RunConfig, shortened: int, count: int, kind: str) -> list[str]:
    """Say how many texts lose their end, if any do."""
    if not shortened:
        return []
    return [f"{shortened:,} of {count:,} {kind} lose their end to {length_words(config)}."]


def length_words(config: RunConfig) -> str:
    """Name the length of a row for a note, and say so if it could not be longer."""
    length = config.need("sequence_length")
    if length == max_length(config):
        return f"sequence_length {length}, the most that the model holds"
    return f"sequence_length {length}"


def listed(names: Sequence[str]) -> str:
    """Return the first few names, quoted, for a note."""
    more = len(names) - _LISTED_CLASSES
    return ", ".join(map(repr, names[:_LISTED_CLASSES])) + (f" and {more} more" if more > 0 else "")
