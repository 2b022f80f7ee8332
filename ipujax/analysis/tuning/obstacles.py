"""Why nothing fits."""

from collections.abc import Mapping
from typing import Any

from ipujax.analysis.tuning.results import Configuration
from ipujax.report.advice import room_advice
from ipujax.report.errors import shortfall

_TRIED = (
    "micro_batches",
    "recompute=",
    "schedule=",
    "offload=",
    "memory_proportion",
)  # in the planner's advice


def obstacle(closest: Configuration, fixed: Mapping[str, Any], is_marked: bool, smallest: bool) -> str:
    """From the report on the most frugal configuration."""
    plan = closest.report.plan
    lines = [f"Nothing fits on {plan.system.name}, not even micro-batch {closest.micro_batch_size} with"]
    lines += [f"  {closest.flags}", shortfall(plan)]
    remedies = [f"let the tuner choose {', '.join(fixed)}"] * bool(fixed)
    remedies += ["remove the function's markers, so that the tuner can choose the split"] * is_marked
    has_spare_ipus = closest.ipus <= plan.system.ipus // 2 and not is_marked and "stages" not in fixed
    useless = _TRIED + ("split the model",) * has_spare_ipus
    remedies += [advice for advice in room_advice(plan) if not any(word in advice for word in useless)]
    if not has_spare_ipus and not smallest:
        remedies += ["smallest=True, or --smallest, looks for the smallest system that fits"]
    return "\n".join([*lines, "What would help:", *(f"  - {remedy}" for remedy in remedies)])
