"""When to stop, and what to say meanwhile.

Without a time limit the search counts its effort in reports, so that its answer does not depend on the
machine. With one, it starts no step that the steps so far suggest would end too late.
"""

import contextlib
import math
import numbers
import sys
from collections.abc import Iterator
from time import monotonic

from ipujax.transforms.primitive import collector_paused

# Rough costs, in first reports. A cut inside a checkpoint is differentiated anew. An automatic split tries
# several plans.
_EFFORTS = {
    "trace": 1.3,
    "draft": 0.25,
    "draft of a new gradient": 0.7,
    "report": 0.7,
    "automatic split": 3.0,
}
_USUAL_EFFORT = 14.0
_MOST_EFFORT = 40.0
_SMALL_EQUATIONS = 400  # a model with fewer is so quick to plan that it gets more than the usual effort
_CAUTION = 1.25


def require_seconds(name: str, seconds: float | None) -> None:
    if seconds is not None and (isinstance(seconds, bool) or not isinstance(seconds, numbers.Real)):
        raise TypeError(f"{name} must be a number or None, not {seconds!r}")
    if seconds is not None and not seconds > 0:
        raise ValueError(f"{name} must be above 0, not {seconds}")


class Budget:
    def __init__(self, seconds: float | None, progress: bool) -> None:
        require_seconds("budget_seconds", seconds)
        self.seconds = seconds
        self.progress = progress
        self.effort = 0.0
        self.ran_out = False
        self._effort_limit = _USUAL_EFFORT
        self._start = monotonic()
        self._longest: dict[str, float] = {}

    @property
    def elapsed_seconds(self) -> float:
        return monotonic() - self._start

    @property
    def is_cheap(self) -> bool:
        """Whether the model is small, or the user has given time to spend."""
        return self._effort_limit > _USUAL_EFFORT or self.seconds is not None

    def fit_to(self, equations: int) -> None:
        self._effort_limit = min(_USUAL_EFFORT * max(1, _SMALL_EQUATIONS / (equations or 1)), _MOST_EFFORT)

    def allows(self, *steps: str, is_needed: bool = False) -> bool:
        """Whether there is room for all these steps. Only a time limit stops one that `is_needed`."""
        if self.seconds is None:
            return is_needed or self.effort + sum(_EFFORTS[step] for step in steps) <= self._effort_limit
        allowed = self.elapsed_seconds + _CAUTION * sum(map(self._expected_seconds, steps)) < self.seconds
        self.ran_out |= not allowed
        return allowed

    @contextlib.contextmanager
    def spending(self, step: str) -> Iterator[None]:
        start = monotonic()
        try:
            with collector_paused():
                yield
        finally:
            self.effort += _EFFORTS[step]
            self._longest[step] = max(self._longest.get(step, 0), monotonic() - start)

    def say(self, message: str) -> None:
        if self.progress:
            limit = "" if self.seconds is None or math.isinf(self.seconds) else f" of {self.seconds:g}"
            print(f"[{self.elapsed_seconds:5.1f}{limit} s] {message}", file=sys.stderr, flush=True)

    def _expected_seconds(self, step: str) -> float:
        scaled = (seconds * _EFFORTS[step] / _EFFORTS[kind] for kind, seconds in self._longest.items())
        return self._longest.get(step) or max(scaled, default=0)
