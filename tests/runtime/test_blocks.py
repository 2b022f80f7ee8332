"""The runtime works on the blocks that the plan describes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import chip, integers, normal

import ipujax
from ipujax.runtime import Mode
from ipujax.runtime.strict.stores import cut
from ipujax.runtime.strict.supersteps import Chip, initial_stores


def layer(table, w, ids):
    x = jax.nn.softmax(table[ids] @ w)
    return jnp.cumsum(x, 0), jax.ops.segment_sum(x, ids, 9).max(1)


@pytest.mark.parametrize(("tiles", "proportion"), [(7, None), (1472, None), (23, 0.003)])
def test_blocks_have_the_sizes_that_the_memory_plan_counted(tiles, proportion):
    args = normal(53, 301), normal(301, 37), integers(0, 53, 101)
    plan = ipujax.jit(layer, system=chip(tiles), memory_proportion=proportion).plan(*args)
    (section,), counted = plan.sections, [buffer for buffer in plan.memory.buffers if buffer.value]

    def run(*args):
        program, received = section.program, []
        held = Chip(program, initial_stores(program, args), Mode("strict"))
        for step in plan.supersteps:
            fetches = (exchange for exchange in step.exchanges if exchange.direction == "in")
            received.append(
                [held.fabric.fetch(exchange, step.split, tiles).blocks[0] for exchange in fetches]
            )
            held.run(step)
        return [held.stores[buffer.value].blocks for buffer in counted], received

    made, received = jax.eval_shape(run, *args)
    assert len(counted) > 8 and max(buffer.tiles for buffer in counted) > 1
    for buffer, blocks in zip(counted, made):
        assert (blocks.shape[0], blocks.size * blocks.dtype.itemsize) == (
            buffer.tiles,
            buffer.tiles * buffer.tile_bytes,
        )
    for step, blocks in zip(plan.supersteps, received):
        assert sum(block.size * block.dtype.itemsize for block in blocks) <= step.temporary_bytes
    assert proportion is None or any(step.split.serial > 1 for step in plan.supersteps)


def test_each_tile_holds_its_own_slice():
    x = normal(10, 7)
    blocks = cut(x, (4, 2))
    padded = np.pad(x, ((0, 2), (0, 1)))
    for tile, (i, j) in enumerate(np.ndindex(4, 2)):
        np.testing.assert_array_equal(blocks[tile], padded[3 * i : 3 * i + 3, 4 * j : 4 * j + 4])


def test_rounding_follows_the_split_of_a_contraction():
    """Each block's sum is exact, and adding them in order loses what a float32 cannot hold."""
    step = ipujax.jit(jnp.matmul, system=chip(8))
    a, b = np.zeros((1, 4096), np.float32), np.ones((4096, 1), np.float32)
    (matmul,) = step.plan(a, b).supersteps
    blocks = matmul.split.counts[1]
    width = -(-4096 // blocks)
    a[0, 0], a[0, width::width], a[0, width + 1 :: width] = 2.0**24, 2.0**10 + 1, -(2.0**10)
    assert blocks > 2 and a.sum(dtype=float) == 2**24 + blocks - 1
    assert step(a, b) == 2**24  # every other block sums to 1, which is half a unit in the last place
