"""Estimate many layouts from a few traces, and make real reports on the best.

A trace is for one count of shards and one size of micro-batch. The splitter estimates every count
of micro-batches and of stages. Shards and sizes grow for as long as that improves the best estimate.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ipujax.analysis.tuning.budget import Budget
from ipujax.analysis.tuning.caution import Caution
from ipujax.analysis.tuning.serving.results import Deployment
from ipujax.analysis.tuning.serving.service import Goal, Point, Service
from ipujax.analysis.tuning.space import Batching
from ipujax.analysis.tuning.survey import Survey, followed_mesh
from ipujax.options import Options, divisors
from ipujax.plan.stages.assignment import MicroBatchFunction
from ipujax.plan.stages.splitter import ROLES, Setting
from ipujax.report.units import duration, throughput

_MARGIN = 0.07  # of a tile, for code
_MOST_ROWS = 2**14  # of a micro-batch
_MOST_MICRO_BATCHES = 2**10
_MOST_REPORTS = 8
_BISECTIONS = 3


class Layout(NamedTuple):
    shards: int
    rows: int
    micro_batches: int
    replicas: int
    stages: str | tuple[str, ...]


class Guess(NamedTuple):
    layout: Layout
    point: Point
    spare_bytes: float  # on the fullest tile, beyond the margin
    is_filled: bool  # whether it has as many micro-batches as the vendor's software takes for its stages


class Search:
    def __init__(
        self,
        service: Service,
        options: Options,
        fixed: Mapping[str, Any],
        goal: Goal,
        budget: Budget,
        caution: Caution,
    ) -> None:
        """`fixed` may hold `batch_size`, `micro_batch_size`, `micro_batches`, `replicas` and `shards`."""
        self.service = service
        self.options = options
        self.fixed = fixed
        self.goal = goal
        self.budget = budget
        self.caution = caution
        self.guesses: list[Guess] = []
        self._functions: dict[int, MicroBatchFunction] = {}
        self._surveys: dict[tuple[int, int], Survey] = {}

    def run(self, keep: int) -> list[Deployment]:
        """Every layout that got a report, whether or not it fits."""
        for shards in self._shard_counts():
            self._climb(shards, self.sizes()[::2])
            best = self._best(self.guesses)
            if best and 4 * best.layout.shards <= shards:  # two doublings have not helped
                break
        if best := self._best(self.guesses):
            self._refine(best.layout)
        tried = self._confirmed(keep)
        return tried if any(each.report.fits for each in tried) else tried + self._last_resort()

    def rerun(self, keep: int, caution: Caution) -> list[Deployment]:
        """Under another caution. That changes the guesses, but no trace or survey."""
        self.caution = caution
        self.guesses = []
        return self.run(keep)

    def sizes(self) -> list[int]:
        """Of a micro-batch."""
        doubled = [2**power for power in range(_MOST_ROWS.bit_length())]
        sizes = divisors(self.fixed["batch_size"]) if "batch_size" in self.fixed else doubled
        sizes = [self.fixed["micro_batch_size"]] if "micro_batch_size" in self.fixed else sizes
        return [rows for rows in sizes if any(self._counts(rows, 1))]

    def _counts(self, rows: int, mesh_ipus: int) -> Iterator[tuple[int, int | None]]:
        """Micro-batches, ascending, and replicas. None stands for as many as there is room for."""
        if "batch_size" not in self.fixed:
            doubled = (2**power for power in range(_MOST_MICRO_BATCHES.bit_length()))
            given = self.fixed.get("micro_batches")
            yield from zip([given] if given else doubled, itertools.repeat(self.fixed.get("replicas")))
            return
        micro_batches, left_over = divmod(self.fixed["batch_size"], rows)
        for count in () if left_over else divisors(micro_batches):
            own = {"micro_batches": count, "replicas": micro_batches // count}
            has_room = own["replicas"] * mesh_ipus <= self.options.system.ipus
            if has_room and all(self.fixed.get(name, number) == number for name, number in own.items()):
                yield count, micro_batches // count

    def _shard_counts(self) -> list[int]:
        system = self.options.system
        if "shards" in self.fixed or followed_mesh(self._function(self.sizes()[0]), system):
            return [self.options.shards]
        most = min(system.ipus // self.fixed.get("replicas", 1), system.ipus_per_rack)
        return [2**power for power in range(most.bit_length())]

    def _best(self, guesses: Iterable[Guess]) -> Guess | None:
        return min(guesses, key=lambda guess: self.goal.rank(guess.point), default=None)

    def _climb(self, shards: int, sizes: Iterable[int]) -> None:
        best = None
        for rows in sizes:
            found = self._best(self._estimate(shards, rows))
            if found is None or self._best(filter(None, (best, found))) is not found:
                break
            best = found

    def _refine(self, best: Layout) -> None:
        """The climb skipped every other size."""
        sizes = self.sizes()
        cut_point = sizes.index(best.rows)
        for rows in (*sizes[:cut_point][-1:], *sizes[cut_point + 1 :][:1]):
            self._estimate(best.shards, rows)

    def _function(self, rows: int) -> MicroBatchFunction:
        if rows not in self._functions:
            self._functions[rows] = self.service.traced(rows)
        return self._functions[rows]

    def _survey(self, shards: int, rows: int) -> Survey:
        if (shards, rows) not in self._surveys:
            options = dataclasses.replace(self.options, shards=shards)
            self._surveys[shards, rows] = Survey.of(self._function(rows), None, options, rows)
        return self._surveys[shards, rows]

    def _estimate(self, shards: int, rows: int) -> list[Guess]:
        """More micro-batches need more room and more time, so they stop where either runs out."""
        if not self.budget.allows("trace", "report", is_needed=True):
            return []
        self.budget.say(f"trace   micro-batch {rows}" + f", {shards} shards" * (shards > 1))
        found: list[Guess] = []
        with self.budget.spending("trace"):
            for count, replicas in self._counts(rows, self._survey(shards, rows).mesh_ipus):
                more = self._splits(shards, rows, count, replicas)
                found += more
                if "batch_size" not in self.fixed and not self._are_in_time(more):
                    found += self._between(shards, rows, count // 2, count)
                    break
        # Only now, since too few micro-batches are a reason to try more, and not to stop.
        found = [guess for guess in found if guess.is_filled]
        self.guesses += found
        return found

    def _are_in_time(self, guesses: Iterable[Guess]) -> bool:
        return any(guess.point.latency_seconds <= self.goal.most_seconds for guess in guesses)

    def _between(self, shards: int, rows: int, enough: int, too_many: int) -> list[Guess]:
        """Close in on the most micro-batches for which there is room and time."""
        found = []
        for _ in range(0 if "micro_batches" in self.fixed else _BISECTIONS):
            if (count := (enough + too_many) // 2) == enough:
                break
            more = self._splits(shards, rows, count, self.fixed.get("replicas"))
            found += more
            enough, too_many = (count, too_many) if self._are_in_time(more) else (enough, count)
        return found

    def _splits(self, shards: int, rows: int, micro_batches: int, replicas: int | None) -> list[Guess]:
        survey = self._survey(shards, rows)
        system = self.options.system
        meshes = system.ipus // survey.mesh_ipus
        margins = dict.fromkeys(ROLES, (_MARGIN + self.caution.margin.tile_share) * system.tile_bytes)
        batching = Batching(rows, micro_batches, 1, False, self.service.schedule)
        setting = Setting(batching.on(Options(system)), margins, None, survey.mesh_ipus)
        guesses = []
        for stages, estimate, _ in survey.splits(setting, meshes // (replicas or 1)):
            is_filled = micro_batches >= batching.least_micro_batches(len(estimate.stage_ipus))
            copies = replicas or meshes // estimate.ipus
            point = Point(
                latency_seconds=estimate.micro_batches_seconds + system.host_call_seconds,
                batch_size=rows * micro_batches * copies,
                ipus=estimate.ipus * survey.mesh_ipus * copies,
            )
            layout = Layout(shards, rows, micro_batches, copies, stages)
            guesses.append(Guess(layout, point, -max(estimate.excess_bytes), is_filled))
        return guesses

    def _confirmed(self, keep: int) -> list[Deployment]:
        """Each report corrects the guesses that came from the same trace."""
        tried: list[Deployment] = []
        errors: dict[tuple[int, int], float] = {}  # true over estimated time, by shards and rows
        waiting = list(self.guesses)

        def rank(guess: Guess) -> tuple[float, ...]:
            error = errors.get(guess.layout[:2], min(errors.values(), default=1))
            return self.goal.rank(guess.point._replace(latency_seconds=error * guess.point.latency_seconds))

        while waiting and len(tried) < _MOST_REPORTS + keep and self.budget.allows("report", is_needed=True):
            ranks = sorted(self.goal.rank(each.point) for each in tried if self.caution.accepts(each.report))
            guess = min(waiting, key=rank)
            is_hopeless = bool(ranks) and rank(guess)[0] and rank(guess) >= ranks[0]
            if is_hopeless or (len(ranks) >= keep and rank(guess) >= ranks[0]):
                break
            waiting.remove(guess)
            tried.append(found := self._report(guess.layout))
            errors[guess.layout[:2]] = found.latency_seconds / guess.point.latency_seconds
            if not self.caution.accepts(found.report):
                alike = (each for each in waiting if each.layout[:2] == guess.layout[:2])
                tighter = {each.layout for each in alike if each.spare_bytes <= guess.spare_bytes}
                waiting = [each for each in waiting if each.layout not in tighter]
        return tried

    def _last_resort(self) -> list[Deployment]:
        """The smallest batch with the planner's own split, and then with streamed weights."""
        rows = self.sizes()[0]
        streams = self.options.system.streaming_bytes > 0 and "offload" not in self.service.options
        counts = self._shard_counts()
        attempts: list[tuple[int, dict[str, Any]]] = [(counts[0], {})]
        attempts += [(shards, {"offload": "auto"}) for shards in counts[-1:] if streams]
        tried = []
        for shards, more in attempts:
            shapes = list(self._counts(rows, shards))
            if not shapes or not self.budget.allows("automatic split", is_needed=True):
                break
            count, replicas = min(shapes, key=lambda shape: (shape[1] or 1, shape[0]))
            tried.append(
                self._report(Layout(shards, rows, count, replicas or 1, self.options.stages), **more)
            )
            if tried[-1].report.fits:
                break
        return tried

    def _report(self, layout: Layout, **more: Any) -> Deployment:
        chosen = {name: getattr(layout, name) for name in ("replicas", "micro_batches", "shards", "stages")}
        options = self.service.pipeline_options({"system": self.options.system, **chosen, **more})
        batch_size = math.prod((layout.rows, layout.micro_batches, layout.replicas))
        with self.budget.spending("report"):
            found = Deployment(
                options, batch_size, self.service.report(options, batch_size), self.service.config
            )
        speed = f"{duration(found.latency_seconds)}, {throughput(found.samples_per_second)}"
        self.budget.say(f"report  {found.layout}: {speed if found.report.fits else 'does not fit'}")
        return found
