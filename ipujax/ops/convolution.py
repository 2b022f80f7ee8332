"""A convolution is a matrix product whose rows are output positions, with halos between blocks.

As in PopLibs (poplin/ConvModel.cpp), one runs in either of two ways:

- **directly:** a tile gets its block of the image with a halo, and a kernel slides the window over it. It
  skips padding and the zeros of a dilation, but starts afresh on each segment of a row;
- **expanded:** each position's window is copied out as further channels, which leaves a plain product. That
  suits a weight's gradient, which has few positions and a window as large as an image.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.ir import Node, Shape, Value
from ipujax.hardware import System
from ipujax.ops import product_kernels
from ipujax.ops.dimensions import from_rule
from ipujax.ops.matmul import Matmul, amp_groups, amp_mode, products_per_rounding, register_product
from ipujax.ops.product_kernels import SLIDING_WIDTH, ProductBlock
from ipujax.ops.rule import Group, Rule, accumulator_dtype, elements, sum_in_chain
from ipujax.ops.tensor import Halo, Narrow, Tensor, Tile
from ipujax.timing import Count, Work, ceil_div

_BATCH, _GROUPS, _INNER, _COLUMNS, _POSITIONS = range(5)  # factors; the window's follow the positions'
_COPY_SLOTS = 1.25  # to rearrange an element (PopLibs, `addTransformCycleEstimate` in poplin/ConvModel.cpp)


class _HaloAxis(NamedTuple):
    """This describes an axis of the image that has a halo."""

    halo: Halo
    positions: int  # the factor
    window: int  # likewise
    length: int

    @property
    def is_outgrown(self) -> bool:
        """Whether the window is over twice as long, as in the gradient of one that covers its input."""
        return self.halo.window > 2 * self.length * self.halo.dilation

    def useful_share(self, sizes: Sequence[Count]) -> Count:
        """Return the share of a block's products that meet the image, not its dilation or wide padding."""
        reach = np.maximum(sizes[self.positions], sizes[self.window])
        return np.minimum(1 / self.halo.dilation, self.length / reach)


