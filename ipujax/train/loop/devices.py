"""The real devices under the virtual IPUs: one, several, or those of several processes.

Replicas are spread over a mesh with one axis. Parameters are replicated on it, and each process feeds its
own devices their rows of a batch. With one device there is no mesh.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

_HEARTBEAT_SECONDS = 30


def join_processes(coordinator: str, processes: int, process_id: int) -> None:
    """Join the other processes of a run. Call it before anything else uses JAX.

    Process 0 listens at `coordinator`, which is `host:port`, or at `JAX_COORDINATOR_BIND_ADDRESS` if that
    is set. JAX's compilation cache is turned off.
    """
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"coordinator must be HOST:PORT, not {coordinator!r}")
    if not 0 <= process_id < processes:
        raise ValueError(f"process_id must be at least 0 and below processes ({processes}), not {process_id}")
    # With a warm cache, the step's collectives deadlock between CPU processes on JAX 0.12.1.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        # Left to itself, JAX would listen on every interface.
        coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or coordinator,
    )


class ReplicaDevices:
    """The JAX devices that the replicas run on, in this process and any others."""

    def __init__(self, replicas: int) -> None:
        processes = jax.process_count()
        if replicas % processes:
            raise ValueError(f"replicas must be a multiple of the {processes} processes, not {replicas}")
        each = max(n for n in range(1, jax.local_device_count() + 1) if replicas // processes % n == 0)
        devices = [device for index in range(processes) for device in jax.local_devices(index)[:each]]
        self.mesh = Mesh(np.array(devices), ("replica",)) if len(devices) > 1 else None
        self.is_first, self.alone = jax.process_index() == 0, processes == 1
        self.everywhere = self._by_rows = make_single_device_sharding(devices[0])
        if self.mesh is not None:
            self.everywhere = NamedSharding(self.mesh, PartitionSpec())
            self._by_rows = NamedSharding(self.mesh, PartitionSpec("replica"))

    def replicate(self, tree: Any) -> Any:
        """Put a copy of these arrays on every device."""
        return jax.make_array_from_process_local_data(self.everywhere, jax.device_get(tree))

    def replicated_shapes(self, tree: Any) -> Any:
        """Return the shapes of these arrays, with the sharding that `replicate` gives them."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.everywhere), tree)

    def feed(self, own_rows: Any) -> Any:
        """Return the batch that every process's rows make up."""
        return jax.make_array_from_process_local_data(self._by_rows, own_rows)

    def local(self, tree: Any) -> Any:
        """Return this process's own copy of replicated arrays."""
        return jax.tree.map(lambda x: x.addressable_data(0), tree)

    def any(self, flag: bool) -> bool:
        """Return whether any process's flag is set. This waits for them all."""
        if self.alone:
            return flag
        with self.collectively():
            return bool(multihost_utils.process_allgather(np.array(flag)).any())

    @contextlib.contextmanager
    def collectively(self) -> Iterator[None]:
        """Run compiled work that all the processes share. JAX raises some of its failures as `ValueError`."""
        try:
            yield
        except ValueError as error:
            if self.alone:
                raise
            raise ConnectionError(error) from error

    @contextlib.contextmanager
    def watching_peers(self, advice: str) -> Iterator[None]:
        """Explain a failed step or save, which is the only way that a process learns of another's death."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, OSError) as error:
            if self.alone:
                raise
            raise OSError(
                f"{error}\nThis process may have lost contact with another process of this run. {advice}"
            ) from error
