"""`row_wise` updates only the rows that a step looked up, at a cost that does not depend on the others."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipujax

ROWS, WIDTH = 41, 6
SMALL = ipujax.system("bow-pod4", tiles=8)


def loss(params, batch, key):
    """Look rows up twice: through a cast and a `jit`, and by indices that come from the key."""
    embed = nn.Embed(*params["embed"]["embedding"].shape, dtype=jnp.float32)
    x = embed.apply({"params": params["embed"]}, batch["ids"]).sum(1)
    drawn = params["embed"]["embedding"][jax.random.randint(key, (2,), 0, ROWS)]
    return ((jnp.tanh(x @ params["dense"]) @ drawn.T - batch["y"][:, None]) ** 2).mean()


def first_params():
    rng = np.random.default_rng(0)
    table, dense = (jnp.asarray(rng.normal(size=(n, WIDTH)), jnp.float32) for n in (ROWS, WIDTH))
    return {"embed": {"embedding": table}, "dense": dense}


def batch_of(seed):
    rng = np.random.default_rng(seed)
    return {"ids": rng.integers(-2, ROWS, (8, 2), np.int32), "y": rng.normal(size=8).astype(np.float32)}


def lazy_step(optimizer, params, state, batch, key, count):
    """Update everything in plain JAX, and then put back the rows that got no gradient."""

    def mean(params):
        parts = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), batch)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(count))
        return jax.vmap(loss, (None, 0, 0))(params, parts, keys).mean()

    gradients = jax.grad(mean)(params)
    is_used = (gradients["embed"]["embedding"] != 0).any(1, keepdims=True)
    updates, new_state = optimizer.update(gradients, state, params)
    return jax.tree.map(
        lambda new, old: jnp.where(is_used, new, old) if new.shape == (ROWS, WIDTH) else new,
        (optax.apply_updates(params, updates), new_state),
        (params, state),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"execution": "strict", "shards": 2},
        {"micro_batches": 2, "replicas": 2, "loss_scale": "auto"},
        pytest.param(
            {"micro_batches": 4, "stages": ["dense"], "offload": "optimizer", "execution": "strict"},
            marks=pytest.mark.slow,
        ),
        pytest.param({"micro_batches": 2, "schedule": "phased"}, marks=pytest.mark.slow),
    ],
    ids=lambda options: "-".join(options),
)
def test_a_step_moves_the_used_rows_as_adam_does_and_no_others(options):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.05, weight_decay=0.1))
    step = ipujax.train_step(loss, optimizer, row_wise=["embed"], system=SMALL, **options)
    oracle = jax.jit(lazy_step, static_argnums=(0, 5))
    count = options.get("micro_batches", 1) * options.get("replicas", 1)
    params = first_params()
    state, wanted = step.init(params), (params, optimizer.init(params))
    for seed in range(3):
        key, before = jax.random.key(seed), params["embed"]["embedding"]
        params, state, _ = step(params, state, batch_of(seed), key)
        wanted = oracle(optimizer, *wanted, batch_of(seed), key, count)
        assert 0 < (params["embed"]["embedding"] == before).all(1).sum() < ROWS
    for own, other in zip(jax.tree.leaves((params, state)), jax.tree.leaves(wanted)):
        np.testing.assert_allclose(own, other, atol=2e-5)


def report_of(rows, **options):
    params = {"table": jax.ShapeDtypeStruct((rows, 64), "float32")}
    step = ipujax.train_step(lambda p, ids: (p["table"][ids] ** 2).mean(), optax.adam(0.1), **options)
    return step.report(params, jax.eval_shape(step.init, params), jax.ShapeDtypeStruct((2048,), "int32"))


def test_time_does_not_grow_with_the_table_and_it_has_no_gradient():
    options = {"system": "bow-pod4", "replicas": 2, "micro_batches": 2, "device_iterations": 1000}
    small, large = (report_of(rows, row_wise=["table"], **options) for rows in (10_000, 1_000_000))
    assert large.fits  # the table and its two moments take 82% of the chip
    assert large.step_seconds < 1.02 * small.step_seconds
    assert not report_of(1_000_000, **options).fits


def test_only_the_used_rows_cross_from_streaming_memory():
    options = {"row_wise": ["table"], "offload": "auto", "device_iterations": 1000}
    small, large = (report_of(rows, **options) for rows in (5_000_000, 20_000_000))
    assert large.fits and large.step_seconds == small.step_seconds
    assert large.step_seconds > 2 * 3 * 2048 * 64 * 4 / large.plan.system.ipu_copy_bytes_per_second


def test_an_index_beyond_the_table_is_filled_or_clipped_as_in_jax():
    def both(params, ids):
        filled, clipped = (jnp.take(params["table"], ids, 0, mode=mode) for mode in ("fill", "clip"))
        return clipped.sum(), filled

    step = ipujax.train_step(both, optax.sgd(1.0), row_wise=["table"], has_aux=True, system=SMALL)
    params, ids = {"table": jnp.arange(40.0).reshape(20, 2)}, jnp.array([3, 50, 3])
    new, _, (_, filled) = step(params, step.init(params), ids)
    np.testing.assert_array_equal(filled[0], both(params, ids)[1])
    gradient, _ = jax.grad(both, has_aux=True)(params, ids)
    np.testing.assert_array_equal(new["table"], params["table"] - gradient["table"])


def test_rows_go_through_every_cast_of_their_table_and_a_huge_index_is_clipped_to_the_last():
    def rounded(params, ids):
        table = params["table"].astype(jnp.int8).astype(jnp.float32)
        return jnp.take(table, ids, 0, mode="clip").sum()

    step = ipujax.train_step(rounded, optax.sgd(1.0), row_wise=["table"], system=SMALL)
    params, ids = {"table": jnp.array([[0.5], [1.5], [20.5]])}, np.array([1, 2**32 - 1], np.uint32)
    assert step(params, step.init(params), ids)[-1] == 21


def test_a_loss_that_returns_its_table_is_refused():
    def fn(params, ids):
        return params["table"][ids].sum(), params

    step = ipujax.train_step(fn, optax.sgd(1.0), row_wise=["table"], has_aux=True)
    params = {"table": jnp.ones((4, 2))}
    with pytest.raises(ValueError, match="may not return all of params/table"):
        step.plan(params, step.init(params), jnp.arange(2))


@pytest.mark.parametrize(
    ("fn", "name", "optimizer", "message"),
    [
        (lambda p, ids: (p["table"][ids] @ p["table"].T).sum(), "table", optax.sgd(1), "into a transpose"),
        (lambda p, ids: p["table"][ids, :2].sum(), "table", optax.sgd(1), "only look up whole rows"),
        (lambda p, ids: p["table"][ids + p["bias"].argmax()].sum(), "table", optax.sgd(1), "on the batch"),
        (lambda p, ids: p["bias"].sum(), "table", optax.sgd(1), "never looks up params/table"),
        (lambda p, ids: p["bias"][ids].sum(), "bias", optax.sgd(1), "must be a matrix of floats"),
        (lambda p, ids: p["table"][ids].sum(), "tabel", optax.sgd(1), "no parameter has 'tabel'"),
        (lambda p, ids: p["table"][ids].sum(), "table", optax.adafactor(1), "its table's shape"),
        (lambda p, ids: p["table"][ids].sum(), "table", optax.MultiSteps(optax.sgd(1), 2), "micro_batches"),
    ],
)
def test_what_cannot_be_updated_by_rows_is_refused(fn, name, optimizer, message):
    params = {"table": jnp.ones((256, 128)), "bias": jnp.ones(4)}
    step = ipujax.train_step(fn, optimizer, row_wise=[name])
    with pytest.raises(ValueError, match=message):
        step.report(params, jax.eval_shape(step.init, params), jax.ShapeDtypeStruct((8,), "int32"))
