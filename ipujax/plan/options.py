"""The options that decide a plan."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ipujax.hardware import System

PROPORTIONS = 0.6, 0.3, 0.15, 0.07, 0.03  # the first is PopLibs' default
T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    system: System
    stages: str | tuple[str, ...] = "auto"
    memory_proportion: float | tuple[float, ...] | None = None
    offload: str | None = None
    partials: str = "float32"

    def proportions(self, ipus: int) -> tuple[float, ...]:
        given = PROPORTIONS[0] if self.memory_proportion is None else self.memory_proportion
        if not isinstance(given, tuple):
            return (given,) * ipus
        if len(given) < ipus:
            raise ValueError(f"memory_proportion has {len(given)} numbers, but a replica uses {ipus} IPUs")
        return given[:ipus]


def require_ipus(needed: int, system: System, why: str) -> None:
    if needed > system.ipus:
        raise ValueError(
            f"{why}: that takes {needed} IPUs, but {system.name} has {system.ipus}. "
            f"Use {larger(system, needed)}"
        )


def larger(system: System, ipus: int) -> str:
    """How to ask for at least so many IPUs of the same kind."""
    pod = max(4, 1 << (ipus - 1).bit_length())
    if pod <= 256 and re.fullmatch(r"bow(-2000|-pod\d+)?|gc200|m2000|pod\d+", system.name):
        return f'system="{"bow-" * system.name.startswith("bow")}pod{pod}"'
    return f"a system of such chips with ipus={ipus}"


def names_module(path: str, name: str) -> bool:
    """Whether a parameter's path holds a module's name as whole components."""
    return f"/{name.strip('/')}/" in f"/{path}/"


def no_such_module(name: str, paths: Sequence[str]) -> ValueError:
    modules = list(
        dict.fromkeys(path.partition("/")[2].rpartition("/")[0] or path.partition("/")[2] for path in paths)
    )
    modules = [module for module in modules if module]
    shown = ", ".join(modules[:12]) + ", ..." * (len(modules) > 12)
    known = f"There are: {shown}" if modules else "Its parameters have no names; put them in a dict or list"
    return ValueError(f"stages: {name!r} names no module that the function uses. {known}")


def tightened(
    attempt: Callable[[tuple[float, ...]], T], excess: Callable[[T], np.ndarray], options: Options, ipus: int
) -> T:
    """Lower the memory proportion of each IPU that overflows. If nothing fits, give the first attempt."""
    proportions = np.array(options.proportions(ipus))
    first = latest = attempt(tuple(proportions.tolist()))
    for proportion in PROPORTIONS[1:] if options.memory_proportion is None else ():
        over = excess(latest)
        # Temporaries are the most that tightening can win back.
        if over.max() <= 0 or (over > proportions * options.system.tile_bytes).any():
            break
        proportions = np.where(over > 0, proportion, proportions)
        latest = attempt(tuple(proportions.tolist()))
    return latest if excess(latest).max() <= 0 else first
