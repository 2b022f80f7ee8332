"""The work of moving bytes between IPUs, and on and off them."""

import math

from ipujax.hardware import System, topology
from ipujax.timing import Work, ceil_div


def link_copy(system: System, source: int, target: int, size_bytes: float, mesh_ipus: int = 1) -> Work:
    """Every IPU that the copy passes syncs first. It streams through the hops, so bytes count once.

    Between two meshes, each IPU sends to its like at the same time, and they share the links.
    """
    source *= mesh_ipus
    target *= mesh_ipus
    size_bytes = size_bytes * max(1, mesh_ipus / topology.rails(system))
    between_racks = topology.rack_of(system, source) != topology.rack_of(system, target)
    hops = topology.link_hops(system, source, target)
    return Work(
        link_bytes=size_bytes * (hops > 0),
        link_hops=hops,
        gateway_bytes=size_bytes * between_racks,
        gateway_hops=int(between_racks),
        synced_machines=1 + abs(source - target) // system.ipus_per_machine,
    )


def ring_pass(system: System, replicas: int, meshes: int, size_bytes: float, mesh_ipus: int = 1) -> Work:
    """A reduce-scatter or an all-gather: a ring inside each rack, then rings of its shards across racks.

    A replica has so many `meshes`. All its IPUs run their rings at the same time, and share the links.

    Published runs of replicated pipelines take longer over an update than these rings explain. The vendor's
    frameworks serve a replica's IPUs one after another, so the bytes that wait for their turn are charged,
    once for each doubling beyond two replicas. That form is empirical.
    """
    replica_ipus = meshes * mesh_ipus
    in_rack = min(replicas, max(1, system.ipus_per_rack // replica_ipus))
    racks = ceil_div(replicas, in_rack)
    stride = max(1, replica_ipus / topology.rails(system))  # hops to the next replica, and rings on a link
    return Work(
        collective_bytes=size_bytes * (in_rack - 1) / in_rack * stride,
        link_hops=(in_rack - 1) * stride,
        gateway_bytes=size_bytes / in_rack * (racks - 1) / racks * system.ipus_per_machine,
        gateway_hops=racks - 1,
        update_bytes=size_bytes * (meshes - 1) * max(math.log2(replicas / 2), 0),
        synced_machines=ceil_div(replicas * replica_ipus, system.ipus_per_machine),
    )


def ring_rounds(system: System, members: int, apart_ipus: int, rounds: int, sent_bytes: float) -> Work:
    """Each member sends so much to the next. The IPUs between run rings of their own, on the same links."""
    stride = max(1, apart_ipus / topology.rails(system))
    spanned_ipus = members * apart_ipus
    leaves_rack = spanned_ipus > system.ipus_per_rack
    return Work(
        collective_bytes=sent_bytes * stride,
        link_hops=rounds * stride,
        gateway_bytes=leaves_rack * sent_bytes * min(apart_ipus, system.ipus_per_machine),
        gateway_hops=leaves_rack * rounds,
        synced_machines=ceil_div(spanned_ipus, system.ipus_per_machine),
    )


def across_pool(system: System, ipus: int, size_bytes: float) -> Work:
    """An exchange among several IPUs that pool their tiles.

    Compilers merge the small ones, such as the norms of each leaf, so those pay for one hop only.
    """
    return Work(link_bytes=size_bytes, link_hops=1, synced_machines=ceil_div(ipus, system.ipus_per_machine))
