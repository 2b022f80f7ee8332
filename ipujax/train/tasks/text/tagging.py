"""Tagging: each word of a sentence gets a class."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from ipujax import data
from ipujax.data import Sentence
from ipujax.data.tables.labels import sorted_classes
from ipujax.data.text.entities import has_entities
from ipujax.data.text.tagging import tag_sequences
from ipujax.data.text.words import split_words
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import (
    Answerable,
    Fitted,
    LazyRows,
    Names,
    Outputs,
    Scored,
    Source,
    with_facts,
)
from ipujax.train.tasks.duplicates import same_texts
from ipujax.train.tasks.holdout import Splits
from ipujax.train.tasks.registry import register
from ipujax.train.tasks.task import NewInput
from ipujax.train.tasks.text.base import joined, length_limit, listed, max_length, source_of, with_length
from ipujax.train.tasks.text.packed import LABEL_KEYS, PackedData, PackedTask
from ipujax.train.tasks.text.packing import Packer


@register
class Tagging(PackedTask):
    """The task `tagging`. Its items are `Sentence`s."""

    name = "tagging"
    keys = (*PackedTask.keys, *LABEL_KEYS, "class_weights")
    takes_word_lists = True
    defaults = PackedTask.defaults | {"outputs": 9}  # as CoNLL-2003 has

    def batch_shapes(self, config: RunConfig, rows: int) -> Any:
        batch = super().batch_shapes(config, rows)
        return batch | {"labels": batch["tokens"], "weights": batch["tokens"].update(dtype=jnp.float32)}

    def read_texts(self, config: RunConfig, names: Names) -> Source:
        path = self.data_path(config)
        splits = data.read_sentences(path, config.text_column, config.label_column, encoding=config.encoding)
        classes = sorted_classes(tag for sentence in joined(splits) for tag in sentence.tags)
        trained = {tag for sentence in splits["train"] for tag in sentence.tags}
        if len(trained) < 2:
            raise data.DataError(path, f"every word has the tag {trained.pop()!r}")
        notes = []
        if unseen := [tag for tag in classes if tag not in trained]:
            notes.append(f"These tags are scored, but no training word has them: {listed(unseen)}.")
        if not has_entities(classes):
            notes.append("The tags are not named as O, B-TYPE and I-TYPE, so no entities are scored.")
        config = with_facts(config, outputs=len(classes))
        return source_of(config, splits, names={"classes": list(classes)}, notes=notes)

    def groups(self, source: Source) -> np.ndarray:
        return same_texts(" ".join(sentence.words) for sentence in source.items)

    def texts_of(self, source: Source, items: np.ndarray) -> list[str]:
        return [" ".join(source.items[item].words) for item in items]

    def prepare(self, source: Source, splits: Splits, fitted: Fitted) -> Answerable:
        sentences, length = source.items, length_limit(source.config)
        sequences, owners = tag_sequences(fitted.tokenizer, sentences, fitted.names["classes"], length)
        packer = Packer(sequences)
        parted = int((np.bincount(owners) > 1).sum())
        config = with_length(source.config, length if parted else packer.sizes.max())
        counts = f"{parted:,} of {len(sentences):,}"
        note = f"{counts} sentences are longer than sequence_length {length}, and go in parts."
        return Sentences(
            config=self.shaped(config, splits, packer.sizes),
            splits=splits,
            names=fitted.names,
            notes=[note] if parted else [],
            tokenizer=fitted.tokenizer,
            sentences=sentences,
            owners=owners,
            packer=packer,
        )

    def read_new(self, config: RunConfig, names: Names, source: NewInput) -> Answerable:
        if isinstance(source, Path):
            splits = data.read_sentences(source, config.text_column, labelled=False, encoding=config.encoding)
            sentences = joined(splits)
        else:
            sentences = [Sentence(tuple(split_words(x) if isinstance(x, str) else x)) for x in source]
        if not any(sentence.words for sentence in sentences):
            raise ValueError("the texts have no words to tag")
        return self.prepare_new(source_of(config, {"new": sentences}), names)


@dataclasses.dataclass(kw_only=True, eq=False)
class Sentences(PackedData):
    """Sentences with a tag for each word. One that is longer than a row goes in several parts."""

    sentences: list[Sentence]
    owners: np.ndarray  #: the sentence of each of the packer's sequences

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        parts = self._parts(items)
        return self._packed_rows(rng.permutation(parts) if self.config.packing else parts)

    def answers(self, items: np.ndarray, rows: Any, outputs: Outputs) -> list[dict[str, Any]]:
        _, _, of_words = self.scored(items, rows, outputs)
        tags = (self.names["classes"][label] for label in of_words["label"])
        found = {}
        for item in sorted(items):  # as the words are
            words = self.sentences[item].words
            found[item] = {"words": list(words), "labels": list(itertools.islice(tags, len(words)))}
        return [found[item] for item in items]

    def _parts(self, items: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(self.owners, items))

    def _of_tokens(self, items: np.ndarray, key: str) -> np.ndarray:
        return np.concatenate([self.packer.sequences[key][part] for part in self._parts(items)])

    def labels_of(self, items: np.ndarray) -> np.ndarray:
        return self._of_tokens(items, "labels")[self._of_tokens(items, "weights") > 0]

    def scored(self, items: np.ndarray, rows: LazyRows, outputs: Outputs) -> Scored:
        """Return the labels and the outputs at the first token of each word, in the order of the file."""
        firsts = self._of_tokens(items, "weights") > 0
        places = self.packer.token_places(self._parts(items), rows.items, self.config)[firsts]
        of_words = {name: output.ravel()[places] for name, output in outputs.items()}
        return self.labels_of(items), np.ones(len(places)), of_words

    def metrics(self, items: np.ndarray, rows: Any, outputs: Outputs) -> dict[str, float]:
        metrics = super().metrics(items, rows, outputs)
        if not has_entities(self.names["classes"]):
            return metrics
        tags = [found["labels"] for found in self.answers(items, rows, outputs)]
        return metrics | data.entity_scores([self.sentences[item] for item in items], tags)

    def save_tokenizer(self, folder: Path) -> None:
        self.tokenizer.save(folder, max_length(self.config), for_words=True)
