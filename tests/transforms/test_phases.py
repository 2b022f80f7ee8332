"""`schedule="phased"`, and `axis_name`."""

import jax
import jax.numpy as jnp
import optax
import pytest
from oracle import assert_close, chip, devices, integers, normal, typed

import ipujax

SYSTEM = chip(5, ipus=4, tile_bytes=2**23)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.05), optax.sgd(1.0, 0.9))


def tied(params, ids):
    def layer(x, w):
        return x + jnp.tanh(x @ w), None

    x = jax.lax.scan(layer, params["table"][ids], params["layers"])[0]
    return optax.softmax_cross_entropy_with_integer_labels(x @ params["table"].T, ids).mean()


@pytest.mark.parametrize("options", [{"execution": "strict"}, {"recompute": True, "shards": 2}], ids=str)
def test_phases_over_a_scan_with_a_tied_table_give_the_plain_update(options):
    params = {"table": normal(11, 8), "layers": 0.3 * normal(3, 8, 8)}
    ids = integers(0, 11, 12)
    step = ipujax.train_step(tied, CLIPPED, system=SYSTEM, micro_batches=3, schedule="phased", **options)
    changes, state = CLIPPED.update(jax.grad(tied)(params, ids), CLIPPED.init(params))
    assert_close(step(params, step.init(params), ids)[:2], (optax.apply_updates(params, changes), state))
    assert len(step.report(params, state, ids).stage_ipus) >= 4


def deep(micro_batches=4, layers=24, system="bow", **options):
    def loss(weights, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0].mean()

    weights = typed(layers, 4096, 4096)
    step = ipujax.train_step(loss, CLIPPED, system=system, micro_batches=micro_batches, **options)
    return step.report(weights, jax.eval_shape(step.init, weights), typed(8 * micro_batches, 4096))


def test_a_stack_larger_than_the_chip_fits_and_only_activations_are_copied_for_each_micro_batch():
    report = deep(schedule="phased", recompute=True)
    assert report.fits
    copies = (
        exchange
        for task in report.plan.tasks
        for step, _ in task.program.walk()
        for exchange in step.exchanges
        if exchange.level == "streaming"
    )
    assert {exchange.value.shape for exchange in copies} == {(8, 4096)}
    assert "24 layers in 47 phases" in str(report)


def test_streaming_memory_must_hold_the_activations_of_every_micro_batch():
    system = ipujax.system("bow", streaming_bytes=2**30)
    assert deep(4, 2, system, schedule="phased").fits
    report = deep(8192, 2, system, schedule="phased")
    assert not report.fits
    assert report.peak_bytes.max() < system.tile_bytes


def test_a_pipeline_runs_in_phases():
    def fn(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x

    weights, x = list(normal(3, 8, 8)), normal(6, 8)
    predict = ipujax.pipeline(fn, system=SYSTEM, micro_batches=3, schedule="phased")
    assert_close(predict(weights, x), fn(weights, x))
    assert predict.report(weights, x).seconds["streaming"] > 0


@pytest.mark.parametrize(
    "options",
    [{"execution": "strict"}, {"shards": 2}, {"stages": ["1"]}, {"mesh": 2}],
    ids=str,
)
def test_synchronised_batch_norm_is_that_of_the_replicas_rows_together(options):
    def loss(weights, x, mean=lambda x: jax.lax.pmean(x, "batch")):
        x = x @ weights[0]
        x = x - mean(x.mean(0))
        return jnp.sin(x * jax.lax.rsqrt(mean(jnp.square(x).mean(0)) + 1e-3) @ weights[1]).mean()

    def whole(weights):
        together = x.reshape(2, 2, 3, 4).swapaxes(0, 1).reshape(2, 6, 4)  # each replica's nth micro-batch
        return sum(loss(weights, rows, lambda x: x) for rows in together) / 2

    if "mesh" in options:
        options = {"mesh": jax.sharding.Mesh(devices(2), ("all",))}
    weights, x = [normal(4, 8), normal(8, 4)], normal(12, 4)
    sgd = optax.sgd(1.0)
    step = ipujax.train_step(
        loss, sgd, system=SYSTEM, replicas=2, micro_batches=2, axis_name="batch", **options
    )
    wanted = [w - gradient for w, gradient in zip(weights, jax.grad(whole)(weights))]
    assert_close(step(weights, sgd.init(weights), x)[0], wanted)
    first = step.plan(weights, sgd.init(weights), x).tasks[0].program
    assert any(superstep.work.collective_bytes for superstep in first.supersteps)
