"""A `Report` answers "does it fit?" and "how fast is it?" for a plan."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ipujax.hardware import RATES
from ipujax.ops.generic import Generic
from ipujax.plan import Plan
from ipujax.report import advice, document, files, notes, page, text, trust
from ipujax.report.schema import Verdict
from ipujax.timing import KINDS, lock_step_seconds, seconds_by_kind, timeline_seconds

_NUDGE = 1e-4


class Report:
    """A report gives a plan's fit, the memory on each tile, and modeled time. No time here is measured."""

    def __init__(
        self, plan: Plan, config: Mapping[str, Any] | None = None, assumptions: Sequence[str] = ()
    ) -> None:
        self.plan = plan
        self.config = config  #: the settings of the run that it is for, which a comparison lists
        self._assumptions = assumptions

    @property
    def fits(self) -> bool:
        """Whether every tile has enough memory. If not, times are what they would be with enough."""
        return self.plan.fits

    @property
    def verdict(self) -> Verdict:
        """The verdict is `"fits"`, `"does not fit"`, or `"doubtful"` if the margin is within the error."""
        return trust.verdict(self.plan)

    @cached_property
    def peak_bytes(self) -> np.ndarray:
        """The peak of each tile, code and temporaries included, as `[system.ipus, tiles]`."""
        used = self.plan.on_every_ipu(self.plan.memory.peak_bytes)
        return np.pad(used, ((0, self.plan.system.ipus - len(used)), (0, 0)))

    @cached_property
    def step_seconds(self) -> float:
        return float(self.plan.step_seconds())

    @cached_property
    def step_seconds_range(self) -> tuple[float, float]:
        """The range that should hold the time on real IPUs in four cases of five."""
        return trust.seconds_range(self.plan)

    @cached_property
    def seconds(self) -> dict[str, float]:
        """The time of each kind, as means over the IPUs in use, which add up to `step_seconds`."""
        by_ipu = np.einsum(
            "p,pik->ik", self.plan.repeats, seconds_by_kind(self.plan.counts, self.plan.system)
        )
        busy = by_ipu[by_ipu.any(1)].mean(0) if by_ipu.any() else by_ipu[0]
        working = float(lock_step_seconds(self.plan.counts, self.plan.repeats, self.plan.system))
        idle = working - busy.sum()
        busy[KINDS.index("host")] += self.step_seconds - working  # waiting for hosts that cannot keep up
        is_idle = idle > 1e-9 * self.step_seconds
        return dict(zip(KINDS, busy.tolist()), idle=float(idle) if is_idle else 0.0)

    @property
    def flops(self) -> int:
        """The floating-point operations of one call, on all IPUs together."""
        return self.plan.flops

    @property
    def stage_ipus(self) -> tuple[int, ...]:
        """The first IPU of each stage."""
        return tuple(ipu * self.plan.meshing.ipus for ipu in self.plan.stage_ipus)

    @property
    def shards(self) -> int:
        """The IPUs over which each stage's tensors are cut."""
        return self.plan.meshing.shards

    @property
    def samples_per_second(self) -> float | None:
        """The modeled throughput, or None under `jit`, which does not know which axis is the batch."""
        if self.plan.pipeline is None:
            return None
        samples = self.plan.pipeline.rows * self.plan.options.micro_batches * self.plan.replicas
        return samples / self.step_seconds

    @property
    def joules(self) -> float | None:
        """A rough estimate of a step's energy, from the system's published power. It is None without one."""
        watts = self.plan.system.watts_per_ipu
        return None if watts is None else watts * self.plan.ipus * self.step_seconds

    @cached_property
    def latency_seconds(self) -> float:
        """The time of one micro-batch through an empty pipeline or, under `jit`, of the call."""
        if self.plan.pipeline is None:
            return self.step_seconds
        counts = [task.counts.sum(0) for task in self.plan.tasks]
        return float(seconds_by_kind(np.array(counts), self.plan.system).sum())

    @cached_property
    def sensitivity(self) -> dict[str, float]:
        """The share by which the time changes for a share of change in each rate, largest effect first."""
        system, seconds = self.plan.system, self.step_seconds or 1.0
        nudged = {name: system.replace(**{name: getattr(system, name) * (1 + _NUDGE)}) for name in RATES}
        times = {name: timeline_seconds(self.plan.counts, self.plan.repeats, s) for name, s in nudged.items()}
        slopes = {name: (float(time) - self.step_seconds) / seconds / _NUDGE for name, time in times.items()}
        return {
            name: slopes[name] for name in sorted(slopes, key=lambda name: -abs(slopes[name])) if slopes[name]
        }

    @cached_property
    def rough_ops(self) -> tuple[str, ...]:
        """The primitives that were priced by the generic fallback."""
        steps = (step for step, _ in self.plan.walk())
        return tuple(
            sorted({step.name for step in steps if isinstance(step.rule, Generic) and step.rule.rough})
        )

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """The assumptions that were made, and what real IPUs would refuse."""
        return (*self._assumptions, *notes.notes(self.plan))

    @cached_property
    def remedies(self) -> tuple[advice.Remedy, ...]:
        """The changes that would make it fit, or faster. Each has a `reason`, and `options` or `code`."""
        if not self.fits:
            return tuple(advice.memory_remedies(self.plan))
        return tuple(advice.speed_remedies(self.plan, self.seconds))

    def to_dict(self) -> dict[str, Any]:
        """Return the whole report as versioned JSON data."""
        return dict(document.describe(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the data (`.json`), a page that works offline (`.html`) or a trace (`.trace.json`)."""
        files.save(path, document.describe(self))

    def __str__(self) -> str:
        return text.summary(document.describe(self))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return page.framed(document.describe(self))
