"""Find why IPUs wait, for each other or for the host."""

from typing import NamedTuple

import numpy as np

from ipujax.plan import Plan
from ipujax.report.schema import HostSeconds
from ipujax.timing import Work, lock_step_seconds, seconds_by_kind


class Idling(NamedTuple):
    """A pipeline idles while it fills and drains, and because its stages differ."""

    bubble_seconds: float  # that filling and draining add to the work of the busiest IPU
    imbalance_seconds: float  # by which that work exceeds the mean


def of(plan: Plan) -> Idling:
    """Work out the bubble and the imbalance of a pipeline's plan."""
    other_sections = len(plan.sections) - len(plan.tasks)
    ticks = plan.counts[: len(plan.counts) - other_sections]
    seconds = seconds_by_kind(ticks, plan.system).sum(-1)
    repeats = plan.repeats[: len(ticks)]
    by_ipu = (repeats @ seconds)[list(set(plan.stage_ipus))]
    bubble = float(repeats @ seconds.max(1) - by_ipu.max())
    return Idling(max(bubble, 0.0), float(by_ipu.max() - by_ipu.mean()))


def host_seconds(plan: Plan) -> HostSeconds:
    """Part the time that an IPU in use spends on the host, on average, by its cause."""
    by_ipu = np.einsum("p,pif->if", plan.repeats, plan.counts)
    is_in_use = seconds_by_kind(by_ipu, plan.system).any(1)
    mean = Work._make(by_ipu[is_in_use].sum(0) / max(1, is_in_use.sum()))
    calls = Work(host_calls=mean.host_calls, host_round_trips=mean.host_round_trips)
    works = np.array([calls, Work(host_bytes=mean.host_bytes)], float)
    call, copies = seconds_by_kind(works, plan.system).sum(-1).tolist()
    waiting = plan.step_seconds() - lock_step_seconds(plan.counts, plan.repeats, plan.system)
    return HostSeconds(call=call, copies=copies, waiting=max(0.0, float(waiting)))
