"""When a search stops, and what it says meanwhile.

Without a time limit it counts its effort, so that its answer does not depend on the machine. With one, it
starts no step that the steps so far suggest would end too late.
"""

import contextlib
import enum
import math
import numbers
import sys
from collections.abc import Iterator
from time import monotonic

_USUAL_EFFORT = 14.0  # of one strategy
_MOST_EFFORT = 30.0
_FEW_EQUATIONS = 400  # a model with fewer is so quick to plan that it gets more than the usual effort
_TIME_ALLOWANCE = 1.25  # how many times as long as its like a step may take


class SearchStep(enum.Enum):
    """A kind of step, whose value is its rough cost in first reports."""

    TRACE = 1.3
    REPORT = 0.8
    AUTOMATIC_SPLIT = 2.0  # a report for which the planner searches the cuts itself


def require_seconds(name: str, seconds: float | None) -> None:
    if seconds is not None and (isinstance(seconds, bool) or not isinstance(seconds, numbers.Real)):
        raise TypeError(f"{name} must be a number or None, not {seconds!r}")
    if seconds is not None and not seconds > 0:
        raise ValueError(f"{name} must be above 0, not {seconds}")


class SearchBudget:
    def __init__(self, seconds: float | None, progress: bool) -> None:
        require_seconds("budget_seconds", seconds)
        self.seconds = seconds
        self.progress = progress
        self.effort = 0.0  # of the strategy that is running
        self.ran_out = False  # of time
        self._most_effort = _USUAL_EFFORT
        self._start = monotonic()
        self._longest: dict[SearchStep, float] = {}

    @property
    def elapsed_seconds(self) -> float:
        return monotonic() - self._start

    @property
    def is_ample(self) -> bool:
        """Whether the model is small, or the user has given time to spend."""
        return self._most_effort > _USUAL_EFFORT or self.seconds is not None

    def scale_to(self, equations: int) -> None:
        self._most_effort = min(_USUAL_EFFORT * max(1, _FEW_EQUATIONS / (equations or 1)), _MOST_EFFORT)

    def allows(self, *steps: SearchStep) -> bool:
        """Say whether all these steps fit in the time that is left, or without a limit in the effort."""
        if self.seconds is None:
            return self.effort + sum(step.value for step in steps) <= self._most_effort
        return self.has_time_for(*steps)

    def has_time_for(self, *steps: SearchStep) -> bool:
        end = self.elapsed_seconds + _TIME_ALLOWANCE * sum(map(self._expected_seconds, steps))
        has_time = end < (self.seconds or math.inf)
        self.ran_out |= not has_time
        return has_time

    @contextlib.contextmanager
    def spending(self, step: SearchStep) -> Iterator[None]:
        start = monotonic()
        yield
        self.effort += step.value
        self._longest[step] = max(self._longest.get(step, 0), monotonic() - start)

    def say(self, message: str) -> None:
        if self.progress:
            limit = "" if self.seconds is None or math.isinf(self.seconds) else f" of {self.seconds:g}"
            print(f"[{self.elapsed_seconds:5.1f}{limit} s] {message}", file=sys.stderr, flush=True)

    def _expected_seconds(self, step: SearchStep) -> float:
        scaled = (seconds * step.value / kind.value for kind, seconds in self._longest.items())
        return self._longest.get(step) or max(scaled, default=0)
