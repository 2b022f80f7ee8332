"""What lies between IPUs, and between them and the host, against sums worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import typed

import ipujax
from ipujax.timing import Work

QUIET = {"host_call_seconds": 0, "link_hop_seconds": 0, "ipu_sync_seconds": 0}
POD = ipujax.system("bow-pod16", **QUIET)
ROWS, WIDTH = 64, 512
ACTIVATION_SECONDS = 4 * ROWS * WIDTH / POD.link_bytes_per_second


def tower(weights, x):
    for ipu, w in enumerate(weights):
        with ipujax.virtual_graph(ipu):
            x = jnp.tanh(x @ w)
    return x.mean()


def training(ipus, leaves=1, system=POD, replicas=1, micro_batches=8, **options):
    def loss(weights, x):
        return tower([jnp.concatenate(parts) for parts in weights], x)

    params = [[typed(WIDTH // leaves, WIDTH)] * leaves] * ipus
    step = ipujax.train_step(
        loss, optax.sgd(0.1), system=system, replicas=replicas, micro_batches=micro_batches, **options
    )
    return step.report(
        params, jax.eval_shape(step.init, params), typed(ROWS * micro_batches * replicas, WIDTH)
    )


def seconds_due_to(report, **faster):
    return report.step_seconds - report.plan.step_seconds(report.plan.system.replace(**faster))


def link_seconds(report):
    return seconds_due_to(report, link_bytes_per_second=1e30)


def test_copies_on_different_links_are_made_together():
    """Three stages have two links, and each link carries an activation and a gradient in a tick."""
    assert link_seconds(training(3, micro_batches=100)) == pytest.approx(
        2 * 100 * ACTIVATION_SECONDS, rel=0.03
    )
    assert link_seconds(training(3, schedule="sequential")) == pytest.approx(
        8 * 4 * ACTIVATION_SECONDS, rel=1e-3
    )


def test_a_copy_that_skips_a_stage_contends_for_that_stages_link():
    def skipping(w, x):
        with ipujax.virtual_graph(0):
            near, far = jnp.sin(x), jnp.cos(x)
        with ipujax.virtual_graph(1):
            wide = jnp.concatenate([near @ w, jnp.sin(near) @ w]) * 2
        with ipujax.virtual_graph(2):
            return jnp.tanh(wide).sum() + jnp.tanh(far).sum()

    step = ipujax.pipeline(skipping, system=POD, micro_batches=1000)
    report = step.report(typed(WIDTH, WIDTH), typed(1000 * ROWS, WIDTH))
    assert link_seconds(report) == pytest.approx(1000 * 3 * ACTIVATION_SECONDS, rel=0.01)


def test_every_stage_waits_for_the_host_unless_io_tiles_hide_it():
    def late_and_slow(w, x):
        with ipujax.virtual_graph(0):
            x = x + 1
        with ipujax.virtual_graph(1):
            return (x @ w).sum()

    def host_seconds(io_tiles):
        step = ipujax.pipeline(late_and_slow, system=POD.replace(io_tiles=io_tiles), micro_batches=100)
        report = step.report(typed(WIDTH, 2**17), typed(100 * ROWS, WIDTH))
        return seconds_due_to(report, host_bytes_per_second=1e30)

    copy_seconds = 4 * ROWS * WIDTH / POD.host_bytes_per_second
    assert host_seconds(0) == pytest.approx(100 * copy_seconds, rel=0.01)
    assert host_seconds(32) == pytest.approx(copy_seconds, rel=0.01)


@pytest.mark.parametrize(("ipus", "replicas", "directions"), [(1, 2, 1), (1, 4, 2), (2, 4, 1), (4, 4, 1)])
def test_a_ring_runs_both_ways_only_around_a_closed_loop(ipus, replicas, directions):
    report = training(ipus, replicas=replicas, micro_batches=1, shard_optimizer=False)
    sent_bytes = max(1, ipus / 2) * 2 * (replicas - 1) / replicas * 4 * WIDTH**2  # the stages share two rails
    expected = sent_bytes / directions / POD.link_bytes_per_second / POD.collective_efficiency
    assert seconds_due_to(report, collective_efficiency=1e30) == pytest.approx(expected, rel=1e-3)


def test_each_sharded_tensor_has_collectives_of_its_own_and_each_syncs_the_machines():
    def syncs(**options):
        plan = training(1, replicas=16, **options).plan
        return Work._make(plan.repeats @ plan.counts[:, 0]).synced_machines

    assert syncs(leaves=8, shard_optimizer=False) == syncs(leaves=1, shard_optimizer=False) == 2 * 3
    assert syncs(leaves=8) >= 8 * 2 * 3 > 2 * syncs(leaves=1)


@pytest.mark.parametrize(("ipus", "further_machines"), [(4, 0), (5, 1), (16, 3)])
def test_a_copy_syncs_all_the_machines_of_its_program(ipus, further_machines):
    system = POD.replace(ipu_sync_seconds=1e-5)
    report = ipujax.jit(tower, system=system).report([typed(8, 8)] * ipus, typed(8, 8))
    copies = sum(step.is_link_copy for step in report.plan.supersteps)
    assert seconds_due_to(report, ipu_sync_seconds=0) == pytest.approx(copies * further_machines * 1e-5)


def test_device_iterations_share_the_call_and_the_first_copy():
    system = ipujax.system("bow", io_tiles=32, host_call_seconds=1e-3, clock_hz=1e7)
    once, many = (training(1, system=system, device_iterations=count).seconds for count in (1, 10))
    assert many["compute"] == once["compute"]
    assert seconds_due_to(
        training(1, system=system, device_iterations=10), host_call_seconds=0
    ) == pytest.approx(1e-4)
    assert many["host"] < once["host"] / 2


def test_a_batch_on_the_chip_takes_its_bytes_and_no_copy():
    streamed, resident = training(2), training(2, batch_on_chip=True)
    held = sum(b.tiles * b.tile_bytes for b in resident.plan.memory.buffers if b.category == "batch")
    assert held == pytest.approx(8 * 4 * ROWS * WIDTH, rel=0.1)
    assert resident.seconds["host"] < streamed.seconds["host"] / 1000


@pytest.mark.parametrize("execution", ["tiles", "strict"])
def test_a_batch_on_the_chip_changes_no_result(execution):
    rng = np.random.default_rng(0)
    weights, x = (
        list(rng.normal(size=(2, 8, 8)).astype("float32")),
        rng.normal(size=(12, 8)).astype("float32"),
    )
    system = ipujax.system("bow", ipus=2, tiles=8)
    step = ipujax.train_step(
        tower, optax.sgd(1.0), system=system, micro_batches=3, batch_on_chip=True, execution=execution
    )
    moved, _, _ = step(weights, step.init(weights), x)
    np.testing.assert_allclose(np.subtract(weights, moved), jax.grad(tower)(weights, x), atol=1e-5)
