"""The options that decide a plan."""

import re
from dataclasses import dataclass

from ipujax.hardware import System

PROPORTIONS = 0.6, 0.3, 0.15, 0.07, 0.03  # the first is PopLibs' default


@dataclass(frozen=True)
class Options:
    system: System
    stages: str | tuple[str, ...] = "auto"
    memory_proportion: float | tuple[float, ...] | None = None
    offload: str | None = None
    partials: str = "float32"
    shards: int = 1

    def proportions(self, ipus: int) -> tuple[float, ...]:
        given = PROPORTIONS[0] if self.memory_proportion is None else self.memory_proportion
        if not isinstance(given, tuple):
            return (given,) * ipus
        if len(given) < ipus:
            raise ValueError(f"memory_proportion has {len(given)} numbers, but a replica uses {ipus} IPUs")
        return given[:ipus]


class TooFewIpus(ValueError):
    pass


def require_ipus(needed: int, system: System, why: str) -> None:
    if needed > system.ipus:
        raise TooFewIpus(
            f"{why}: that takes {needed} IPUs, but {system.name} has {system.ipus}. "
            f"Use {larger(system, needed)}"
        )


def larger(system: System, ipus: int) -> str:
    """How to ask for at least so many IPUs of the same kind."""
    pod = max(4, 1 << (ipus - 1).bit_length())
    if pod <= 256 and re.fullmatch(r"bow(-2000|-pod\d+)?|gc200|m2000|pod\d+", system.name):
        return f'system="{"bow-" * system.name.startswith("bow")}pod{pod}"'
    return f"a system of such chips with ipus={ipus}"
