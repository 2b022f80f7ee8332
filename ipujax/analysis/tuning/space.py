"""The candidates that the tuner chooses from, less whatever the user holds fixed."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ipujax.analysis.tuning.problem import Problem
from ipujax.graph.mesh import ipus_along
from ipujax.options import Options, divisors
from ipujax.plan.jobs.pipeline import PipelineJob
from ipujax.schedules import SCHEDULES

# The options that the tuner chooses. It passes all others on.
SEARCHED = (
    "replicas", "micro_batches", "stages", "schedule", "recompute", "memory_proportion", "offload", "shards",
)  # fmt: skip
COUNTS = "micro_batch_size", "micro_batches", "replicas"  # their product is the batch size
_MOST_ROWS = 2**14  # of a micro-batch, where the batch size is searched too
_MOST_MICRO_BATCHES = 2**10  # likewise


class Candidate(NamedTuple):
    """One way to run a problem. The planner decides whatever its options leave open."""

    problem: Problem
    rows: int  # of a micro-batch
    options: Options
    spreads: bool = False  # whether the IPUs that its split leaves over are still to become replicas

    @property
    def batch_size(self) -> int:
        return self.rows * self.options.micro_batches * self.options.replicas

    @property
    def family(self) -> tuple[int, int, int]:
        """Only the best of a family is kept, so that the runners-up differ in something that matters."""
        return self.rows, self.options.replicas, self.options.shards

    @property
    def layout(self) -> tuple[object, ...]:
        """What stays the same under another schedule, recomputation or offload."""
        return self.problem, self.family, self.batch_size, self.options.stages

    def with_options(self, **changes: Any) -> "Candidate":
        return self._replace(options=self.options.replace(**changes))


@dataclasses.dataclass(frozen=True)
class SearchSpace:
    """Every candidate on one system. Its problems are ways to write one model, such as with checkpoints."""

    problems: Sequence[Problem]
    options: Options  # with the fixed values, and defaults for the rest
    fixed: Mapping[str, Any]  # of `SEARCHED`, and `micro_batch_size`
    may_stream_weights: bool

    def with_margin(self, least: float) -> "SearchSpace":
        margin = max(least, self.options.memory_margin)
        return dataclasses.replace(self, options=self.options.replace(memory_margin=margin))

    def batch_shapes(self, most_replicas: int) -> list[tuple[int, int, int]]:
        """List the values of `COUNTS`, from the smallest micro-batch."""
        problem = self.problems[0]
        if problem.batch_size is None:
            rows, count, replicas = map(self.fixed.get, COUNTS)
            sizes = [rows] if rows else _powers_of_two(_MOST_ROWS)
            counts = [count] if count else _powers_of_two(_MOST_MICRO_BATCHES)
            shapes = list(itertools.product(sizes, counts, [replicas or 1]))
        else:
            shapes = [
                (problem.batch_size // total, total // replicas, replicas)
                for total in divisors(problem.most_micro_batches or problem.batch_size)
                for replicas in divisors(total)
            ]
        return sorted(
            (rows, count, replicas)
            for rows, count, replicas in shapes
            if replicas <= most_replicas
            and all(self.fixed.get(name, own) == own for name, own in zip(COUNTS, (rows, count, replicas)))
        )

    def shard_counts(self) -> list[int]:
        """List the numbers of shards. A mesh stays inside a rack, since the gateways are slow."""
        if "shards" in self.fixed or self._any_job().annotated:
            return [self.options.shards]
        system = self.options.system
        return _powers_of_two(min(system.ipus // self.options.replicas, system.ipus_per_rack))

    def pipelined(self, shards: int) -> list[Candidate]:
        """List the candidates that keep their weights on the chip. Those that only save memory come later."""
        meshes = self.options.system.ipus // shards
        spreads = self.problems[0].batch_size is None and "replicas" not in self.fixed
        schedules = self._choices("schedule", _schedules(is_phased=False))
        variants = list(itertools.product(schedules, self._choices("recompute", [False, True])))
        can_offload = self.problems[0].has_optimizer_state and self.options.system.streaming_bytes
        offloads = self._choices("offload", [None, "optimizer"] if can_offload else [None])
        candidates = []
        for problem, (rows, count, replicas) in itertools.product(self.problems, self.batch_shapes(meshes)):
            options = self.options.replace(shards=shards, micro_batches=count, replicas=replicas)
            useful = variants if meshes // replicas > 1 else variants[:1]  # they differ only between stages
            for (schedule, recompute), offload in itertools.product(useful, offloads):
                own = options.replace(schedule=schedule, recompute=recompute, offload=offload)
                candidates.append(Candidate(problem, rows, own, spreads))
        return candidates

    def streamed(self, shards: int) -> list[Candidate]:
        """List the candidates for which the planner streams whatever does not fit."""
        candidates = self.pipelined(shards) if self.may_stream_weights else []
        return [each.with_options(offload="auto") for each in candidates]

    def phased(self, shards: int) -> list[Candidate]:
        """List the phased candidates with as many replicas as fit, from the smallest micro-batch."""
        job = self._any_job()
        marked_ipus = 1 + max((node.scope.ipu or 0 for node in job.whole.graph.nodes), default=0)
        replica_ipus = max(shards, ipus_along(job.annotated)) * marked_ipus
        shapes = self.batch_shapes(self.options.system.ipus // replica_ipus)
        most = max((replicas for *_, replicas in shapes), default=0)
        schedule = self._choices("schedule", _schedules(is_phased=True))[0]
        recompute = self.fixed.get("recompute", True)  # streaming every residual costs far more
        options = self.options.replace(schedule=schedule, recompute=recompute, offload="auto", shards=shards)
        return [
            Candidate(self.problems[0], rows, options.replace(micro_batches=count, replicas=most))
            for rows, count, replicas in shapes
            if replicas == most
        ]

    def weight_load(self) -> float:
        """Return how many times the weights and their gradients alone would fill a replica's IPUs."""
        system = self.options.system
        ipus = max(1, system.ipus // self.options.replicas)
        return 2 * self.problems[0].parameter_bytes / (ipus * system.tiles * system.tile_bytes)

    def _choices(self, name: str, in_training: Sequence[Any]) -> Sequence[Any]:
        is_open = self.problems[0].is_training and self.fixed.get(name, "auto") == "auto"
        return in_training if is_open else [getattr(self.options, name)]

    def _any_job(self) -> PipelineJob:
        problem = self.problems[0]
        least_rows = self.batch_shapes(self.options.system.ipus)[0][0]
        return problem.job(next(iter(problem.jobs), least_rows), self.options)


def _schedules(is_phased: bool) -> list[str]:
    return [name for name, each in SCHEDULES.items() if each.trains and each.is_phased == is_phased]


def _powers_of_two(most: int) -> list[int]:
    return [2**power for power in range(most.bit_length())]
