"""The one record of a transform's options, with their defaults and their checks. It imports no JAX.

Whatever needs their names, such as a run's configuration, a report or the tuner, asks `Options.names`.
"""

import dataclasses
import difflib
import enum
import inspect
import math
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from ipujax.hardware import System, system, with_more_ipus
from ipujax.schedules import SCHEDULES, Schedule, registered

MOST_COUNT = 2**31 - 1  # of rows, micro-batches and the like, which are numbered in int32
PROPORTIONS = 0.6, 0.3, 0.15, 0.07, 0.03  # tried from the loosest, which is PopLibs' default

Check = Callable[[str, Any], Any]  # from an option's name and what was given to the value that is kept
F = TypeVar("F", bound=Callable[..., Any])


class Transform(enum.IntEnum):
    """Each kind of transform takes the options of those before it."""

    JIT = 0
    PIPELINE = 1
    TRAIN_STEP = 2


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


def _choice(*allowed: str | None) -> Check:
    return lambda name, value: one_of(name, value, allowed)


def _switch(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _stages(name: str, value: Any) -> str | tuple[str, ...]:
    if isinstance(value, str) and value == "auto":
        return value
    if isinstance(value, Iterable) and not isinstance(value, str):
        modules = tuple(value)
        if all(isinstance(module, str) and module for module in modules):
            return modules
    raise ValueError(f"{name} must be 'auto' or a list of module names, such as ['layer_3'], not {value!r}")


def _is_share(value: Any) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) <= 1


def _proportions(name: str, value: Any) -> float | tuple[float, ...] | None:
    if value is None:
        return None
    shares = tuple(value) if isinstance(value, Iterable) else (value,)
    if not shares or not all(map(_is_share, shares)):
        raise ValueError(f"{name} must be a number from 0 to 1, or one for each IPU, not {value!r}")
    return tuple(map(float, shares)) if isinstance(value, Iterable) else float(value)


def _margin(name: str, value: Any) -> float:
    if not _is_share(value):
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    return float(value)


def _loss_scale(name: str, value: Any) -> float | str | None:
    if isinstance(value, numbers.Real) and 0 < float(value) < math.inf:
        return float(value)
    if isinstance(value, str | None) and value in (None, "auto"):
        return value
    raise ValueError(f"{name} must be None, a positive number or 'auto', not {value!r}")


def _axis_name(name: str, value: Any) -> Hashable | None:
    if not isinstance(value, Hashable) or isinstance(value, tuple | int):
        raise TypeError(f"{name} must be one name, such as 'batch', not {value!r}")
    return value


