"""Say what a command is doing whenever it has been silent for two seconds.

The activity is read off the command's stack, so the library needs no hooks.
"""

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator
from time import monotonic
from typing import Any, TextIO

_PATIENCE_SECONDS = 2.0
_REPEAT_SECONDS = 30.0  # in a log, of a line that has not changed
_LOOKS = 4  # within the patience
_ERASE = "\r\x1b[K"
# By the start of a module's name. The innermost frame that has one decides.
_ACTIVITIES = {
    "importlib": "loading libraries",
    "huggingface_hub": "downloading",
    "jax._src.compiler": "compiling",
    "ipujax.data": "reading data",
    "ipujax.transforms.tracing": "tracing the model",
    "ipujax.plan": "planning",
    "ipujax.runtime": "preparing the supersteps",
    "ipujax.report": "writing the report",
    "ipujax.train.loop.checkpoints": "copying a checkpoint",
    "ipujax.train.loop.trainer": "training",
    "ipujax.train.inference.prediction": "predicting",
    "ipujax.train.inference.generation": "generating",
    "ipujax.analysis.tuning": "searching",
    "ipujax.analysis.validation": "comparing with measurements",
    "ipujax.analysis.bench": "running the benchmark",
}


class Status:
    """A line that a terminal shows only until something else is written. A log keeps it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._lock = threading.RLock()  # a signal's handler may write too
        self._start = self._last_write = monotonic()
        self._is_in_a_line = False  # such as a progress bar, or text that is being generated
        self._shown = ""

    def watching(self, stream: TextIO) -> Any:
        """Wrap a stream so that each write to it puts off the status."""
        return _Watched(stream, self)

    def write(self, stream: TextIO, text: str) -> int:
        with self._lock:
            self.erase()
            if text:
                self._last_write = monotonic()
                self._is_in_a_line = not text.endswith(("\n", "\r"))  # a bar ends by wiping its line
            return stream.write(text)

    def erase(self) -> None:
        """Remove the status from a terminal."""
        if self._shown and self._stream.isatty():
            print(_ERASE, end="", file=self._stream, flush=True)
            self._shown = ""

    def show(self, activity: str) -> None:
        """Show the activity, if nothing has been written for long enough."""
        with self._lock:
            now = monotonic()
            is_repeat = activity == self._shown and not self._stream.isatty()
            least_seconds = _REPEAT_SECONDS if is_repeat else _PATIENCE_SECONDS
            if self._is_in_a_line or now - self._last_write < least_seconds:
                return
            line = f"{activity}... {now - self._start:.0f} s"
            self._shown = activity
            if self._stream.isatty():
                print(_ERASE + line, end="", file=self._stream, flush=True)
            else:
                print(line, file=self._stream, flush=True)
                self._last_write = now


class _Watched:
    def __init__(self, stream: TextIO, status: Status) -> None:
        self._stream = stream
        self._status = status

    def write(self, text: str) -> int:
        return self._status.write(self._stream, text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def showing_status(is_quiet: bool) -> Iterator[Status]:
    """Watch this thread from another, and show its activity on standard error while it is silent."""
    status = Status(sys.stderr)
    is_done = threading.Event()
    worker = threading.get_ident()

    def watch() -> None:
        with contextlib.suppress(OSError):  # the command itself reports a closed pipe or a full disk
            while not is_quiet and not is_done.wait(_PATIENCE_SECONDS / _LOOKS):
                status.show(_activity(worker))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        with contextlib.redirect_stderr(status.watching(sys.stderr)):
            yield status
    finally:
        is_done.set()
        watcher.join()
        status.erase()


def _activity(thread: int) -> str:
    for frame, _ in traceback.walk_stack(sys._current_frames()[thread]):
        module = frame.f_globals.get("__name__") or ""
        for prefix, activity in _ACTIVITIES.items():
            if module.startswith(prefix):
                return activity
    return "working"
