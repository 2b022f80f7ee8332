"""What the tuner returns for inference: deployments, each with its real report, and how they read."""

import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ipujax.analysis.tuning import files
from ipujax.analysis.tuning.outcome import Outcome, fit_in_words
from ipujax.analysis.tuning.serving.service import Goal, Point
from ipujax.hardware import System
from ipujax.report import Report, settings
from ipujax.report.units import counted, duration, throughput
from ipujax.train import RunConfig

FORMAT = "ipujax-inference-tuning"
VERSION = 1
_CHOSEN = "system", "replicas", "micro_batches", "shards", "stages", "schedule", "offload"
_HEADINGS = {"throughput": "Most throughput", "latency": "Least latency", "ipus": "Fewest IPUs"}


@dataclass(frozen=True, eq=False, repr=False)
class Deployment:
    """`ipujax.pipeline(fn, **options)` gives `report` again, on a batch of `batch_size` rows."""

    options: dict[str, Any]
    batch_size: int
    report: Report
    _config: RunConfig | None = None  # that was tuned

    @property
    def latency_seconds(self) -> float:
        """Modeled, of one call. For a decoder that is the time of each token."""
        return self.report.step_seconds

    @property
    def samples_per_second(self) -> float:
        return self.point.samples_per_second

    @property
    def ipus(self) -> int:
        """In use, over all replicas."""
        return self.report.plan.ipus

    @property
    def idle_share(self) -> float:
        return self.report.seconds["idle"] / self.latency_seconds

    @property
    def point(self) -> Point:
        return Point(self.latency_seconds, self.batch_size, self.ipus)

    @property
    def layout(self) -> str:
        micro_batches, replicas = self.options["micro_batches"], self.options["replicas"]
        return (
            f"micro-batch {self.batch_size // micro_batches // replicas} x "
            f"{counted(micro_batches, 'micro-batch', 'es')} x "
            f"{counted(replicas, 'replica')} of {counted(len(self.report.stage_ipus), 'stage')}"
            + f" x {self.report.shards} shards" * (self.report.shards > 1)
            + ", streaming weights" * bool(self.report.plan.streamed)
        )

    @property
    def flags(self) -> str:
        """The choices as flags of `ipujax predict` and `ipujax generate`."""
        return shlex.join(settings.flags(self._choices()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write YAML: the whole configuration if one was tuned, or else the options for `load_options`."""
        config = self._config and self._config.replace(**self._choices())
        text = config.to_yaml() if config else files.options_yaml(self.options, self.batch_size, "pipeline")
        Path(path).write_text(text, encoding="utf-8")

    def to_dict(self) -> dict[str, Any]:
        names = "batch_size", "ipus", "latency_seconds", "samples_per_second", "idle_share", "flags"
        values = {name: getattr(self, name) for name in names}
        return {"options": settings.plain(self.options), **values, "verdict": self.report.verdict}

    def __repr__(self) -> str:
        return f"<Deployment with a modeled latency of {duration(self.latency_seconds)}: {self.layout}>"

    def _choices(self) -> dict[str, Any]:
        chosen = {name: self.options[name] for name in _CHOSEN if name in self.options}
        return {"batch_size": self.batch_size, **settings.plain(chosen)}


@dataclass(frozen=True, eq=False, repr=False)
class InferenceTuning(Outcome[Deployment]):
    """The best deployments found, the best first. If there is none, `obstacle` says why."""

    system: System
    goal: Goal
    configurations: tuple[Deployment, ...]
    obstacle: str | None
    frontier: tuple[Point, ...]  # estimates that no other beats in both latency and throughput
    notes: tuple[str, ...]
    search_seconds: float

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Write latency against throughput, as a page that works offline."""
        from plotly import graph_objects  # slow to import

        require_page(path)
        figure = graph_objects.Figure()
        reported = [each.point for each in self.configurations]
        for name, points, mode in (
            ("estimates", self.frontier, "lines+markers"),
            ("reports", reported, "markers"),
        ):
            figure.add_scatter(
                name=name,
                x=[point.samples_per_second for point in points],
                y=[1e3 * point.latency_seconds for point in points],
                text=[f"a batch of {point.batch_size:,} on {counted(point.ipus, 'IPU')}" for point in points],
                mode=mode,
                marker_size=12 if points is reported else 5,
            )
        figure.update_xaxes(title="modeled samples/s", type="log")
        figure.update_yaxes(title="modeled latency, ms", type="log")
        figure.update_layout(title="Latency against throughput", template="plotly_white")
        figure.write_html(path)

    def to_dict(self) -> dict[str, Any]:
        """Versioned JSON data."""
        return self._data(
            FORMAT,
            VERSION,
            goal=self.goal.name,
            latency_limit_seconds=self.goal.most_seconds if self._has_limit else None,
            frontier=[point._asdict() for point in self.frontier],
        )

    def _ranking(self) -> list[str]:
        within = f" within {duration(self.goal.most_seconds)}" if self._has_limit else ""
        lines = [f"{_HEADINGS[self.goal.name]} on {self.system.name}{within} (modeled):"]
        for rank, found in enumerate(self.configurations, 1):
            lines += [
                f"{rank:>2}. {duration(found.latency_seconds)} a call, "
                f"{throughput(found.samples_per_second)} on {counted(found.ipus, 'IPU')}, "
                f"idle {found.idle_share:.0%} of the time; {fit_in_words(found.report)}",
                f"    {found.layout}",
                f"    {found.flags}",
            ]
        return lines

    @property
    def _has_limit(self) -> bool:
        return self.goal.most_seconds < float("inf")


def frontier_of(points: Iterable[Point]) -> tuple[Point, ...]:
    kept: list[Point] = []
    for point in sorted(points):
        if not kept or point.samples_per_second > kept[-1].samples_per_second:
            kept.append(point)
    return tuple(kept)


def require_page(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() != ".html":
        raise ValueError(f"the plot is a page, so {path} must end in .html")
