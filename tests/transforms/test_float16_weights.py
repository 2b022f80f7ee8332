"""Float16 weights train as float32 ones do, or their optimizer's state is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipujax

# The last is such as that of an embedding row which a batch does not use.
GRADIENTS = [1e-3, 1e-4, 2e-3, 1e-4, 1e-3, 0.0]
SQUARING = {
    "adam": optax.adam(1e-2),
    "lamb": optax.lamb(1e-2),
    "rmsprop": optax.rmsprop(1e-2),
    "adagrad": optax.adagrad(1e-2, 0.0),
    "adabelief": optax.adabelief(1e-2),
    "novograd": optax.novograd(1e-2),
    "adafactor": optax.adafactor(1e-2),
    "injected": optax.inject_hyperparams(optax.adamw)(1e-2),
    "guarded": optax.apply_if_finite(optax.adam(1e-2, mu_dtype=jnp.float16), 3),
    "accumulated": optax.MultiSteps(optax.adam(1e-2), 2),
}
OTHERS = {
    "adamax": optax.adamax(1e-2),
    "lars": optax.lars(1.0, trust_coefficient=0.01),
    "clipped": optax.chain(optax.clip_by_global_norm(1e-5), optax.sgd(1e3, 0.9)),
}


def loss(w, gradient):
    return (w.astype(jnp.float32) * gradient).sum()


def plain(optimizer):
    w = jnp.ones(2)
    state, update = optimizer.init(w), jax.jit(optimizer.update)
    for gradient in GRADIENTS:
        updates, state = update(jnp.full(2, gradient), state, w)
        w = w + updates
    return w


@pytest.mark.parametrize(
    ("name", "loss_scale"), [*((name, None) for name in SQUARING | OTHERS), ("adam", "auto"), ("lamb", 512)]
)
def test_float16_weights_follow_float32(name, loss_scale):
    optimizer = (SQUARING | OTHERS)[name]
    step = ipujax.train_step(loss, optimizer, loss_scale=loss_scale, execution="fused")
    w = jnp.ones(2, jnp.float16)
    state = first = step.init(w)
    for gradient in GRADIENTS:
        w, state, _ = step(w, state, np.full((1, 2), gradient, np.float32))
    assert w.dtype == jnp.float16
    assert [x.dtype for x in jax.tree.leaves(state)] == [x.dtype for x in jax.tree.leaves(first)]
    assert plain(optimizer)[0] < 0.99
    np.testing.assert_allclose(w, plain(optimizer), atol=0.003)


@pytest.mark.parametrize("loss_scale", [None, 512])
@pytest.mark.parametrize("name", SQUARING)
def test_squares_in_float16_are_refused(name, loss_scale):
    step, w = ipujax.train_step(loss, SQUARING[name], loss_scale=loss_scale), jnp.ones(2, jnp.float16)
    state = jax.tree.map(lambda x: x.astype(jnp.float16) if x.dtype == jnp.float32 else x, step.init(w))
    with pytest.raises(ValueError, match=r"opt_state.* is float16, but holds squares.*step\.init"):
        step(w, state, np.ones((1, 2), np.float32))


def test_plain_momentum_stays_float16_unless_the_loss_is_scaled():
    w, optimizer = jnp.ones(2, jnp.float16), optax.sgd(optax.linear_schedule(1, 0, 9), 0.9)
    assert ipujax.train_step(loss, optimizer).init(w)[0].trace.dtype == jnp.float16
    assert ipujax.train_step(loss, optimizer, loss_scale=8).init(w)[0].trace.dtype == jnp.float32


def test_a_float16_first_moment_may_follow_clipping():
    lamb = optax.chain(optax.scale_by_adam(mu_dtype=jnp.float16), optax.scale_by_trust_ratio())
    step = ipujax.train_step(loss, optax.chain(optax.clip_by_global_norm(1), lamb))
    w = jnp.ones(2, jnp.float16)
    assert step.report(w, step.init(w), np.ones((1, 2), np.float32)).fits


def test_frozen_float16_weights_are_not_differentiated():
    def flops(second):
        optimizer = optax.partition({"a": optax.sgd(0.1), "b": second}, {"a": "a", "b": "b"})
        step = ipujax.train_step(lambda p, x: (x @ p["b"] @ p["a"]).sum(), optimizer)
        x = jax.ShapeDtypeStruct((64, 64), jnp.float16)
        params = {"a": x, "b": x}
        return step.report(params, jax.eval_shape(step.init, params), x).flops

    assert flops(optax.set_to_zero()) < 0.7 * flops(optax.sgd(0.1))


def test_the_tuner_counts_wide_moments():
    w, batch = jnp.ones(64, jnp.float16), np.ones((1, 64), np.float32)
    best = ipujax.tune(loss, SQUARING["adam"], w, batch, keep=1, progress=False).best
    step = ipujax.train_step(loss, SQUARING["adam"], **best.options)
    wide = SQUARING["adam"].init(jnp.ones(64))
    np.testing.assert_array_equal(best.report.peak_bytes, step.report(w, wide, batch).peak_bytes)
