"""Ctrl-C and SIGTERM, put off until the run can stop without losing a step."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferring_signals() -> Iterator[threading.Event]:
    """Give an event that Ctrl-C and SIGTERM set, so that the step can finish. A second acts at once."""
    received, times = threading.Event(), list[float]()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def handle(*_: Any) -> None:
        times.append(time.monotonic())
        received.set()
        if times[-1] - times[0] > 1:  # launchers such as `timeout` deliver one signal twice
            raise KeyboardInterrupt

    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
