"""Register the collectives along a named axis, with their rule in tile code as one tile sees them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ipujax.graph.ir import Node, Shape, total_bytes
from ipujax.hardware import System
from ipujax.ops.generic import BySize
from ipujax.ops.reductions import column_slots
from ipujax.ops.registry import register, traits
from ipujax.ops.rule import Group, Rule, Traffic
from ipujax.ops.tensor import Tensor
from ipujax.timing import Count, Work, ceil_div

AXIS = "tile"


@dataclass(frozen=True)
class Collective(Rule):
    """A collective of tile code is one exchange, and any additions that it needs."""

    exchange: str | None = None
    tiles: int = 1
    received_bytes: int = 0

    kernel: ClassVar[str] = "reduction"

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        if self.exchange is None or "reduce" not in self.exchange:
            return Work()
        share = ceil_div(math.prod(self.operands[0].shape), self.tiles)
        itemsize = self.operands[0].itemsize
        return Work(launches=1, reduce_slots=column_slots(share, self.tiles, itemsize, system))

    def coupling_kind(self, counts: Shape) -> str | None:
        return self.exchange

    def coupling_traffic(self, block: Sequence[Count], cuts: Sequence[Count]) -> Traffic:
        if self.exchange != "all_reduce":
            return Traffic(self.received_bytes, 1)
        # A reduce-scatter, then an all-gather.
        gathered_bytes = sum(math.prod(result.shape) * result.itemsize for result in self.results)
        return Traffic(self.received_bytes + gathered_bytes, 2)


def collective(node: Node, tiles: int) -> Collective:
    """Return the rule of a collective among so many tiles."""
    exchange = traits(node).tile_exchange if tiles > 1 else None
    if exchange and "reduce" in exchange:
        received = sum(ceil_div(value.size, tiles) * tiles * value.itemsize for value in node.inputs)
    else:
        received = total_bytes(node.outputs)
    operands, results = tuple(map(Tensor.of, node.inputs)), tuple(map(Tensor.of, node.outputs))
    return Collective((), operands, results, (Group(()),), (), (), exchange, tiles, received)


_register = functools.partial(register, is_collective=True)
_register("all_gather", ipu_exchange="all_gather", tile_exchange="multicast")
_register("all_to_all", ipu_exchange="all_to_all", tile_exchange="all_to_all")
_register("all_reduce psum", ipu_exchange="all_reduce", tile_exchange="all_reduce", rounds=True)
_register("pmax pmin", ipu_exchange="all_reduce", tile_exchange="all_reduce")
_register("permute ppermute", ipu_exchange="permute", tile_exchange="permute")
_register("reduce_scatter", ipu_exchange="reduce_scatter", tile_exchange="reduce_scatter", rounds=True)
_register("axis_index", rule=BySize(1))
