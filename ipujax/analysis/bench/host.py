"""Measure seconds and peak memory on this machine, with fresh processes and random inputs."""

import multiprocessing
import platform
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.analysis.sweeps.pool import usable_cores

T = TypeVar("T")


def seconds(call: Callable[[], Any]) -> float:
    """Time one call, waiting for its results."""
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def warm_seconds(*calls: Callable[[], Any], rounds: int) -> list[float]:
    """Return each call's median after its first run. They alternate, so a busy spell slows them alike."""
    times = [[seconds(call) for call in calls] for _ in range(1 + rounds)]
    return [statistics.median(column) for column in zip(*times[1:])]


def peak_bytes() -> int:
    """Return the most memory that this process has held."""
    if sys.platform == "linux":  # where `getrusage` would count the parent's peak too
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def in_fresh_process(fn: Callable[..., T], *args: Any) -> T:
    """Call `fn(*args)` where nothing has been traced, planned or compiled, and no cache on disk is read."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start) as pool:
        return pool.submit(fn, *args).result()


def _start() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    jnp.zeros(1).block_until_ready()  # starting the backend is no part of any figure


def machine() -> str:
    """Describe the machine that the figures were measured on."""
    return (
        f"{platform.system()} {platform.machine()}, {usable_cores()} cores, JAX {jax.__version__} "
        f"on {jax.devices()[0].device_kind}, Python {platform.python_version()}"
    )


def random_arrays(shapes: Any, **bounds: int) -> Any:
    """Make seeded arrays for a tree of shapes. An integer leaf lies below the bound of its name, or is 0."""
    rng = np.random.default_rng(0)

    def array(path: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        name = jax.tree_util.keystr(path[-1:], simple=True)
        if jnp.issubdtype(like.dtype, jnp.integer):
            values = rng.integers(bounds.get(name, 1), size=like.shape)
        elif like.dtype == bool or name in ("scale", "weights"):  # masks, norms and the labels' weights
            values = np.ones(like.shape)
        else:
            values = 0.02 * rng.standard_normal(like.shape, np.float32)
        return jax.device_put(np.asarray(values, like.dtype))

    return jax.tree.map_with_path(array, shapes)
