"""Define matrix products: their factors, the copies around them, and their values."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp

from ipujax.graph.ir import Node, Shape, Value
from ipujax.hardware import System
from ipujax.ops import partial_sums, product_kernels, rearranging
from ipujax.ops.dimensions import from_rule
from ipujax.ops.product_kernels import DEPTH, ProductBlock, amp_units
from ipujax.ops.rearranging import Origin, Storage
from ipujax.ops.registry import register
from ipujax.ops.rule import (
    NARROW,
    Group,
    Rule,
    accumulator_dtype,
    elements,
    is_float,
)
from ipujax.ops.tensor import Narrow, Tensor, Tile, Types, types
from ipujax.timing import Count, Work

_WIDENING_SLOTS = 0.5  # [assumed] for a float8 element, on a chip without the unit


def amp_mode(dtype: Any, result_dtype: Any, partials: str, system: System) -> str:
    """Return which of the chip's matmul rates applies."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return "scalar"
    if not is_float(dtype) or dtype.itemsize >= 4:
        return "float32"
    if dtype.itemsize == 1 and system.has_float8:
        return "float8"
    return "float16" if has_float16_partials(result_dtype, partials) else "mixed"


def has_float16_partials(result_dtype: Any, partials: str) -> bool:
    """Return whether a product with this result keeps its partial sums in float16."""
    return partials == "float16" and result_dtype in NARROW


def products_per_rounding(mode: str, result_dtype: Any, partials: str) -> int:
    """Return how many products are added before a float16 partial sum is stored, or 0 if it is float32."""
    is_narrow = mode in ("float16", "float8") and has_float16_partials(result_dtype, partials)
    return DEPTH[mode] if is_narrow else 0


def amp_groups(mode: str, system: System, *factors: Sequence[int]) -> tuple[Group, ...]:
    """Return the groups of a product, from its batch, contracted, column and row factors."""
    batch, inner, columns, rows = map(tuple, factors)
    return (
        Group(batch, serial=True),
        Group(inner, DEPTH[mode], serial=True),
        Group(columns, amp_units(mode, system), serial=True),
        Group(rows, system.workers, serial=True),
    )


