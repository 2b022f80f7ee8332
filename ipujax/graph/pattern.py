"""A `Pattern` says where the blocks of a sparse matrix lie."""

import functools
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, repr=False)
class Pattern:
    """A pattern is a mask, packed to be immutable, small and hashable. An *entry* is one of its blocks."""

    shape: tuple[int, int]  # in blocks
    entries: int
    bits: bytes = field(repr=False)  # each row begins a byte
    is_transposed: bool = False  # then its entries are stored column by column

    @staticmethod
    def of(mask: np.ndarray, is_transposed: bool = False) -> "Pattern":
        rows, columns = mask.shape
        bits = np.packbits(np.ascontiguousarray(mask), axis=1).tobytes()
        return Pattern((rows, columns), int(np.count_nonzero(mask)), bits, is_transposed)

    @property
    def packed(self) -> np.ndarray:
        """Return the mask's bits, as `[row, byte]`."""
        return np.frombuffer(self.bits, np.uint8).reshape(self.shape[0], -(-self.shape[1] // 8))

    @property
    def mask(self) -> np.ndarray:
        return np.unpackbits(self.packed, axis=1, count=self.shape[1]).view(bool)

    @functools.cached_property
    def transposed(self) -> "Pattern":
        """Return the same entries, in the same order, with rows and columns exchanged."""
        return Pattern.of(self.mask.T, not self.is_transposed)

    def coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the row and the column of each entry, in the order in which they are stored."""
        if self.is_transposed:
            columns, rows = np.nonzero(self.mask.T)
        else:
            rows, columns = np.nonzero(self.mask)
        return rows.astype(np.int32), columns.astype(np.int32)

    def __repr__(self) -> str:
        return f"{self.entries}_of_{self.shape[0]}x{self.shape[1]}"
