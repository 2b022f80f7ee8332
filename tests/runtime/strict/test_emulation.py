"""`emulate` shows what really lies on the tiles, and the report charges for what really moves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_close, chip, integers, normal, typed

import ipujax
from ipujax.plan.tiles.exchanges import Direction

SIZE = st.sampled_from([37, 13, 64, 101, 2])


def product(m, k, n):
    return lambda a, b: jnp.tanh(a @ b).T.reshape(n, -1).sum(0), normal(m, 9 * k), normal(9 * k, n)


def attention(m, k, n):
    return (
        lambda q, x: jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", q, x)).max(),
        normal(3, m, n),
        normal(3, k, n),
    )


def messages(m, k, n):
    def fn(x, senders, receivers):
        return jax.ops.segment_sum(x[senders], receivers, m).argmax(1)

    return fn, normal(m, n), integers(0, m, 7 * k), integers(0, m, 7 * k, seed=1)


def pooling(m, k, n):
    def fn(x, kernel):
        x = jax.lax.conv(x, kernel, (1, 1), "SAME")
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 1, 3, 2), (1, 1, 2, 1), "SAME").sum()

    return jax.grad(fn), normal(1, 2, m, k), normal(3, 2, 3, 3)


@pytest.mark.parametrize("case", [product, attention, messages, pooling])
@settings(max_examples=1 + settings().max_examples // 4)  # each superstep is compiled on its own
@given(SIZE, SIZE, SIZE, st.sampled_from([23, 160, 5]), st.sampled_from([None, 0.001]))
def test_the_bytes_that_move_are_the_bytes_that_are_priced(case, m, k, n, tiles, proportion):
    """The price is for the busiest tile, which may happen to hold some of what it needs already."""
    fn, *args = case(m, k, n)
    step = ipujax.jit(fn, system=chip(tiles, tile_bytes=2**22), memory_proportion=proportion)
    plan = step.plan(*args)
    states = list(step.emulate(*args))
    assert [state.name for state in states] == [superstep.name for superstep in plan.supersteps]
    for state, superstep in zip(states, plan.supersteps):
        rule, cuts = superstep.rule, [1, 1, 2, 1]
        on_shared_bus = 2 if any(rule.shares_bus(position, cuts) for position in range(2)) else 1
        assert state.received_bytes.max() <= on_shared_bus * superstep.work.exchange_bytes
        assert (state.held_bytes <= plan.memory.peak_bytes).all()
        if not superstep.exchanges:
            assert not state.received_bytes.any()
    moved_bytes = sum(state.received_bytes.max() for state in states)
    priced_bytes = sum(superstep.work.exchange_bytes for superstep in plan.supersteps)
    assert tiles == 5 or priced_bytes <= 3 * moved_bytes + 256 * len(states)


def test_received_bytes_are_those_that_other_tiles_held():
    """Counted again from the values in the blocks, each of which is unique."""
    x = np.arange(1.0, 1 + 60 * 50, dtype=np.float32).reshape(60, 50)
    (state,) = ipujax.jit(lambda x: -x.reshape(50, 60).T[::-1], system=chip(7)).emulate(x)
    for tile in range(7):
        blocks = state.blocks(0, tile)
        before, after = (set(abs(blocks.get(name, np.zeros(1))).ravel()) - {0} for name in ("x", "neg 0"))
        assert state.received_bytes[0, tile] == 4 * len(after - before) > 0
        assert state.held_bytes[0, tile] == sum(block.nbytes for block in blocks.values())


def test_an_operand_that_stays_is_not_charged_for():
    queries, keys = typed(8, 16, 1, 64, dtype=jnp.float16), typed(8, 16, 2048, 64, dtype=jnp.float16)
    (step,) = ipujax.jit(lambda q, k: jnp.einsum("bhqd,bhkd->bhqk", q, k)).plan(queries, keys).supersteps
    blocks = [
        e.footprint.tensor.block_elements(step.split.counts)
        for e in step.exchanges
        if e.direction is Direction.IN
    ]
    assert len(blocks) == len(step.exchanges) and sum(blocks) <= step.work.exchange_bytes <= 2 * sum(blocks)


def whole(state, name, tiles):
    return np.concatenate([np.ravel(state.blocks(0, tile).get(name, ())) for tile in range(tiles)])


def test_loops_yield_each_trip_and_branches_the_way_taken():
    def fn(x, rows, limit):
        x, sums = jax.lax.scan(lambda x, row: (x + row, x.sum()), x, rows, reverse=True)
        x = jax.lax.while_loop(lambda x: x.max() < limit, lambda x: x * 2, x)
        return jax.lax.cond(limit > 0, jnp.negative, jnp.exp, x) + sums[0]

    args = np.ones(320, np.float32), np.ones((3, 320), np.float32), np.float32(30)
    states = list(ipujax.jit(fn, system=chip(5)).emulate(*args))
    names = [state.name for state in states]
    assert (names.count("reduce_sum"), names.count("mul"), names.count("reduce_max")) == (3, 3, 4)
    assert "neg" in names and "exp" not in names and {"scan", "while", "cond"} <= set(names)
    last = next(name for name in reversed(states[-1].blocks(0, 0)) if name.startswith("add"))
    assert_close(whole(states[-1], last, 5).astype(np.float32), jax.jit(fn)(*args))


def test_copies_between_ipus_and_from_the_host_are_received():
    def fn(x):
        with ipujax.virtual_graph(0):
            y = x + 1
        with ipujax.virtual_graph(1):
            return y * 2

    states = ipujax.jit(fn, system=chip(4, ipus=2), host_argnums=0).emulate(normal(64, 8))
    received = {state.name: state.received_bytes.sum(1).tolist() for state in states}
    assert received == {"host copy": [2048, 0], "add": [0, 0], "link copy": [0, 2048], "mul": [0, 0]}


def test_it_takes_nnx_modules_and_names_blocks_by_their_paths():
    model = nnx.Linear(40, 30, rngs=nnx.Rngs(0))
    *_, state = ipujax.jit(lambda model, x: model(x), system=chip(3)).emulate(model, normal(4, 40))
    np.testing.assert_array_equal(
        np.sort(whole(state, "model/kernel", 3))[-9:], np.sort(model.kernel[...], None)[-9:]
    )


def test_wrong_use_is_refused():
    step = ipujax.jit(jnp.negative, system=chip(2))
    with pytest.raises(TypeError, match="needs arrays"):
        step.emulate(typed(4))
    with pytest.raises(ipujax.OutOfTileMemory):
        step.emulate(normal(999, 999))
    with pytest.raises(IndexError, match="no tile 2 on IPU 0"):
        next(step.emulate(normal(4))).blocks(0, 2)
