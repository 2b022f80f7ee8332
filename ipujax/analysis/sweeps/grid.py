"""Check what a sweep varies, and list its points."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from ipujax.hardware import System
from ipujax.train.config import RunConfig, system_fields
from ipujax.train.schema import coerce, refuse_unknown

MOST_POINTS = 10_000
FIELD_PREFIX = "system."

Point = dict[str, Any]  # a value for each key of the grid, as JSON would hold it

_TYPES = {field.name: field.type for field in dataclasses.fields(RunConfig)} | {
    FIELD_PREFIX + field.name: field.type for field in dataclasses.fields(System)
}


def points_of(over: Mapping[str, Iterable[Any]]) -> list[Point]:
    """Return every combination of the values, with the last key changing fastest."""
    if not isinstance(over, Mapping) or not over:
        raise ValueError("over must give the values of at least one key, as in {'batch_size': [8, 16]}")
    refuse_unknown(over, _TYPES)
    axes = {key: _listed(key, values) for key, values in over.items()}
    if math.prod(map(len, axes.values())) > MOST_POINTS:
        raise ValueError(f"the grid has more than {MOST_POINTS:,} points, which is the limit")
    distinct = (_distinct(_typed(key, value) for value in values) for key, values in axes.items())
    return [dict(zip(axes, values)) for values in itertools.product(*distinct)]


def identity(value: Any) -> str:
    """Return what equal points or values have in common. They may hold lists, and so have no hash."""
    return json.dumps(value, sort_keys=True)


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({identity(value): value for value in values}.values())


def _listed(key: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"the values of {key} must be a list, not {values!r}")
    if not (listed := list(itertools.islice(values, MOST_POINTS + 1))):
        raise ValueError(f"{key} has no values to sweep over")
    return listed


def _typed(key: str, value: Any) -> Any:
    typed = coerce(key, system_fields(value) if isinstance(value, System) else value, _TYPES[key])
    return list(typed) if isinstance(typed, tuple) else typed
