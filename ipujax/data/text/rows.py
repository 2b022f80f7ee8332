"""Sequences of tokens in rows of one length: which sequences share a row, and the arrays that hold them.

A batch is a dict of arrays with one leading axis of rows, so `{k: v[rows] for k, v in batch.items()}` takes
a part of it. `ipujax.models.text.encoder` describes the keys.
"""

import array
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

Batch = dict[str, np.ndarray]
#: For each key of a batch, such as `tokens`, an array for each sequence with a value for each token.
Sequences = Mapping[str, Sequence[np.ndarray]]

_MOST_OPEN_ROWS = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Ragged(Sequence[np.ndarray]):
    """Arrays of any lengths, end to end in one. A list of them would take more room than their values."""

    values: np.ndarray
    bounds: np.ndarray  #: where each starts, and where the last stops

    @classmethod
    def of(cls, arrays: Iterable[np.ndarray], dtype: Any = np.int32) -> Self:
        """Collect arrays as they come, without ever holding them twice."""
        values, stops = bytearray(), array.array("q", [0])
        for each in arrays:
            values += each.astype(dtype, copy=False).tobytes()
            stops.append(len(values))
        return cls(np.frombuffer(values, dtype), np.array(stops) // np.dtype(dtype).itemsize)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        return self.values[self.bounds[index] : self.bounds[index + 1]]

    @property
    def sizes(self) -> np.ndarray:
        """The length of each array."""
        return np.diff(self.bounds)

    def places(self) -> "Ragged":
        """Return arrays of the same lengths, which hold the places of the values."""
        return Ragged(np.arange(len(self.values)), self.bounds)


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
    sizes = np.array([len(sequence) for sequence in sequences], np.int64)
    return lay_out({"tokens": sequences}, best_fit(sizes, length, max_per_row), length)


def best_fit(sizes: np.ndarray, length: int, max_per_row: int | None = None) -> Ragged:
    """Return the indices of the `sizes` in each row, as `pack_sequences` chooses them.

    All of one size are placed at once, since the fullest row that has room stays so until it has none.
    """
    order = np.argsort(-sizes, kind="stable")
    if len(sizes) and sizes[order[0]] > length:
        raise ValueError(f"sequence {order[0]} has {sizes[order[0]]} tokens, but a row has room for {length}")
    most = max_per_row or len(sizes)
    free, counts, used = np.full(len(sizes), length), np.zeros(len(sizes), np.int64), 0
    owners = [order[:0]]
    needs, repeats = np.unique(sizes, return_counts=True)
    for need, left in zip(needs[::-1].tolist(), repeats[::-1].tolist()):
        newest_first = np.flatnonzero((free[:used] >= max(need, 1)) & (counts[:used] < most))[::-1]
        fullest_first = newest_first[np.argsort(free[newest_first], kind="stable")]
        rows = np.concatenate([fullest_first, np.arange(used, used + left)])[:left]
        room = np.minimum(free[rows] // need if need else left, most - counts[rows])
        taken = np.diff(np.minimum(room.cumsum(), left), prepend=0)
        free[rows] -= taken * need
        counts[rows] += taken
        owners.append(np.repeat(rows, taken))
        used = max(used, int(owners[-1].max()) + 1)
    return Ragged(order[np.argsort(np.concatenate(owners), kind="stable")], np.r_[0, counts[:used].cumsum()])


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
