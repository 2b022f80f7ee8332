"""Find how far apart two IPUs are.

IPUs are numbered in the vendor's "snake" order (0, 1, 3, 2, 4, ... on the ladder), in which each is
one link from the next. A replica takes consecutive numbers.
"""

import itertools

from ipujax.hardware.spec import System

Link = tuple[int, int]  # one way, between neighbouring IPUs


def rack_of(system: System, ipu: int) -> int:
    """Return the number of an IPU's rack."""
    return ipu // system.ipus_per_rack


def route(system: System, source: int, target: int) -> list[Link]:
    """List the IPU-Links between two IPUs' places in a rack. GW-Links join equal places of two racks."""
    source, target = source % system.ipus_per_rack, target % system.ipus_per_rack
    if system.topology == "line":
        step = 1 if source < target else -1
        return list(itertools.pairwise(range(source, target + step, step)))
    rungs = max(1, system.ipus_per_rack // 2)
    distance = target // 2 - source // 2
    if _is_torus(system) and abs(distance) > rungs / 2:
        distance += rungs if distance < 0 else -rungs
    step = 1 if distance > 0 else -1
    passed = (rung % rungs for rung in range(source // 2, source // 2 + distance + step, step))
    ipus = [2 * rung if _rail(2 * rung) == _rail(source) else 2 * rung + 1 for rung in passed]
    return list(itertools.pairwise(ipus if ipus[-1] == target else [*ipus, target]))


def ring_directions(system: System, members: int, apart_ipus: int) -> int:
    """Count the ways in which a ring can run at once, since every link carries both ways.

    A ring needs a closed loop of links: up one rail and down the other, or around a full rack. Otherwise it
    folds back along one rail, and already uses both ways of each link.
    """
    is_closed = apart_ipus == 1 or (_is_torus(system) and members * apart_ipus >= system.ipus_per_rack)
    return 2 if system.topology == "ladder" and members > 2 and is_closed else 1


def _is_torus(system: System) -> bool:
    """Return whether a full rack closes its ladder."""
    return system.ipus >= system.ipus_per_rack


def rails(system: System) -> int:
    """Count the independent paths along the machine, which rings of collectives must share."""
    return 1 if system.topology == "line" else 2


def _rail(ipu: int) -> int:
    return (ipu + 1) // 2 % 2
