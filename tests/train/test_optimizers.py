"""Schedules, and optimizers on float16 parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import assert_close, normal

from ipujax.train import RunConfig
from ipujax.train.loop.optimizers import learning_rate, optimizer


@pytest.mark.parametrize(
    ("decay", "late"), [("constant", 2), ("linear", 0.5), ("cosine", 1 + np.cos(0.75 * np.pi))]
)
def test_the_rate_rises_and_decays(decay, late):
    rate = learning_rate(RunConfig(learning_rate=2, warmup=0.2, decay=decay), 100)
    assert 0 < rate(0) < 0.1
    np.testing.assert_allclose([rate(20), rate(80)], [2, late], rtol=1e-5)


@pytest.mark.parametrize("name", ["adamw", "adam", "lamb", "sgd"])
def test_float16_weights_move_as_the_formula_says(name):
    """The gradient's square underflows float16, and the sum of the weights' squares overflows it."""
    rate = 2000.0 if name == "sgd" else 0.05
    config = RunConfig(optimizer=name, learning_rate=rate, decay="constant", warmup=0, weight_decay=0)
    tx, gradient = optimizer(config, 10), 2.0**-14
    params = {"kernel": jnp.full((200, 200), 2, jnp.float16)}
    grads = {"kernel": jnp.full((200, 200), gradient, jnp.float16).at[0].set(0)}
    new = jax.jit(lambda p: optax.apply_updates(p, tx.update(grads, tx.init(p), p)[0]))(params)["kernel"]
    first_step = {"adamw": rate, "adam": rate, "lamb": rate * 2 * (200 / 199) ** 0.5, "sgd": rate * gradient}
    assert new.dtype == jnp.float16
    np.testing.assert_allclose(new[1:], 2 - first_step[name], atol=1e-3)
    np.testing.assert_array_equal(new[0], 2)


def test_biases_do_not_decay_and_gradients_are_clipped():
    config = RunConfig(
        optimizer="sgd", learning_rate=1, decay="constant", warmup=0, weight_decay=0.1, clip_norm=1
    )
    params = {"kernel": jnp.ones((1, 1)), "bias": jnp.ones(1)}
    tx = optimizer(config, 10)
    updates, _ = tx.update(
        {"kernel": jnp.full((1, 1), 3.0), "bias": jnp.full(1, 4.0)}, tx.init(params), params
    )
    np.testing.assert_allclose([updates["kernel"][0], updates["bias"]], [[-0.7], [-0.8]], rtol=1e-6)


@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_updating_layer_by_layer_gives_optaxs_own_updates_and_state(name):
    def tree(seed):
        layers = {
            f"layer_{i}": {"dense": {"kernel": normal(5, 5, seed=seed + i), "bias": normal(5, seed=seed + i)}}
            for i in range(3)
        }
        return {"body": layers | {"table": normal(7, 5, seed=seed)}, "offset": normal(2, seed=seed)}

    config = RunConfig(
        optimizer=name, learning_rate=0.1, decay="linear", warmup=0.2, weight_decay=0.1, clip_norm=1
    )
    matrices = jax.tree.map(lambda leaf: leaf.ndim > 1, tree(0))
    plain = optax.chain(
        optax.clip_by_global_norm(1),
        getattr(optax, name)(learning_rate(config, 10), weight_decay=0.1, mask=matrices),
    )

    def three_steps(tx):
        params, state = tree(0), tx.init(tree(0))
        for seed in 10, 20, 30:
            updates, state = tx.update(tree(seed), state, params)
            params = optax.apply_updates(params, updates)
        return params, state

    assert_close(three_steps(optimizer(config, 10)), three_steps(plain), 1e-6)
