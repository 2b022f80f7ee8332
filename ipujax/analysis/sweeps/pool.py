"""Start a pool of processes that any script can use, and that never outlives its sweep."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import types
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from multiprocessing.context import SpawnContext, SpawnProcess

from tqdm import tqdm


def usable_cores() -> int:
    """Count the cores on which this process may run."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextlib.contextmanager
def process_pool(workers: int) -> Iterator[Executor]:
    """Give an executor whose processes are ended on leaving, even in the middle of a point."""
    context = SpawnContext()  # a fork of a process that runs JAX's threads may deadlock
    context.Process = _Worker  # pyright: ignore[reportAttributeAccessIssue]
    others = multiprocessing.active_children()
    with ProcessPoolExecutor(workers, context, _prepare) as pool:
        try:
            yield pool
        finally:
            for child in multiprocessing.active_children():
                if isinstance(child, _Worker) and child not in others:
                    child.terminate()


class _Worker(SpawnProcess):
    """This process does not run the caller's script again, which then needs no guard for `__main__`."""

    def start(self) -> None:
        main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = main


def _prepare() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    os.environ["JAX_PLATFORMS"] = "cpu"  # or each worker would claim most of a GPU's memory
    sys.stdout = sys.stderr  # what a user's own code prints must not mix with the result
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which an ended worker would leak
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
