"""What the model charges for, each against a twin program that lacks only that."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import typed

import ipujax
from ipujax.timing import Work

KEY = jax.random.key(0)


def half(*shape):
    return typed(*shape, dtype="float16")


def seconds(fn, *args, **options):
    return ipujax.jit(fn, **options).report(*args).step_seconds


def total(plan):
    return Work._make(plan.repeats @ plan.counts.sum(1))


def work(fn, *args, **options):
    return total(ipujax.jit(fn, **options).plan(*args))


def test_an_unaligned_product_is_slower_than_a_larger_aligned_one_and_the_report_says_so():
    ragged, padded = (
        ipujax.jit(jnp.matmul, partials="float16").report(half(256, side), half(side, side))
        for side in (1001, 1008)
    )
    assert ragged.step_seconds > 1.1 * padded.step_seconds
    assert "pad sizes such as 1001" in str(ragged) and "pad sizes" not in str(padded)


def test_a_transposition_costs_the_same_however_it_is_spelt():
    x = half(2048, 1024)
    by_view = work(lambda a, b: jnp.tanh(a) @ jnp.tanh(b).T, x, x)
    by_axes = work(lambda a, b: jnp.einsum("mk,nk->mn", jnp.tanh(a), jnp.tanh(b)), x, x)
    assert by_view.rearranged_elements == by_axes.rearranged_elements == pytest.approx(x.size / 1472)
    assert work(lambda a, b: jnp.einsum("kn,mk->nm", b, a), x, half(1024, 2048)).rearranged_elements == 0


def test_heads_are_regrouped():
    def scores(q, k):
        return jnp.einsum("bqhd,bkhd->bhqk", jnp.tanh(q), jnp.tanh(k))

    x = half(8, 128, 12, 64)
    passes = 3 * x.size + 8 * 12 * 128 * 128  # both operands, one transposed too, and the result
    assert work(scores, x, x).rearranged_elements == pytest.approx(passes / 1472)


def test_softmax_and_dropout_are_priced_as_the_vendors_kernels():
    """PopLibs takes about 2.5 cycles for an element of float16 softmax, and 0.5 for dropout."""
    x = half(4 * 1472, 2048)

    def cycles(fn, *args):
        return ipujax.jit(fn).report(x, *args).seconds["compute"] * 1.85e9 / (x.size / 1472)

    assert 2 < cycles(jax.nn.softmax) < 3.5
    assert cycles(lambda x, key: jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0), KEY) < 1.6
    assert cycles(lambda x: 0.9 / x) > 4


def test_a_broadcast_ends_a_fused_kernel():
    x, row = half(1024, 1024), half(1024)
    assert work(lambda x, y: jnp.tanh(x + y) * x, x, x).launches == 1
    assert work(lambda x, y: jnp.tanh(x + y) * x, x, row).launches == 2


@pytest.mark.parametrize("execution", ["tiles", "strict"])
def test_a_float16_sum_is_wide_without_a_wide_copy(execution):
    x = np.full((64, 4096), 30, np.float16)  # each row's sum overflows float16
    step = ipujax.jit(jnp.mean, system=ipujax.system(tiles=16), execution=execution)
    assert step(x) == 30
    assert step.report(x).peak_bytes.sum() < 1.5 * x.nbytes


def test_equal_indices_are_worked_out_once():
    def read(rows, index):
        return [jax.lax.dynamic_index_in_dim(row, index) for row in rows]

    rows, step = [np.arange(8.0, dtype="float32") + i for i in range(3)], ipujax.jit(read)
    assert sum("select_n" in each.name for each in step.plan(rows, -2).supersteps) == 1
    np.testing.assert_array_equal(step(rows, -2), [[6], [7], [8]])


@pytest.mark.parametrize("in_a_loop", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_weight_stays_where_a_thin_product_reads_it(in_a_loop, is_transposed):
    def once(w, x):
        return jnp.tanh(x @ (w.T if is_transposed else w))

    def looped(w, x):
        return jax.lax.scan(lambda x, _: (once(w, x), None), x, length=1)[0]

    fn = looped if in_a_loop else once
    w, x = half(4096, 4096), half(1, 4096)
    assert work(fn, w, x).exchange_bytes < 0.2 * 2 * w.size / 1472
    assert work(lambda w, x: fn(jnp.tanh(w), x), w, x).exchange_bytes > 2 * w.size / 1472

    w, x = np.random.default_rng(0).normal(size=(2, 192, 192)).astype("float32") / 8
    strict = ipujax.jit(fn, system=ipujax.system(tiles=24), execution="strict")
    np.testing.assert_allclose(strict(w, x[:1]), fn(w, x[:1]), atol=1e-5)


def test_a_pipelines_weight_stays_too():
    w = half(4096, 4096)
    plan = ipujax.pipeline(lambda w, x: x @ w, micro_batches=1).plan(w, half(1, 4096))
    assert total(plan).exchange_bytes < 0.2 * 2 * w.size / 1472


def test_a_cache_stays_from_token_to_token():
    def decode(queries):
        def token(cache, place):
            query = queries[place]
            cache = jax.lax.dynamic_update_slice_in_dim(cache, query[:, None], place, 1)
            return cache, jnp.einsum("bhd,bshd->bhs", query, cache).max()

        return jax.lax.scan(token, jnp.zeros((8, 1024, 16, 64), queries.dtype), jnp.arange(len(queries)))[1]

    cache_tile_bytes = 2 * 8 * 1024 * 16 * 64 / 1472
    assert work(decode, half(4, 8, 16, 64)).exchange_bytes / 4 < 0.5 * cache_tile_bytes


@pytest.mark.parametrize("partials", ["float16", "float32"])
def test_float8_gains_only_on_a_chip_that_has_it(partials):
    def speedup(system):
        def product(a, b):
            return jnp.matmul(a, b, preferred_element_type="float16")

        wide, narrow = (
            seconds(product, *[typed(2048, 2048, dtype=dtype)] * 2, system=system, partials=partials)
            for dtype in ("float16", "float8_e4m3fnuz")
        )
        return wide / narrow

    assert speedup("bow") < 1.02 and speedup("c600") > 1.3


def tower(params, x):
    for ipu, w in enumerate(params):
        with ipujax.virtual_graph(ipu):
            x = jnp.tanh(x @ w)
    return x.mean()


def training(ipus, replicas=1, rows=64, micro_batches=8, **options):
    params, adam = [typed(512, 512)] * ipus, optax.adam(0.1)
    options = {"system": "bow-pod64", "replicas": replicas, "micro_batches": micro_batches} | options
    batch = typed(rows * micro_batches * replicas, 512)
    return ipujax.train_step(tower, adam, **options).report(params, jax.eval_shape(adam.init, params), batch)


def test_a_call_costs_the_same_however_much_it_does():
    free = ipujax.system("bow-pod64", host_call_seconds=0)
    for micro_batches in 1, 64:
        with_call, without = (training(2, micro_batches=micro_batches, system=s) for s in ("bow-pod64", free))
        assert with_call.step_seconds - without.step_seconds == pytest.approx(
            ipujax.system().host_call_seconds
        )
    assert "each call has a fixed cost" in str(training(1, micro_batches=1))


def test_unsharded_state_is_whole_on_every_replica():
    def state_bytes(report):
        buffers = report.plan.memory.buffers
        return sum(b.tiles * b.tile_bytes for b in buffers if b.category == "optimizer state")

    moments_bytes = 2 * 4 * 512 * 512
    assert state_bytes(training(1, 4, shard_optimizer=False)) == pytest.approx(moments_bytes, rel=0.05)
    assert state_bytes(training(1, 4)) == pytest.approx(moments_bytes / 4, rel=0.05)
    whole, sharded = (training(1, 4, offload="optimizer", shard_optimizer=x).plan for x in (False, True))
    assert whole.machine_streaming_bytes == 4 * sharded.machine_streaming_bytes == 4 * moments_bytes


@pytest.mark.parametrize("execution", ["tiles", "strict"])
def test_sharding_the_state_changes_no_result(execution):
    rng, adam = np.random.default_rng(0), optax.adam(0.1)
    params, x = list(rng.normal(size=(2, 8, 8)).astype("float32")), rng.normal(size=(16, 8)).astype("float32")
    system = ipujax.system("bow", ipus=4, tiles=8)
    options = dict(system=system, replicas=2, micro_batches=4, execution=execution, shard_optimizer=False)
    found, *_ = ipujax.train_step(tower, adam, **options)(params, adam.init(params), x)
    updates, _ = adam.update(jax.grad(tower)(params, x), adam.init(params))
    np.testing.assert_allclose(found, optax.apply_updates(params, updates), atol=1e-4)


def test_io_tiles_hide_the_hosts_copies_but_cannot_outrun_its_link():
    def report(width, io_tiles, rows=256):
        system = ipujax.system("bow", io_tiles=io_tiles, host_call_seconds=0)
        step = ipujax.pipeline(lambda w, x: (x @ w).sum(), micro_batches=100, system=system)
        return step.report(typed(1024, width), typed(100 * rows, 1024))

    copying_seconds = 100 * 256 * 4096 / 3.3e9
    blocking, hidden = report(49152, 0), report(49152, 32)
    assert hidden.plan.system.tiles == 1440
    assert blocking.seconds["host"] == pytest.approx(copying_seconds, rel=0.01)
    assert hidden.seconds["host"] == pytest.approx(copying_seconds / 100, rel=0.01)
    assert report(16, 32).step_seconds == pytest.approx(copying_seconds, rel=0.01)
    crowded = report(16, 32, rows=8192)
    assert "does not fit on 32 I/O tiles" in " ".join(crowded.notes)
    assert crowded.step_seconds > 1.001 * 32 * copying_seconds


def test_io_tiles_must_leave_some_to_compute():
    with pytest.raises(ValueError, match="leaves none of the 1472 tiles"):
        ipujax.system("bow", io_tiles=1472)
    assert ipujax.system("bow", io_tiles=32).replace(io_tiles=0) == ipujax.system("bow")
