"""A stage that copies its twin's supersteps has those that tiling would give it, and its own results."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from corruptions import programs
from oracle import assert_close, chip, normal, typed

import ipujax
from ipujax.plan.tiles import cache as twins

STAGES = 6
SYSTEM = chip(23, ipus=16)
TABLE = normal(40)


def layer(p, x, key, stage):
    y = jnp.tanh(x @ p["w"] + p["b"] + TABLE) * (1.0 + stage)
    y = jnp.where(jax.random.bernoulli(jax.random.fold_in(key, stage), 0.9, y.shape), y, 0)
    return x + y - y.mean(-1, keepdims=True)


def network(layer):
    def loss(params, x, key):
        for stage, p in enumerate(params):
            with ipujax.virtual_graph(stage), jax.named_scope(f"layer_{stage}"):
                x = layer(p, x, key, stage)
        return x.var()

    return loss


def described(plan):
    """With what a printed plan leaves out."""
    return [
        str(plan),
        plan.counts.tolist(),
        [buffer[:7] for buffer in plan.memory.buffers],
        [
            (step.placement, step.split, step.work, step.temporary_bytes, [node.scope for node in step.nodes])
            for program in programs(plan)
            for step in program.supersteps
        ],
    ]


def stages_copied(layer, rows=8, **options):
    """The tasks that are copies, in a plan that is just the one without any."""
    params = [{"w": typed(40, 40), "b": typed(40)}] * STAGES

    def planned():
        step = ipujax.train_step(network(layer), optax.adam(0.1), system=SYSTEM, micro_batches=2, **options)
        return step.plan(params, jax.eval_shape(step.init, params), typed(rows, 40), jax.random.key(0))

    with mock.patch.object(twins, "_likeness", return_value=None):
        tiled = planned()
    with mock.patch.object(twins, "_copy", wraps=twins._copy) as copy:
        plan = planned()
    assert described(plan) == described(tiled)
    copies = [call.args[-1].program for call in copy.call_args_list]
    return {task.name for task in plan.tasks if task.program in copies}


@pytest.mark.parametrize(
    "options", [{}, {"recompute": True, "replicas": 2, "offload": "optimizer"}, {"shards": 2}]
)
def test_middle_stages_are_copies(options):
    assert stages_copied(layer, **options) >= {"stage 3 forward", "stage 4 forward", "stage 2 backward"}


def test_a_stage_with_other_budget_is_no_copy():
    proportions = (0.6, 0.6, 0.6, 0.6, 0.001, 0.6)
    copied = stages_copied(layer, rows=2048, memory_proportion=proportions)
    assert "stage 3 forward" in copied and "stage 4 forward" not in copied


@pytest.mark.parametrize(
    "last",
    [
        lambda x, is_odd: jnp.where(x > 1, x, float(is_odd)),  # a choice of zero is a product
        lambda x, is_odd: jnp.sin(x) if is_odd else jnp.cos(x),
        lambda x, is_odd: x ** (3 + is_odd),
        lambda x, is_odd: (y := jnp.exp(x)) * (y if is_odd else x),
    ],
    ids=["literal", "primitive", "parameter", "operand"],
)
def test_a_stage_that_differs_in_one_thing_is_no_copy(last):
    copied = stages_copied(lambda p, x, key, stage: last(x @ p["w"] + p["b"], stage == 4))
    assert "stage 3 forward" in copied and "stage 4 forward" not in copied


def test_a_copy_computes_with_its_own_weights_and_literals():
    params = [{"w": 0.1 * normal(40, 40, seed=i), "b": normal(40, seed=i)} for i in range(5)]
    x, key, loss = normal(4, 40), jax.random.key(0), network(layer)
    step = ipujax.train_step(loss, optax.sgd(1.0), system=SYSTEM, execution="strict")
    with mock.patch.object(twins, "_copy", wraps=twins._copy) as copy:
        new, _, _ = step(params, step.init(params), x, key)
    copies = [call.args[-1].program for call in copy.call_args_list]
    assert any(task.program in copies for task in step.plan(params, step.init(params), x, key).tasks)
    gradients = jax.jit(jax.grad(loss))(params, x, jax.random.fold_in(key, 0))
    assert_close(new, jax.tree.map(np.subtract, params, gradients))
