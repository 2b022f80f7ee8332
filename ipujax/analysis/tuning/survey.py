"""One look at a micro-batch of one size, from which the splitter estimates any recipe.

The table is the planner's own, except that it may be cut only where `stages=` can say so.
"""

import bisect
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ipujax.analysis.tuning.names import cut_names
from ipujax.analysis.tuning.space import Recipe
from ipujax.graph.constraints import named_meshes
from ipujax.graph.mesh import Axes, ipus_along
from ipujax.graph.top_level import CutPoint
from ipujax.hardware import System
from ipujax.options import Options
from ipujax.plan.jobs.pipeline import layered_flow, micro_batch_costs
from ipujax.plan.pipeline.local import LocalFunction
from ipujax.plan.pipeline.update import Update, UpdateRates
from ipujax.plan.stages.assignment import MicroBatchFunction, Staging, by_markers, cuts_by_names
from ipujax.plan.stages.costs import StageCosts
from ipujax.plan.stages.splitter import Estimate, Setting, best_cuts, estimate, role_of

_MOST_BOUNDARIES = 96
_MOST_PROPOSALS = 6
_EVERY_CHECKPOINT = 2**20  # as if for so many IPUs, since a cut inside a layer evens out the stages


class Proposal(NamedTuple):
    stages: str | tuple[str, ...]
    estimate: Estimate
    room: tuple[float, ...]  # the share of a tile left for temporaries, on each IPU


@dataclass(frozen=True)
class Survey:
    costs: StageCosts
    rows: int
    nodes: int  # of the top-level graph: a measure of the effort that a plan takes
    update: UpdateRates | None  # None in inference
    is_marked: bool
    stages: str | tuple[str, ...]  # as the user gave them
    names: Mapping[CutPoint, str]  # of the places that the tuner may cut at
    given: tuple[Sequence[int], Sequence[int]] | None  # else the user's boundaries, and the stages' IPUs
    mesh_ipus: int  # that each IPU of a split stands for

    @classmethod
    def of(cls, function: MicroBatchFunction, update: Update | None, options: Options, rows: int) -> Self:
        whole = function.top_level(options.stages, 1)
        is_marked = any(node.scope.is_marked for node in whole.graph.nodes)
        if not is_marked:
            whole = function.top_level(options.stages, _EVERY_CHECKPOINT)
        flow = layered_flow(whole, function.states)
        mesh = followed_mesh(function, options.system)
        local = LocalFunction(whole, function, mesh, options, update is not None)
        costs = micro_batch_costs(flow, options, local)
        names = {}
        given = None
        if is_marked or options.stages != "auto":
            if is_marked:
                cut_points, ipus = _starts(by_markers(whole, function.states))
            else:
                cut_points, ipus = cuts_by_names(whole, function.states, options.stages)
            costs = costs.with_boundaries(
                [bisect.bisect_left(costs.cut_points, cut_point) for cut_point in cut_points], len(costs)
            )
            given = [bisect.bisect_left(costs.cut_points, cut_point) for cut_point in cut_points], ipus
        else:
            named = cut_names(flow)
            names = {costs.cut_points[boundary]: name for boundary, name in named.items()}
            briefest_first = sorted(named, key=lambda boundary: named[boundary].count("/"))
            costs = costs.with_boundaries(briefest_first, _MOST_BOUNDARIES)
        return cls(
            costs=costs,
            rows=rows,
            nodes=len(flow.top_level.cut_points),
            update=update and update.rates,
            is_marked=is_marked,
            stages=options.stages,
            names=names,
            given=given,
            mesh_ipus=local.meshing.ipus,
        )

    @property
    def least_ipus(self) -> int:
        return max(self.given[1]) + 1 if self.given else 1

    def scaled(self, rows: int, growth: float) -> Self:
        """For micro-batches of another size, which take `growth` times as long."""
        if rows == self.rows and growth == 1:
            return self
        return dataclasses.replace(self, costs=self.costs.scaled(rows / self.rows, growth), rows=rows)

    def least_seconds(self, recipe: Recipe, system: System, margin_bytes: float, most_ipus: int) -> float:
        """A bound on the time of any split, which is much quicker to find."""
        costs = self.costs
        ipus = min(most_ipus, self.least_ipus if self.given else len(costs))
        state_bytes = costs.trained_bytes.sum() * (1 + recipe.held_state_ratio)
        held_bytes = costs.weight_bytes.sum() + state_bytes + costs.stashed_bytes.sum()
        if most_ipus < self.least_ipus or held_bytes > ipus * system.tiles * (
            system.tile_bytes - margin_bytes
        ):
            return np.inf
        busy = 1 if recipe.batching.schedule == "sequential" else ipus
        # The first micro-batch goes all the way through, and each later one waits for the slowest stage.
        slowest = max(costs.micro_batch_seconds / busy, costs.seconds[0].sum(0).max(initial=0))
        return costs.micro_batch_seconds + (recipe.batching.micro_batches - 1) * slowest

    def proposals(
        self, recipe: Recipe, system: System, margins: Mapping[str, float], most_ipus: int
    ) -> list[Proposal]:
        """For some numbers of IPUs, the fastest split that should fit, and that real IPUs would accept."""
        update = self.update and self.update._replace(is_streamed=bool(recipe.offload))
        found = self.splits(
            Setting(recipe.batching.on(Options(system)), margins, update, self.mesh_ipus), most_ipus
        )
        least = recipe.batching.least_micro_batches
        found = [
            each for each in found if recipe.batching.micro_batches >= least(len(each.estimate.stage_ipus))
        ]
        if len(found) > _MOST_PROPOSALS:
            picks = np.unique(np.geomspace(1, len(found), _MOST_PROPOSALS).round().astype(int))
            found = [found[pick - 1] for pick in picks]
        return found

    def splits(self, setting: Setting, most_ipus: int) -> list[Proposal]:
        """Likewise, for every number."""
        if self.given:
            found = [estimate(self.costs, setting, *self.given)]
        elif self.costs.tail:  # given names, the planner always brings a tied head back to IPU 0
            found = best_cuts(self.costs, setting, 1) + best_cuts(
                self.costs, setting, most_ipus, with_tail=True
            )
        else:
            found = best_cuts(self.costs, setting, most_ipus)
        return [self._proposal(each, setting) for each in found if each.fits and each.ipus <= most_ipus]

    def _proposal(self, found: Estimate, setting: Setting) -> Proposal:
        cut_points = (self.costs.cut_points[cut] for cut in found.cuts[: found.ipus - 1])
        stages = self.stages if self.given else tuple(self.names[cut_point] for cut_point in cut_points)
        margins = [setting.margin_bytes[role_of(ipu, found.ipus)] for ipu in range(found.ipus)]
        return Proposal(
            stages, found, tuple(1 - np.add(found.held_bytes, margins) / setting.options.system.tile_bytes)
        )


def followed_mesh(function: MicroBatchFunction, system: System) -> Axes:
    """The one that a function is annotated for, if the system has room for it."""
    meshes = named_meshes(function.jaxpr)
    return meshes[0] if meshes and ipus_along(meshes[0]) <= system.ipus else ()


def _starts(staging: Staging) -> tuple[list[CutPoint], tuple[int, ...]]:
    """Roughly, if the stages' equations are interleaved."""
    cut_points = staging.top_level.cut_points
    staged = [(stage, cut_point) for stage, cut_point in zip(staging.stages, cut_points) if stage is not None]
    later = range(1, len(staging.ipus))
    return [
        next((cut_point for s, cut_point in staged if s >= stage), cut_points[-1]) for stage in later
    ], staging.ipus
