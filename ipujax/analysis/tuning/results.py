"""What the tuner returns: configurations, each with its real report, and how they read."""

import dataclasses
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ipujax.analysis.tuning import files, poptorch
from ipujax.analysis.tuning.budget import Budget
from ipujax.analysis.tuning.caution import Caution
from ipujax.analysis.tuning.outcome import Outcome, fit_in_words
from ipujax.analysis.tuning.problem import Problem
from ipujax.analysis.tuning.space import Recipe
from ipujax.hardware import System
from ipujax.models import family_of
from ipujax.options import Options
from ipujax.report import Report, settings
from ipujax.report.units import counted, per_second, throughput
from ipujax.train import RunConfig

FORMAT = "ipujax-tuning"
VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class Configuration:
    """One way to run the update. `ipujax.train_step(loss_fn, optimizer, **options)` gives `report` again."""

    options: dict[str, Any]
    report: Report
    run_config: RunConfig | None = None  # the whole run, if a run configuration was tuned

    @classmethod
    def of(cls, problem: Problem, options: Mapping[str, Any]) -> Self:
        config = problem.config and problem.config.replace(**settings.plain(options))
        return cls({**problem.options, **options}, problem.report(options), config)

    @property
    def micro_batch_size(self) -> int:
        assert self.report.plan.pipeline is not None
        return self.report.plan.pipeline.rows

    @property
    def ipus(self) -> int:
        """In use, over all replicas."""
        return self.report.plan.ipus

    @property
    def family(self) -> tuple[int, int, int]:
        """Only the best of a family is kept, so that the runners-up differ in something that matters."""
        return self.micro_batch_size, self.report.plan.replicas, self.report.shards

    @property
    def samples_per_second(self) -> float:
        """Modeled."""
        return self.report.samples_per_second or 0.0

    @property
    def ipu_seconds_per_sample(self) -> float:
        """The modeled cost of a sample, on the IPUs in use."""
        return self.ipus / self.samples_per_second

    @property
    def poptorch(self) -> str:
        """The nearest settings for real IPUs, as Python source."""
        return poptorch.settings(self.report.plan, self.options, self.run_config)

    @property
    def flags(self) -> str:
        """The choices as flags of `ipujax estimate` and `ipujax train`."""
        values = {key: self.options[key] for key in files.CHOSEN}
        if self.run_config and "recompute_layers" in family_of(self.run_config).searched_keys:
            values["recompute_layers"] = self.run_config.recompute_layers
        return shlex.join(settings.flags(values))

    def to_yaml(self) -> str:
        if self.run_config:
            return self.run_config.to_yaml()
        batch_size = self.micro_batch_size * self.options["micro_batches"] * self.options["replicas"]
        return files.options_yaml(self.options, batch_size)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write YAML: the whole run for `ipujax train`, or else the options for `load_options`."""
        Path(path).write_text(self.to_yaml(), encoding="utf-8")

    def to_dict(self) -> dict[str, Any]:
        return {
            "options": settings.plain(self.options),
            "run_config": self.run_config and self.run_config.to_dict(),
            "micro_batch_size": self.micro_batch_size,
            "ipus": self.ipus,
            "verdict": self.report.verdict,
            "step_seconds": self.report.step_seconds,
            "step_seconds_range": list(self.report.step_seconds_range),
            "samples_per_second": self.samples_per_second,
            "ipu_seconds_per_sample": self.ipu_seconds_per_sample,
            "fullest_tile_bytes": int(self.report.peak_bytes.max()),
            "poptorch": self.poptorch,
        }

    def __repr__(self) -> str:
        return f"<Configuration of {per_second(self.samples_per_second)} modeled samples/s: {self.flags}>"


@dataclass(frozen=True, eq=False, repr=False)
class Tuning(Outcome[Configuration]):
    """The fastest configurations found that fit, fastest first. If there is none, `obstacle` says why."""

    system: System
    batch_size: int
    configurations: tuple[Configuration, ...]
    obstacle: str | None
    notes: tuple[str, ...]
    search_seconds: float

    def to_dict(self) -> dict[str, Any]:
        """Versioned JSON data."""
        return self._data(FORMAT, VERSION, batch_size=self.batch_size)

    def _ranking(self) -> list[str]:
        lines = [f"Fastest on {self.system.name} for a batch of {self.batch_size:,} (modeled):"]
        for rank, found in enumerate(self.configurations, 1):
            options = found.options
            replicas = options["replicas"]
            full = found.report.peak_bytes.max() / self.system.tile_bytes
            slowest, fastest = (
                self.batch_size / seconds for seconds in found.report.step_seconds_range[::-1]
            )
            lines += [
                f"{rank:>2}. {throughput(found.samples_per_second)} on {counted(found.ipus, 'IPU')}, "
                f"{found.ipu_seconds_per_sample:.3g} IPU-seconds a sample, fullest tile {full:.0%}",
                f"    on real IPUs likely {per_second(slowest)} to {throughput(fastest)}; "
                + fit_in_words(found.report),
                f"    micro-batch {found.micro_batch_size} x {options['micro_batches']} "
                f"micro-batch{'es' * (options['micro_batches'] > 1)} x "
                f"{counted(replicas, 'replica')} of {counted(found.ipus // replicas, 'IPU')}",
                f"    {found.flags}",
            ]
        return lines


def reported(recipe: Recipe, options: Options, budget: Budget, caution: Caution, step: str) -> Configuration:
    """Make a real report, as this `step` of a search. The planner tightens memory only until a plan fits."""
    found = _reported(recipe, options, budget, step)
    while options.memory_proportion is None and (proportion := caution.tighter(found.report)):
        if not budget.allows(step, is_needed=True):
            break
        found = _reported(recipe, dataclasses.replace(options, memory_proportion=proportion), budget, step)
    return found


def _reported(recipe: Recipe, options: Options, budget: Budget, step: str) -> Configuration:
    chosen = {name: getattr(options, name) for name in ("stages", "memory_proportion", "shards")}
    with budget.spending(step):
        found = Configuration.of(recipe.problem, {"system": options.system, **recipe.options(), **chosen})
    layout = describe(recipe, options.shards, found.report.plan.memory.ipus)
    rate = f"{throughput(found.samples_per_second)}, " * found.report.fits
    budget.say(f"report  {layout}: {rate}{found.report.verdict}")
    return found


def describe(recipe: Recipe, shards: int, ipus: int | None = None) -> str:
    """A recipe in a line of progress. Without `ipus`, only what a trace depends on."""
    batching = recipe.batching
    config = recipe.problem.config
    words = [f"micro-batch {recipe.rows}"] + ["recompute layers"] * bool(config and config.recompute_layers)
    words += [f"{shards} shards"] * (shards > 1)
    if ipus:
        words += [f"{batching.replicas} x {counted(ipus * shards, 'IPU')}"]
        words += [batching.schedule] * (ipus > 1 or batching.schedule == "phased")
        words += ["recompute"] * batching.recompute + [f"offload {recipe.offload}"] * bool(recipe.offload)
    return ", ".join(words)
