"""The work of moving bytes between IPUs, and on and off them."""

import math

from ipujax.hardware import System, topology
from ipujax.timing import Work, ceil_div


def link_copy(system: System, source: int, target: int, size_bytes: float) -> Work:
    """Every IPU that the copy passes syncs first. It streams through the hops, so bytes count once."""
    between_racks = topology.rack_of(system, source) != topology.rack_of(system, target)
    hops = topology.link_hops(system, source, target)
    return Work(
        link_bytes=size_bytes * (hops > 0),
        link_hops=hops,
        gateway_bytes=size_bytes * between_racks,
        gateway_hops=int(between_racks),
        synced_machines=1 + abs(source - target) // system.ipus_per_machine,
    )


def ring_pass(system: System, replicas: int, replica_ipus: int, size_bytes: float) -> Work:
    """A reduce-scatter or an all-gather: a ring inside each rack, then rings of its shards across racks.

    Each IPU of a replica runs its own ring at the same time, and they share the links.

    Published runs of replicated pipelines take longer over an update than these rings explain. The vendor's
    frameworks serve a replica's IPUs one after another, so the bytes that wait for their turn are charged,
    once for each doubling beyond two replicas. That form is empirical.
    """
    in_rack = min(replicas, max(1, system.ipus_per_rack // replica_ipus))
    racks = ceil_div(replicas, in_rack)
    stride = max(1, replica_ipus / topology.rails(system))  # hops to the next replica, and rings on a link
    return Work(
        collective_bytes=size_bytes * (in_rack - 1) / in_rack * stride,
        link_hops=(in_rack - 1) * stride,
        gateway_bytes=size_bytes / in_rack * (racks - 1) / racks * system.ipus_per_machine,
        gateway_hops=racks - 1,
        update_bytes=size_bytes * (replica_ipus - 1) * max(math.log2(replicas / 2), 0),
        synced_machines=ceil_div(replicas * replica_ipus, system.ipus_per_machine),
    )


def across_shards(system: System, ipus: int, size_bytes: float) -> Work:
    """An exchange among several IPUs that hold shards of one tensor.

    Compilers merge the small ones, such as the norms of each leaf, so those pay for one hop only.
    """
    return Work(link_bytes=size_bytes, link_hops=1, synced_machines=ceil_div(ipus, system.ipus_per_machine))
