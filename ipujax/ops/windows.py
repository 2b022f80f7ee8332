"""In pooling and its derivatives, a tile's block comes with the halo that its windows reach into.

The counts follow PopLibs (popnn/PerformanceEstimation.hpp and PoolPlan.cpp). Workers share a block's
positions, and each starts afresh on every piece of a row, element of the window and vector of channels.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from ipujax.graph.ir import Node, Value
from ipujax.hardware import System
from ipujax.ops.dimensions import from_rule
from ipujax.ops.reductions import identity
from ipujax.ops.registry import register
from ipujax.ops.rule import Group, Rule, elements, lanes, worker_segments
from ipujax.ops.tensor import Halo, Tensor, Tile
from ipujax.timing import Count, Work, ceil_div

_GRADIENT = "select_and_scatter_add"
_WORKER_SLOTS = 50  # to start a worker
_ROW_SLOTS = 15  # to start a piece of a row
_WINDOW_SLOTS = 25  # to start on one element of the window in it
_CHANNEL_VECTORS = 4  # that the planner keeps together, as the next convolution wants them


class Slots(NamedTuple):
    """A kernel takes these slots for one vector of channels and one element of the window."""

    to_start: int
    per_position: int


_COMBINING = Slots(4, 3)
_SELECTING = Slots(5, 5)  # it compares and adds


@dataclass(frozen=True)
class Window(Rule):
    """A window's groups are the axes that are pooled, and the others."""

    slots: Slots = _COMBINING
    reads_per_position: int = 1
    compares_results: bool = False  # a maximum's gradient reads the pooled image beside its cotangent

    kernel: ClassVar[str] = "pooling"

    def block_work(self, sizes: Sequence[Count], parallel: Sequence[Count], system: System) -> Work:
        pooled, others = (group.factors for group in self.groups)
        vectors = ceil_div(elements(sizes, others), lanes(self.operands[0].itemsize))
        positions = ceil_div(elements(sizes, pooled), system.workers)
        pieces = np.minimum(worker_segments(elements(sizes, pooled[:-1]), system), positions)
        starts = pieces * (_WINDOW_SLOTS + vectors * self.slots.to_start)
        reads = self.reads_per_position * (starts + vectors * positions * self.slots.per_position)
        filling = vectors * positions * math.prod(self.results[0].shape) / math.prod(self.sizes)
        slots = _WORKER_SLOTS + filling + pieces * _ROW_SLOTS + reads
        return Work(launches=1, vector_slots=system.workers * slots)

    def operand_bytes(self, operand: int, counts: Sequence[Count]) -> Count:
        copies = 2 if self.compares_results and operand == 0 else 1
        return copies * super().operand_bytes(operand, counts)

    def preparation(self, moving: Collection[int], tiles: int) -> Work:
        """The image is grouped for the kernel, and a cotangent is copied to lie like the pooled image."""
        if not self.compares_results:
            return Work(rearrangements=1)
        cotangent = self.operands[0]
        return Work(
            rearrangements=2, rearranged_bytes=math.prod(cotangent.shape) * cotangent.itemsize / tiles
        )

    def flops(self) -> int:
        return math.prod(self.sizes) * self.reads_per_position

    def runs_on_tiles(self, node: Node) -> bool:
        return True

    def on_tile(self, node: Node, blocks: Sequence[Any], tile: Tile) -> list[Any]:
        pooled = self.groups[0].factors
        fills = _fills(node, blocks)
        padded = [
            tile.filled(x, tensor, pooled, fill) for x, tensor, fill in zip(blocks, self.operands, fills)
        ]
        params: dict[str, Any] = {"padding": ((0, 0),) * len(self.sizes)}
        if node.name != _GRADIENT:
            return node.apply(*padded, *blocks[len(padded) :], base_dilation=(1,) * len(self.sizes), **params)
        # The halo was only there for the windows that reach into this tile's cells.
        (gradient,) = node.apply(*padded, **params)
        starts = [_start_within(self.operands[1], self.results[0], axis) for axis in range(gradient.ndim)]
        lengths = self.results[0].block_shape(tile.counts)
        return [jax.lax.slice(gradient, starts, [start + length for start, length in zip(starts, lengths)])]


def _start_within(outer: Tensor, inner: Tensor, axis: int) -> int:
    """Return where a block of `inner` starts in the same tile's block of `outer`."""
    outer_halo, inner_halo = outer.halo(axis), inner.halo(axis)
    return outer_halo.padding - inner_halo.padding if outer_halo and inner_halo else 0


