"""Count the work of moving bytes between IPUs.

Before data crosses a link, all the IPUs that run the program sync. Within a machine that is nearly free, and
each further machine makes it slower.
"""

from ipujax.hardware import System, topology
from ipujax.timing import Count, Work, ceil_div


def further_machines(system: System, ipus: int) -> int:
    """Count the machines beyond the first that so many IPUs span in a rack. Racks sync side by side."""
    return ceil_div(min(ipus, system.ipus_per_rack), system.ipus_per_machine) - 1


def link_copy(
    system: System, source: int, target: int, size_bytes: Count, meshes: int, mesh_ipus: int
) -> Work:
    """Count a copy between two of a replica's `meshes`. It streams through its hops, so bytes count once.

    Each IPU of a mesh sends to its like at the same time, and they share the links.
    """
    source *= mesh_ipus
    target *= mesh_ipus
    size_bytes = size_bytes * max(1, mesh_ipus / topology.rails(system))
    hops = len(topology.route(system, source, target))
    work = Work(synced_machines=further_machines(system, meshes * mesh_ipus))
    if hops:
        work = work._replace(link_bytes=size_bytes, link_hops=hops)
    if topology.rack_of(system, source) != topology.rack_of(system, target):
        work = work._replace(gateway_bytes=size_bytes, gateway_hops=1)
    return work


def ring_pass(
    system: System, replicas: int, meshes: int, size_bytes: float, mesh_ipus: int, collectives: float = 1
) -> Work:
    """Count reduce-scatters or all-gathers of so many bytes in all, for one of a replica's `meshes`.

    Each is a ring inside a rack, and then rings of its shards across racks. The IPUs of a mesh run theirs
    at the same time, and share the links.
    """
    replica_ipus = meshes * mesh_ipus
    in_rack = min(replicas, max(1, system.ipus_per_rack // replica_ipus))
    racks = ceil_div(replicas, in_rack)
    rails = topology.rails(system)
    sharing = max(1, mesh_ipus / rails) / topology.ring_directions(system, in_rack, replica_ipus)
    return Work(
        collective_bytes=size_bytes * (in_rack - 1) / in_rack * sharing,
        link_hops=collectives * (in_rack - 1) * max(1, replica_ipus / rails),
        gateway_bytes=size_bytes / in_rack * (racks - 1) / racks * system.ipus_per_machine,
        gateway_hops=collectives * (racks - 1),
        synced_machines=collectives * further_machines(system, replicas * replica_ipus),
    )


def ring_rounds(system: System, members: int, apart_ipus: int, rounds: int, sent_bytes: float) -> Work:
    """Count rounds in which each member sends to the next. The IPUs between run rings on the same links."""
    stride = max(1, apart_ipus / topology.rails(system))
    spanned_ipus = members * apart_ipus
    work = Work(
        collective_bytes=sent_bytes * stride,
        link_hops=rounds * stride,
        synced_machines=further_machines(system, spanned_ipus),
    )
    if spanned_ipus <= system.ipus_per_rack:
        return work
    return work._replace(
        gateway_bytes=sent_bytes * min(apart_ipus, system.ipus_per_machine), gateway_hops=rounds
    )


def across_pool(system: System, size_bytes: float, spanned_ipus: int) -> Work:
    """Count an exchange among IPUs that pool their tiles, such as the sum behind a sharded leaf's norm."""
    return Work(link_bytes=size_bytes, link_hops=1, synced_machines=further_machines(system, spanned_ipus))
