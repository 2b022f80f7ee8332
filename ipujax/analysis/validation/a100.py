"""The four operations of Argonne and SambaNova's study of graph networks, and the A100's fit to their times.

The study (ISC 2023, doi:10.1007/978-3-031-40843-4_48) ran them in eager PyTorch, on square float16 matrices.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.optimize import least_squares

from ipujax.analysis import roofline
from ipujax.analysis.validation.cells import Row, read_rows
from ipujax.analysis.validation.errors import Errors
from ipujax.hardware.devices import A100, Device
from ipujax.reading import PathLike

TABLE = "a100_gnn_ops"
OPERATIONS = "matmul", "addmm", "index_select_reduce", "index_add_reduce"
# Where each fit starts. A constant that no row bears on stays there.
CONSTANTS = {
    "product_efficiency": 1.0,
    "narrow_load_cost": 0.25,
    "dispatch_seconds": 5e-6,
    "gather_element_seconds": 1e-11,
    "scatter_element_seconds": 2e-11,
    "lone_scatter_element_seconds": 4e-11,
}
_PULL, _FOLDS = 0.01, 4
# Like PyTorch's operations, these spend no kernel on negative indices.
_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def function(name: str, axis: int = 0) -> Callable[..., jax.Array]:
    """Return one of the `OPERATIONS`. The indexed ones pick rows, or with `axis=1` columns."""

    def at(table: jax.Array, indices: jax.Array) -> Any:
        return table.at[:, indices] if axis else table.at[indices]

    def index_select_reduce(table: jax.Array, indices: jax.Array) -> jax.Array:
        return at(table, indices).get(**_UNCHECKED).sum(dtype=table.dtype)

    def index_add_reduce(table: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        added = at(table, indices).add(updates, **_UNCHECKED)
        return at(added, indices).get(**_UNCHECKED).sum(axis, dtype=table.dtype)

    return {
        "matmul": lambda x, w: x @ w,
        "addmm": lambda bias, x, w: bias + x @ w,
        "index_select_reduce": index_select_reduce,
        "index_add_reduce": index_add_reduce,
    }[name]


def arguments(name: str, side: int, indices: int, axis: int = 0) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Return the shapes that one of the `OPERATIONS` takes."""
    square, picks = jax.ShapeDtypeStruct((side, side), "float16"), jax.ShapeDtypeStruct((indices,), "int32")
    updates = jax.ShapeDtypeStruct((side, indices) if axis else (indices, side), "float16")
    return {
        "matmul": (square, square),
        "addmm": (square, square, square),
        "index_select_reduce": (square, picks),
        "index_add_reduce": (square, picks, updates),
    }[name]


class _Timing(NamedTuple):
    operation: str
    side: int
    seconds: float  # measured
    kernels: list[roofline.DeviceKernel]


def _case(row: Row) -> _Timing:
    name, side = row.choice("op", OPERATIONS), row.count("side")
    axis = int(row.choice("axis", ("0", "1"))) if name.startswith("index") else 0
    args = arguments(name, side, row.count("indices") if name.startswith("index") else 0, axis)
    return _Timing(
        name, side, row.positive("value"), roofline.kernels_of(function(name, axis), args, A100, False)
    )


def calibrate(folders: Iterable[PathLike]) -> tuple[dict[str, float], dict[str, Errors]]:
    """Return the constants, and errors by operation. Cross-validation leaves out a quarter of the sizes."""
    cases = [_case(row) for row in read_rows(folders, TABLE)]
    if not cases:
        return {}, {}
    operations, sides = np.array([case.operation for case in cases]), np.array([case.side for case in cases])
    folds = np.searchsorted(np.quantile(sides, np.arange(1, _FOLDS) / _FOLDS), sides)
    constants = _fit(cases)
    fitted, held_out = _ratios(cases, A100._replace(**constants)), np.zeros(len(cases))
    for fold in np.unique(folds):
        others = [case for case, own in zip(cases, folds) if own != fold]
        held_out[folds == fold] = _ratios(cases, A100._replace(**_fit(others)))[folds == fold]
    errors = {
        name: Errors.of(fitted[operations == name], held_out[operations == name] if folds.any() else None)
        for name in OPERATIONS
        if name in operations
    }
    return constants, errors


def _ratios(cases: list[_Timing], device: Device) -> np.ndarray:
    return np.array([roofline.priced(case.kernels, device, False).seconds / case.seconds for case in cases])


def _fit(cases: list[_Timing]) -> dict[str, float]:
    starts = np.log(list(CONSTANTS.values()))

    def residuals(logs: np.ndarray) -> np.ndarray:
        device = A100._replace(**dict(zip(CONSTANTS, np.exp(logs))))
        return np.concatenate([np.log(_ratios(cases, device)), _PULL * (logs - starts)])

    logs = least_squares(residuals, starts, loss="soft_l1", f_scale=0.1).x
    return {name: float(f"{value:.3g}") for name, value in zip(CONSTANTS, np.exp(logs))}
