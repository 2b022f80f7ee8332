"""How wide a report's range must be, from the cross-validated errors and where each plan's time goes."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import minimize

from ipujax.report import trust

COVERAGE = 0.8
# Added to each spread. The model's structure was chosen with these rows in view, so even their
# cross-validated errors flatter it.
MARGIN = 0.03
_PULL = 0.003  # of the spreads towards each other, since few families tell them apart


def fit_spreads(
    shares: Sequence[Mapping[str, float]], ratios: np.ndarray, weights: np.ndarray
) -> dict[str, float]:
    """Return the quantile regression of each row's error, in log time, on the shares of its time."""
    table = np.array([[row[name] for name in trust.WAITS] for row in shares])
    errors = abs(np.log(ratios))

    def loss(logs: np.ndarray) -> float:
        beyond = errors - table @ np.exp(logs)
        pinball = (COVERAGE - 0.5) * beyond + 0.5 * np.hypot(beyond, 0.005)
        return np.average(pinball, weights=weights) + _PULL * logs.var()

    logs = minimize(loss, np.full(table.shape[1], np.log(errors.max() + 0.01))).x
    return {name: float(f"{spread + MARGIN:.2f}") for name, spread in zip(trust.WAITS, np.exp(logs))}
