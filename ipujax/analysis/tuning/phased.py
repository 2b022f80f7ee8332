"""Phased layouts, for weights that must be streamed: their shards, replicas and micro-batch.

Fewer shards meet less, and leave IPUs for more replicas. But each must then load more weights, and have room
for them. Time has one minimum along that trade, so a few real reports walk down to it.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ipujax.analysis.tuning.budget import Budget
from ipujax.analysis.tuning.caution import Caution
from ipujax.analysis.tuning.problem import Problem
from ipujax.analysis.tuning.results import Configuration, reported
from ipujax.analysis.tuning.space import Batching, Recipe, batch_shapes
from ipujax.options import Options

_FIRST_SHARDS = 16  # the vendor's choice for its decoders
_WORTH_GROWING = 0.97  # of the time: micro-batches stop growing once that gains less


@dataclasses.dataclass
class PhasedSearch:
    problem: Problem
    options: Options
    fixed: Mapping[str, Any]
    budget: Budget
    caution: Caution
    mesh_ipus: int  # of the function's own annotations
    marked_ipus: int  # over which its markers place it
    tried: list[Configuration] = dataclasses.field(default_factory=list)

    def run(self, shard_counts: Sequence[int]) -> list[Configuration]:
        """Every attempt, whether or not it fits."""
        counts = [shards for shards in shard_counts if self._recipes(shards)]
        if not counts:
            return []
        first = max(counts, key=lambda shards: (shards <= _FIRST_SHARDS, -abs(shards - _FIRST_SHARDS)))
        best = self._best_with(first, 1)
        fewer = [shards for shards in reversed(counts) if shards < first]
        if best is None or self._walk(fewer, best) is best:
            self._walk([shards for shards in counts if shards > first], best)
        return self.tried

    def _walk(self, counts: Sequence[int], best: Configuration | None) -> Configuration | None:
        """Once something fits, go on for as long as each count is faster than the one before."""
        for shards in counts:
            found = self._best_with(shards, best.micro_batch_size if best else 1)
            if best and not (found and found.report.step_seconds < best.report.step_seconds):
                break
            best = found
        return best

    def _best_with(self, shards: int, first_rows: int) -> Configuration | None:
        """Micro-batches shrink from about `first_rows` until they fit, or else grow while that pays."""
        recipes = self._recipes(shards)
        smaller = [recipe for recipe in recipes if recipe.rows <= first_rows] or recipes[:1]
        best = self._fitting(smaller[-1], shards)
        if best is None:
            return next(filter(None, (self._fitting(each, shards) for each in reversed(smaller[:-1]))), None)
        for recipe in recipes[len(smaller) :]:
            found = self._fitting(recipe, shards)
            if found is None or found.report.step_seconds >= best.report.step_seconds:
                break
            gains_little = found.report.step_seconds > _WORTH_GROWING * best.report.step_seconds
            best = found
            if gains_little:
                break
        return best

    def _fitting(self, recipe: Recipe, shards: int) -> Configuration | None:
        has_one = any(self.caution.accepts(each.report) for each in self.tried)
        if not self.budget.allows("report", is_needed=not has_one):
            return None
        options = dataclasses.replace(self.options, shards=shards)
        found = reported(recipe, options, self.budget, self.caution, "report")
        self.tried.append(found)
        return found if self.caution.accepts(found.report) else None

    def _recipes(self, shards: int) -> list[Recipe]:
        """With as many replicas as there is room for, the smallest micro-batches first."""
        meshes = self.options.system.ipus // max(shards, self.mesh_ipus) // self.marked_ipus
        shapes = batch_shapes(self.problem, meshes, self.fixed)
        most = max((replicas for *_, replicas in shapes), default=0)
        # Parking every residual costs far more than making it again.
        manner = "phased", bool(self.fixed.get("recompute", True)), self.problem.shards_optimizer
        return [
            Recipe(self.problem, Batching(rows, count, replicas, True, *manner), "auto")
            for rows, count, replicas in sorted(shapes)
            if replicas == most
        ]
