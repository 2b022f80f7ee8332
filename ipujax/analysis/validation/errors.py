"""How far modeled times lie from measured ones."""

from typing import NamedTuple, Self

import numpy as np


class Errors(NamedTuple):
    """Mean absolute errors in time, as shares of the measured time."""

    rows: int
    fitted: float
    worst: float
    cross_validated: float | None  # each family of rows predicted by a fit without it
    refused: int  # rows that ran on hardware but are said not to fit

    @classmethod
    def of(cls, fitted: np.ndarray, held_out: np.ndarray | None, refused: int = 0) -> Self:
        """Sum up ratios of modeled to measured time."""
        return cls(
            rows=len(fitted),
            fitted=float(abs(fitted - 1).mean()),
            worst=float(abs(fitted - 1).max()),
            cross_validated=None if held_out is None else float(abs(held_out - 1).mean()),
            refused=refused,
        )
