"""Sequences of tokens in rows of one length: which sequences share a row, and the arrays that hold them.

A batch is a dict of arrays with one leading axis of rows, so `{k: v[rows] for k, v in batch.items()}` takes
a part of it. `ipujax.models.text.encoder` describes the keys.
"""

import bisect
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

Batch = dict[str, np.ndarray]
#: For each key of a batch, such as `tokens`, an array for each sequence with a value for each token.
Sequences = Mapping[str, Sequence[np.ndarray]]

_MOST_OPEN_ROWS = 16


def lay_out(sequences: Sequences, rows: Sequence[Iterable[int]], length: int, pad_id: int = 0) -> Batch:
    """Put the sequences that each of `rows` lists end to end, and add their `segments` and `positions`."""
    shape = len(rows), length
    batch = {
        name: np.zeros(shape, column[0].dtype if column else np.int32) for name, column in sequences.items()
    }
    batch |= {name: np.zeros(shape, np.int32) for name in ("segments", "positions")}
    batch["tokens"] = np.full(shape, pad_id, np.int32)
    for row, members in enumerate(rows):
        start = 0
        for segment, index in enumerate(members, 1):
            size = len(sequences["tokens"][index])
            place = row, slice(start, start + size)
            for name, column in sequences.items():
                batch[name][place] = column[index]
            batch["segments"][place], batch["positions"][place] = segment, np.arange(size)
            start += size
    return batch


def one_to_a_row(sequences: Sequences, length: int, pad_id: int = 0) -> Batch:
    """Pad each sequence to a row of its own, and add its `segments`."""
    batch = lay_out(sequences, [[index] for index in range(len(sequences["tokens"]))], length, pad_id)
    del batch["positions"]
    return batch


def pack_sequences(sequences: Sequence[np.ndarray], length: int, max_per_row: int | None = None) -> Batch:
    """Put several sequences in a row, as `tokens`, `segments` and `positions`. `max_per_row=1` only pads.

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
    return lay_out({"tokens": sequences}, rows, length)


def pack_in_order(sizes: np.ndarray, length: int, max_per_row: int) -> np.ndarray:
    """Return `[rows, max_per_row]` indices of `sizes`, with -1 after the last sequence of a row.

    Each goes in the first recent row that has room. Unlike `pack_sequences`, this does not sort by length, so
    a row of shuffled sequences is still a random sample of them.
    """
    rows: list[list[int]] = []
    free: dict[int, int] = {}  # the tokens left in each row that may take another sequence
    for index, size in enumerate(sizes.tolist()):
        row = next((row for row, tokens in free.items() if size <= tokens), len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        free[row] = free.get(row, length) - size
        if len(rows[row]) == max_per_row:
            del free[row]
        elif len(free) > _MOST_OPEN_ROWS:
            del free[min(free, key=free.__getitem__)]
    return np.array([members + [-1] * (max_per_row - len(members)) for members in rows], np.int64)