def _option(default: Any, check: Check, since: Transform = Transform.JIT, is_reported: bool = True) -> Any:
    """Declare an option. Reports list those that can change a plan and that JSON can hold."""
    metadata = {"check": check, "since": since, "is_reported": is_reported}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Options:
    """How a function is planned and run. docs/reference.md says what each option means."""

    system: System = _option(system("bow"), lambda _, given: system(given), is_reported=False)
    execution: str = _option("tiles", _choice("tiles", "fused", "strict"), is_reported=False)
    stages: str | tuple[str, ...] = _option("auto", _stages)
    shards: int = _option(1, positive_count)
    memory_proportion: float | tuple[float, ...] | None = _option(None, _proportions)
    memory_margin: float = _option(0.0, _margin)
    offload: str | None = _option(None, _choice(None, "optimizer", "auto"))
    partials: str = _option("float32", _choice("float32", "float16"))
    overflow: str = _option("inf", _choice("inf", "saturate", "nan"), is_reported=False)

    micro_batches: int = _option(1, positive_count, Transform.PIPELINE)
    replicas: int = _option(1, positive_count, Transform.PIPELINE)
    schedule: str = _option("grouped", lambda _, name: name, Transform.PIPELINE)
    device_iterations: int = _option(1, positive_count, Transform.PIPELINE)
    batch_on_chip: bool = _option(False, _switch, Transform.PIPELINE)

    recompute: bool = _option(False, _switch, Transform.TRAIN_STEP)
    shard_optimizer: bool = _option(True, _switch, Transform.TRAIN_STEP)
    loss_scale: float | str | None = _option(None, _loss_scale, Transform.TRAIN_STEP, is_reported=False)
    axis_name: Hashable | None = _option(None, _axis_name, Transform.TRAIN_STEP, is_reported=False)

    @classmethod
    def names(cls, transform: Transform = Transform.TRAIN_STEP) -> tuple[str, ...]:
        """List the options that a transform takes."""
        return tuple(name for name, field in _FIELDS.items() if field.metadata["since"] <= transform)

    @classmethod
    def checked(cls, transform: Transform, given: Mapping[str, Any]) -> Self:
        """Make the record from a user's keywords, or say what is wrong with them."""
        known = cls.names(transform)
        for name in given.keys() - known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(known)}"
            raise TypeError(f"unknown option {name!r}; {hint}")
        options = cls(**{name: _FIELDS[name].metadata["check"](name, value) for name, value in given.items()})
        is_training = transform is Transform.TRAIN_STEP
        schedules = registered(options.schedule)
        suitable = [name for name, each in schedules.items() if (each.trains if is_training else each.serves)]
        one_of("schedule", options.schedule, suitable)
        if options.offload == "optimizer" and not is_training:
            raise ValueError(
                "offload='optimizer' needs ipujax.train_step, which knows the optimizer; use offload='auto'"
            )
        require_ipus(options.shards, options.system, f"shards={options.shards}")
        return options

    def reported(self, transform: Transform) -> dict[str, Any]:
        """Return the options of a transform that a report lists, as JSON data."""
        names = (name for name in self.names(transform) if _FIELDS[name].metadata["is_reported"])
        values = {name: getattr(self, name) for name in names}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def for_one_call(self) -> Self:
        """Drop the options of pipelines, as for a transform that sees a pipeline as one function."""
        return type(self)(**{name: getattr(self, name) for name in self.names(Transform.JIT)})

    @property
    def scheduler(self) -> Schedule:
        """The registered schedule that `schedule` names."""
        return SCHEDULES[self.schedule]

    @property
    def update_shards(self) -> int:
        """The number of replicas among which the update and the optimizer's state are shared out."""
        return self.replicas if self.shard_optimizer else 1

    def most_meshes(self, mesh_ipus: int) -> int:
        """Count the meshes of so many IPUs over which one replica may be split."""
        most = self.system.ipus // self.replicas // mesh_ipus
        return min(most, len(self.memory_proportion)) if isinstance(self.memory_proportion, tuple) else most

    def proportions(self, ipus: int) -> tuple[float, ...]:
        """Return the memory proportion that each IPU of a replica starts from."""
        given = PROPORTIONS[0] if self.memory_proportion is None else self.memory_proportion
        if not isinstance(given, tuple):
            return (given,) * ipus
        if len(given) < ipus:
            raise ValueError(f"memory_proportion has {len(given)} numbers, but a replica uses {ipus} IPUs")
        return given[:ipus]


_FIELDS = {field.name: field for field in dataclasses.fields(Options)}


def shows_options(transform: Transform) -> Callable[[F], F]:
    """List a transform's options in its signature, for `help` and for notebooks."""

    def decorate(fn: F) -> F:
        signature = inspect.signature(fn)
        *named, others = signature.parameters.values()
        names = (name for name in Options.names(transform) if name not in signature.parameters)
        keyword = inspect.Parameter.KEYWORD_ONLY
        shown = [inspect.Parameter(name, keyword, default=_FIELDS[name].default) for name in names]
        fn.__signature__ = signature.replace(parameters=[*named, *shown, others])  # pyright: ignore[reportFunctionMemberAccess]
        return fn

    return decorate


def divisors(number: int) -> list[int]:
    """List the counts of equal micro-batches that so many rows can make, from the least."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


class TooFewIpus(ValueError):
    """The system is too small for what the options or the function ask for."""


def require_ipus(needed: int, system: System, why: str) -> None:
    if needed <= system.ipus:
        return
    larger = with_more_ipus(system, needed)
    is_preset = larger.name != system.name
    remedy = f'system="{larger.name}"' if is_preset else f"a system of such chips with ipus={needed}"
    raise TooFewIpus(f"{why}: that takes {needed} IPUs, but {system.name} has {system.ipus}. Use {remedy}")