def pool(node: Node, system: System, partials: str) -> Rule:
    """Return the rule of a pooling, whose factors are the result's axes."""
    params = node.params
    shape = node.outputs[0].shape
    halos = [
        Halo(
            positions=shape[axis],
            stride=params["window_strides"][axis],
            window=params["window_dimensions"][axis],
            padding=params["padding"][axis][0],
            gap=params["window_dilation"][axis],
            dilation=params["base_dilation"][axis],
        )
        if _is_pooled(node, axis)
        else None
        for axis in range(len(shape))
    ]
    return Window(
        sizes=shape,
        operands=tuple(_tensor(value, halos if value.shape else ()) for value in node.inputs),
        results=tuple(_tensor(value, ()) for value in node.outputs),
        groups=_groups(halos, node.inputs[0]),
        slots=_SELECTING if node.name == "select_and_gather_add" else _COMBINING,
        reads_per_position=math.prod(params["window_dimensions"]),
    )


def pool_gradient(node: Node, system: System, partials: str) -> Rule:
    """Return the rule of pooling's gradient. Its factors count cells, each one stride of the image.

    So it needs the windows that start in them, and the earlier ones that reach into them.
    """
    cotangent, image = node.inputs
    params = node.params
    sizes = list(image.shape)
    of_cotangent: list[Halo | None] = [None] * len(sizes)
    of_image = list(of_cotangent)
    of_result = list(of_cotangent)
    for axis in range(len(sizes)):
        if not _is_pooled(node, axis):
            continue
        stride = params["window_strides"][axis]
        window = params["window_dimensions"][axis]
        padding = params["padding"][axis][0]
        # With negative padding, the elements that no window reads come before the first cell.
        skipped = ceil_div(max(-padding, 0), stride)
        padding += skipped * stride
        cells = sizes[axis] = ceil_div(padding + image.shape[axis], stride)
        earlier = ceil_div(window, stride) - 1
        of_cotangent[axis] = Halo(cells, 1, earlier + 1, earlier + skipped)
        of_image[axis] = Halo(
            cells, stride, earlier * stride + max(window, stride), padding + earlier * stride
        )
        of_result[axis] = Halo(cells, stride, stride, padding)
    return Window(
        sizes=tuple(sizes),
        operands=(_tensor(cotangent, of_cotangent), _tensor(image, of_image)),
        results=(_tensor(node.outputs[0], of_result),),
        groups=_groups(of_result, image),
        slots=_SELECTING,
        compares_results=True,
        reads_per_position=math.prod(params["window_dimensions"]),
    )


def _is_pooled(node: Node, axis: int) -> bool:
    keys = "window_dimensions", "window_strides", "base_dilation"
    steps = (node.params[key][axis] for key in keys if key in node.params)
    return any(step != 1 for step in steps) or any(node.params["padding"][axis])


def _tensor(value: Value, halos: Sequence[Halo | None]) -> Tensor:
    return Tensor.of(value, range(len(value.shape)))._replace(halos=tuple(halos) if any(halos) else ())


def _groups(halos: Sequence[Halo | None], image: Value) -> tuple[Group, Group]:
    pooled = tuple(axis for axis, halo in enumerate(halos) if halo)
    others = tuple(axis for axis in range(len(halos)) if axis not in pooled)
    return Group(pooled), Group(others, _CHANNEL_VECTORS * lanes(image.itemsize))


def _fills(node: Node, blocks: Sequence[Any]) -> Sequence[Any]:
    """Return what lies outside each operand that has windows."""
    if node.name == "reduce_window":
        return blocks[len(node.outputs) :]
    if "select_prim" not in node.params:
        return [identity(node.name, blocks[0].dtype)]
    name = "max" if node.params["select_prim"].name == "ge" else "min"
    return 0, identity(name, blocks[1].dtype)


register("reduce_window", rule=pool, dimensions=from_rule)
register("reduce_window_max reduce_window_min", rule=pool, dimensions=from_rule, stays_narrow=True)
register("reduce_window_sum", rule=pool, dimensions=from_rule, rounds=True)
register("select_and_gather_add", rule=pool, dimensions=from_rule)
register(_GRADIENT, rule=pool_gradient, dimensions=from_rule, rounds=True)
