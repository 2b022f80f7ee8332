"""A run's metrics, as JSON lines and for TensorBoard."""

import contextlib
import json
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from ipujax.train.loop import tensorboard
from ipujax.writing import write_text


def finite(metrics: dict[str, Any]) -> dict[str, Any]:
    """Replace each metric that is not finite by None, since JSON has no NaN."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}


class MetricsLog:
    """The logs of one model. An earlier attempt's steps after `start` are dropped, since they run again."""

    def __init__(self, folder: Path, start: int) -> None:
        self._folder = folder
        file = folder / "metrics.jsonl"
        board = folder / "tensorboard"
        board.mkdir(parents=True, exist_ok=True)
        if file.exists():
            # Only whole records: what a crash left in a log must not stop the run.
            whole = re.findall(r'(?m)^(\{"step": (\d+),[^{}\n\0]*\}\n)', file.read_text(errors="replace"))
            write_text(file, "".join(line for line, step in whole if int(step) <= start))
        self._lines = file.open("a", buffering=1)
        # TensorBoard reads files in the order of their names. The count tells quick restarts apart.
        name = f"events.out.tfevents.{int(time.time())}.{len(list(board.iterdir())):06}"
        self._events = (board / name).open("wb")
        self._events.write(tensorboard.opening(start + 1))

    def write(self, step: int, metrics: dict[str, float]) -> None:
        """Add a step's metrics to both logs."""
        values = {tag: x for tag, x in metrics.items() if math.isfinite(x)}
        with self._explaining():
            self._lines.write(json.dumps({"step": step} | finite(metrics)) + "\n")
            self._events.write(tensorboard.scalars(step, values))

    def flush(self) -> None:
        """Wait until both logs hold all that was written."""
        with self._explaining():
            for file in self._lines, self._events:
                file.flush()
                os.fsync(file.fileno())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        # On a full disk closing fails too, and would hide the first error.
        handling = contextlib.suppress(OSError) if failure else self._explaining()
        with handling, self._lines:
            self._events.close()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(f"could not write the logs in {self._folder}: {error.strerror}") from error
