"""The mean over micro-batches: their weights, and its rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipujax

SGD = optax.sgd(1.0)
SMALL = ipujax.system("bow", tiles=8, ipus=4)


@pytest.mark.parametrize("execution", ["tiles", "strict"])
def test_a_weightless_replica_passes_on_the_others_gradients_and_none_of_its_own(execution):
    def loss(w, batch, count):
        hidden = w * batch["x"]
        centred = hidden - jax.lax.pmean(hidden.mean(), "replicas")
        return (centred**2 * batch["mask"]).sum() / count(batch["mask"].sum())

    batch = {"x": jnp.arange(8.0) ** 1.5, "mask": jnp.array([1.0, 1, 1, 0, 0, 0, 1, 1])}

    def plain(w):
        pieces = jax.tree.map(lambda x: x.reshape(2, 2, 2), batch)
        one = jax.vmap(lambda piece: loss(w, piece, lambda n: jnp.maximum(n, 1)))
        weights = pieces["mask"].sum(-1)
        return (jax.vmap(one, axis_name="replicas")(pieces) * weights).sum() / weights.sum()

    step = ipujax.train_step(
        lambda w, piece: loss(w, piece, lambda n: n),
        SGD,
        weight=lambda piece: piece["mask"].sum(),
        system=SMALL,
        replicas=2,
        micro_batches=2,
        axis_name="replicas",
        execution=execution,
    )
    w = jnp.array([0.5, 0.25])
    moved, _, value = step(w, step.init(w), batch)
    assert float(value) == pytest.approx(float(plain(w)), rel=1e-5)
    np.testing.assert_allclose(w - moved, jax.grad(plain)(w), rtol=1e-5)


@pytest.mark.parametrize("invalid", [jnp.nan, jnp.inf, -1.0])
def test_an_invalid_weight_shows_in_the_loss_and_the_parameters(invalid):
    step = ipujax.train_step(
        lambda w, x: w.sum() ** 2, SGD, micro_batches=2, weight=lambda x: x[0], system=SMALL
    )
    moved, _, loss = step(jnp.ones(2), step.init(jnp.ones(2)), jnp.array([1.0, invalid]))
    assert jnp.isnan(loss) and jnp.isnan(moved).all()


@pytest.mark.parametrize(("dtype", "count"), [("float16", 4096), ("bfloat16", 512)])
def test_a_short_running_mean_does_not_stall(dtype, count):
    def moved(execution):
        loss = lambda w, x: (w * x).astype("float32").sum()  # noqa: E731
        step = ipujax.train_step(loss, SGD, micro_batches=count, system=SMALL, execution=execution)
        w = jnp.zeros(256, dtype)
        return step(w, step.init(w), jnp.repeat(jnp.array([1, 1.5], dtype), count // 2))[0]

    on_arrays = moved("tiles")
    assert float(on_arrays.mean(dtype="float32")) == pytest.approx(-1.25, abs=0.01)
    np.testing.assert_array_equal(moved("strict"), on_arrays)
