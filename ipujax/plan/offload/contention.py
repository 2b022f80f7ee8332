"""The IPUs of a machine share its Streaming Memory, so one that streams also waits for the others.

They start together and get equal shares. So each waits for as much of every other's traffic as it has
itself: the busiest for the machine's whole sum, and one that streams next to nothing for next to nothing.
"""

import numpy as np

from ipujax.hardware import System
from ipujax.timing import Work

_SHARED = [Work._fields.index(name) for name in ("streaming_bytes", "streaming_copies")]


def waits(
    counts: np.ndarray, system: System, replicas: int, are_concurrent: bool, mesh_ipus: int = 1
) -> np.ndarray:
    """Return the factors by which waiting multiplies `counts[IPU of a replica, field of Work]`.

    Replicas always work at the same time, and so does a mesh. A replica's stages do if they `are_concurrent`.
    """
    factors = np.ones_like(counts)
    own = counts[:, _SHARED]
    if not own.any():
        return factors
    ipus = len(counts)
    shared = np.minimum(own[:, None], own[None])  # [IPU, the other IPU, field]
    if not are_concurrent:
        shared *= np.eye(ipus)[:, :, None]
    every_ipu = np.arange(ipus * mesh_ipus * replicas)
    machines = every_ipu // system.ipus_per_machine
    members = np.zeros((machines[-1] + 1, ipus))  # how often each IPU of a replica is in each machine
    np.add.at(members, (machines, every_ipu // mesh_ipus % ipus), 1)
    waited = np.einsum("mo,iof->mif", members, shared) * (members > 0)[:, :, None]
    factors[:, _SHARED] = waited.max(0) / np.where(own > 0, own, 1)
    return factors
