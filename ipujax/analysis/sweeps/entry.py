"""`sweep` deals a grid's points out to workers, and gathers their rows."""

import contextlib
import math
import os
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, as_completed
from typing import Any

from tqdm import tqdm

from ipujax.analysis.sweeps.grid import Point, identity, points_of
from ipujax.analysis.sweeps.pool import process_pool, usable_cores
from ipujax.analysis.sweeps.results import Outcome, Row, Sweep, row_of
from ipujax.analysis.sweeps.worker import Estimator, Request, estimate_batch
from ipujax.options import positive_count
from ipujax.train.config import RunConfig

_MOST_BATCH_POINTS = 4  # more would share a trace for longer, but Ctrl-C loses the batches under way


def sweep(
    target: RunConfig | str | os.PathLike[str],
    over: Mapping[str, Iterable[Any]],
    executor: Executor | None = None,
    *,
    inference: bool = False,
    sizes: Mapping[str, int] | None = None,
    workers: int | None = None,
    progress: bool = True,
    **changes: Any,
) -> Sweep:
    """Estimate `target` at every combination of some values, with the last key changing fastest.

    A point that fails is a row with its cause. Ctrl-C returns the rows so far, with a warning.

    Args:
        target: whatever `ipujax.train.estimate` takes, as are `inference`, `sizes` and `changes`.
        over: the values of each key, which is one of a configuration, or `system.FIELD`.
        executor: where the points are estimated. By default that is in a process for each core.
        workers: the number of such processes, or of the executor's. With 1 and no executor, none is started.
        progress: show a bar on standard error.
    """
    points = points_of(over)
    if fixed := [key for key in over if key in changes]:
        raise ValueError(f"{fixed[0]} is both swept over and given one value; leave one of them out")
    workers = usable_cores() if workers is None else positive_count("workers", workers)
    estimator = Estimator(Request(target, sizes, inference, changes))
    estimator.target.replace(**changes)  # refuses now what would fail at every point

    done: dict[str, Row] = {}
    bar = tqdm(desc="sweeping", total=len(points), leave=False, mininterval=0, disable=not progress)
    try:
        with bar, contextlib.closing(_rows(estimator, points, executor, workers)) as rows:
            for row in rows:
                done[identity({key: row[key] for key in over})] = row
                bar.update()
    except KeyboardInterrupt:
        warnings.warn(f"the sweep was interrupted after {len(done)} of {len(points)} points", stacklevel=2)
    in_order = [done[name] for name in map(identity, points) if name in done]
    return Sweep(estimator.target.name, list(over), in_order, missing=len(points) - len(in_order))


def _rows(
    estimator: Estimator, points: Sequence[Point], executor: Executor | None, workers: int
) -> Generator[Row, None, None]:
    """Yield the rows as they are finished. Closing this generator stops the work."""
    batches = list(_batches(points, min(_MOST_BATCH_POINTS, math.ceil(len(points) / workers))))
    workers = min(workers, len(batches))
    if executor is None and workers == 1:
        for batch in batches:
            yield from estimator.rows(batch)
        return
    futures: dict[Future[list[Row]], list[Point]] = {}
    try:
        with process_pool(workers) if executor is None else contextlib.nullcontext(executor) as pool:
            for batch in batches:
                futures[pool.submit(estimate_batch, estimator.request, batch)] = batch
            for future in as_completed(futures):
                if error := future.exception():  # the worker itself failed, perhaps for lack of memory
                    yield from (row_of(point, Outcome.failed(error)) for point in futures[future])
                else:
                    yield from future.result()
    finally:
        for future in futures:
            future.cancel()


def _batches(points: Sequence[Point], size: int) -> Iterator[list[Point]]:
    """Cut the grid into batches of at most `size` points, which differ only in their system."""
    groups: dict[str, list[Point]] = {}
    for point in points:
        rest = [value for key, value in point.items() if key.partition(".")[0] != "system"]
        groups.setdefault(identity(rest), []).append(point)
    for group in groups.values():
        yield from (group[start : start + size] for start in range(0, len(group), size))
