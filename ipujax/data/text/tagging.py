"""Sentences to rows for `BertTagger`.

A word is scored at its first token, as in Devlin et al., 2019. A long sentence takes several rows.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ipujax.data.text.entities import Sentence
from ipujax.data.text.sequences import room_for_text
from ipujax.data.tokenizers.tokenizer import Tokenizer


class TagFeatures(NamedTuple):
    """Rows for `BertTagger`. Read in order, the places that have weight are the sentences' words."""

    #: `tokens`, `segments`, `labels` and float32 `weights`, all `[rows, length]`
    batch: dict[str, np.ndarray]
    #: `[rows]`, the index of each row's sentence
    sentences: np.ndarray


def tag_features(
    tokenizer: Tokenizer, sentences: Sequence[Sentence], classes: Sequence[str], length: int
) -> TagFeatures:
    """At least one row for each sentence that has words. `labels` index `classes`."""
    frame = tokenizer.frame()
    room = room_for_text(frame, length)
    index = {name: i for i, name in enumerate(classes)}
    encoded = iter(tokenizer.encode_words([word for sentence in sentences for word in sentence.words]))
    windows = []
    for number, sentence in enumerate(sentences):
        words = [next(encoded)[:room] for _ in sentence.words]
        labels = [index[tag] for tag in sentence.tags] or [0] * len(words)
        windows += [(number, words[part], labels[part]) for part in _parts(list(map(len, words)), room)]

    dtypes = {"tokens": np.int32, "segments": np.int32, "labels": np.int32, "weights": np.float32}
    batch = {name: np.zeros((len(windows), length), dtype) for name, dtype in dtypes.items()}
    for row, (_, words, labels) in enumerate(windows):
        tokens, _ = frame.around(np.concatenate(words))
        firsts = list(itertools.accumulate(map(len, words[:-1]), initial=len(frame.specials[0])))
        batch["tokens"][row, : len(tokens)] = tokens
        batch["segments"][row, : len(tokens)] = 1
        batch["labels"][row, firsts] = labels
        batch["weights"][row, firsts] = 1
    return TagFeatures(batch, np.array([window[0] for window in windows], np.int32))


def _parts(sizes: Sequence[int], room: int) -> Iterator[slice]:
    """Runs of whole words that fit a row."""
    start = used = 0
    for at, size in enumerate(sizes):
        if used + size > room:
            yield slice(start, at)
            start, used = at, 0
        used += size
    if sizes:
        yield slice(start, len(sizes))
