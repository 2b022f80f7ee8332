"""A run's metrics, as JSON lines and for TensorBoard.

Both are written by the training thread. TensorBoardX's own writer has a thread that dies when the disk is
full, and then blocks the run for good.
"""

import contextlib
import json
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from ipujax.train.loop.storage import write_text


def finite(metrics: dict[str, Any]) -> dict[str, Any]:
    """Replace each metric that is not finite by None, since JSON has no NaN."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}


class MetricsLog:
    """The logs of one model. An earlier attempt's steps after `start` are dropped, since they run again."""

    def __init__(self, folder: Path, start: int) -> None:
        from tensorboardX.record_writer import RecordWriter  # slow to import

        self._folder = folder
        file = folder / "metrics.jsonl"
        board = folder.absolute() / "tensorboard"  # TensorBoardX would take a relative `s3:x` for an address
        board.mkdir(parents=True, exist_ok=True)
        if file.exists():
            # Only whole records: what a crash left in a log must not stop the run.
            whole = re.findall(r'(?m)^(\{"step": (\d+),[^{}\n\0]*\}\n)', file.read_text(errors="replace"))
            write_text(file, "".join(line for line, step in whole if int(step) <= start))
        self._lines = file.open("a", buffering=1)
        # TensorBoard reads files in the order of their names. The count tells quick restarts apart.
        name = f"events.out.tfevents.{int(time.time())}.{len(list(board.iterdir())):06}"
        self._events = RecordWriter(str(board / name))
        self._event(file_version="brain.Event:2")
        self._event(step=start + 1, session_log={"status": "START"})  # hides those of the earlier attempt

    def write(self, step: int, metrics: dict[str, float]) -> None:
        """Add a step's metrics to both logs."""
        values = [{"tag": tag, "simple_value": x} for tag, x in metrics.items() if math.isfinite(x)]
        with self._explaining():
            self._lines.write(json.dumps({"step": step} | finite(metrics)) + "\n")
            self._event(step=step, summary={"value": values})

    def flush(self) -> None:
        """Wait until both logs hold all that was written."""
        with self._explaining():
            os.fsync(self._lines.fileno())
            self._events.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        # On a full disk closing fails too, and would hide the first error.
        handling = contextlib.suppress(OSError) if failure else self._explaining()
        with handling, self._lines:
            self._events.close()

    def _event(self, **fields: Any) -> None:
        from tensorboardX.proto import event_pb2

        event = event_pb2.Event(wall_time=time.time(), **fields)  # pyright: ignore[reportAttributeAccessIssue]
        self._events.write(event.SerializeToString())

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(f"could not write the logs in {self._folder}: {error.strerror}") from error