@dataclass(frozen=True)
class Convolution(Matmul):
    """This rule expands the image into a matrix. The direct one is derived from it."""

    kernel: ClassVar[str] = "convolution"
    is_expanded: ClassVar[bool] = True

    def variants(self) -> tuple[Rule, ...]:
        if all(axis.halo.window == axis.halo.dilation == 1 for axis in self._axes):
            return super().variants()
        window, positions = zip(*((axis.window, axis.positions) for axis in self._axes))
        if elements(self.sizes, window) <= elements(self.sizes, positions):
            return self._direct, self
        # With so few positions, sliding pays only for narrow groups, or if channels alone fill the kernel.
        may_slide = self.sizes[_COLUMNS] <= SLIDING_WIDTH or self.sizes[_INNER] >= self.groups[1].grain
        may_slide |= any(axis.is_outgrown for axis in self._axes)
        return (self._direct, *super().variants()) if may_slide else super().variants()

    def operand_bytes(self, operand: int, counts: Sequence[Count]) -> Count:
        if operand == 1 or not self.is_expanded:
            return super().operand_bytes(operand, counts)
        image = self.operands[0]
        return math.prod(ceil_div(self.sizes[f], counts[f]) for f in image.factors) * image.itemsize

    def preparation(self, moving: Collection[int], tiles: int) -> Work:
        """Channels lie in groups, so a copy moves whole vectors. One copy of a tensor serves every need."""
        work = Work(products=1, convolutions=1)
        for position, passes in enumerate(self._passes(moving)):
            tensor = (*self.operands, *self.results)[position]
            share = math.prod(tensor.shape) / tiles if passes else 0
            if position == 0 and self._axes and self.is_expanded:
                share = elements(self.sizes, tuple(tensor.factors)) / tiles
            work = work.plus(Work(vector_slots=share * _COPY_SLOTS, rearranged_bytes=share * tensor.itemsize))
        return work

    def flops(self) -> int:
        return round(super().flops() * math.prod(axis.useful_share(self.sizes) for axis in self._axes))

    def _is_ragged(self, group: Group) -> bool:
        """Groups of fewer channels than a vector share one, and need no padding."""
        return self._channels(group) >= SLIDING_WIDTH and super()._is_ragged(group)

    @property
    def _has_vector(self) -> bool:
        return False

    @functools.cached_property
    def _axes(self) -> list[_HaloAxis]:
        image = self.operands[0]
        return [
            _HaloAxis(halo, factor, halo.window_factor, length)
            for halo, factor, length in zip(image.halos, image.axes, image.shape)
            if halo and factor is not None and halo.window_factor is not None
        ]

    @functools.cached_property
    def _direct(self) -> "DirectConvolution":
        """The positions along an outgrown axis become columns, since each has weights of its own.

        A window is cut over tiles only if it outnumbers the rows.
        """
        groups, _, columns, rows = self.groups
        outgrown = tuple(axis.positions for axis in self._axes if axis.is_outgrown)
        rows = rows._replace(factors=tuple(factor for factor in rows.factors if factor not in outgrown))
        window = [axis.window for axis in self._axes if not axis.is_outgrown]
        is_cut = elements(self.sizes, window) > elements(self.sizes, rows.factors)
        inner = self.groups[1]._replace(factors=(_INNER, *window) if is_cut else (_INNER,))
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields["groups"] = groups, inner, columns._replace(factors=(_COLUMNS, *outgrown)), rows
        return DirectConvolution(**fields)

    def on_tile(self, node: Node, blocks: Sequence[Any], tile: Tile) -> list[Any]:
        """The image's block comes with its halo, padding and dilation, so the tile needs none of its own."""
        image, kernel = (
            _merged(tile.filled(block, tensor, self.reduced, 0), tensor)
            for block, tensor in zip(blocks, self.operands)
        )
        rank = image.ndim - 2
        params = {**node.params, "padding": ((0, 0),) * rank, "lhs_dilation": (1,) * rank}
        for name in ("feature_group_count", "batch_group_count"):
            params[name] = ceil_div(params[name], tile.counts[_GROUPS])
        block = self.results[0].block_shape(tile.counts)
        partial = Value(_merged_shape(block, self.results[0]), accumulator_dtype(node.outputs[0].dtype))
        local = node.replace(params=params, outputs=(partial,))
        (result,) = self.compute(local, (image, kernel), (1,) * len(self.sizes), tile.narrow)
        return [result.reshape(block)]

    def compute(self, node: Node, operands: Sequence[Any], counts: Shape, narrow: Narrow) -> list[Any]:
        """Partial sums are computed apart for each block of input channels.

        Cutting positions only moves halos, which changes no sum, so those blocks run as one.
        """
        dtype, numbers = node.outputs[0].dtype, node.params["dimension_numbers"]
        channels = operands[1].shape[numbers.rhs_spec[1]]
        rounds = self.products_per_rounding > 0
        if counts[_INNER] == 1 and not rounds:
            return node.apply(*operands, preferred_element_type=dtype)
        width = ceil_div(channels, counts[_INNER])
        runs = ceil_div(width, self.products_per_rounding) if rounds else 1
        cut = counts[_INNER], width, runs, min(width, self.products_per_rounding) if rounds else width
        groups = node.params["feature_group_count"]
        image = _channel_blocks(operands[0], numbers.lhs_spec[1], groups, *cut)
        kernel = _channel_blocks(operands[1], numbers.rhs_spec[1], 1, *cut)
        wide = accumulator_dtype(dtype)

        def products(index: Any) -> jax.Array:
            return node.apply(image[index], kernel[index], preferred_element_type=wide)[0]

        def on_tile(tile: Any) -> jax.Array:
            def add_run(run: Any, total: jax.Array) -> jax.Array:
                return narrow(total + products(tile * runs + run), tile * runs + run).astype(wide)

            return jax.lax.fori_loop(0, runs, add_run, jnp.zeros(node.outputs[0].shape, wide))

        return [sum_in_chain(on_tile if rounds else products, counts[_INNER]).astype(dtype)]


