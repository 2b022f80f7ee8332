"""Which searches to run on a system: pipelines first, then over shards, then with streamed weights."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ipujax.analysis.tuning.budget import Budget
from ipujax.analysis.tuning.caution import Caution
from ipujax.analysis.tuning.forecast import Forecast
from ipujax.analysis.tuning.phased import PhasedSearch
from ipujax.analysis.tuning.problem import Problem
from ipujax.analysis.tuning.results import Configuration
from ipujax.analysis.tuning.search import Search
from ipujax.analysis.tuning.survey import followed_mesh
from ipujax.graph.mesh import ipus_along
from ipujax.hardware import System
from ipujax.options import Options
from ipujax.plan.stages.assignment import MicroBatchFunction

# Shards meet in every layer. They are tried if no pipeline fits, or if a large model leaves IPUs idle.
_BUSY_SHARE = 1 / 2
_LARGE_SHARE = 1 / 4  # of an IPU
_NEARLY_FITS = 1.1


class Layouts:
    """What it learns on one system serves on the next."""

    def __init__(
        self,
        problems: Sequence[Problem],
        options: Options,
        fixed: Mapping[str, Any],
        budget: Budget,
        caution: Caution,
        keep: int,
    ) -> None:
        self.problems = problems
        self.options = dataclasses.replace(options, offload=None)
        self.fixed = fixed
        self.budget = budget
        self.caution = caution
        self.keep = keep
        self._forecasts: dict[int, Forecast] = {}

    @property
    def is_marked(self) -> bool:
        return any(s.is_marked for forecast in self._forecasts.values() for s in forecast.surveys.values())

    def on_the_first(self, systems: Sequence[System], smallest: bool) -> tuple[System, list[Configuration]]:
        """Of these systems on which something fits, or else on the last."""
        fixed = self.fixed
        may_stream = fixed.get("offload") == "auto" or not (smallest or "offload" in fixed)
        may_stream = (may_stream or fixed.get("schedule") == "phased") and systems[0].streaming_bytes > 0
        *smaller, largest = systems

        def on(system: System) -> list[Configuration]:
            if smallest:
                self.budget.say(f"trying {system.name}")
            return self._on(system, may_stream, system is largest)

        for system in smaller:
            if not may_stream and self._overflow(system) > 1:
                continue
            tried = on(system)
            if self.budget.ran_out or any(self.caution.accepts(each.report) for each in tried):
                return system, tried
        return largest, on(largest)

    def _on(self, system: System, may_stream: bool, is_largest: bool) -> list[Configuration]:
        """The fastest that fit, fastest first; or else the one that came closest."""
        if self.fixed.get("schedule") == "phased":
            return self._ranked(self._phased(system))
        plain = self._search(system, self.options.shards)
        found = plain.run()
        overflow = self._overflow(system)
        for shards in self._shard_counts(system)[1:] if overflow <= 1 else ():
            before = self._ranked(found)[:1]
            if before and not self._is_wasteful(before[0]):
                break
            found += self._search(system, shards).run()
            if before and self._ranked(found)[0] is before[0]:
                break
        if found:
            return self._ranked(found)
        if may_stream and "schedule" not in self.fixed:
            found = [each for each in self._phased(system) if self.caution.accepts(each.report)]
        if not found or overflow < _NEARLY_FITS:  # streaming only what overflows may be faster than phases
            found += plain.run_frugally(may_stream, is_largest)
        return self._ranked(found)

    def _overflow(self, system: System) -> float:
        """How many times weights and their gradients alone fill a replica's IPUs."""
        ipus = max(1, system.ipus // self.fixed.get("replicas", 1))
        return 2 * self.problems[0].parameter_bytes / (ipus * system.tiles * system.tile_bytes)

    def _search(self, system: System, shards: int) -> Search:
        self.budget.effort = 0.0
        options = dataclasses.replace(self.options, shards=shards)
        forecast = self._forecasts.setdefault(shards, Forecast(options, self.caution))
        return Search(self.problems, system, self.fixed, forecast, self.budget, self.keep)

    def _phased(self, system: System) -> list[Configuration]:
        self.budget.effort = 0.0
        options = dataclasses.replace(self.options, system=system)
        function = self._function()
        marked = (node.scope.ipu or 0 for node in function.top_level(options.stages, 1).graph.nodes)
        search = PhasedSearch(
            problem=self.problems[0],
            options=options,
            fixed=self.fixed,
            budget=self.budget,
            caution=self.caution,
            mesh_ipus=ipus_along(followed_mesh(function, system)),
            marked_ipus=max(marked, default=0) + 1,
        )
        return search.run(self._shard_counts(system))

    def _function(self) -> MicroBatchFunction:
        """For micro-batches of a size that has been traced, if any has."""
        problem = self.problems[0]
        traced = (s.rows for f in self._forecasts.values() for (p, _), s in f.surveys.items() if p is problem)
        rows = next(
            traced, self.fixed.get("micro_batch_size", problem.batch_size // problem.most_micro_batches)
        )
        return problem.traced(rows)[0]

    def _shard_counts(self, system: System) -> list[int]:
        """A mesh stays inside a rack, since it would crawl through the gateways."""
        if (
            "shards" in self.fixed
            or self.budget.ran_out
            or ipus_along(followed_mesh(self._function(), system)) > 1
        ):
            return [self.options.shards]
        most = min(system.ipus // self.fixed.get("replicas", 1), system.ipus_per_rack)
        return [2**doublings for doublings in range(most.bit_length())]

    def _is_wasteful(self, best: Configuration) -> bool:
        report = best.report
        system = report.plan.system
        busy_ipus = best.ipus * (1 - report.seconds["idle"] / report.step_seconds)
        is_large = self.problems[0].parameter_bytes > _LARGE_SHARE * system.tiles * system.tile_bytes
        return is_large and busy_ipus <= _BUSY_SHARE * system.ipus

    def _ranked(self, tried: Iterable[Configuration]) -> list[Configuration]:
        in_order = sorted(tried, key=lambda each: each.report.step_seconds)
        best: dict[object, Configuration] = {}
        for found in (found for found in in_order if self.caution.accepts(found.report)):
            best.setdefault(found.family, found)
        closest = sorted(in_order, key=lambda each: each.report.peak_bytes.max())[:1]
        return list(best.values())[: self.keep] or closest
