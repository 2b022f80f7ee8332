"""What `shards=n` chooses, what it composes with, and that its shards really run apart."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import assert_close, chip, integers, normal, typed

import ipujax
import ipujax.plan
from ipujax.ops import across
from ipujax.plan.sharding.resharding import Resharder, shard_of
from ipujax.plan.tiles.verify import InvalidPlan
from ipujax.train import RunConfig, decoding, workload

SYSTEM = chip(5, ipus=8, tile_bytes=2**23)
SGD = optax.sgd(0.5)
ARGS = normal(6, 8), normal(8, 20), normal(20, 8)


def mlp(x, up, down):
    return jnp.tanh(x @ up) @ down


def loss(weights, x):
    return jnp.square(mlp(x, *weights).astype(float)).mean()


def test_a_transformer_layer_needs_two_all_reduces_each_way():
    def collectives(layers):
        config = RunConfig(model="bert-mini", layers=layers, system="bow-pod4", shards=4, batch_size=2)
        steps = (step for step, _ in workload(config).report().plan.tasks[0].program.walk())
        return collections.Counter(
            (step.name, step.nodes[0].scope.transposed) for step in steps if step.name.startswith("shards")
        )

    assert collectives(2) - collectives(1) == {
        ("shards all_reduce", False): 2,
        ("shards all_reduce", True): 2,
    }


@pytest.mark.parametrize("model", ["llama-7b", "gptj-6b"])
def test_rotary_positions_and_a_cache_keep_their_heads_cut(model):
    step = decoding(RunConfig(model=model, layers=1, precision="float16"))
    decode = ipujax.pipeline(step.fn, system="bow-pod4", shards=4, micro_batches=1, has_state=True)
    steps = decode.plan(step.params, step.state(2), step.batch(2)).tasks[0].program.walk()
    assert {step.name for step, _ in steps if step.name.startswith("shards")} == {"shards all_reduce"}


def test_logits_over_a_cut_vocabulary_are_never_gathered():
    def fn(table, ids):
        logits = jnp.tanh(table[ids]) @ table.T
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids).mean()

    args = normal(301, 8), integers(0, 301, 16)
    step = ipujax.jit(jax.value_and_grad(fn), system=SYSTEM, shards=4)
    assert_close(step(*args), jax.value_and_grad(fn)(*args))
    (section,) = step.plan(*args).sections
    assert max(value.size for step, _ in section.program.walk() for value in step.results) <= 16 * 76


@pytest.mark.parametrize("execution", ["tiles", "fused", "strict"])
def test_without_its_collective_a_plan_is_rejected_and_its_result_is_wrong(execution, monkeypatch):
    def run():
        return ipujax.jit(lambda *args: mlp(*args), system=SYSTEM, shards=4, execution=execution)(*ARGS)

    def skipped(self, kind, x, result, beside, **params):
        assert kind is across.ALL_REDUCE
        self.nodes.append(beside.beside(ipujax.graph.ir.COPY, (x,), made := shard_of(x, result)))
        return made

    assert_close(run(), mlp(*ARGS))
    monkeypatch.setattr(Resharder, "collective", skipped)
    with pytest.raises(InvalidPlan, match="takes a partial sum for the whole"):
        run()
    monkeypatch.setattr(ipujax.plan, "verify_plan", lambda plan: None)
    assert abs(run() - mlp(*ARGS)).max() > 0.5


def test_a_collective_is_priced_by_its_bytes_and_has_buffers():
    def report(rows):
        args = typed(rows, 1024), typed(1024, 4096), typed(4096, 1024)
        return ipujax.jit(mlp, system="bow-pod4", shards=4).report(*args)

    small, large = report(512), report(1024)
    system = large.plan.system
    ring_bytes = 2 * 3 / 4 * 512 * 1024 * 4 / 2  # it runs both ways
    rate = system.link_bytes_per_second * system.collective_efficiency
    assert large.seconds["links"] - small.seconds["links"] == pytest.approx(ring_bytes / rate)
    (step,) = (step for step, _ in large.plan.sections[0].program.walk() if step.name == "shards all_reduce")
    assert step.temporary_bytes * system.tiles >= 1024 * 1024 * 4 / 4


def test_stochastic_rounding_stays_unbiased_over_shards():
    w = jnp.ones((64, 64), jnp.float16)
    step = ipujax.jit(lambda w, x: (w + jnp.float16(2**-12), x @ w), system=SYSTEM, shards=4)
    rounded, _ = step(w, w[:2], rounding_key=jax.random.key(0))
    assert np.mean(rounded > 1) == pytest.approx(0.25, abs=0.03)
    assert len({np.asarray(part).tobytes() for part in np.split(rounded, 4, 1)}) == 4
    assert step.report(w, w[:2]).plan.meshing.inputs[0].local_shape == (64, 16)


@pytest.mark.parametrize(("devices", "replicas"), [(8, 2), (2, 2), (4, 1)])
def test_shards_run_on_real_devices(devices, replicas):
    x, *weights = ARGS
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("all",))
    step = ipujax.train_step(loss, SGD, system=SYSTEM, shards=4, replicas=replicas, mesh=mesh)
    wanted = [w - 0.5 * g for w, g in zip(weights, jax.grad(loss)(weights, x))]
    assert_close(step(weights, SGD.init(weights), x)[0], wanted)


def test_emulation_shows_each_ipus_own_shard():
    *_, last = ipujax.jit(mlp, system=SYSTEM, shards=4).emulate(*ARGS)
    held = [
        np.concatenate([last.blocks(ipu, tile).get("up", np.zeros(0)).ravel() for tile in range(5)])
        for ipu in range(4)
    ]
    for blocks, columns in zip(held, np.split(ARGS[1], 4, 1)):
        assert set(blocks[np.isfinite(blocks)].tolist()) - {0} == set(columns.ravel().tolist())


def test_a_pipeline_takes_shards_stages_and_replicas():
    x, *weights = normal(8, 8), *ARGS[1:]
    options = {"shards": 2, "replicas": 2, "micro_batches": 2, "stages": ["1"]}
    predict = ipujax.pipeline(lambda weights, x: mlp(x, *weights), system=SYSTEM, **options)
    assert_close(predict(weights, x), mlp(x, *weights))
    report = predict.report(weights, x)
    assert report.stage_ipus == (0, 2)
    assert "using 8 of 8 IPUs" in str(report)


def test_too_few_ipus_are_refused_with_the_numbers():
    with pytest.raises(ValueError, match="shards=16: that takes 16 IPUs, but bow-pod4 has 4"):
        ipujax.jit(mlp, system="bow-pod4", shards=16)
    step = ipujax.train_step(loss, SGD, system="bow-pod4", shards=2, replicas=2, stages=["1"])
    with pytest.raises(ValueError, match="2 replicas x 2 stages x 2 shards: that takes 8 IPUs"):
        step(ARGS[1:], SGD.init(ARGS[1:]), ARGS[0])


def lookup_step(**options):
    adam = optax.adam(1e-3)
    params = {"table": typed(3_000_000, 64), "w": typed(64, 64)}
    step = ipujax.train_step(lambda p, ids: jnp.tanh(p["table"][ids] @ p["w"]).mean(), adam, **options)
    return step.report(params, jax.eval_shape(adam.init, params), typed(256, dtype=jnp.int32))


def product(**options):
    return ipujax.jit(lambda x, w: x @ w, **options).report(typed(64, 16384), typed(16384, 49152))


@pytest.mark.parametrize(("report_of", "name"), [(lookup_step, "params/table"), (product, "w")])
@pytest.mark.parametrize("given", [{"system": "bow"}, {"system": "bow-pod16", "shards": 2}], ids=str)
def test_the_advice_names_a_tensor_that_is_too_large_and_shards_that_work(report_of, name, given):
    remedy = report_of(**given).remedies[0]
    assert remedy.reason.startswith(f"{name} takes ")
    assert report_of(**given | remedy.options).fits


@pytest.mark.parametrize("execution", ["tiles", "strict"])
def test_each_effect_happens_once_and_sees_whole_values(execution):
    seen = []

    def fn(x, up, down):
        jax.debug.callback(lambda: seen.append("no value"))
        jax.debug.callback(lambda wide: seen.append(wide.shape), x @ up)
        jax.lax.cond(x[0, 0] < 99, lambda: jax.debug.callback(lambda: seen.append("branch")), lambda: None)
        jax.lax.scan(lambda *_: (None, jax.debug.callback(lambda: seen.append("trip"))), None, length=2)
        return mlp(x, up, down)

    assert_close(ipujax.jit(fn, system=SYSTEM, shards=4, execution=execution)(*ARGS), mlp(*ARGS))
    jax.effects_barrier()
    assert collections.Counter(seen) == {"no value": 1, (6, 20): 1, "branch": 1, "trip": 2}


@pytest.mark.parametrize("shape", [(4, 7, 5), (18, 3, 3)], ids=str)
def test_a_scan_is_cut_by_name_though_only_its_layers_divide(shape):
    def fn(params, x):
        return jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w) @ w.T, None), x, params["layers"])[0]

    args = {"layers": normal(*shape) / 4}, normal(3, shape[1])
    step = ipujax.jit(fn, system=SYSTEM, shards=2, stages=["layers/2"])
    assert step.report(*args).stage_ipus == (0, 2)
    assert_close(step(*args), fn(*args))


def attention(x, query, key, value, output):
    """Has three key heads, each shared by two query heads."""
    keys, values = ((x @ w).reshape(len(x), 3, -1) for w in (key, value))
    scores = jnp.einsum("qgrd,kgd->grqk", (x @ query).reshape(len(x), 3, 2, -1), keys)
    return jnp.einsum("grqk,kgd->qgrd", jax.nn.softmax(scores), values).reshape(x.shape) @ output


def attention_bytes(tokens, width, shards):
    args = typed(tokens, width), *(typed(width, width // share) for share in (1, 2, 2, 1))
    report = ipujax.jit(attention, system=chip(16, ipus=16, tile_bytes=2**28), shards=shards).report(*args)
    return report.peak_bytes.sum(1).max()


def test_more_shards_than_heads_need_no_more_memory():
    four, *more = (attention_bytes(2048, 96, shards) for shards in (4, 5, 8, 16))
    assert max(more) <= 1.01 * four  # a ring's buffers are padded


def test_weights_that_outweigh_their_activations_are_cut_finer_than_their_heads():
    assert attention_bytes(4, 3072, 16) < attention_bytes(4, 3072, 4) / 3