@dataclass(frozen=True)
class Matmul(Rule):
    """This is the rule of a matrix product, in one `mode` of the matrix unit."""

    mode: str = "float32"
    products_per_rounding: int = 0
    streamed: int = 0  # the operand whose rows stream past the other
    storages: tuple[Storage, ...] = ()
    result_minor_axis: int | None = None  # if a transposition follows, which `compute` then saves

    kernel: ClassVar[str] = "matmul"

    def variants(self) -> tuple[Rule, ...]:
        batch, inner, columns, rows = self.groups
        swapped = batch, inner, columns._replace(factors=rows.factors), rows._replace(factors=columns.factors)
        return self, dataclasses.replace(self, groups=swapped, streamed=1 - self.streamed)

    def reading(self, storages: Sequence[Storage]) -> Rule:
        return _with_storages(self, tuple(storages))

    def may_stay(self, operand: int) -> bool:
        """Weights and caches can stay in the matrix unit's hold. On the right they can also stream.

        PopLibs streams the right operand unless it rearranges both (poplin/ConvModel.cpp).
        """
        has_its_role = operand != self.streamed or operand == 1
        return has_its_role and self._storages[operand].origin is not Origin.COMPUTED

    def preparation(self, moving: Collection[int], tiles: int) -> Work:
        batch = elements(self.sizes, self.groups[0].factors)
        work = Work(products=0 if self._has_vector else 1)
        tensors = zip((*self.operands, *self.results), self._storages, self._passes(moving))
        for position, (tensor, storage, passes) in enumerate(tensors):
            is_regrouped = storage.origin is not Origin.ARGUMENT and not self._has_vector
            if is_regrouped and batch > 1:
                passes += 1
            if passes or (is_regrouped and position < len(self.operands)):
                work = work.plus(
                    rearranging.copies(tensor, storage, passes, tiles)._replace(rearrangements=1)
                )
        return work

    def _passes(self, moving: Collection[int]) -> list[float]:
        """Count the copies that transpose and pad each tensor. An operand that stays already lies padded."""
        passes = self._transposing_passes()
        for position in self._padded_tensors():
            if position in moving or position == len(self.operands):
                passes[position] += 1
        return passes

    def ragged_sizes(self) -> list[int]:
        """Return the counts of channels that must be padded."""
        return [self._channels(group) for group in self.groups[1:3] if self._is_ragged(group)]

    def _padded_tensors(self) -> list[int]:
        """Return the positions of the tensors that must be padded. The result follows the operands."""
        pads_inner, pads_columns = map(self._is_ragged, self.groups[1:3])
        pads = {self.streamed: pads_inner, 1 - self.streamed: pads_inner or pads_columns, 2: pads_columns}
        return [position for position, is_padded in pads.items() if is_padded]

    def _is_ragged(self, group: Group) -> bool:
        channels = self._channels(group)
        fills_half = group == self.groups[2] and channels == product_kernels.HALF_UNITS
        return not self._has_vector and not fills_half and channels % group.grain > 0

    def _channels(self, group: Group) -> int:
        return elements(self.sizes, group.factors)

    @property
    def _has_vector(self) -> bool:
        """A vector has only one order, and meets the other operand's rows where they lie."""
        return any(elements(self.sizes, group.factors) == 1 for group in self.groups[2:])

    @property
    def _storages(self) -> tuple[Storage, ...]:
        """The storage of each operand, and then of the result."""
        operands = self.storages or (Storage.plain(tensor.shape) for tensor in self.operands)
        return *operands, Storage.plain(self.results[0].shape)

    def _transposing_passes(self) -> list[float]:
        """Count the passes that transpose each tensor.

        If both operands run along the contraction, the smaller is transposed. If neither does, as in a
        weight's gradient, PopLibs rearranges both.

        Against a vector, a matrix must run along it, unless it is an argument and so may lie either way.
        """
        _, inner, columns, rows = self.groups
        sides = {
            self.streamed: elements(self.sizes, rows.factors),
            1 - self.streamed: elements(self.sizes, columns.factors),
        }
        across = [
            position
            for position, (tensor, storage) in enumerate(zip(self.operands, self._storages))
            if storage.minor_axis is None or tensor.axes[storage.minor_axis] not in inner.factors
        ]
        if self._has_vector:
            turning = [p for p in across if sides[p] > 1 and self._storages[p].origin is not Origin.ARGUMENT]
        elif not across:
            turning = [min(sides, key=sides.__getitem__)]
        else:
            turning = across if len(across) == 2 else []
        passes = [0.0] * 3
        for position in turning:
            depth = elements(self.sizes, inner.factors)
            passes[position] = rearranging.transposing_passes(self.operands[position], depth, sides[position])
        return passes

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        own = ProductBlock(*block)
        # Decoding on hardware leaves no time for a product with a vector to set its workers up.
        setup_slots = 0 if self._has_vector else product_kernels.DOT_SETUP_SLOTS
        kernels = [product_kernels.as_dot_products(own, self.mode, self._itemsize, system, setup_slots)]
        if self.mode != "scalar":
            kernels.append(product_kernels.on_matrix_unit(own, self.mode, self._itemsize, system))
        return self._on_fastest(kernels, own, system)

    def _on_fastest(self, kernels: Sequence[Work], block: ProductBlock, system: System) -> Work:
        """Launch the fastest of these kernels, after widening float8 on a chip that cannot multiply it."""
        widening_slots = 0
        if self._itemsize == 1 and self.mode not in ("float8", "scalar"):
            widening_slots = block.batch * block.inner * (block.columns + block.rows) * _WIDENING_SLOTS
        return product_kernels.fastest(kernels, system).plus(Work(launches=1, vector_slots=widening_slots))

    @property
    def _itemsize(self) -> int:
        return max(operand.itemsize for operand in self.operands)

    def flops(self) -> int:
        return 0 if self.mode == "scalar" else 2 * math.prod(self.sizes)

    def partial_itemsize(self, result: int = 0) -> int:
        return 2 if self.mode in ("float16", "float8") else max(4, self.results[0].itemsize)

    def shares_bus(self, operand: int, cuts: Sequence[Count]) -> Count:
        return cuts[2] % 2 == 0 if operand == self.streamed else False

    def runs_on_tiles(self, node: Node) -> bool:
        return True

    def on_tile(self, node: Node, blocks: Sequence[Any], tile: Tile) -> list[Any]:
        blocks = [tile.filled(block, tensor, self.reduced, 0) for block, tensor in zip(blocks, self.operands)]
        partial = Value(self.results[0].block_shape(tile.counts), accumulator_dtype(node.outputs[0].dtype))
        uncut = (1,) * len(self.sizes)
        return self.compute(node.replace(outputs=(partial,)), blocks, uncut, tile.narrow)

    def compute(self, node: Node, operands: Sequence[Any], counts: Shape, narrow: Narrow) -> list[Any]:
        dtype = node.outputs[0].dtype
        depths = tuple(counts[factor] for factor in self.reduced)
        if length := self.products_per_rounding:
            return [partial_sums.in_float16(node, operands, depths, length, narrow).astype(dtype)]
        if math.prod(depths) == 1:
            return node.apply(*operands, preferred_element_type=dtype)
        minor_axes = (storage.minor_axis for storage in self._storages)
        inner_axes, batch_axes = node.params["dimension_numbers"]
        left, right = map(partial_sums.Operand, self.operands, minor_axes, inner_axes, batch_axes)
        product = partial_sums.Product(
            primitive=node.primitive,
            params=tuple(node.params.items()),
            context=node.context,
            left=left,
            right=right,
            shape=node.outputs[0].shape,
            dtype=dtype,
            minor_axis=self.result_minor_axis,
            counts=tuple(counts),
        )
        return [partial_sums.in_wide(product, *operands).astype(dtype)]


