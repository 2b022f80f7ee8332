"""What the tuner returns, for training and for serving alike: configurations, each with its real report."""

import math
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ipujax.analysis.tuning import files, poptorch
from ipujax.analysis.tuning.problem import FASTEST_UPDATE, Goal, Point
from ipujax.analysis.tuning.space import SEARCHED
from ipujax.hardware import System
from ipujax.models import family_of
from ipujax.plan.ports import OPTIMIZER_STATE
from ipujax.report import Report, settings
from ipujax.report.units import counted, duration, per_second, throughput
from ipujax.train import RunConfig

VERSION = 1  # of the JSON
_FIGURES = (
    "batch_size", "micro_batch_size", "ipus", "latency_seconds", "samples_per_second",
    "ipu_seconds_per_sample", "idle_share", "flags",
)  # fmt: skip


def searched_model_keys(config: RunConfig | None) -> dict[str, Any]:
    """Return the values of those keys of a run's model that the tuner tries both ways."""
    return {key: getattr(config, key) for key in family_of(config).searched_keys} if config else {}


@dataclass(frozen=True, eq=False, repr=False)
class Configuration:
    """One way to run a model. `train_step` or `pipeline` gives `report` again with these `options`."""

    options: dict[str, Any]
    report: Report
    run_config: RunConfig | None = None  # the whole run, if a run configuration was tuned
    precision: str = "float32"  # to which a user's function was converted

    @property
    def is_training(self) -> bool:
        return self.report.plan.update is not None

    @property
    def micro_batch_size(self) -> int:
        assert self.report.plan.pipeline is not None
        return self.report.plan.pipeline.rows

    @property
    def batch_size(self) -> int:
        return self.micro_batch_size * self.options["micro_batches"] * self.options["replicas"]

    @property
    def ipus(self) -> int:
        """The number of IPUs in use, over all replicas."""
        return self.report.plan.ipus

    @property
    def latency_seconds(self) -> float:
        """The modeled time of one call. For a decoder, that is the time of each token."""
        return self.report.step_seconds

    @property
    def point(self) -> Point:
        return Point(self.latency_seconds, self.batch_size, self.ipus)

    @property
    def samples_per_second(self) -> float:
        """The modeled throughput."""
        return self.point.samples_per_second

    @property
    def ipu_seconds_per_sample(self) -> float:
        """The modeled cost of a sample, on the IPUs in use."""
        return self.ipus / self.samples_per_second

    @property
    def idle_share(self) -> float:
        return self.report.seconds["idle"] / self.latency_seconds

    @property
    def layout(self) -> str:
        """The batch and the IPUs, in words."""
        plan = self.report.plan
        count = counted(plan.options.micro_batches, "micro-batch", "es")
        replicas = f"{counted(plan.replicas, 'replica')} of {counted(self.ipus // plan.replicas, 'IPU')}"
        text = f"micro-batch {self.micro_batch_size} x {count} x {replicas}"
        if self.report.shards > 1:
            text += f", {self.report.shards} shards to a stage"
        if plan.streamed - {OPTIMIZER_STATE}:
            text += ", streaming weights"
        return text

    @property
    def flags(self) -> str:
        """The choices as flags of `estimate` and `train`, or for serving of `predict` and `generate`."""
        names = "system", *SEARCHED, *(["memory_margin"] if self.options.get("memory_margin") else [])
        values = {name: self.options[name] for name in names if name in self.options}
        more = searched_model_keys(self.run_config) if self.is_training else {"batch_size": self.batch_size}
        converted = {} if self.precision == "float32" else {"precision": self.precision}
        return shlex.join(settings.flags(values | more | converted))

    @property
    def poptorch(self) -> str:
        """The nearest settings for training on real IPUs, as Python source."""
        if not self.is_training:
            raise ValueError("the PopTorch settings are written for training, not for inference")
        return poptorch.settings(self.report.plan, self.options, self.run_config)

    def to_yaml(self) -> str:
        if self.run_config:
            return self.run_config.to_yaml()
        transform = "train_step" if self.is_training else "pipeline"
        return files.options_yaml(self.options, self.batch_size, self.precision, transform)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write YAML: the whole run if one was tuned, or else the options for `load_options`."""
        Path(path).write_text(self.to_yaml(), encoding="utf-8")

    def to_dict(self) -> dict[str, Any]:
        return {
            "options": settings.plain(self.options),
            "run_config": self.run_config and self.run_config.to_dict(),
            **{name: getattr(self, name) for name in _FIGURES},
            "verdict": self.report.verdict,
            "step_seconds": self.report.step_seconds,
            "step_seconds_range": list(self.report.step_seconds_range),
            "fullest_tile_bytes": int(self.report.peak_bytes.max()),
            "poptorch": self.poptorch if self.is_training else None,
        }

    def __str__(self) -> str:
        report = self.report
        call = "" if self.is_training else f"{duration(self.latency_seconds)} a call, "
        fastest, slowest = (self.batch_size / seconds for seconds in report.step_seconds_range)
        fit = "fits" if report.verdict == "fits" else "DOUBTFUL: it may not fit"
        return (
            f"{call}{throughput(self.samples_per_second)} on {counted(self.ipus, 'IPU')}, "
            f"{self.ipu_seconds_per_sample:.3g} IPU-seconds a sample, "
            f"fullest tile {report.peak_bytes.max() / report.plan.system.tile_bytes:.0%}\n"
            f"    on real IPUs likely {per_second(slowest)} to {throughput(fastest)}; "
            f"idle {self.idle_share:.0%} of the time; {fit}\n    {self.layout}\n    {self.flags}"
        )

    def __repr__(self) -> str:
        return f"<Configuration of {per_second(self.samples_per_second)} modeled samples/s: {self.flags}>"


@dataclass(frozen=True, eq=False, repr=False)
class Tuning:
    """The best configurations found, the best first. If there is none, `obstacle` says why."""

    system: System
    batch_size: int | None  # None if it was searched too
    configurations: tuple[Configuration, ...]
    obstacle: str | None
    notes: tuple[str, ...]
    search_seconds: float  # measured, by the wall clock
    goal: Goal = FASTEST_UPDATE
    frontier: tuple[Point, ...] = ()  # the estimates that no other beats in both latency and throughput

    @property
    def best(self) -> Configuration:
        if not self.configurations:
            raise ValueError(self.obstacle)
        return self.configurations[0]

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Write latency against throughput, as a page that works offline."""
        from plotly import graph_objects  # slow to import

        require_page(path)
        figure = graph_objects.Figure()
        reported = [each.point for each in self.configurations]
        for name, points, mode, size in (
            ("estimates", self.frontier, "lines+markers", 5),
            ("reports", reported, "markers", 12),
        ):
            figure.add_scatter(
                name=name,
                x=[point.samples_per_second for point in points],
                y=[1e3 * point.latency_seconds for point in points],
                text=[f"a batch of {point.batch_size:,} on {counted(point.ipus, 'IPU')}" for point in points],
                mode=mode,
                marker_size=size,
            )
        figure.update_xaxes(title="modeled samples/s", type="log")
        figure.update_yaxes(title="modeled latency, ms", type="log")
        figure.update_layout(title="Latency against throughput", template="plotly_white")
        figure.write_html(path)

    def to_dict(self) -> dict[str, Any]:
        """Return versioned JSON data."""
        return {
            "format": "ipujax-tuning" if self.goal is FASTEST_UPDATE else "ipujax-inference-tuning",
            "version": VERSION,
            "times": "modeled",
            "system": settings.plain_system(self.system),
            "batch_size": self.batch_size,
            "goal": self.goal.name,
            "latency_limit_seconds": None if math.isinf(self.goal.most_seconds) else self.goal.most_seconds,
            "frontier": [point._asdict() for point in self.frontier],
            "configurations": [found.to_dict() for found in self.configurations],
            "obstacle": self.obstacle,
            "notes": list(self.notes),
            "search_seconds": self.search_seconds,
        }

    def __repr__(self) -> str:
        heading = f"{self.goal.heading} on {self.system.name}"
        if self.batch_size:
            heading += f" for a batch of {self.batch_size:,}"
        if not math.isinf(self.goal.most_seconds):
            heading += f" within {duration(self.goal.most_seconds)}"
        ranking = (f"{rank:>2}. {found}" for rank, found in enumerate(self.configurations, 1))
        notes = (f"Note: {note}" for note in self.notes)
        return "\n".join([self.obstacle or f"{heading} (modeled):", *ranking, *notes])


def require_page(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() != ".html":
        raise ValueError(f"the plot is a page, so {path} must end in .html")
