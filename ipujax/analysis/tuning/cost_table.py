"""The planner's table of costs for one size of micro-batch, cut only where `stages=` can say so.

From it, the planner's splitter estimates the best split for any other options in milliseconds.
"""

import bisect
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from ipujax.graph.top_level import CutPoint
from ipujax.options import Options
from ipujax.plan.jobs.pipeline import PipelineJob, layered_flow, micro_batch_costs
from ipujax.plan.pipeline.local import LocalFunction
from ipujax.plan.pipeline.update import UpdateRates
from ipujax.plan.stages.assignment import Staging, by_markers, cuts_by_names
from ipujax.plan.stages.costs import StageCosts
from ipujax.plan.stages.cut_names import cut_names
from ipujax.plan.stages.splitter import Estimate, Setting, best_cuts, estimate, least_seconds

_MOST_BOUNDARIES = 96
_OPEN_EVERY_CHECKPOINT = 2**20  # as if for so many stages, since a cut inside a layer evens them out


@dataclass(frozen=True, eq=False)
class CostTable:
    costs: StageCosts
    update: UpdateRates | None  # None in inference
    mesh_ipus: int  # that each IPU of a split stands for
    equations: int  # at the top level, which measures the effort that a plan takes
    names: Mapping[CutPoint, str]  # of the points at which the tuner may cut
    given: tuple[Sequence[int], Sequence[int]] | None  # or else the user's boundaries and the stages' IPUs

    @classmethod
    def measure(cls, job: PipelineJob, options: Options) -> Self:
        function = job.function
        whole = function.top_level(options.stages, 1)
        is_marked = any(node.scope.is_marked for node in whole.graph.nodes)
        if not is_marked:
            whole = function.top_level(options.stages, _OPEN_EVERY_CHECKPOINT)
        flow = layered_flow(whole, function.states)
        local = LocalFunction(whole, function, job.annotated, options, job.is_training)
        costs = micro_batch_costs(flow, options, local)
        names, given = {}, None
        if is_marked or options.stages != "auto":
            if is_marked:
                starts, ipus = _stage_starts(by_markers(whole, function.states))
            else:
                starts, ipus = cuts_by_names(whole, function.states, options.stages)
            costs = costs.with_boundaries(_boundaries(costs, starts), len(costs))
            given = _boundaries(costs, starts), ipus
        else:
            named = cut_names(flow)
            names = {costs.cut_points[boundary]: name for boundary, name in named.items()}
            outermost_first = sorted(named, key=lambda boundary: named[boundary].replace(".", "/").count("/"))
            costs = costs.with_boundaries(outermost_first, _MOST_BOUNDARIES)
        update = job.update
        if (
            update and update.tables and not job.annotated
        ):  # shards cut a table's state, and not its used rows
            update = local.update(update)
        rates = update and update.rates
        return cls(costs, rates, local.meshing.ipus, len(flow.top_level.cut_points), names, given)

    def scaled(self, size: float, time: float) -> Self:
        """Guess the table of a micro-batch that has `size` times the rows and takes `time` times as long."""
        return dataclasses.replace(self, costs=self.costs.scaled(size, time))

    def least_seconds(self, options: Options, margins: Mapping[str, float]) -> float | None:
        """Bound the time of every split from below, or return None if none can fit."""
        most = max(self.given[1]) + 1 if self.given else len(self.costs)
        ipus = min(most, options.most_meshes(self.mesh_ipus))
        return least_seconds(self.costs, self._setting(options, margins), ipus)

    def splits(self, options: Options, margins: Mapping[str, float]) -> list[tuple[Options, Estimate]]:
        """Find the fastest split that should fit on each number of IPUs, with the options that ask for it."""
        setting, most = self._setting(options, margins), options.most_meshes(self.mesh_ipus)
        fitting = functools.partial(best_cuts, self.costs, setting, must_fit=True)
        if self.given:
            found = [estimate(self.costs, setting, *self.given)]
        elif self.costs.tail:  # given names, the planner always brings a tied head back to IPU 0
            found = fitting(1) + fitting(most, with_tail=True)
        else:
            found = fitting(most)
        return [
            (options if self.given or most == 1 else options.replace(stages=self._stage_names(each)), each)
            for each in found
            if each.fits and each.ipus <= most
        ]

    def _setting(self, options: Options, margins: Mapping[str, float]) -> Setting:
        update = self.update and self.update._replace(is_streamed=bool(options.offload))
        return Setting(options, margins, update, self.mesh_ipus)

    def _stage_names(self, split: Estimate) -> tuple[str, ...]:
        return tuple(self.names[self.costs.cut_points[cut]] for cut in split.cuts[: split.ipus - 1])


def _boundaries(costs: StageCosts, cut_points: Sequence[CutPoint]) -> list[int]:
    return [bisect.bisect_left(costs.cut_points, cut_point) for cut_point in cut_points]


def _stage_starts(staging: Staging) -> tuple[list[CutPoint], tuple[int, ...]]:
    """Find where the later stages start, and each stage's IPU. Interleaved stages make this approximate."""
    cut_points = staging.top_level.cut_points
    staged = [(stage, cut_point) for stage, cut_point in zip(staging.stages, cut_points) if stage is not None]
    starts = [
        next((cut_point for stage, cut_point in staged if stage >= later), cut_points[-1])
        for later in range(1, len(staging.ipus))
    ]
    return starts, staging.ipus
