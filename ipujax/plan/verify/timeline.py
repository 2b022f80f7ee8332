"""Check that a plan's timeline holds all the work of its supersteps, as often as they run."""

import collections

import numpy as np

from ipujax.plan.plan import Plan
from ipujax.plan.sections import Role
from ipujax.plan.tiles.verify import InvalidPlan
from ipujax.timing import Work

_FIRST_OFF_CHIP = Work._fields.index("link_bytes")  # from here on, waiting and overlap change the counts


def verify_timeline(plan: Plan) -> None:
    """Check that the intervals add up to the supersteps' work, and cover every tick."""
    needed = np.zeros((plan.memory.ipus, len(Work._fields)))
    for spec, program, *_ in plan.sections:
        is_task = spec.role is Role.TASK
        works = collections.defaultdict[tuple[tuple[int, ...], int], list[Work]](list)
        for step, trips in program.walk():
            works[(spec.ipu,) if is_task else step.placement, trips].append(step.work)
        for (ipus, trips), some in works.items():
            runs = float(trips) * (plan.options.micro_batches if is_task else 1)
            needed[list(ipus)] += runs * np.array(list(map(sum, zip(*some))), float)

    counted = np.einsum("p,pif->if", plan.repeats, plan.counts)
    is_wrong = (needed > 0) & ~(counted > 0)
    on_chip = np.s_[:, :_FIRST_OFF_CHIP]
    is_wrong[on_chip] = ~np.isclose(counted[on_chip], needed[on_chip], rtol=1e-9, atol=0)
    for ipu, field in np.argwhere(is_wrong):
        raise InvalidPlan(
            f"the timeline gives IPU {ipu} {counted[ipu, field]:g} {Work._fields[field]}, "
            f"but its supersteps have {needed[ipu, field]:g}"
        )
    if plan.pipeline and plan.repeats.sum() < plan.pipeline.timetable.ticks:
        raise InvalidPlan(f"the timeline has fewer intervals than the {plan.pipeline.timetable.ticks} ticks")
