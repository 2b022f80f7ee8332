"""Token ids to BERT's batches: padded rows, packed rows, and masking.

A batch is a dict of arrays with one leading axis of rows, so `{k: v[rows] for k, v in batch.items()}` takes
a part of it. `ipujax.models.bert` describes the keys.
"""

import bisect
from collections.abc import Sequence

import numpy as np

from ipujax.data.wordpiece import WordPiece

Batch = dict[str, np.ndarray]


def _check_length(length: int) -> None:
    if length < 3:
        raise ValueError(f"length must be at least 3, for [CLS], a token and [SEP], not {length}")


def _framed(tokenizer: WordPiece, ids: np.ndarray) -> np.ndarray:
    return np.concatenate([[tokenizer.cls_id], ids, [tokenizer.sep_id]], dtype=np.int32)


def encode_texts(tokenizer: WordPiece, texts: Sequence[str], length: int) -> tuple[Batch, int]:
    """One text a row, as `tokens` and `segments`; and how many texts lost their end to fit `length`."""
    _check_length(length)
    tokens = np.full((len(texts), length), tokenizer.pad_id, np.int32)
    segments = np.zeros_like(tokens)
    shortened = 0
    for row, ids in enumerate(tokenizer.encode(texts)):
        shortened += len(ids) > length - 2
        sequence = _framed(tokenizer, ids[: length - 2])
        tokens[row, : len(sequence)], segments[row, : len(sequence)] = sequence, 1
    return {"tokens": tokens, "segments": segments}, shortened


def split_documents(tokenizer: WordPiece, documents: Sequence[str], length: int) -> list[np.ndarray]:
    """Sequences `[CLS] ... [SEP]` of at most `length` ids. A long document becomes several."""
    _check_length(length)
    room = length - 2
    encoded = tokenizer.encode(documents)
    return [
        _framed(tokenizer, ids[start : start + room]) for ids in encoded for start in range(0, len(ids), room)
    ]


def pack_sequences(sequences: Sequence[np.ndarray], length: int, max_per_row: int | None = None) -> Batch:
    """Several sequences a row, as `tokens`, `segments` and `positions`. `max_per_row=1` only pads.

    Longest first, each goes in the fullest row that has room, so shuffle the rows before training.
    """
    if max_per_row is not None and max_per_row < 1:
        raise ValueError(f"max_per_row must be at least 1, not {max_per_row}")
    rows: list[list[int]] = []
    open_rows: list[tuple[int, int]] = []  # (free tokens, -row), sorted; among equals the newest comes first
    for index in sorted(range(len(sequences)), key=lambda i: -len(sequences[i])):
        need = len(sequences[index])
        if need > length:
            raise ValueError(f"sequence {index} has {need} tokens, but a row has room for {length}")
        if (at := bisect.bisect_left(open_rows, (need, -len(rows)))) < len(open_rows):
            free, key = open_rows.pop(at)
        else:
            free, key = length, -len(rows)
            rows.append([])
        rows[-key].append(index)
        if free > need and len(rows[-key]) != max_per_row:
            bisect.insort(open_rows, (free - need, key))

    batch = {name: np.zeros((len(rows), length), np.int32) for name in ("tokens", "segments", "positions")}
    for row, members in enumerate(rows):
        start = 0
        for segment, index in enumerate(members, 1):
            size = len(sequences[index])
            place = row, slice(start, start + size)
            batch["tokens"][place], batch["segments"][place] = sequences[index], segment
            batch["positions"][place] = np.arange(size)
            start += size
    return batch


def mask_tokens(batch: Batch, tokenizer: WordPiece, rng: np.random.Generator, rate: float = 0.15) -> Batch:
    """The batch with `rate` of each row's tokens chosen: 80% become [MASK], 10% random, and 10% stay.

    Adds three arrays `[rows, round(rate * length)]`: `masked_positions`, `labels` (the tokens that were
    there) and float32 `weights`, which are 0 in the slots that a row does not use.
    """
    if not 0 < rate <= 1:
        raise ValueError(f"rate must be above 0 and at most 1, not {rate}")
    tokens = batch["tokens"].copy()
    slots = max(round(rate * tokens.shape[1]), 1)
    maskable = (batch.get("segments", 1) > 0) & ~np.isin(tokens, tokenizer.special_ids)
    available = maskable.sum(1, keepdims=True)
    used = np.arange(slots) < np.minimum(np.maximum(np.round(rate * available), 1), available)
    positions = np.argsort(np.where(maskable, rng.random(tokens.shape), 2), axis=1)[:, :slots].astype(
        np.int32
    )
    labels = np.take_along_axis(tokens, positions, 1)

    ordinary = np.delete(np.arange(len(tokenizer), dtype=np.int32), tokenizer.special_ids)
    draw = rng.random(labels.shape)
    shown = np.where(
        draw < 0.8, tokenizer.mask_id, np.where(draw < 0.9, rng.choice(ordinary, labels.shape), labels)
    )
    np.put_along_axis(tokens, positions, np.where(used, shown, labels), 1)
    masked = {
        "masked_positions": positions * used,
        "labels": labels * used,
        "weights": used.astype(np.float32),
    }
    return batch | {"tokens": tokens} | masked
