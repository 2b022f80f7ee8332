"""Token ids to BERT's batches: padded rows, packed rows, and masking.

A batch is a dict of arrays with one leading axis of rows, so `{k: v[rows] for k, v in batch.items()}` takes
a part of it. `ipujax.models.text.bert` describes the keys.
"""

import bisect
from collections.abc import Sequence

import numpy as np

from ipujax.data.tokenizers.tokenizer import Frame, Text, Tokenizer, halves

Batch = dict[str, np.ndarray]


def room_for_text(frame: Frame, length: int) -> int:
    """The tokens that a row has left beside its special ones."""
    least = frame.size + frame.texts
    if length < least:
        raise ValueError(f"length must be at least {least}, for the special tokens and text, not {length}")
    return length - frame.size


def encode_texts(tokenizer: Tokenizer, texts: Sequence[Text], length: int) -> tuple[Batch, int]:
    """One text or pair a row; and how many lost their end to fit `length`.

    The batch has `tokens` and `segments`, and `types` if there are pairs. A pair's longer half is cut first.
    """
    batch = {"tokens": np.full((len(texts), length), tokenizer.pad_id, np.int32)}
    batch["segments"] = np.zeros_like(batch["tokens"])
    if not all(isinstance(text, str) for text in texts):
        batch["types"] = np.zeros_like(batch["tokens"])
    encoded = iter(tokenizer.encode(half for text in texts for half in halves(text)))
    shortened = 0
    for row, text in enumerate(texts):
        parts = [next(encoded) for _ in halves(text)]
        frame = tokenizer.frame(len(parts))
        room = room_for_text(frame, length)
        shortened += sum(map(len, parts)) > room
        tokens, types = frame.around(*_cut(parts, room))
        batch["tokens"][row, : len(tokens)] = tokens
        batch["segments"][row, : len(tokens)] = 1
        if "types" in batch:
            batch["types"][row, : len(tokens)] = types
    return batch, shortened


def _cut(parts: list[np.ndarray], room: int) -> list[np.ndarray]:
    if len(parts) == 1:
        return [parts[0][:room]]
    first, second = parts
    if len(first) > len(second):
        return _cut([second, first], room)[::-1]
    first = first[: room // 2]
    return [first, second[: room - len(first)]]


def split_documents(tokenizer: Tokenizer, documents: Sequence[str], length: int) -> list[np.ndarray]:
    """Sequences `[CLS] ... [SEP]` of at most `length` ids. A long document becomes several."""
    frame = tokenizer.frame()
    room = room_for_text(frame, length)
    parts = (ids[at : at + room] for ids in tokenizer.encode(documents) for at in range(0, len(ids), room))
    return [frame.around(part)[0] for part in parts]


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


def mask_tokens(batch: Batch, tokenizer: Tokenizer, rng: np.random.Generator, rate: float = 0.15) -> Batch:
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
