"""Find why the IPUs of a pipeline wait for each other."""

from typing import NamedTuple

from ipujax.plan import Plan
from ipujax.timing import seconds_by_kind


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
