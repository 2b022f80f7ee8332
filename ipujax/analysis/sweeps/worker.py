"""Turn points into rows, in whichever process or thread is given them."""

import dataclasses
import os
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ipujax.analysis.sweeps.grid import FIELD_PREFIX, Point
from ipujax.analysis.sweeps.results import Outcome, Row, row_of
from ipujax.train.config import RunConfig
from ipujax.train.targets import Target, open_target
from ipujax.transforms.trace_cache import TraceCache, shared_traces

_latest = threading.local()  # holds the `Estimator` of the sweep that this worker last served


@dataclasses.dataclass(frozen=True)
class Request:
    """This is what all the points of a sweep have in common. It names the target, so it can be pickled."""

    target: RunConfig | str | os.PathLike[str]
    sizes: Mapping[str, int] | None
    inference: bool
    changes: Mapping[str, Any]
    token: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)  # files may change between two sweeps


class Estimator:
    """An estimator opens the target once, and keeps its traces from one point to the next."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.target = open_target(request.target, request.sizes)
        self._traces = TraceCache()

    def rows(self, points: Sequence[Point]) -> Iterator[Row]:
        """Estimate each point in turn. One that fails gives a row with its cause."""
        for point in points:
            try:
                outcome = self._estimate(point)
            except (Exception, SystemExit) as error:  # a user's code may raise anything
                outcome = Outcome.failed(error)
            yield row_of(point, outcome)

    def _estimate(self, point: Point) -> Outcome:
        target = _moved(self.target, {**self.request.changes, **point})
        target.refuse_unused_flags()
        with shared_traces(self._traces):
            return Outcome.reported(target.report(self.request.inference))


def estimate_batch(request: Request, points: Sequence[Point]) -> list[Row]:
    """Return the rows of some points. This is the function that an executor is given."""
    if not hasattr(_latest, "estimator") or _latest.estimator.request.token != request.token:
        _latest.estimator = Estimator(request)
    return list(_latest.estimator.rows(points))


def _moved(target: Target, point: Point) -> Target:
    """Return the target with a point's keys changed, and then the fields of its system."""
    changes = {key: value for key, value in point.items() if not key.startswith(FIELD_PREFIX)}
    fields = {key.removeprefix(FIELD_PREFIX): value for key, value in point.items() if key not in changes}
    if fields:
        system = target.config.replace(**changes).system
        changes["system"] = (system if isinstance(system, dict) else {"base": system}) | fields
    return target.replace(**changes)
