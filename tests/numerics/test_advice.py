"""Following the advice works, for chains of layers whose sizes are drawn at random."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import normal

import ipujax

WIDTH = 8


def chain(params, x):
    for name, w in params.items():
        with jax.named_scope("net"), jax.named_scope(name):
            x = jax.nn.leaky_relu(x @ w.astype(x.dtype), 0.5)
    return x.astype(jnp.float32)


def weights(exponents):
    rotations = (np.linalg.qr(normal(WIDTH, WIDTH, seed=i))[0] for i in range(len(exponents)))
    return {f"layer_{i}": 2.0**e * q for i, (e, q) in enumerate(zip(exponents, rotations))}


def error(got, want):
    got, want = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)]) for tree in (got, want))
    return np.linalg.norm((got - want).astype(float)) / np.linalg.norm(want.astype(float))


@settings(max_examples=4)
@given(
    st.tuples(st.integers(6, 9), st.integers(11, 13), st.integers(-12, 12), st.integers(-4, 4)).flatmap(
        lambda exponents: st.permutations(exponents[:2]).map(lambda two: [0, *two, *exponents[2:]])
    ),
    st.sampled_from(["inf", "saturate", "nan"]),
    st.booleans(),
)
def test_keeping_the_named_modules_gives_float32s_result(exponents, overflow, is_written_in_float16):
    params, x = weights(exponents), normal(16, WIDTH)
    want = chain(params, x)
    x = x.astype(np.float16) if is_written_in_float16 else x
    fn = chain if is_written_in_float16 else ipujax.autocast(chain)
    found = ipujax.jit(fn, overflow=overflow).numerics(params, x)
    assert found.first_overflow.module == "net/layer_2" and f"keep={found.keep}" in str(found)
    mended = ipujax.jit(ipujax.autocast(chain, keep=found.keep), overflow=overflow)
    again = mended.numerics(params, x)
    assert again.first_failure is None and again.tensors  # the earlier layers are still narrow
    assert error(mended(params, x), want) < 0.01


@pytest.mark.slow
@settings(max_examples=6)
@given(st.lists(st.integers(-2, 3), min_size=3, max_size=3), st.integers(-34, -24) | st.integers(17, 22))
def test_the_advised_loss_scale_gives_float32s_gradients(exponents, loss_exponent):
    def loss(params, x):
        return 2.0**loss_exponent * chain(params, x).sum()

    def step(scale):
        """The optimizer's state is the last gradient."""
        return ipujax.train_step(ipujax.autocast(loss), optax.trace(0), loss_scale=scale, execution="fused")

    params, x = weights(exponents), normal(16, WIDTH)
    args = params, step(None).init(params), x
    found = step(None).numerics(*args)
    assert found.remedies[0].options == {"loss_scale": found.loss_scale}
    mended = step(found.loss_scale)
    assert not mended.numerics(*args).remedies
    assert error(mended(*args)[1].trace, jax.grad(loss)(params, x)) < 0.01


def test_a_loop_is_kept_whole_since_its_next_trip_reads_the_large_value():
    def fn(w, x):
        def trip(x, _):
            with jax.named_scope("turn"):
                x = x @ w
            with jax.named_scope("grow"):
                return x * 100, None

        return jax.lax.scan(trip, x, length=4)[0].astype(jnp.float32)

    args = np.eye(4, dtype=np.float16), np.ones((2, 4), np.float16)
    found = ipujax.jit(fn).numerics(*args)
    assert found.keep == ["turn", "grow"]
    assert ipujax.autocast(fn, keep=found.keep)(*args) == pytest.approx(1e8)


def test_a_function_without_modules_is_kept_by_its_lines():
    def fn(x):
        return (x @ x).astype(jnp.float32)

    x = np.full((4, 4), 300, np.float16)
    found = ipujax.jit(fn).numerics(x)
    assert found.keep == [f"test_advice.py:{fn.__code__.co_firstlineno + 1}"]
    assert ipujax.autocast(fn, keep=found.keep)(x) == pytest.approx(360_000)


def test_a_function_that_takes_its_own_gradient_is_told_to_scale_its_loss():
    gradient = jax.grad(lambda params, x: 1e-9 * chain(params, x).sum())
    found = ipujax.jit(gradient).numerics(weights([0]), normal(4, WIDTH, dtype=np.float16))
    assert found.loss_scale is None and "multiply the loss by 32768" in str(found)
