"""The options that decide a plan."""

from dataclasses import dataclass

from ipujax.hardware import System, with_more_ipus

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
            f"Use {_larger(system, needed)}"
        )


def _larger(system: System, ipus: int) -> str:
    larger = with_more_ipus(system, ipus)
    return (
        f'system="{larger.name}"'
        if larger.name != system.name
        else f"a system of such chips with ipus={ipus}"
    )
