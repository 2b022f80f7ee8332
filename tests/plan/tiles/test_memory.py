import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_close, chip, normal, typed

import ipujax
from ipujax.plan.tiles.memory import FOREVER, Buffer
from ipujax.plan.tiles.peaks import Memory

BIG = typed(4096, 4096)
BIG_BYTES = 4 * 4096**2


def tensors(report):
    """The peak, counted in tensors of the size of BIG."""
    return report.plan.memory.without("code").peak_bytes.sum() / BIG_BYTES


@given(st.lists(st.tuples(*(st.integers(0, most) for most in (6, 7, 99, 7, 7)))))
def test_peaks_equal_a_count_of_every_tile_at_every_step(draws):
    buffers = [
        Buffer("x", (0,), first, tiles, size, start, start + n if n < 7 else FOREVER)
        for first, tiles, size, start, n in draws
    ]
    live = np.zeros((14, 7), int)
    for b in buffers:
        for tile in range(b.first, b.first + b.tiles):
            live[b.start : b.stop, tile % 7] += b.tile_bytes
    memory = Memory(buffers, 1, 7)
    with mock.patch("ipujax.plan.tiles.peaks._STEPS_AT_ONCE", 2):
        np.testing.assert_array_equal(memory.peak_bytes[0], live.max(0))
    np.testing.assert_array_equal(memory.peak_steps[0], live.argmax(0))
    assert [sum(b.tile_bytes for b in memory.at_peak(0, tile)) for tile in range(7)] == live.max(0).tolist()


@pytest.mark.parametrize(
    ("fn", "options", "count"),
    [
        (lambda x: x, {}, 1),
        (lambda x: (x + 1,) * 3, {}, 2),
        (lambda x: jnp.tanh(x * 2) + jnp.exp(x) / x, {}, 2),  # a chain keeps its intermediates out of memory
        (lambda x: x + 1, {"donate_argnums": 0}, 1),
        (lambda x: x.T, {}, 2),
        (lambda x: x.T[1:].sum(), {}, 2),  # a view is read through a buffer
        (lambda x: jax.lax.fori_loop(0, 9, lambda _, x: x + 1, x), {"donate_argnums": 0}, 1),
        (lambda x: jax.lax.scan(lambda x, _: (x + 1, x), x, length=3)[1], {}, 5),
    ],
)
def test_what_is_counted(fn, options, count):
    assert tensors(ipujax.jit(fn, **options).report(BIG)) == pytest.approx(count, rel=0.04)


def test_a_gradient_is_accumulated_as_soon_as_it_exists():
    def loss(w, x):
        for _ in range(20):
            x = jnp.tanh(x @ w)
        return x.sum()

    assert tensors(ipujax.jit(jax.grad(loss)).report(BIG, typed(1, 4096))) < 5


def test_gelu_keeps_only_its_input_for_the_backward_pass():
    def loss(x, w):
        return ((jax.nn.gelu(x @ w) @ w.T) ** 2).sum()

    report = ipujax.jit(jax.grad(loss), memory_proportion=0.02).report(typed(4096, 16), typed(16, 4096))
    assert tensors(report) < 3.5


def test_a_tighter_proportion_is_found_when_it_is_needed():
    args = typed(8192, 8192), typed(8192, 8192)
    assert not ipujax.jit(jnp.matmul, memory_proportion=0.6).report(*args).fits
    assert ipujax.jit(jnp.matmul).report(*args).fits


def test_the_error_says_where_what_and_what_would_help():
    def model(params, x):
        return jnp.outer(x, x) @ params["encoder"]["kernel"]

    step, args = ipujax.jit(model, system=chip(2)), ({"encoder": {"kernel": normal(700, 300)}}, normal(700))
    with pytest.raises(ipujax.OutOfTileMemory) as error:
        step(*args)
    message, peak = str(error.value), step.report(*args).peak_bytes
    assert f"IPU 0, tile {peak.argmax()} of bow: {peak.max():,} bytes needed, 638,976 available" in message
    assert (
        "params/encoder/kernel" in message
        and f"mul at test_memory.py:{model.__code__.co_firstlineno + 1}" in message
    )
    assert "What would help:" in message and "IPUs" in message


def layers(weights, x):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0]


