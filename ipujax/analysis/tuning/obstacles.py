"""Why nothing fits."""

from collections.abc import Mapping
from typing import Any

from ipujax.analysis.tuning.results import Configuration
from ipujax.report.advice import Remedy, room_remedies, worded
from ipujax.report.errors import shortfall, what_would_help


def obstacle(
    closest: Configuration, fixed: Mapping[str, Any], is_marked: bool, smallest: bool, sure: Remedy | None
) -> str:
    """Say why even the `closest` configuration does not fit. A `sure` remedy replaces all the others."""
    plan = closest.report.plan
    remedies = [Remedy(f"let the tuner choose {', '.join(fixed)}")] * bool(fixed)
    if is_marked:
        remedies.append(Remedy("the tuner can then choose the split", code="remove the function's markers"))
    # On this system, the search has tried every option that it was free to.
    remedies += (each for each in room_remedies(plan) if not each.options or "system" in each.options)
    if not smallest:
        remedies.append(Remedy("looks for the smallest system that fits", {"smallest": True}))
    return (
        f"Nothing fits on {plan.system.name}, not even micro-batch {closest.micro_batch_size} with\n"
        f"  {closest.flags}\n{shortfall(plan)}{what_would_help(worded([sure] if sure else remedies))}"
    )
