"""The options that every transform takes, checked once."""

import difflib
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp

from ipujax.hardware import SystemLike, system
from ipujax.plan.options import Options, require_ipus
from ipujax.runtime import EXECUTIONS, Mode, Rounding

MOST_COUNT = 2**31 - 1  # of rows, micro-batches and the like: they are numbered in int32


class Keywords(TypedDict, total=False):
    """See docs/reference.md."""

    system: SystemLike
    execution: str
    stages: str | Sequence[str]
    memory_proportion: float | Sequence[float] | None
    offload: str | None
    partials: str
    shards: int
    overflow: str


class Settings(NamedTuple):
    options: Options
    execution: str
    overflow: str

    def mode(self, rounding_key: jax.Array | None) -> Mode:
        return Mode(self.execution, Rounding.of(rounding_key, self.overflow))


def settings_from(given: Keywords) -> Settings:
    for name in given.keys() - Keywords.__optional_keys__:
        close = difflib.get_close_matches(name, Keywords.__optional_keys__, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(Keywords.__annotations__)}"
        raise TypeError(f"unknown option {name!r}; {hint}")
    options = Options(
        system(given.get("system", "bow")),
        _stages(given.get("stages", "auto")),
        _proportions(given.get("memory_proportion")),
        one_of("offload", given.get("offload"), (None, "optimizer", "auto")),
        one_of("partials", given.get("partials", "float32"), ("float32", "float16")),
        positive_count("shards", given.get("shards", 1)),
    )
    require_ipus(options.shards, options.system, f"shards={options.shards}")
    execution = one_of("execution", given.get("execution", "tiles"), EXECUTIONS)
    return Settings(
        options, execution, one_of("overflow", given.get("overflow", "inf"), ("inf", "saturate", "nan"))
    )


def one_of(name: str, value: Any, allowed: Sequence[str | None]) -> Any:
    if not isinstance(value, str | None) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return value


def positive_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    if int(value) > MOST_COUNT:
        raise ValueError(f"{name} must be at most {MOST_COUNT:,}, not {value:,}")
    return int(value)


def require_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}")


def require_key(name: str, key: Any) -> None:
    """A typed key or a raw one. None passes."""
    dtype = getattr(key, "dtype", None)
    shape = getattr(key, "shape", None)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if key is not None and not (shape == () if is_typed else dtype == "uint32" and len(shape or ()) == 1):
        raise TypeError(f"{name} must be one key, such as jax.random.key(0), not {key!r}")


def _stages(stages: Any) -> str | tuple[str, ...]:
    if isinstance(stages, str) and stages == "auto":
        return stages
    names = tuple(stages) if isinstance(stages, Iterable) and not isinstance(stages, str) else (None,)
    if not all(isinstance(name, str) and name for name in names):
        raise ValueError(
            f"stages must be 'auto' or a list of module names, such as ['layer_3'], not {stages!r}"
        )
    return names  # pyright: ignore[reportReturnType]


def _proportions(given: Any) -> float | tuple[float, ...] | None:
    if given is None:
        return None
    values = tuple(given) if isinstance(given, Iterable) else (given,)
    if not values or not all(isinstance(value, numbers.Real) and 0 <= float(value) <= 1 for value in values):
        raise ValueError(
            f"memory_proportion must be a number from 0 to 1, or one for each IPU, not {given!r}"
        )
    return tuple(map(float, values)) if isinstance(given, Iterable) else float(given)