@dataclass(frozen=True)
class DirectConvolution(Convolution):
    """In this rule a kernel slides the window over the image."""

    is_expanded: ClassVar[bool] = False

    def variants(self) -> tuple[Rule, ...]:
        return (self,)

    def block_work(self, sizes: Sequence[Count], parallel: Sequence[Count], system: System) -> Work:
        groups, _, columns, rows = (elements(sizes, group.factors) for group in self.groups)
        sliding = [axis for axis in self._axes if not axis.is_outgrown]
        lengths = [sizes[axis.positions] for axis in sliding]
        window = product_kernels.Sliding(
            sides=[axis.length if axis.is_outgrown else sizes[axis.window] for axis in self._axes],
            # The positions along axes without a halo make one long row with the batch.
            row_length=functools.reduce(np.maximum, lengths, rows / math.prod(lengths)),
            dilation=math.prod(axis.halo.dilation for axis in sliding),
            is_narrow=min(self.sizes[_INNER], self.sizes[_COLUMNS]) <= SLIDING_WIDTH,
        )
        useful_rows = ceil_div(rows * math.prod(axis.useful_share(sizes) for axis in sliding), 1)
        block = ProductBlock(groups, sizes[_INNER], columns, useful_rows)
        kernels = product_kernels.with_window(block, window, self.mode, self._itemsize, system)
        return self._on_fastest(kernels, block, system)

    def _is_ragged(self, group: Group) -> bool:
        """Up to four rows of the window make up for missing input channels."""
        return super()._is_ragged(Group((_INNER,), group.grain // 4) if _INNER in group.factors else group)


def conv_general_dilated(node: Node, system: System, partials: str) -> Rule:
    """Return the rule of a convolution."""
    (image, kernel), result, params = node.inputs, node.outputs[0], node.params
    image_spec, kernel_spec, result_spec = params["dimension_numbers"]
    groups = params["feature_group_count"] * params["batch_group_count"]
    rank = len(image_spec) - 2
    positions = range(_POSITIONS, _POSITIONS + rank)
    window = range(positions.stop, positions.stop + rank)
    sizes = (
        result.shape[result_spec[0]],
        groups,
        kernel.shape[kernel_spec[1]],
        kernel.shape[kernel_spec[0]] // groups,
        *(result.shape[axis] for axis in result_spec[2:]),
        *(kernel.shape[axis] for axis in kernel_spec[2:]),
    )
    halos = {
        axis: _halo(params, number, image.shape[axis], sizes[positions[number]], sizes[factor], factor)
        for number, (axis, factor) in enumerate(zip(image_spec[2:], window))
    }
    # One of the image's first two axes holds the groups too.
    grouped_by = _INNER if params["feature_group_count"] > 1 else _BATCH
    mode = amp_mode(image.dtype, result.dtype, partials, system)
    return Convolution(
        sizes=sizes,
        operands=(
            _tensor(image, image_spec, (_BATCH, _INNER, *positions), grouped_by, groups, halos),
            _tensor(kernel, kernel_spec, (_COLUMNS, _INNER, *window), _COLUMNS, groups, {}),
        ),
        results=(_tensor(result, result_spec, (_BATCH, _COLUMNS, *positions), _COLUMNS, groups, {}),),
        groups=amp_groups(mode, system, [_GROUPS], [_INNER, *window], [_COLUMNS], [_BATCH, *positions]),
        reduced=(_INNER, *window),
        mode=mode,
        products_per_rounding=products_per_rounding(mode, result.dtype, partials),
    )


def _halo(
    params: Mapping[str, Any], number: int, length: int, positions: int, window: int, window_factor: int
) -> Halo | None:
    """Return the halo of one spatial axis, or None if each position reads just its own element."""
    halo = Halo(
        positions=positions,
        stride=params["window_strides"][number],
        window=window,
        padding=params["padding"][number][0],
        gap=params["rhs_dilation"][number],
        dilation=params["lhs_dilation"][number],
        window_factor=window_factor,
    )
    is_one_to_one = (halo.stride, window, halo.dilation, halo.padding, positions) == (1, 1, 1, 0, length)
    return None if is_one_to_one else halo


def _tensor(
    value: Value,
    spec: Sequence[int],
    factors: Sequence[int],
    grouped_by: int,
    groups: int,
    halos: Mapping[int, Halo | None],
) -> Tensor:
    """Axis `spec[i]` has `factors[i]`. The axis that also holds the groups is parted in two."""
    axes = []
    for axis, size in enumerate(value.shape):
        factor = factors[list(spec).index(axis)]
        if factor == grouped_by and groups > 1:
            axes += [(groups, _GROUPS, None), (size // groups, factor, None)]
        else:
            axes.append((size, factor, halos.get(axis)))
    shape, axis_factors, axis_halos = zip(*axes)
    return Tensor(shape, value.itemsize, axis_factors, axis_halos if any(axis_halos) else (), groups > 1)


def _merged_shape(block: Shape, tensor: Tensor) -> Shape:
    """Return a block's shape with the groups and their channels on one axis again."""
    if not tensor.is_reshaped:
        return block
    axis = tensor.axes.index(_GROUPS)
    return (*block[:axis], block[axis] * block[axis + 1], *block[axis + 2 :])


def _merged(block: jax.Array, tensor: Tensor) -> jax.Array:
    return block.reshape(_merged_shape(block.shape, tensor))


def _channel_blocks(
    x: jax.Array, axis: int, groups: int, tiles: int, width: int, runs: int, run_width: int
) -> jax.Array:
    """Cut each group's channels into `tiles * runs` blocks, which become a leading axis."""
    x = jnp.moveaxis(x, axis, -1)
    rest = x.shape[:-1]
    x = x.reshape(-1, groups, x.shape[-1] // groups)
    x = jnp.pad(x, ((0, 0), (0, 0), (0, tiles * width - x.shape[-1]))).reshape(-1, groups, tiles, width)
    x = jnp.pad(x, ((0, 0),) * 3 + ((0, runs * run_width - width),))
    x = jnp.moveaxis(x.reshape(-1, groups, tiles * runs, run_width), 2, 0)
    return jnp.moveaxis(x.reshape(tiles * runs, *rest, groups * run_width), -1, axis + 1)


register_product("conv_general_dilated", rule=conv_general_dilated, dimensions=from_rule, joined_by="sum")
