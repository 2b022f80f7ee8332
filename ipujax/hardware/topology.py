"""How far apart two IPUs are.

IPUs are numbered in the vendor's "snake" order (0, 1, 3, 2, 4, ... on the ladder), in which each is
one link from the next. A replica takes consecutive numbers.
"""

from ipujax.hardware.spec import System


def rack_of(system: System, ipu: int) -> int:
    return ipu // system.ipus_per_rack


def link_hops(system: System, source: int, target: int) -> int:
    """IPU-Link hops between two IPUs' places in a rack; GW-Links join equal places of two racks."""
    source, target = source % system.ipus_per_rack, target % system.ipus_per_rack
    if system.topology == "line":
        return abs(source - target)
    rungs = abs(source // 2 - target // 2)
    if system.ipus >= system.ipus_per_rack:  # a full rack closes its ladder into a torus
        rungs = min(rungs, system.ipus_per_rack // 2 - rungs)
    return rungs + (_rail(source) != _rail(target))


def rails(system: System) -> int:
    """Independent paths along the machine, which rings of collectives must share."""
    return 1 if system.topology == "line" else 2


def _rail(ipu: int) -> int:
    return (ipu + 1) // 2 % 2
