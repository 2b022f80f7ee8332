"""What is tuned: a model as shapes, and the goal by which its configurations are ranked."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from ipujax.graph.ir import Value, total_bytes
from ipujax.options import Options, Transform
from ipujax.plan.jobs.pipeline import PipelineJob
from ipujax.report import Report
from ipujax.train import RunConfig
from ipujax.transforms.function import Function

# Without a limit, a larger batch always gains a little. Twice the latency must buy this much throughput.
_GAIN_FOR_TWICE_THE_LATENCY = 1.02
_GAIN_FOR_TWICE_THE_IPUS = 1.01

Rank = tuple[float, ...]  # sorts the best first


@dataclass(frozen=True, eq=False)
class Problem:
    """A function that `train_step` or `pipeline` can plan, with any options and from shapes alone."""

    transform: Transform
    make_step: Callable[..., Function]  # takes the transform's keywords
    arguments: Callable[[int], tuple[Any, ...]]  # gives the step's arguments for a batch of so many rows
    keywords: Mapping[str, Any]  # the user's, which the search passes on
    config: RunConfig | None = None  # the run that all this was made from
    precision: str = "float32"  # to which a user's function was converted
    batch_size: int | None = None  # None leaves it to the search
    most_micro_batches: int | None = None  # if it is not the batch size; every possible count divides it
    has_optimizer_state: bool = False
    jobs: dict[int, PipelineJob] = field(default_factory=dict)  # those traced so far, by micro-batch size

    @property
    def is_training(self) -> bool:
        return self.transform is Transform.TRAIN_STEP

    @property
    def parameter_bytes(self) -> int:
        params = self.arguments(self.batch_size or 1)[0]
        return total_bytes(map(Value.of, jax.tree.leaves(params)))

    def report(self, keywords: Mapping[str, Any], batch_size: int) -> Report:
        return self.make_step(**keywords).report(*self.arguments(batch_size))

    def job(self, rows: int, options: Options) -> PipelineJob:
        """Trace a micro-batch of so many rows, for one replica without shards. Nothing is planned."""
        if rows not in self.jobs:
            batch_size = self.batch_size or rows
            keywords = {name: value for name, value in self.keywords.items() if name != "mesh"}
            keywords |= {"system": options.system, "micro_batches": batch_size // rows}
            try:
                job = self.make_step(**keywords).job(*self.arguments(batch_size))
            except Exception as error:
                error.add_note(f"While tracing a micro-batch of {rows} rows. Try setting micro_batch_size.")
                raise
            assert isinstance(job, PipelineJob)
            self.jobs[rows] = job
        return self.jobs[rows]


class Point(NamedTuple):
    """The speed and the size of a configuration, whether estimated or reported."""

    latency_seconds: float  # of one call, which in training is one update
    batch_size: int
    ipus: int

    @property
    def samples_per_second(self) -> float:
        return self.batch_size / self.latency_seconds

    def slowed(self, factor: float) -> "Point":
        return self._replace(latency_seconds=factor * self.latency_seconds)


class Goal(NamedTuple):
    """What counts as better: the least `cost`, among the points within a limit on latency."""

    name: str
    heading: str
    cost: Callable[[Point], Rank]
    most_seconds: float = math.inf

    def is_met(self, point: Point) -> bool:
        return point.latency_seconds <= self.most_seconds

    def rank(self, point: Point) -> Rank:
        """Rank a point. Those that are too slow come last, the nearest to the limit first."""
        return (0, *self.cost(point)) if self.is_met(point) else (1, point.latency_seconds)


def _priced_latency(point: Point) -> float:
    return point.latency_seconds * _GAIN_FOR_TWICE_THE_IPUS ** math.log2(point.ipus)


def _priced_sample_seconds(point: Point) -> float:
    waiting = _GAIN_FOR_TWICE_THE_LATENCY ** math.log2(point.latency_seconds)
    return waiting * _priced_latency(point) / point.batch_size


FASTEST_UPDATE = Goal("update", "Fastest", lambda point: (point.latency_seconds, point.ipus))
SERVING_GOALS = {
    goal.name: goal
    for goal in (
        Goal("throughput", "Most throughput", lambda point: (_priced_sample_seconds(point),)),
        Goal("latency", "Least latency", lambda point: (_priced_latency(point),)),
        Goal("ipus", "Fewest IPUs", lambda point: (point.ipus, point.latency_seconds)),
    )
}
