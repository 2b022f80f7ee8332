import itertools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import typed

import ipujax
from ipujax import ops
from ipujax.graph.build import build_graph
from ipujax.plan.tiles.cost import Flows, Inflow, Outflow, early_stages, kernel_cost, must_leave
from ipujax.plan.tiles.layout import Split, block_elements, spread
from ipujax.plan.tiles.search import search
from ipujax.plan.tiles.target import Budget
from ipujax.timing import on_chip_cycles

SYSTEM = ipujax.system("bow", tiles=24)


def product(m, k, n):
    (node,) = build_graph(jax.make_jaxpr(jnp.matmul)(typed(m, k), typed(k, n))).nodes
    return ops.describe(node, SYSTEM, "float32"), tuple(value.nbytes for value in node.inputs)


@pytest.mark.parametrize("sizes", [(512, 512, 512), (1, 4096, 300), (777, 40, 9), (8, 9000, 8)])
def test_no_other_cut_of_a_product_is_much_faster(sizes):
    (rule, stored), budget = product(*sizes), Budget(SYSTEM, 24, 2**30)
    (result,) = rule.results
    home = block_elements(result.shape, spread(result.shape, 4, 24).counts)

    def cycles(variant, counts):
        split = Split(counts, (1, 1, 1), ())
        outflows = (Outflow(0, home),) if must_leave(variant, split, 0) else ()
        flows = Flows((Inflow(0, stored[0]), Inflow(1, stored[1])), outflows, False)
        return on_chip_cycles(kernel_cost(variant, split, flows, budget).work, SYSTEM)

    cuts = [counts for counts in itertools.product(range(1, 25), repeat=3) if math.prod(counts) <= 24]
    least = min(cycles(variant, counts) for variant in rule.variants() for counts in cuts)
    assert 0.999 * least <= search(rule, stored, budget).cycles <= 1.1 * least


@given(*[st.integers(1, 3000)] * 3, st.sampled_from([24, 1472]), st.integers(10, 17))
@settings(max_examples=40)
def test_trying_serial_splits_near_the_fastest_split_first_changes_no_choice(m, k, n, tiles, log2_bound):
    arguments = *product(m, k, n), Budget(SYSTEM, tiles, 2**log2_bound)
    with mock.patch("ipujax.plan.tiles.search._NEAR_FASTEST", math.inf):
        exhaustive = search(*arguments)
    assert search(*arguments) == exhaustive


def test_a_tighter_bound_is_kept_by_taking_serial_splits():
    bounds = 2**22, 2**16, 2**14
    choices = [search(*product(1024, 1024, 1024), Budget(SYSTEM, 24, bound)) for bound in bounds]
    assert all(choice.temporary_bytes <= bound for choice, bound in zip(choices, bounds))
    assert choices[0].split.serial == 1 < choices[1].split.serial < choices[2].split.serial
    assert choices[0].cycles < choices[1].cycles < choices[2].cycles


@pytest.mark.parametrize("depth", [1, 15, 16, 124, 125, 1000, 1472])
def test_each_stage_of_a_reduction_joins_every_partial_result_and_few_at_a_time(depth):
    for stage in early_stages(depth):
        assert stage.groups * stage.holders <= depth <= stage.groups * stage.senders
        assert stage.senders - stage.holders <= 1 and stage.senders < 16
        depth = stage.groups
    assert depth < 16


def test_a_chain_of_many_operands_is_not_costed_for_each():
    def costings(operands):
        with mock.patch("ipujax.plan.tiles.search.kernel_cost", wraps=kernel_cost) as counted:
            assert ipujax.jit(sum).report([typed(67)] * operands).fits
        return counted.call_count

    assert 1 < costings(200) == costings(100)
