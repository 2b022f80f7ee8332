"""Each half of these sums overflows or rounds badly by itself, and the whole is exact."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from oracle import chip, typed

import ipujax

SYSTEM = chip(5, ipus=4, tile_bytes=2**23)
MESH = AbstractMesh((2,), ("a",), (AxisType.Auto,))
X = np.full((3, 8), 128, np.float16)
W = np.repeat(np.float16([257, -256]), 4)[:, None].repeat(2, 1)  # the halves give 131,584 and -131,072


def cut(x, *spec):
    return lax.with_sharding_constraint(x, NamedSharding(MESH, jax.P(*spec)))


def wide(x, w):
    return jnp.dot(x, w, preferred_element_type=jnp.float32)


SUMS = {
    "product": lambda x, w: x @ w,
    "bfloat16 product": lambda x, w: (x + 1).astype(jnp.bfloat16) @ (w + 2 * (w > 0)).astype(jnp.bfloat16),
    "convolution": lambda x, w: lax.conv(x[:, :, None], w.T[:, :, None], (1,), "VALID"),
    "cast": lambda x, w: wide(x, w).astype(jnp.float16),
    "cast to bfloat16": lambda x, w: wide(x + 1, w).astype(jnp.bfloat16),
    "cast to integers": lambda x, w: (wide(x / 4096, w + 4)).astype(jnp.int32),
    "cast after views": lambda x, w: wide(x, w).T.reshape(-1).astype(jnp.float16),
    "two products and a bias": lambda x, w: (x @ w).T + 1 + ((2 * x) @ w).T,
    "overflow of the whole": lambda x, w: (x @ (w + 100)).astype(jnp.float32),
    "sum": lambda x, w: (128 * w).sum(0),
    "in a loop": lambda x, w: lax.scan(lambda total, _: (total + x @ w, None), 0 * x[:, :2], length=2)[0],
}


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_is_narrowed_only_once_it_is_whole(name):
    step = ipujax.jit(lambda x, w: SUMS[name](cut(x, None, "a"), cut(w, "a")), system=SYSTEM)
    assert step.report(X, W).seconds["links"] > 0
    got, wanted = step(X, W), jax.jit(SUMS[name])(X, W)
    assert got.dtype == wanted.dtype
    np.testing.assert_array_equal(got, wanted)


def test_strict_execution_narrows_as_late():
    step = ipujax.jit(lambda x, w: x @ cut(w, "a") + 1, system=SYSTEM, execution="strict")
    np.testing.assert_array_equal(step(X, W), 513)


def test_the_gradient_of_a_broadcast_is_summed_in_float32():
    def fn(bias, w):
        return jax.vjp(lambda bias: jnp.broadcast_to(bias, w.shape), bias)[1](cut(128 * w, "a"))[0]

    np.testing.assert_array_equal(ipujax.jit(fn, system=SYSTEM)(W[0], W), 512)


@pytest.mark.parametrize(("partials", "dtype"), [("float32", jnp.float32), ("float16", jnp.float16)])
def test_the_links_carry_the_type_of_the_partial_sums(partials, dtype):
    plan = ipujax.jit(lambda x, w: x @ cut(w, "a"), system=SYSTEM, partials=partials).plan(X, W)
    (reduced,) = (node for node in plan.sections[0].program.graph.nodes if node.name == "all_reduce")
    assert reduced.inputs[0].dtype == dtype


def test_mixed_precision_gradients_of_a_cut_batch_still_meet_once_in_the_update():
    def link_seconds(micro_batches):
        sgd, w = optax.sgd(1.0), typed(512, 512)
        step = ipujax.train_step(
            lambda w, x: jnp.tanh(cut(x, "a") @ w.astype(x.dtype)).mean(),
            sgd,
            system="bow-pod4",
            micro_batches=micro_batches,
        )
        return step.report(w, sgd.init(w), typed(8 * micro_batches, 512, dtype=jnp.float16)).seconds["links"]

    assert link_seconds(4) < 2 * link_seconds(1)
