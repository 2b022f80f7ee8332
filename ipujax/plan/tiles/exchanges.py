"""An `Exchange` is one movement of a value. Its price, buffers and strict execution follow from it."""

import enum
from typing import NamedTuple

from ipujax.graph.ir import OFF_CHIP, Placement, Value, total_bytes
from ipujax.graph.mesh import Axes
from ipujax.ops.tensor import Tensor
from ipujax.plan.tiles.layout import Layout, Split


class Kind(enum.StrEnum):
    """A kind says which tiles or IPUs an exchange connects, and whether it adds on the way."""

    LOCAL = "local"  # nothing leaves a tile: there is only one, or the value is a repeated literal
    ALL_TO_ALL = "all_to_all"  # each block goes to one tile
    MULTICAST = "multicast"  # a block goes to several
    REDUCE_SCATTER = "reduce_scatter"  # partial results are joined on their way
    ALL_GATHER = "all_gather"
    ALL_REDUCE = "all_reduce"
    PERMUTE = "permute"
    COPY = "copy"  # across a chip's edge
    REQUEST = "request"  # indices that tell a copy which rows to bring
    HOST_CALL = "host_call"  # the host starts a pipeline, and waits for its end


class Level(enum.StrEnum):
    """What carries an exchange. A node's `channel` is one of these."""

    TILES = "tiles"
    LINK = "link"
    SHARDS = "shards"
    REPLICAS = "replicas"
    HOST = "host"
    STREAMING = "streaming"


class Direction(enum.StrEnum):
    """A direction says whether an exchange comes before, within or after its kernel."""

    IN = "in"  # an operand, before the kernel
    BETWEEN = "between"  # among the kernel's blocks; or all that a transfer does
    OUT = "out"  # a result, after the kernel


class Held(NamedTuple):
    """This end of an exchange is the memory where a value lies, or the stored values behind a view.

    A value has no layout off the chip, or if it is the row that a loop's trip takes from a stack.
    """

    placement: Placement
    values: tuple[Value, ...]
    layouts: tuple[Layout | None, ...]

    @staticmethod
    def off_chip(value: Value) -> "Held":
        return Held(OFF_CHIP, (value,), (None,))


class Footprint(NamedTuple):
    """This end of an exchange is the blocks of a tensor that a kernel's tiles work on."""

    split: Split
    tensor: Tensor


class Exchange(NamedTuple):
    """An exchange moves one value from a source to a target."""

    kind: Kind
    level: Level
    direction: Direction
    position: int  # among the superstep's operands or results
    value: Value
    source: Held | Footprint
    target: Held | Footprint
    axes: Axes = ()  # of the mesh, that an exchange among shards goes along

    @property
    def name(self) -> str:
        return self.level if self.kind is Kind.COPY else self.kind

    @property
    def held(self) -> Held:
        """The end in memory, of an exchange into or out of a kernel."""
        end = self.source if self.direction is Direction.IN else self.target
        assert isinstance(end, Held)
        return end

    @property
    def footprint(self) -> Footprint:
        """The other end."""
        end = self.target if self.direction is Direction.IN else self.source
        assert isinstance(end, Footprint)
        return end

    @property
    def memories(self) -> tuple[Held, Held]:
        """The source and the target, of an exchange that no kernel takes part in."""
        assert isinstance(self.source, Held) and isinstance(self.target, Held)
        return self.source, self.target


def fetch(
    position: int, value: Value, source: Held, target: Footprint, tiles: int, is_shared: bool
) -> Exchange:
    """Bring an operand's blocks to a kernel that has so many tiles to choose from."""
    if source.placement == OFF_CHIP:
        return Exchange(Kind.COPY, Level.STREAMING, Direction.IN, position, value, source, target)
    kind = Kind.MULTICAST if is_shared else Kind.ALL_TO_ALL
    if tiles == 1 or not source.values:
        kind = Kind.LOCAL
    return Exchange(kind, Level.TILES, Direction.IN, position, value, source, target)


def store(
    position: int, value: Value, source: Footprint, target: Held, tiles: int, is_partial: bool
) -> Exchange:
    """Take a result's blocks from a kernel to where they will lie."""
    if target.placement == OFF_CHIP:
        return Exchange(Kind.COPY, Level.STREAMING, Direction.OUT, position, value, source, target)
    kind = Kind.REDUCE_SCATTER if is_partial else Kind.ALL_TO_ALL
    return Exchange(
        kind if tiles > 1 else Kind.LOCAL, Level.TILES, Direction.OUT, position, value, source, target
    )


def stored_bytes(value: Value, source: Held) -> int:
    """Count the most bytes that the tiles can send of a value. A broadcast has little behind it."""
    return 0 if source.placement == OFF_CHIP else min(value.nbytes, total_bytes(source.values))
