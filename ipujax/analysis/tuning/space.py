"""The recipes to choose from, less whatever the user holds fixed."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ipujax.analysis.tuning.problem import Problem
from ipujax.hardware import System
from ipujax.options import Options, divisors
from ipujax.schedules import SCHEDULES

SEARCHED = (
    "micro_batch_size",
    "micro_batches",
    "replicas",
    "stages",
    "schedule",
    "recompute",
    "memory_proportion",
    "offload",
    "shards",
)
_PIPELINED = "grouped", "interleaved", "sequential"


class Batching(NamedTuple):
    rows: int
    micro_batches: int
    replicas: int
    training: bool
    schedule: str = "grouped"
    recompute: bool = False
    shard_optimizer: bool = True

    def on(self, options: Options) -> Options:
        return options.replace(**{k: v for k, v in self._asdict().items() if k in Options.names()})

    def least_micro_batches(self, stages: int) -> int:
        if self.micro_batches == 1 and not self.training:
            return 1
        return SCHEDULES[self.schedule].least_micro_batches(stages, self.training)

    @property
    def update_shards(self) -> int:
        return self.replicas if self.shard_optimizer else 1


class Recipe(NamedTuple):
    """All of a configuration but its split and its memory proportions."""

    problem: Problem
    batching: Batching
    offload: str | None

    @property
    def rows(self) -> int:
        return self.batching.rows

    @property
    def family(self) -> tuple[int, int]:
        """See `Configuration.family`."""
        return self.batching.rows, self.batching.replicas

    @property
    def held_state_ratio(self) -> float:
        """Bytes of optimizer state on an IPU for each byte of its parameters."""
        return 0.0 if self.offload else self.problem.state_ratio / self.batching.update_shards

    def options(self) -> dict[str, Any]:
        names = "micro_batches", "replicas", "schedule", "recompute"
        return {name: getattr(self.batching, name) for name in names} | {"offload": self.offload}


def recipes(
    problems: Sequence[Problem], system: System, fixed: Mapping[str, Any], shards: int
) -> list[Recipe]:
    """Plain choices come before those that only save memory, so that they win ties."""
    offloads = [None, "optimizer"] if system.streaming_bytes and problems[0].state_ratio else [None]
    offloads = offloads if fixed.get("offload", "auto") == "auto" else [fixed["offload"]]
    schedules = [fixed["schedule"]] if "schedule" in fixed else _PIPELINED
    recomputes = [bool(fixed["recompute"])] if "recompute" in fixed else [False, True]
    meshes = system.ipus // shards
    manners = list(itertools.product(schedules, recomputes))
    return [
        Recipe(problem, Batching(rows, count, replicas, True, *manner, problem.shards_optimizer), offload)
        for problem in problems
        for rows, count, replicas in batch_shapes(problem, meshes, fixed)
        for manner in (manners if meshes // replicas > 1 else manners[:1])  # which need a pipeline
        for offload in offloads
    ]


def batch_shapes(problem: Problem, ipus: int, fixed: Mapping[str, Any]) -> list[tuple[int, int, int]]:
    """Each micro-batch size, count of micro-batches and count of replicas that make the batch exactly."""
    shapes = [
        (problem.batch_size // micro_batches, micro_batches // replicas, replicas)
        for micro_batches in divisors(problem.most_micro_batches)
        for replicas in divisors(micro_batches)
        if replicas <= ipus
    ]
    return [shape for shape in shapes if all(fixed.get(key, n) == n for key, n in zip(SEARCHED, shape))]
