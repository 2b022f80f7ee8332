import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipujax.ops.tensor import Tensor
from ipujax.plan.tiles.layout import Layout, Split, block_elements, spread


@given(st.lists(st.integers(1, 300), min_size=1, max_size=3).map(tuple), st.sampled_from([2, 7, 24, 60]))
def test_a_spread_tensor_has_nearly_the_smallest_blocks_that_any_cut_gives(shape, tiles):
    """It prefers long rows, which may cost a few elements for each."""
    layout = spread(shape, 128, tiles)
    every = (counts for counts in itertools.product(range(1, tiles + 1), repeat=len(shape)))
    least = min(block_elements(shape, counts) for counts in every if math.prod(counts) <= tiles)
    assert layout.tiles <= tiles and block_elements(shape, layout.counts) <= 2 * least


def test_a_small_tensor_takes_few_tiles():
    assert [spread((n,), 4, 1472).tiles for n in (1, 32, 33, 320)] == [1, 1, 2, 10]


@pytest.mark.parametrize(
    ("axes", "serial_splits", "layout"),
    [
        ((0, 1), (1, 1), Layout((2, 3), (3, 1), 5)),
        ((1, 0), (1, 1), Layout((3, 2), (1, 3), 5)),
        ((0, None), (1, 1), None),  # three tiles want each block
        ((0, 1), (2, 1), None),  # each tile wants two blocks
    ],
)
def test_the_layout_that_a_split_reads_in_place(axes, serial_splits, layout):
    assert Split((2, 3), serial_splits, (3, 1), 5).layout(Tensor((12, 12), 4, axes)) == layout
