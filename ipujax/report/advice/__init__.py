"""Advice says what to try next. Each remedy is data, and is offered only if the plan can take it.

remedy     one change, and its wording for whoever asks
memory     for a plan that overflows; `oversized` if one tensor is to blame
speed      for a plan that fits
"""

from ipujax.report.advice.memory import memory_remedies
from ipujax.report.advice.remedy import Remedy, worded
from ipujax.report.advice.speed import speed_remedies

__all__ = ["Remedy", "memory_remedies", "speed_remedies", "worded"]
