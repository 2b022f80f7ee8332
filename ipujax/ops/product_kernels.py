"""Count what each of the kernels that a product can run on takes, for one tile's block.

The counts follow PopLibs' estimators (poplin/PerformanceEstimation.hpp). A mode names the types of the
operands and of the partial sums, and so one of the chip's rates.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipujax.hardware import System
from ipujax.ops.rule import lanes, worker_segments, worker_slots
from ipujax.timing import Count, Work, ceil_div, compute_cycles

DEPTH = {"float32": 8, "mixed": 16, "float16": 16, "float8": 32, "scalar": 1}  # inputs of a block of weights
SCALAR_MAC_SLOTS = 7
DOT_SETUP_SLOTS = 50  # for a worker to zero its sums and read its list of work
HALF_UNITS = 8  # the matrix unit can work on only so many columns, and then loads no more
SLIDING_WIDTH = 4  # the channels, and the elements of a window, that the sliding kernel takes at once

_FLOAT8_BLOCK_SLOTS = 161  # more than the float16 kernel takes over a block
_SEGMENT_SLOTS = 16  # for a worker to start on a segment of outputs, in a kernel with a window
_DOT_PRODUCT_SLOTS = 9  # to start one dot product
_SLIDING_LOAD_SLOTS = 220  # to load one run of weights, and start the workers on it
_SLIDING_SEGMENT_SLOTS = 13, 9  # for each segment, and for each pass over it
_VERTICAL_SEGMENT_SLOTS = 13
_VERTICAL_OUTPUT_SLOTS = 5  # to zero a vector of sums for a worker, and to add it to the others'


class ProductBlock(NamedTuple):
    """A block is one tile's share of a product: `batch` times `[rows, inner] @ [inner, columns]`."""

    batch: Count
    inner: Count
    columns: Count
    rows: Count


class Sliding(NamedTuple):
    """This says how a tile's part of a convolution's window slides over its rows."""

    sides: Sequence[Count]
    row_length: Count  # of neighbouring positions
    dilation: int  # of the image, over all its axes
    is_narrow: bool  # whether a group has at most a vector of input or of output channels


def amp_units(mode: str, system: System) -> int:
    """Return how many columns the matrix unit works on at once."""
    return {"mixed": min(8, system.amp_units), "scalar": 1}.get(mode, system.amp_units)


def on_matrix_unit(
    block: ProductBlock, mode: str, itemsize: int, system: System, segments: Count = 0
) -> Work:
    """Count the matrix unit's work: the supervisor loads weights, and the workers stream rows through.

    With a window, a worker's rows are so many `segments`, and it starts afresh on each.
    """
    depth, units = DEPTH[mode], amp_units(mode, system)
    passes = block.batch * ceil_div(block.columns, units)
    blocks = passes * ceil_div(block.inner, depth) * max(1, itemsize // 4) ** 2
    rows = worker_slots(block.rows, system)
    loaded_units = np.where(block.columns <= HALF_UNITS, min(units, HALF_UNITS), units)
    load_slots = 4 * loaded_units + (_FLOAT8_BLOCK_SLOTS if mode == "float8" else 0)
    slots = blocks * (load_slots + segments * system.workers * _SEGMENT_SLOTS)
    if mode == "float32":  # its sums are zeroed first
        slots = slots + passes * rows * loaded_units / 2
    return Work(
        amp_blocks=blocks,
        float32_blocks=blocks if mode == "float32" else 0,
        load_slots=slots,
        **{f"{mode}_macs": blocks * rows * depth * units},
    )


def as_dot_products(
    block: ProductBlock, mode: str, itemsize: int, system: System, setup_slots: int = DOT_SETUP_SLOTS
) -> Work:
    """Count the work if each worker takes whole dot products, which suits thin operands and any type."""
    mac_slots = SCALAR_MAC_SLOTS if mode == "scalar" else 1 / lanes(itemsize)
    products = worker_slots(block.batch * block.columns * block.rows, system)
    product_slots = block.inner * mac_slots + _DOT_PRODUCT_SLOTS
    return Work(vector_slots=system.workers * setup_slots + products * product_slots)


def with_window(block: ProductBlock, window: Sliding, mode: str, itemsize: int, system: System) -> list[Work]:
    """Return the work of each kernel that can slide a window. `block.inner` counts channels alone."""
    by_element = block._replace(batch=block.batch * math.prod(window.sides))
    kernels = [as_dot_products(by_element, mode, itemsize, system)]
    if mode == "scalar":
        return kernels
    # Few channels leave space in a block of weights for two or four rows of the window.
    depth, (height, *others) = DEPTH[mode], window.sides
    blocks = (ceil_div(block.inner, depth // rows) * ceil_div(height, rows) for rows in (1, 2, 4))
    padded = block._replace(inner=depth * functools.reduce(np.minimum, blocks) * math.prod(others))
    segments = worker_segments(ceil_div(block.rows, window.row_length), system)
    zeroing_slots = block.batch * block.columns * block.rows / lanes(4 if mode == "mixed" else itemsize)
    kernels.append(
        on_matrix_unit(padded, mode, itemsize, system, segments).plus(Work(vector_slots=zeroing_slots))
    )
    if itemsize == 2 and window.is_narrow:
        kernels += _sliding(block, window, segments, mode, system), _vertical(block, window, system)
    return kernels


def _sliding(block: ProductBlock, window: Sliding, segments: Count, mode: str, system: System) -> Work:
    """Count the matrix unit sliding float16 weights along a row (SLIC). It cannot skip a dilation."""
    runs = math.prod(window.sides[:-1]) * ceil_div(window.sides[-1], SLIDING_WIDTH)
    groups_at_once = np.maximum(SLIDING_WIDTH // np.maximum(block.inner, block.columns), 1)
    channel_blocks = ceil_div(block.inner, SLIDING_WIDTH) * ceil_div(block.columns, SLIDING_WIDTH)
    loads = ceil_div(block.batch, groups_at_once) * channel_blocks * runs
    passes = 16 / amp_units(mode, system)
    per_segment, per_pass = _SLIDING_SEGMENT_SLOTS
    starting_slots = system.workers * segments * (per_segment + passes * per_pass)
    return Work(
        load_slots=loads * (_SLIDING_LOAD_SLOTS + starting_slots),
        **{f"{mode}_macs": loads * worker_slots(block.rows * window.dilation, system) * SLIDING_WIDTH**3},
    )


def _vertical(block: ProductBlock, window: Sliding, system: System) -> Work:
    """Count the kernel in which each float16 lane sums for another group, as depthwise gradients do."""
    outputs = ceil_div(block.batch, lanes(2)) * block.columns * block.rows
    segments = worker_slots(outputs * block.inner * math.prod(window.sides[:-1]), system)
    slots = segments * (_VERTICAL_SEGMENT_SLOTS + 2 * window.sides[-1])
    setup_slots = system.workers * (DOT_SETUP_SLOTS + outputs * _VERTICAL_OUTPUT_SLOTS)
    return Work(vector_slots=setup_slots + slots)


def fastest(kernels: Sequence[Work], system: System) -> Work:
    """Return the work of whichever kernel is fastest, for each candidate of a search."""

    def faster(first: Work, second: Work) -> Work:
        return first.where(compute_cycles(first, system) <= compute_cycles(second, system), second)

    return functools.reduce(faster, kernels)