def test_stacked_weights_stream_a_layer_at_a_time():
    args = normal(12, 200, 200) / 14, normal(2, 200)
    assert not ipujax.jit(layers, system=chip(2)).report(*args).fits
    step = ipujax.jit(layers, system=chip(2), offload="auto")
    assert_close(step(*args), layers(*args))
    assert step.plan(*args).streamed_bytes[0] == args[0].nbytes


@pytest.mark.parametrize("options", [{"system": chip(2), "offload": "auto"}, {"system": chip(2, ipus=4)}])
def test_closed_over_weights_are_streamed_or_spread_like_arguments(options):
    weights = [normal(200, 200, seed=i) / 14 for i in range(12)]

    def fn(x):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, x)

    assert not ipujax.jit(fn, system=chip(2)).report(normal(2, 200)).fits
    assert_close(ipujax.jit(fn, **options)(normal(2, 200)), fn(normal(2, 200)))


def test_the_gradient_of_stacked_weights_leaves_a_layer_at_a_time():
    fn, args = jax.grad(lambda w, x: layers(w, x).sum()), (normal(12, 200, 200) / 14, normal(2, 200))
    assert_close(ipujax.jit(fn, system=chip(2), offload="auto")(*args), fn(*args))


def test_streamed_weights_are_cast_where_they_are_used():
    def fn(weights, ids):
        table, stacked, *others = (w.astype(jnp.float16) for w in weights)
        x = layers(stacked, table[ids])
        for w in others:
            x = jnp.tanh(x @ w.T)
        return x

    weights = [
        normal(4000, 200),
        normal(24, 200, 200) / 14,
        *(normal(200, 200, seed=i) / 14 for i in range(9)),
    ]
    args = weights, np.array([3, 3999])
    assert_close(ipujax.jit(fn, system=chip(2), offload="auto")(*args), jax.jit(fn)(*args), 2e-2)


def test_only_the_rows_of_a_streamed_table_are_fetched():
    def seconds(rows):
        step = ipujax.jit(lambda table, ids: table[ids], offload="auto")
        return step.report(typed(rows, 256), typed(1000, dtype=jnp.int32)).seconds["streaming"]

    assert seconds(10**7) == seconds(10**8) > 0


def test_streaming_memory_has_a_capacity_too():
    step = ipujax.jit(layers, system=chip(2, streaming_bytes=10**6), offload="auto")
    with pytest.raises(
        ipujax.OutOfTileMemory, match=r"Streaming Memory.*1,920,000 bytes needed.*1,000,000 available"
    ):
        step(normal(12, 200, 200), normal(2, 200))


def test_training_with_streamed_weights():
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x.sum()

    adam, weights, x = (
        optax.adam(0.1, eps=0.1),
        [normal(150, 150, seed=i) / 12 for i in range(10)],
        normal(4, 150),
    )
    args = weights, adam.init(weights), x
    step = ipujax.train_step(loss, adam, system=chip(2), micro_batches=2, offload="auto")
    assert (
        not ipujax.train_step(loss, adam, system=chip(2), micro_batches=2, offload="optimizer")
        .report(*args)
        .fits
    )
    assert_close(
        step(*args), ipujax.train_step(loss, adam, system=chip(64), micro_batches=2, execution="fused")(*args)
    )


def test_a_call_too_large_for_one_ipu_spreads_over_several():
    def model(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x

    args = [normal(200, 200, seed=i) / 14 for i in range(10)], normal(2, 200)
    step = ipujax.jit(model, system=chip(2, ipus=4))
    assert_close(step(*args), model(*args))
    assert step.report(*args).stage_ipus == (0, 1)
    assert ipujax.jit(model, system=chip(2, ipus=4), stages=["3", "6"]).report(*args).stage_ipus == (0, 1, 2)


def test_a_streamed_update_goes_a_slice_at_a_time():
    adam, table = optax.adam(0.1), typed(2**16, 1024)  # 256 MiB, and as much again for its gradient
    step = ipujax.train_step(lambda table, ids: table[ids].sum(), adam, offload="optimizer")
    assert step.report(table, jax.eval_shape(adam.init, table), typed(8, dtype=jnp.int32)).fits


def test_a_loop_over_weights_on_several_ipus():
    def model(weights, x):
        return jax.lax.fori_loop(
            0, 3, lambda _, x: functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, x), x
        )

    args = [normal(200, 200, seed=i) / 14 for i in range(10)], normal(2, 200)
    step = ipujax.jit(model, system=chip(2, ipus=4))
    assert_close(step(*args), model(*args))
    assert step.report(*args).seconds["links"] > 0
