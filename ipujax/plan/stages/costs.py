"""`StageCosts` describes a function as a row of segments, each with what it would add to a stage.

The function is planned once, as if memory were unbounded. A stage is then a run of segments, and its
time and bytes are sums over them. Boundary `b` lies before segment `b`.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ipujax.graph.ir import total_bytes
from ipujax.graph.top_level import CutPoint
from ipujax.options import PROPORTIONS, Options
from ipujax.plan.tiles.exchanges import stored_bytes
from ipujax.plan.tiles.program import Program, Superstep
from ipujax.plan.tiles.search import search
from ipujax.timing import Work, on_chip_cycles, seconds_by_kind


class Tail(NamedTuple):
    """A tail reuses a large weight of the first stage. If it returns to IPU 0, the weight needs no copy."""

    first_stop: int  # the least boundary at which the first stage has it
    start: int  # the boundary before its last use
    copy_bytes: float  # with its gradient


@dataclass(frozen=True, eq=False)
class StageCosts:
    """This table says what each segment adds to a stage on one IPU. Segments are each array's last axis."""

    cut_points: tuple[CutPoint, ...]  # where each segment starts
    # [memory proportion from the loosest, forward or backward, segment]
    seconds: np.ndarray
    working_bytes: np.ndarray  # [memory proportion, segment]: the most that one of its supersteps adds
    weight_bytes: np.ndarray
    trained_bytes: np.ndarray  # those of the weights that have gradients
    trained_leaves: np.ndarray
    stashed_bytes: np.ndarray  # for one micro-batch, until the backward pass
    crossing_bytes: np.ndarray  # [boundary]
    tail: Tail | None = None
    state_bytes: np.ndarray | float = 0  # that every micro-batch keeps from call to call
    host_seconds: float = 0  # of one micro-batch's copies

    def __len__(self) -> int:
        return len(self.cut_points)

    @functools.cached_property
    def micro_batch_seconds(self) -> float:
        return float(self.seconds[0].sum())

    @functools.cached_property
    def forward_seconds(self) -> float:
        return float(self.seconds[0, 0].sum())

    @functools.cached_property
    def slowest_segment_seconds(self) -> float:
        return float(self.seconds[0].sum(0).max(initial=0))

    def resident_bytes(self, state_ratio: float, micro_batches: int) -> np.ndarray:
        """Count what each segment keeps on the chip, with so much optimizer state for a trained byte."""
        return self.weight_bytes + self.trained_bytes * (1 + state_ratio) + self.state_bytes * micro_batches

    @functools.cached_property
    def most_working_bytes(self) -> np.ndarray:
        """The most working bytes between two boundaries, as `[memory proportion, start, stop]`."""
        start, segment = np.ogrid[: len(self) + 1, : len(self)]
        running = np.maximum.accumulate(np.where(segment >= start, self.working_bytes[:, None], 0), -1)
        return np.pad(running, ((0, 0), (0, 0), (1, 0)))

    def scaled(self, size: float, time: float) -> Self:
        """Guess the costs of a micro-batch of `size` times the rows that takes `time` times as long."""
        return dataclasses.replace(
            self,
            seconds=time * self.seconds,
            working_bytes=min(size, 1) * self.working_bytes,  # a search keeps larger ones within the bound
            stashed_bytes=size * self.stashed_bytes,
            host_seconds=size * self.host_seconds,
            state_bytes=size * self.state_bytes,
            crossing_bytes=size * self.crossing_bytes,
        )

    def with_boundaries(self, allowed: Collection[int], most: int) -> Self:
        """Merge the segments between the boundaries that may be cut.

        If those are too many, keep the narrowest in each equal share of the time and the weights. Among
        equals the first in `allowed` wins.
        """
        allowed = [boundary for boundary in allowed if np.isfinite(self.crossing_bytes[boundary])]
        if len(allowed) > most:
            totals = running_total(self.seconds[0].sum(0)), running_total(self.weight_bytes)
            share = (sum(total / (total[-1] or 1) for total in totals) * most / 2).astype(int)  # pyright: ignore
            widest_first = sorted(reversed(allowed), key=lambda boundary: -self.crossing_bytes[boundary])
            allowed = list({share[boundary]: boundary for boundary in widest_first}.values())
        kept = np.unique([0, len(self), *([self.tail.start] if self.tail else []), *allowed])
        starts = kept[:-1]
        tail = self.tail and self.tail._replace(
            first_stop=int(kept.searchsorted(self.tail.first_stop)),
            start=int(kept.searchsorted(self.tail.start)),
        )
        summed = "seconds", "weight_bytes", "trained_bytes", "trained_leaves", "stashed_bytes"
        return dataclasses.replace(
            self,
            cut_points=tuple(self.cut_points[start] for start in starts),
            working_bytes=np.maximum.reduceat(self.working_bytes, starts, -1),
            crossing_bytes=self.crossing_bytes[kept],
            tail=tail,
            state_bytes=np.add.reduceat(np.broadcast_to(self.state_bytes, len(self)), starts),
            **{name: np.add.reduceat(getattr(self, name), starts, -1) for name in summed},
        )


def running_total(amounts: np.ndarray) -> np.ndarray:
    """Sum the amounts before each boundary, along the last axis."""
    return np.concatenate([np.zeros((*amounts.shape[:-1], 1)), amounts.cumsum(-1)], -1)


def proportions_to_try(options: Options) -> tuple[float, ...]:
    """List the memory proportions that a stage may get, from the loosest."""
    given = options.memory_proportion
    return PROPORTIONS if given is None else (float(np.mean(given)),)


def segment_costs(
    program: Program,
    proportions: tuple[float, ...],
    segments: int,
    segment_of: Callable[[Superstep], int | None],
    counts_results: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Work out `StageCosts.seconds` and `working_bytes`, from a program planned for the first proportion.

    Unless `counts_results`, a superstep's results are counted among the stashes.
    """
    system = program.target.system
    seconds = np.zeros((len(proportions), 2, segments))
    working_bytes = np.zeros((len(proportions), segments))
    steps = [
        (owner, step, runs, segment)
        for owner, step, runs in program.walk_with_owners()
        if (segment := segment_of(step)) is not None and not step.is_link_copy
    ]
    counts = np.array([step.work for _, step, _, _ in steps], float).reshape(-1, len(Work._fields))
    for (owner, step, runs, segment), loosest in zip(steps, seconds_by_kind(counts, system).sum(-1)):
        result_bytes = total_bytes(step.results) if counts_results and step.rule else 0
        step_seconds, temporary_bytes = loosest, step.temporary_bytes
        for tightness, proportion in enumerate(proportions):
            bound = int(proportion * system.tile_bytes)
            if tightness and step.rule and temporary_bytes > bound:
                stored = tuple(
                    stored_bytes(value, owner.held(value, step.placement)) for value in step.operands
                )
                choice = search(
                    step.rule, stored, program.target.budget(step.placement)._replace(temporary_bytes=bound)
                )
                if choice.temporary_bytes < temporary_bytes:
                    step_seconds = loosest * max(1, choice.cycles / on_chip_cycles(step.work, system))
                    temporary_bytes = choice.temporary_bytes
            seconds[tightness, 1 if step.nodes[-1].scope.backward else 0, segment] += runs * step_seconds
            held_bytes = result_bytes + temporary_bytes * system.tiles
            working_bytes[tightness, segment] = max(working_bytes[tightness, segment], held_bytes)
    return seconds, working_bytes