@functools.lru_cache(2**12)
def _with_storages(rule: Matmul, storages: tuple[Storage, ...]) -> Matmul:
    return dataclasses.replace(rule, storages=storages)


def dot_general(node: Node, system: System, partials: str) -> Rule:
    """Return the rule of a matrix product."""
    widest = max(node.inputs, key=lambda value: value.itemsize)
    result_dtype = node.outputs[0].dtype
    mode = amp_mode(widest.dtype, result_dtype, partials, system)
    length = products_per_rounding(mode, result_dtype, partials)
    tensors = types((*node.inputs, *node.outputs))
    return _product(tensors, node.params["dimension_numbers"], mode, length, system)


@functools.lru_cache(2**12)
def _product(tensors: Types, numbers: Any, mode: str, products_per_rounding: int, system: System) -> Matmul:
    (left, left_itemsize), (right, right_itemsize), result = tensors
    (left_inner, right_inner), (left_batch, right_batch) = numbers
    rank = len(left)
    shared = dict(zip((*right_inner, *right_batch), (*left_inner, *left_batch)))
    free = [axis for axis in range(len(right)) if axis not in shared]
    columns = range(rank, rank + len(free))
    right_axes = tuple((shared | dict(zip(free, columns)))[axis] for axis in range(len(right)))
    rows = [axis for axis in range(rank) if axis not in (*left_inner, *left_batch)]
    sizes = (*left, *(right[axis] for axis in free))
    groups = amp_groups(mode, system, left_batch, left_inner, columns, rows)
    if min(elements(sizes, rows), elements(sizes, columns)) == 1:  # each worker takes whole dot products
        groups = *groups[:2], groups[2]._replace(grain=system.workers), groups[3]
    return Matmul(
        sizes,
        (Tensor(left, left_itemsize, tuple(range(rank))), Tensor(right, right_itemsize, right_axes)),
        (Tensor(*result, (*left_batch, *rows, *columns)),),
        groups,
        reduced=tuple(map(int, left_inner)),
        mode=mode,
        products_per_rounding=products_per_rounding,
    )


def register_product(name: str, **fields: Any) -> None:
    """Register a product of two operands, either of which may be a weight."""
    register(name, is_product=True, weight_operands=(0, 1), rounds=True, **fields)


def contracted_axes(node: Node) -> Sequence[Sequence[int]]:
    """Return the axes that a plain matrix product sums over, for each operand. Other nodes have none."""
    return node.params["dimension_numbers"][0] if node.name == "dot_general" else ()


register_product("dot_general", rule=dot_general, dimensions=from_rule, joined_by="sum")
