"""Sentences to rows for `BertTagger`.

A word is scored at its first token, as in Devlin et al., 2019. A long sentence takes several rows.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ipujax.data.text.entities import Sentence
from ipujax.data.text.rows import Sequences, one_to_a_row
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
    """Return at least one row for each sentence that has words. `labels` index `classes`."""
    sequences, owners = tag_sequences(tokenizer, sentences, classes, length)
    return TagFeatures(one_to_a_row(sequences, length), owners)


def tag_sequences(
    tokenizer: Tokenizer, sentences: Sequence[Sentence], classes: Sequence[str], length: int
) -> tuple[Sequences, np.ndarray]:
    """Return the `tokens`, `labels` and `weights` of each part of a sentence, and the sentence's index."""
    frame = tokenizer.frame()
    room = room_for_text(frame, length)
    index = {name: i for i, name in enumerate(classes)}
    encoded = iter(tokenizer.encode_words([word for sentence in sentences for word in sentence.words]))
    sequences: dict[str, list[np.ndarray]] = {"tokens": [], "labels": [], "weights": []}
    owners = []
    for number, sentence in enumerate(sentences):
        words = [next(encoded)[:room] for _ in sentence.words]
        tags = [index[tag] for tag in sentence.tags] or [0] * len(words)
        for part in _parts(list(map(len, words)), room):
            tokens, _ = frame.around(np.concatenate(words[part]))
            firsts = list(itertools.accumulate(map(len, words[part][:-1]), initial=len(frame.specials[0])))
            labels, weights = np.zeros(len(tokens), np.int32), np.zeros(len(tokens), np.float32)
            labels[firsts], weights[firsts] = tags[part], 1
            for column, values in zip(sequences.values(), (tokens, labels, weights)):
                column.append(values)
            owners.append(number)
    return sequences, np.array(owners, np.int32)


def _parts(sizes: Sequence[int], room: int) -> Iterator[slice]:
    """Yield runs of whole words that fit a row."""
    start = used = 0
    for at, size in enumerate(sizes):
        if used + size > room:
            yield slice(start, at)
            start, used = at, 0
        used += size
    if sizes:
        yield slice(start, len(sizes))
