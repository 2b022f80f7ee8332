"""A function to serve, as shapes, and the goal by which its layouts are ranked."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ipujax.plan.stages.assignment import MicroBatchFunction
from ipujax.report import Report
from ipujax.train import RunConfig
from ipujax.transforms.pipeline import pipeline, trace_micro_batch, without_state

GOALS = "throughput", "latency", "ipus"
# Without a limit, a larger batch always gains a little. Twice the latency must buy this much throughput.
_GAIN_FOR_TWICE_THE_LATENCY = 1.02
_GAIN_FOR_TWICE_THE_IPUS = 1.01


class Point(NamedTuple):
    """What a layout gives."""

    latency_seconds: float  # of one call
    batch_size: int
    ipus: int

    @property
    def samples_per_second(self) -> float:
        return self.batch_size / self.latency_seconds


class Goal(NamedTuple):
    name: str
    most_seconds: float = math.inf

    def rank(self, point: Point) -> tuple[float, ...]:
        """The best has the least. Of those that are too slow, the nearest to the limit comes first."""
        if point.latency_seconds > self.most_seconds:
            return 1, point.latency_seconds
        cost = _GAIN_FOR_TWICE_THE_IPUS ** math.log2(point.ipus)
        if self.name == "throughput":
            waiting = _GAIN_FOR_TWICE_THE_LATENCY ** math.log2(point.latency_seconds)
            return 0, cost * waiting / point.samples_per_second
        if self.name == "latency":
            return 0, cost * point.latency_seconds
        return 0, point.ipus, point.latency_seconds


@dataclass(frozen=True, eq=False)
class Service:
    fn: Callable[..., Any]
    params: Any
    state: Callable[[int], Any] | None  # the shapes for so many rows
    batch: Callable[[int], Any]
    options: Mapping[str, Any]  # of `pipeline`, which the search passes on untouched
    config: RunConfig | None = None  # that all this was made from

    def traced(self, rows: int) -> MicroBatchFunction:
        fn = self.fn if self.state else without_state(self.fn)
        return trace_micro_batch(
            fn, self.params, self.state and self.state(rows), self.batch(rows), 1
        ).function

    @property
    def schedule(self) -> str:
        """Calls that pass state on follow each other, and need not wait for the pipeline to drain."""
        return self.options.get("schedule", "continuous" if self.state else "grouped")

    def pipeline_options(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        options = {**self.options, **chosen, "schedule": self.schedule}
        return options | ({"has_state": True} if self.state else {})

    def report(self, options: Mapping[str, Any], batch_size: int) -> Report:
        state = [self.state(batch_size)] if self.state else []
        return pipeline(self.fn, **options).report(self.params, *state, self.batch(batch_size))
