import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipujax
from ipujax.graph import top_level


def layer(weights, x, gain):
    wide = jax.nn.gelu(x @ weights["in"] + 1)
    x = x + gain * (wide @ weights["out"])
    return (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 1)


def loss_of(gains, wrap=lambda f: f):
    def loss(params, x):
        for index, (weights, gain) in enumerate(zip(params, gains)):
            with jax.named_scope(f"layer_{index}"):
                x = wrap(layer)(weights, x, gain)
        return jnp.mean(x[:, 0] ** 2)

    return loss


def arguments(widths):
    rng = np.random.default_rng(0)
    shapes = [{"in": (8, width), "out": (width, 8)} for width in widths]
    params = [{name: rng.normal(size=shape).astype("f") / 3 for name, shape in s.items()} for s in shapes]
    return params, rng.normal(size=(8, 8)).astype("f")


def step_of(loss):
    return ipujax.train_step(loss, optax.sgd(1.0), system="bow-pod4", micro_batches=4, stages=["3"])


def test_layers_that_differ_in_a_constant_or_a_shape_keep_their_own_gradients():
    loss = loss_of([0.5, 0.5, -0.5, 0.5, 0.5])
    params, x = arguments([16, 16, 16, 24, 16])
    step = step_of(loss)
    moved, _, _ = step(params, step.init(params), x)
    expected = jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, x))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), moved, expected)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_sharing_a_derivative_changes_no_plan_and_no_name(wrap, monkeypatch):
    params, x = arguments([16] * 5)
    evaluate, evaluated = top_level._evaluate_span, []

    def counted(span, *operands):
        evaluated.append(len(span.nodes))
        return evaluate(span, *operands)

    def described():
        evaluated.clear()
        step = step_of(loss_of([0.5] * 5, wrap))
        report = step.report(params, step.init(params), x).to_dict()
        scopes = {report["strings"][index] for index in report["supersteps"]["scope"]}
        return (report["step_seconds"], report["replica_peak_bytes"], scopes), sum(evaluated)

    monkeypatch.setattr(top_level, "_evaluate_span", counted)
    shared, shared_nodes = described()
    monkeypatch.setattr(top_level, "_is_worth_sharing", lambda span: False)
    apart, all_nodes = described()
    assert shared == apart and {f"layer_{index}" for index in range(5)} <= shared[2]
    assert shared_nodes < all_nodes
