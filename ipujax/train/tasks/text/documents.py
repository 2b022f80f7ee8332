"""What the tasks on plain documents share: reading them, and holding some out."""

import abc
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipujax import data
from ipujax.data import Tokenizer
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import (
    Names,
    Source,
)
from ipujax.train.tasks.duplicates import same_texts
from ipujax.train.tasks.holdout import VALIDATION_SHARE, is_split_at_random, lacks_validation
from ipujax.train.tasks.text.base import (
    TextTask,
    joined,
    numbered,
)

_LEAST_PART = 200  # characters


class DocumentPart(NamedTuple):
    """A document, or some of one that is too long to be held out whole."""

    document: int
    text: str


class DocumentTask(TextTask):
    """A task without labels. It reads `DocumentPart`s, and its data set's items are sequences of tokens."""

    keys = (*TextTask.keys, "text_column", "packing")

    @abc.abstractmethod
    def sequences(self, config: RunConfig, tokenizer: Tokenizer, documents: list[str]) -> list[np.ndarray]:
        """Encode documents as sequences that fit a row. A long document becomes several."""

    def read_texts(self, config: RunConfig, names: Names) -> Source:
        splits = {"train": data.python_documents()} if config.data is None else self.documents(config, names)
        longest, size = _cutting(config, splits["train"])
        if not (is_split_at_random(config, numbered(splits)) or lacks_validation(config, numbered(splits))):
            longest = math.inf
        parts: dict[str, list[DocumentPart]] = {name: [] for name in splits}
        for name, documents in splits.items():
            for number, document in enumerate(documents):
                texts = _cut(document, size) if len(document) > longest else [document]
                parts[name] += (DocumentPart(number, text) for text in texts)
        return Source(config=config, items=joined(parts), splits=numbered(parts))

    def documents(self, config: RunConfig, names: Names) -> dict[str, list[str]]:
        """Read the documents of each split."""
        return data.read_documents(config.need("data"), config.text_column, encoding=config.encoding)

    def groups(self, source: Source) -> np.ndarray:
        return same_texts(part.text for part in source.items)

    def texts_of(self, source: Source, items: np.ndarray) -> list[str]:
        """Return these items' documents. Parts that follow each other are joined again."""
        texts: list[list[str]] = []
        following = None
        for item in items.tolist():
            part = source.items[item]
            if (item, part.document) != following:
                texts.append([])
            texts[-1].append(part.text)
            following = item + 1, part.document
        return ["".join(parts) for parts in texts]


def _cutting(config: RunConfig, documents: Sequence[str]) -> tuple[float, int]:
    """Return the most characters of a document that stays whole, and those of a part of a longer one.

    Documents stay whole unless they are too few to hold one out, or one is far more than should be.
    """
    share = 1 / config.folds if config.folds else config.holdout or VALIDATION_SHARE
    wanted = share * sum(map(len, documents))
    size = max(int(wanted / 2), _LEAST_PART)
    return (size if share * len(documents) < 1 else max(2 * wanted, size)), size


def _cut(document: str, size: int) -> list[str]:
    """Cut a document into parts of at most `size` characters: after a line if possible, or else a word."""
    parts, start = [], 0
    while len(document) - start > size:
        ends = (document.rfind(space, start + size // 2, start + size) + 1 for space in "\n ")
        end = next(filter(None, ends), start + size)
        parts.append(document[start:end])
        start = end
    return [*parts, document[start:]]
