"""Random functions, meshes and specs, against the same function with no shardings under plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from oracle import assert_close, chip, normal, with_gradient

import ipujax

SYSTEM = chip(5, ipus=12, tile_bytes=2**23)
MESHES = [(2,), (3,), (4,), (2, 2), (2, 3)]
SIZES = 2, 3, 4, 6, 7, 8, 12


def indices(x, count, beyond=0):
    return (np.arange(count) * 5 + 1) % (len(x) + beyond)


def heads(x, w):
    parts = x.reshape(len(x), 2 - x.shape[1] % 2, -1)
    return jax.nn.softmax(parts).reshape(x.shape)


def looped(x, w):
    return lax.scan(lambda x, gain: (jnp.tanh(x @ w @ w.T) * gain, None), x, jnp.arange(1.0, 3))[0]


# Each takes a matrix and a weight with as many rows as that has columns, and gives a matrix.
STEPS = {
    "product": lambda x, w: jnp.tanh(x @ w),
    "residual": lambda x, w: x + jnp.sin(x @ w) @ w.T + (x @ w) @ w.T,
    "gram": lambda x, w: x.T @ x / len(x),
    "transpose": lambda x, w: x.T,
    "bias": lambda x, w: x * w[:, 0] + 1,
    "norm": lambda x, w: (x - x.mean(1, keepdims=True)) * lax.rsqrt(x.var(1, keepdims=True) + 1),
    "softmax": lambda x, w: jax.nn.log_softmax(x, 0),
    "heads": heads,
    "halves": lambda x, w: jnp.subtract(*jnp.stack([x, x * x])[:, None].squeeze(1)),
    "reshape": lambda x, w: x.reshape(x.shape[::-1]),
    "lookup": lambda x, w: x[indices(x, 6)],
    "lookup outside": lambda x, w: x.at[indices(x, 7, 2)].get(mode="fill", fill_value=1),
    "segments": lambda x, w: jax.ops.segment_sum(x, indices(x, len(x)), 6),
    "labels": lambda x, w: x - jnp.take_along_axis(x, indices(x.T, len(x))[:, None], 1),
    "mask": lambda x, w: jnp.tril(x) + jnp.arange(x.shape[1]),
    "dropout": lambda x, w: x * jax.random.bernoulli(jax.random.key(0), 0.7, x.shape),
    "join": lambda x, w: jnp.concatenate([x[1:], 2 * x[:1]]),
    "cumulative": lambda x, w: jnp.cumsum(x, 1) + x.argmax(0),
    "loop": looped,
    "branch": lambda x, w: lax.cond(x.sum() > 0, lambda: x @ w, lambda: -jnp.cos(x @ w)),
    "checkpoint": jax.checkpoint(lambda x, w: jnp.tanh(x @ w) @ w.T),
}


@st.composite
def cases(draw):
    sizes = draw(st.sampled_from(MESHES))
    names = ("a", "b")[: len(sizes)]
    mesh = AbstractMesh(sizes, names, (AxisType.Auto,) * len(sizes))
    entries = [None, *names, *[names] * (len(names) > 1), jax.P.UNCONSTRAINED]

    def sharding():
        first, second = draw(st.sampled_from(entries)), draw(st.sampled_from(entries))
        used = [{*entry} if isinstance(entry, str | tuple) else set() for entry in (first, second)]
        return NamedSharding(mesh, jax.P(first, None if used[0] & used[1] else second))

    x = normal(*(draw(st.sampled_from(SIZES)) for _ in "mn"))
    steps, weights, shape = [], [], x
    for name in draw(st.lists(st.sampled_from(list(STEPS)), min_size=2, max_size=5)):
        weights.append(0.4 * normal(shape.shape[1], draw(st.sampled_from(SIZES)), seed=len(weights)))
        steps.append((name, *(sharding() if draw(st.booleans()) else None for _ in "xw")))
        shape = jax.eval_shape(STEPS[name], shape, weights[-1])
    return steps, x, weights


def function(steps, is_annotated):
    def placed(x, sharding):
        return lax.with_sharding_constraint(x, sharding) if sharding and is_annotated else x

    def fn(x, weights):
        for (name, of_x, of_w), w in zip(steps, weights):
            x = STEPS[name](placed(jnp.asarray(x), of_x), placed(jnp.asarray(w), of_w))
        return x

    return fn


@given(cases(), st.sampled_from(["tiles", "tiles", "fused", "strict"]))
def test_annotations_change_no_value_and_no_gradient(case, execution):
    steps, *args = case
    step = ipujax.jit(with_gradient(function(steps, True)), system=SYSTEM, execution=execution)
    assert_close(step(*args), jax.jit(with_gradient(function(steps, False)))(*args))


@given(cases(), st.integers(2, 5))
def test_chosen_shards_change_no_gradient_from_outside(case, shards):
    steps, *args = case
    fn = function(steps, False)
    step = ipujax.jit(fn, system=SYSTEM, shards=shards)
    assert_close(jax.jit(with_gradient(step))(*args), jax.jit(with_gradient(fn))(*args))


@pytest.mark.slow
@given(cases(), st.booleans(), st.sampled_from(["grouped", "phased"]), st.booleans())
def test_no_mesh_changes_an_update(case, is_annotated, schedule, recompute):
    steps, x, weights = case
    batch = np.stack([x, x[::-1], -x, 2 * x])
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0, 0.9))

    def loss(weights, micro_batch, is_annotated=is_annotated):
        return jnp.sin(function(steps, is_annotated)(micro_batch[0], weights)).mean()

    def update(weights):
        mean_loss = lambda weights: sum(loss(weights, x[None], False) for x in batch) / 4  # noqa: E731
        changes, state = optimizer.update(jax.grad(mean_loss)(weights), optimizer.init(weights))
        return optax.apply_updates(weights, changes), state

    options = {"micro_batches": 2, "replicas": 2, "shards": 1 if is_annotated else 3}
    step = ipujax.train_step(
        loss, optimizer, system=SYSTEM, schedule=schedule, recompute=recompute, **options
    )
    assert_close(step(weights, step.init(weights), batch)[:2], jax.jit(update)(weights), 1e-3)
