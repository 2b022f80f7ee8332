"""Convolutions: a matrix product whose rows are output positions, with halos between blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from ipujax.graph.ir import Node, Shape
from ipujax.hardware import System
from ipujax.ops.matmul import PRODUCTS_PER_ROUNDING, Matmul, amp_groups, amp_mode
from ipujax.ops.rule import Narrow, Rule, Tensor, accumulator_dtype, elements, sum_in_chain
from ipujax.timing import Count, Work, ceil_div

_BATCH, _GROUPS, _INNER, _COLUMNS, _POSITIONS = range(5)  # factors; the window's follow the positions'


@dataclass(frozen=True)
class Convolution(Matmul):
    useful_share: float = 1.0  # of the products; the rest would meet the zeros of a dilated input
    window_side: float = 1.0

    kernel: ClassVar[str] = "convolution"

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        batch, inner, columns, rows = block
        inner = ceil_div(inner * self.useful_share, 1)
        return super().work((batch, inner, columns, rows), cuts, system)

    def exchange_share(self, operand: int, block: Sequence[Count], cuts: Sequence[Count]) -> Count:
        side = block[3] ** 0.5  # of a square block of positions
        halo = (1 + (self.window_side - 1) / side) ** 2 if operand == 0 else 1
        return halo * super().exchange_share(operand, block, cuts)

    def flops(self) -> int:
        return round(super().flops() * self.useful_share)

    def compute(self, node: Node, operands: Sequence[Any], counts: Shape, narrow: Narrow) -> list[Any]:
        """Partial sums are computed apart for each block of input channels.

        Cutting positions only moves halos, which changes no sum, so those blocks run as one.
        """
        dtype, numbers = node.outputs[0].dtype, node.params["dimension_numbers"]
        channels, rounds = self.sizes[_INNER], self.mode == "float16"
        if counts[_INNER] == 1 and not rounds:
            return node.apply(*operands, preferred_element_type=dtype)
        width = ceil_div(channels, counts[_INNER])
        runs = ceil_div(width, PRODUCTS_PER_ROUNDING) if rounds else 1
        cut = counts[_INNER], width, runs, min(width, PRODUCTS_PER_ROUNDING) if rounds else width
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
    # An axis that holds groups and channels together is cut along whichever has more.
    columns = _GROUPS if groups > sizes[_COLUMNS] else _COLUMNS
    inner = _GROUPS if columns == _GROUPS and params["feature_group_count"] > 1 else _INNER
    rows = _GROUPS if columns == _GROUPS and params["batch_group_count"] > 1 else _BATCH
    # In a weight gradient the window is the large one, and the image is cut with it.
    by_window = elements(sizes, window) > elements(sizes, positions)

    def axes(spec: Sequence[int], *factors: int) -> list[int]:
        return [factors[list(spec).index(axis)] for axis in range(len(spec))]

    mode = amp_mode(image.dtype, result.dtype, partials)
    return Convolution(
        sizes,
        (
            Tensor.of(image, axes(image_spec, rows, inner, *(window if by_window else positions))),
            Tensor.of(kernel, axes(kernel_spec, columns, _INNER, *window)),
        ),
        (Tensor.of(result, axes(result_spec, _BATCH, columns, *positions)),),
        amp_groups(mode, system, [_GROUPS], [_INNER, *window], [_COLUMNS], [_BATCH, *positions]),
        reduced=(_INNER, *window),
        mode=mode,
        useful_share=1 / math.prod(params["lhs_dilation"]),
        window_side=min(elements(sizes, window), elements(sizes, positions)) ** 0.5,
    )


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
