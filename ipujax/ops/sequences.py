"""Define the operations along one axis: cumulative ones, sorting and top-k."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.ir import Node, Shape
from ipujax.hardware import System
from ipujax.ops.dimensions import from_rule
from ipujax.ops.reductions import identity
from ipujax.ops.registry import register
from ipujax.ops.rule import Group, Rule, Traffic, accumulator_dtype, total_itemsize, worker_slots
from ipujax.ops.tensor import Narrow, Tensor
from ipujax.timing import Count, Work, ceil_div

_COMBINERS = {
    "cumlogsumexp": jnp.logaddexp,
    "cummax": jnp.maximum,
    "cummin": jnp.minimum,
    "cumprod": jnp.multiply,
    "cumsum": jnp.add,
}
_SORTS = ("approx_top_k", "sort", "top_k")
_STEP_SLOTS = 3  # load, combine and store one element
# One comparison of keys alone, and with values (PopLibs, popops/popopsCycleEstimators.cpp).
_KEY_SWAP_SLOTS, _PAIR_SWAP_SLOTS = 13, 17


@dataclass(frozen=True)
class Cumulative(Rule):
    """Each tile runs along its block, learns the totals of the blocks before it, and adds them."""

    kernel: ClassVar[str] = "cumulative"
    coupling: ClassVar[str] = "multicast"

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        length, rows = block
        is_cut = cuts[0] > 1
        steps = np.where(is_cut, 2 * length + cuts[0], length)
        slots = worker_slots(rows, system) * _STEP_SLOTS * steps
        return Work(launches=np.where(is_cut, 2, 1), vector_slots=slots)

    def coupling_traffic(self, block: Sequence[Count], cuts: Sequence[Count]) -> Traffic:
        rounds = np.where(cuts[0] > 1, 1, 0)
        return Traffic(rounds * cuts[0] * block[1] * self.operands[0].itemsize, rounds)

    def flops(self) -> int:
        return math.prod(self.sizes)

    def compute(self, node: Node, operands: Sequence[Any], counts: Shape, narrow: Narrow) -> list[Any]:
        (x,), (axis,) = operands, self.coupled
        count, length = counts[axis], self.sizes[axis]
        if count == 1:
            return node.apply(x)
        dtype, combine = x.dtype, _COMBINERS[node.name]
        x = jnp.moveaxis(jnp.flip(x, axis) if node.params["reverse"] else x, axis, 0)
        x = x.astype(accumulator_dtype(dtype))
        padding = [(0, ceil_div(length, count) * count - length, 0)] + [(0, 0, 0)] * (x.ndim - 1)
        blocks = jax.lax.pad(x, np.array(identity(node.name, x.dtype), x.dtype), padding)
        (local,) = node.apply(blocks.reshape(count, -1, *x.shape[1:]), axis=1, reverse=False)
        (before,) = node.apply(local[:-1, -1:], axis=0, reverse=False)
        x = jnp.concatenate([local[:1], combine(before, local[1:])]).reshape(blocks.shape)[:length]
        x = jnp.moveaxis(x, 0, axis).astype(dtype)
        return [jnp.flip(x, axis) if node.params["reverse"] else x]


@dataclass(frozen=True)
class Sort(Rule):
    """A sort is a bitonic network. Comparisons further apart than a block need an exchange."""

    kernel: ClassVar[str] = "sort"
    coupling: ClassVar[str] = "all_to_all"

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        length, rows = block
        kept_levels, levels = self._levels()
        # Top-k sorts runs of k, then merges them in pairs, on half as many elements each time.
        steps = kept_levels * (kept_levels + 1) / 2
        if levels > kept_levels:
            steps += 2 * (kept_levels + 1)
        swaps = worker_slots(ceil_div(length * rows, 2), system) * steps
        swap_slots = _PAIR_SWAP_SLOTS if len(self.results) > 1 else _KEY_SWAP_SLOTS
        return Work(launches=1 + steps, vector_slots=swaps * swap_slots)

    def coupling_traffic(self, block: Sequence[Count], cuts: Sequence[Count]) -> Traffic:
        length, rows = block
        kept_levels, levels = self._levels()
        tile_levels = np.ceil(np.log2(cuts[0]))
        rounds = tile_levels * (tile_levels + 1) / 2 if levels == kept_levels else tile_levels
        kept = np.minimum(length, self.results[0].shape[self.coupled[0]])
        return Traffic(rounds * kept * rows * total_itemsize(self.results), rounds)

    def _levels(self) -> tuple[int, int]:
        """Return the levels of the networks for the elements that are kept, and for all of them."""
        (axis,) = self.coupled
        return math.ceil(math.log2(self.results[0].shape[axis])), math.ceil(math.log2(self.sizes[axis]))


def along_axis(node: Node, system: System, partials: str) -> Rule:
    """Return the rule of a cumulative operation, a sort or a top-k."""
    shape, params = node.inputs[0].shape, node.params
    axis = params.get("axis", params.get("dimension", params.get("reduction_dimension", -1))) % len(shape)
    every = range(len(shape))
    return (Sort if node.name in _SORTS else Cumulative)(
        shape,
        tuple(Tensor.of(value, every) for value in node.inputs),
        tuple(Tensor.of(value, every) for value in node.outputs),
        (Group((axis,)), Group(tuple(other for other in every if other != axis))),
        coupled=(axis,),
    )


register("cumlogsumexp cumprod cumsum", rule=along_axis, dimensions=from_rule, rounds=True)
register("cummax cummin", rule=along_axis, dimensions=from_rule)
register(" ".join(_SORTS), rule=along_axis, dimensions=from_rule)
