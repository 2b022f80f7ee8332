"""Choose what to keep in Streaming Memory. The ports of an offload group move there together."""

import collections
from collections.abc import Collection, Hashable, Iterator

import numpy as np

from ipujax.plan.jobs.job import Partition
from ipujax.plan.ports import Moment, Share, Stash
from ipujax.plan.sections import Holding, Role

_LEAST_TILE_BYTES = 16  # a smaller tensor frees too little to be worth a copy
_LEAST_SHARE = 1 / 64  # of the largest tensor: smaller ones wait for a later round
_LEAST_PROGRESS = 0.1  # of what is left, in a later round, so that few rounds suffice


def streamed_bytes(
    partition: Partition, streamed: Collection[Hashable], update_shards: int
) -> dict[int, int]:
    """Count the bytes that each IPU keeps in Streaming Memory."""
    by_ipu = collections.Counter[int]()
    for port, value, placement in _holdings(partition) if streamed else ():
        if port.offload_group in streamed and isinstance(port, Stash) and partition.pipeline:
            by_ipu[port.ipu] += value.nbytes * partition.pipeline.depth(port)
        elif port.offload_group in streamed:
            shards = len(placement) * (update_shards if isinstance(port, Moment) else 1)
            by_ipu.update(dict.fromkeys(placement, value.nbytes // shards))
    return dict(by_ipu)


def more_to_stream(
    partition: Partition, streamed: Collection[Hashable], excess_bytes: np.ndarray, tiles: int
) -> frozenset[Hashable]:
    """Choose the largest offload groups that would cover each IPU's overflow, with space to load one.

    `excess_bytes` is that of each IPU's fullest tile.
    """
    freed: dict[int, collections.Counter[Hashable]] = collections.defaultdict(collections.Counter)
    sizes: dict[Hashable, int] = {}
    has_streamed = set()
    for port, value, placement in _holdings(partition):
        if port.offload_group is None or isinstance(port, Moment):
            continue
        ipu = placement[0]
        if port.offload_group in streamed:
            has_streamed.add(ipu)
        elif value.nbytes > _LEAST_TILE_BYTES * tiles:
            freed[ipu][port.offload_group] += value.nbytes
            sizes[port.offload_group] = max(value.nbytes, sizes.get(port.offload_group, 0))
    chosen = set()
    for ipu in (ipu for ipu in freed if excess_bytes[ipu] > 0):
        largest_bytes = max(sizes[offload_group] for offload_group in freed[ipu])
        wanted_bytes = excess_bytes[ipu] * tiles
        if ipu in has_streamed:
            wanted_bytes = max(wanted_bytes, _LEAST_PROGRESS * freed[ipu].total())
        else:
            wanted_bytes += max(freed[ipu].values())
        for offload_group, size_bytes in freed[ipu].most_common():
            if wanted_bytes > 0 and sizes[offload_group] > _LEAST_SHARE * largest_bytes:
                chosen.add(offload_group)
                wanted_bytes -= size_bytes
    return frozenset(chosen)


def _holdings(partition: Partition) -> Iterator[Holding]:
    """Yield each port that takes memory of its own, once for each placement."""
    seen = set()
    sections = (spec for spec in partition.specs if spec.role is not Role.TRANSFER)
    every = (holding for spec in sections for holding in (*spec.inputs(), *spec.outputs()))
    for holding in (*partition.parameters, *every):
        port = holding.port
        shares_memory = isinstance(port, Share) or (port.like and not port.category)
        if (port, holding.placement) not in seen and not shares_memory:
            seen.add((port, holding.placement))
            yield holding
