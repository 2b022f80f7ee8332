"""Counts of work, and the one place that turns them into time."""

from ipujax.timing.price import (
    KINDS,
    compute_cycles,
    lock_step_seconds,
    on_chip_cycles,
    seconds_by_kind,
    timeline_seconds,
)
from ipujax.timing.work import Count, Work, ceil_div

__all__ = [
    "KINDS",
    "Count",
    "Work",
    "ceil_div",
    "compute_cycles",
    "lock_step_seconds",
    "on_chip_cycles",
    "seconds_by_kind",
    "timeline_seconds",
]
