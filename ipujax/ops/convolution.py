"""Convolutions: a matrix product whose rows are output positions, with halos between blocks."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from ipujax.graph.ir import Node, Shape, Value
from ipujax.hardware import System
from ipujax.ops.dimensions import from_rule
from ipujax.ops.matmul import Matmul, amp_groups, amp_mode, products_per_rounding, register_product
from ipujax.ops.rule import Group, Rule, accumulator_dtype, sum_in_chain
from ipujax.ops.tensor import Halo, Narrow, Tensor, Tile
from ipujax.timing import Count, Work, ceil_div

_BATCH, _GROUPS, _INNER, _COLUMNS, _POSITIONS = range(5)  # factors; the window's follow the positions'


@dataclass(frozen=True)
class Convolution(Matmul):
    useful_share: float = 1.0  # of the products; the rest would meet the zeros of a dilated input

    kernel: ClassVar[str] = "convolution"

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        batch, inner, columns, rows = block
        inner = ceil_div(inner * self.useful_share, 1)
        return super().work((batch, inner, columns, rows), cuts, system)

    def preparation(self, moving: Collection[int], tiles: int) -> Work:
        return super().preparation(moving, tiles).plus(Work(convolutions=1))

    def _channels(self, group: Group) -> int:
        """A window's positions do not make up for missing channels."""
        return super()._channels(group._replace(factors=(_INNER,)) if _INNER in group.factors else group)

    def flops(self) -> int:
        return round(super().flops() * self.useful_share)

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


def conv_general_dilated(node: Node, system: System, partials: str) -> Rule:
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
        useful_share=1 / math.prod(params["lhs_dilation"]),
    )


def _halo(
    params: Mapping[str, Any], number: int, length: int, positions: int, window: int, window_factor: int
) -> Halo | None:
    """Of one spatial axis. None if each position reads just its own element."""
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
    """With the groups and their channels on one axis again."""
    if not tensor.is_reshaped:
        return block
    axis = tensor.axes.index(_GROUPS)
    return (*block[:axis], block[axis] * block[axis + 1], *block[axis + 2 :])


def _merged(block: jax.Array, tensor: Tensor) -> jax.Array:
    return block.reshape(_merged_shape(block.shape, tensor))


def _channel_blocks(
    x: jax.Array, axis: int, groups: int, tiles: int, width: int, runs: int, run_width: int
) -> jax.Array:
    """Each group's channels cut into `tiles * runs` blocks, which become a leading axis."""
    x = jnp.moveaxis(x, axis, -1)
    rest = x.shape[:-1]
    x = x.reshape(-1, groups, x.shape[-1] // groups)
    x = jnp.pad(x, ((0, 0), (0, 0), (0, tiles * width - x.shape[-1]))).reshape(-1, groups, tiles, width)
    x = jnp.pad(x, ((0, 0),) * 3 + ((0, runs * run_width - width),))
    x = jnp.moveaxis(x.reshape(-1, groups, tiles * runs, run_width), 2, 0)
    return jnp.moveaxis(x.reshape(tiles * runs, *rest, groups * run_width), -1, axis + 1)


register_product("conv_general_dilated", rule=conv_general_dilated, dimensions=from_rule, joined_by="sum")
