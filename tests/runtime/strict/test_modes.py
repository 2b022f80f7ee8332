"""Strict execution gives the default mode's results, in every transform and with the IPU's float16."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from corruptions import calls
from oracle import assert_close, chip, integers, normal

import ipujax


def both(transform, *args, **kwargs):
    return [transform(execution=mode)(*args, **kwargs) for mode in ("strict", "tiles")]


@pytest.mark.parametrize("name", ["jit", "train_step", "tile_map"])
def test_calls_over_several_ipus_and_replicas(name):
    strict, tiled = (
        step(*args) for step, args in (calls(execution=mode)[name] for mode in ("strict", "tiles"))
    )
    assert_close(strict, tiled)


def layers(weights, x):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights["layers"])[0]


def test_pipelined_inference_and_streamed_training():
    weights, x = {"layers": normal(4, 96, 96) / 9}, normal(8, 96)
    options = {"micro_batches": 4, "system": chip(3, ipus=2), "execution": "strict"}
    assert_close(ipujax.pipeline(layers, stages=["layers/1"], **options)(weights, x), layers(weights, x))

    def loss(weights, x):
        return (layers(weights, x) ** 2).mean()

    options |= {"system": chip(3, tile_bytes=90_000), "offload": "auto"}
    step = ipujax.train_step(loss, optax.sgd(1.0), **options)
    assert step.plan(weights, step.init(weights), x).streamed_bytes
    new, _, _ = step(weights, step.init(weights), x)
    assert_close(jax.tree.map(jnp.subtract, weights, new), jax.grad(loss)(weights, x), 1e-3)


def test_stochastic_rounding_draws_the_same_bits():
    """Small whole numbers add up exactly in any order, so only the last rounding is left to differ."""

    def fn(x, w, ids):
        return x * 1.001, x @ w, (x * 9).sum(0), jax.ops.segment_sum(x * 9, ids, 3)

    args = (
        integers(0, 99, 37, 301).astype(np.float16),
        integers(0, 3, 301, 5).astype(np.float16),
        integers(0, 3, 37),
    )
    strict, tiled = both(
        lambda **mode: ipujax.jit(fn, system=chip(23), **mode), *args, rounding_key=jax.random.key(0)
    )
    assert_close(strict, tiled, 0)
    assert all((ours != nearest).any() for ours, nearest in zip(strict, jax.jit(fn)(*args)))


@pytest.mark.parametrize("overflow", ["saturate", "nan"])
@pytest.mark.parametrize("partials", ["float32", "float16"])
def test_overflow(overflow, partials):
    x = np.full((3, 999), 200, np.float16)
    options = {"system": chip(23), "overflow": overflow, "partials": partials, "execution": "strict"}
    results = ipujax.jit(
        lambda x: (x @ x.T, jax.lax.reduce_sum(x, [1]), jax.lax.reduce_prod(x, [1]), x * x * x), **options
    )(x)
    for result in results:
        np.testing.assert_array_equal(
            result, np.full(result.shape, 65504 if overflow == "saturate" else np.nan)
        )


def test_float16_partial_sums_are_rounded_on_each_tile():
    a, b = normal(8, 4096, dtype=np.float16), normal(4096, 8, dtype=np.float16)
    strict, tiled = both(
        lambda **mode: ipujax.jit(jnp.matmul, system=chip(4), partials="float16", **mode), a, b
    )
    exact = a.astype(float) @ b.astype(float)
    assert_close(strict, tiled, 2e-3)
    assert abs(strict - exact).mean() > 2 * abs(exact.astype(np.float16) - exact).mean()
