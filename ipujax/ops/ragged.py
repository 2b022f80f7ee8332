"""In a ragged product, each run of rows has its own matrix.

The runs are known only when running, and an IPU's exchanges are fixed in advance. So a tile is brought its
block of every group's matrix, but multiplies each row by one alone. Groups are taken to be equal.
"""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.ir import Builtin, Node, Shape, Value
from ipujax.hardware import System
from ipujax.ops import generic, matmul
from ipujax.ops.rearranging import Storage
from ipujax.ops.rule import Rule, elements
from ipujax.ops.tensor import Narrow, Tensor, Tile
from ipujax.timing import Count, Work, ceil_div

_GROUPS = 0  # the factor, which is never cut
_DOT = Builtin("dot_general", jax.lax.dot_general)


@dataclass(frozen=True, kw_only=True)
class Ragged(Rule):
    """A ragged product takes its values from a masked product, and its work from one group's."""

    masked: Rule  # of every row by every group, with zeros. It has the same factors, and gives the values
    product: Rule  # of one group, which gives the work
    axis: int  # the ragged one, of the left operand

    kernel: ClassVar[str] = "matmul"

    def variants(self) -> tuple[Rule, ...]:
        return tuple(
            dataclasses.replace(self, product=way, groups=way.groups) for way in self.product.variants()
        )

    def reading(self, storages: Sequence[Storage]) -> Rule:
        return dataclasses.replace(self, product=self.product.reading(storages[:2]))

    def may_stay(self, operand: int) -> bool:
        return operand < 2 and self.product.may_stay(operand)

    def preparation(self, moving: Collection[int], tiles: int) -> Work:
        return self.product.preparation(moving, tiles)

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        """Charge a product for each group that the tile's block meets."""
        factor = self.operands[0].axes[self.axis]
        position = next(i for i, group in enumerate(self.groups) if factor in group.factors)
        rows = block[position]
        all_rows = elements(self.sizes, self.groups[position].factors)
        groups = self.sizes[_GROUPS]
        met = np.minimum(ceil_div(groups * rows, all_rows) + 1, np.minimum(groups, rows))
        part = [*block[:position], ceil_div(rows, met), *block[position + 1 :]]
        return self.product.work(part, cuts, system).times(met)

    def flops(self) -> int:
        return self.masked.flops() // self.sizes[_GROUPS]

    def partial_itemsize(self, result: int = 0) -> int:
        return self.product.partial_itemsize(result)

    def shares_bus(self, operand: int, cuts: Sequence[Count]) -> Count:
        return self.product.shares_bus(operand, cuts)

    def runs_on_tiles(self, node: Node) -> bool:
        return True

    def on_tile(self, node: Node, blocks: Sequence[Any], tile: Tile) -> list[Any]:
        left, right, sizes = blocks
        left = self._by_group(left, sizes, tile.start(self.operands[0], self.axis))
        return self._groups_first(*self.masked.on_tile(_masked(node), [left, right], tile))

    def compute(self, node: Node, operands: Sequence[Any], counts: Shape, narrow: Narrow) -> list[Any]:
        left, right, sizes = operands
        left = self._by_group(left, sizes, 0)
        return self._groups_first(*self.masked.compute(_masked(node), [left, right], counts, narrow))

    def _by_group(self, left: jax.Array, sizes: jax.Array, first_row: Any) -> jax.Array:
        """Give the left operand a leading axis of groups, with zeros outside each group's rows."""
        rows = first_row + jax.lax.broadcasted_iota(jnp.int32, (1, *left.shape), 1 + self.axis)
        sizes = jnp.expand_dims(sizes.astype(jnp.int32), range(1, rows.ndim))
        stops = sizes.cumsum(0)
        return jnp.where((stops - sizes <= rows) & (rows < stops), left, jnp.zeros((), left.dtype))

    def _groups_first(self, result: jax.Array) -> list[Any]:
        axes = self.masked.results[0].axes
        return [jnp.moveaxis(result, axes.index(_GROUPS), 0) if _GROUPS in axes else result]


def ragged_dot_general(node: Node, system: System, partials: str) -> Rule:
    """Return the rule of a ragged product, or a rough one if it has a batch of group sizes."""
    if len(node.inputs) != 3 or len(node.inputs[2].shape) != 1:
        return generic.generic(node, system, partials)
    masked = matmul.dot_general(_masked(node), system, partials)
    left, right, sizes = node.inputs
    right_axes = [None if factor == _GROUPS else factor for factor in masked.operands[1].axes]
    result_axes = [factor for factor in masked.results[0].axes if factor != _GROUPS]
    result_has_groups = _GROUPS in masked.results[0].axes
    product = dataclasses.replace(
        masked,
        operands=(Tensor.of(left, masked.operands[0].axes[1:]), Tensor.of(right, right_axes)),
        results=(Tensor.of(node.outputs[0], [None, *result_axes] if result_has_groups else result_axes),),
        groups=tuple(group._replace(factors=_without_groups(group.factors)) for group in masked.groups),
    )
    (axis,) = node.params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions
    return Ragged(
        sizes=product.sizes,
        operands=(*product.operands, Tensor.of(sizes)),
        results=product.results,
        groups=product.groups,
        reduced=_without_groups(masked.reduced),
        masked=masked,
        product=product,
        axis=axis,
    )


def _without_groups(factors: Sequence[int]) -> tuple[int, ...]:
    return tuple(factor for factor in factors if factor != _GROUPS)


def _masked(node: Node) -> Node:
    """Return the product whose left operand has an axis of groups. If the right has one, they contract."""
    left, right, sizes = node.inputs
    numbers = node.params["ragged_dot_dimension_numbers"]
    (left_inner, right_inner), (left_batch, right_batch) = numbers.dot_dimension_numbers
    inner = tuple(axis + 1 for axis in left_inner), tuple(right_inner)
    batch = tuple(axis + 1 for axis in left_batch), tuple(right_batch)
    result = node.outputs[0]
    if numbers.rhs_group_dimensions:
        inner = (0, *inner[0]), (*numbers.rhs_group_dimensions, *inner[1])
    else:  # a product puts its batch first
        groups, *shape = result.shape
        shape.insert(len(left_batch), groups)
        result = Value(tuple(shape), result.dtype)
    return node.replace(
        primitive=_DOT,
        inputs=(Value((*sizes.shape, *left.shape), left.dtype), right),
        outputs=(result,),
        params={"dimension_numbers": (inner, batch), "precision": node.params["precision"]},
    )


# The groups of rows are those of the whole matrix, so it is never sharded.
matmul.register_product("ragged_dot_general", rule=ragged_dot_general)
