"""Loops of known length, state that stays on its stage, and two pipelines that share their layouts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_close, chip, integers, normal, typed

import ipujax

SYSTEM = chip(5, ipus=8, tile_bytes=2**23)


def test_expected_trips_price_a_loop_in_every_transform_and_change_no_result():
    def looped(trips):
        def fn(w, x):
            with ipujax.expected_trips(trips):
                return jax.lax.while_loop(lambda x: x.max() < 1e3, lambda x: x @ w, x)

        return fn

    transforms = (
        ipujax.jit,
        lambda fn: ipujax.jit(jax.vmap(fn, (None, 0))),
        lambda fn: ipujax.pipeline(fn, micro_batches=2, system="bow-pod4", shards=2),
    )
    for transform in transforms:
        ten, thirty = (transform(looped(n)).report(typed(512, 512), typed(64, 512)) for n in (10, 30))
        assert thirty.flops == pytest.approx(3 * ten.flops, rel=0.01)
        assert "priced for 30 trips" in thirty.notes[0]
    assert ipujax.jit(looped(3))(2 * jnp.eye(2), jnp.ones((1, 2))).tolist() == [[1024, 1024]]


def decoder(params, caches, micro_batch):
    """Any number of tokens from one place on, with two heads. The table is used at both ends."""
    tokens, place = micro_batch
    x = params["table"][tokens]
    places = place[0] + np.arange(tokens.shape[1])
    kept = []
    for layer, cache in zip(params["layers"], caches):
        query, key = ((x @ layer[name]).reshape(*x.shape[:2], 2, -1) for name in "qk")
        kept.append(jax.lax.dynamic_update_slice_in_dim(cache, key, place[0], 1))
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, kept[-1])
        shares = jax.nn.softmax(scores, where=np.arange(cache.shape[1]) <= places[:, None])
        x = x + jnp.einsum("bhqk,bkhd->bqhd", shares, kept[-1]).reshape(x.shape) @ layer["out"]
    return x[:, -1] @ params["table"].T, kept


def weights(make, width, layers):
    names = "q", "k", "out"
    stack = [
        {name: make(width, width, seed=3 * i + j) for j, name in enumerate(names)} for i in range(layers)
    ]
    return {"table": make(2 * width + 1, width), "layers": stack}


@pytest.mark.parametrize(
    "options",
    [
        {"stages": ["layers/1"], "execution": "strict"},
        {"stages": ["layers/1"], "shards": 2, "replicas": 2},
        {"schedule": "phased"},
    ],
    ids=str,
)
def test_prefill_and_decoding_give_a_whole_forward_pass(options):
    params = jax.tree.map(lambda x: 0.3 * x, weights(normal, 8, 2))
    tokens, empty = integers(0, 17, 4, 4), [np.zeros((4, 5, 2, 4), np.float32)] * 2
    start = np.zeros(4, np.int32)
    options |= {"system": SYSTEM, "micro_batches": 2, "has_state": True}
    decode = ipujax.pipeline(decoder, **options)
    prefill = ipujax.pipeline(decoder, like=decode.plan(params, empty, (tokens[:, 3:], start)), **options)
    _, caches = prefill(params, empty, (tokens[:, :3], start))
    assert_close(decode(params, caches, (tokens[:, 3:], start + 3)), decoder(params, empty, (tokens, start)))


def large(length, rows=64, cache_length=512, **options):
    params = weights(lambda *shape, seed=0: typed(*shape, dtype=jnp.float16), 4096, 8)
    caches = [typed(rows, cache_length, 2, 2048, dtype=jnp.float16)] * 8
    micro_batch = typed(rows, length, dtype=jnp.int32), typed(rows, dtype=jnp.int32)
    step = ipujax.pipeline(
        decoder, **{"system": "bow-pod16", "micro_batches": 16, "has_state": True} | options
    )
    return step.report(params, caches, micro_batch)


def layouts(report):
    return {
        (value.name, task.spec.ipu): task.program.layouts[value]
        for task in report.plan.tasks
        for value in task.spec.reads
        if value.name.startswith(("params", "state"))
    }


@pytest.mark.parametrize("shards", [1, 2])
def test_like_leaves_every_weight_and_cache_on_its_tiles(shards):
    decoding = large(1, shards=shards)
    alone, prefill = (large(64, shards=shards, like=like) for like in (None, decoding.plan))
    assert layouts(prefill) == layouts(decoding) != layouts(alone)
    assert prefill.stage_ipus == decoding.stage_ipus


def test_the_automatic_split_makes_room_for_every_rows_cache_and_copies_none():
    report = large(1)
    cache_bytes = 8 * 64 * 512 * 4096 * 2
    assert report.fits
    assert report.peak_bytes.sum() > cache_bytes
    assert report.seconds["host"] < 2e-3
    assert not large(1, rows=1024).fits
    assert "every row keeps its state" in str(large(1, rows=1024))


def test_a_continuous_call_takes_what_each_further_call_adds_to_one_long_pipeline():
    def seconds(calls, schedule):
        options = {"stages": ["layers/2", "layers/4"], "memory_proportion": 0.6, "schedule": schedule}
        report = large(1, 16 * calls, 16, micro_batches=8 * calls, **options)
        return report.step_seconds - report.plan.system.host_call_seconds

    assert seconds(1, "continuous") == pytest.approx(seconds(2, "grouped") - seconds(1, "grouped"))


def test_wrong_state_and_a_wrong_pinned_are_refused():
    def run(fn, state, **options):
        ipujax.pipeline(fn, micro_batches=2, has_state=True, **options).plan(typed(3), state, typed(4, 3))

    with pytest.raises(ValueError, match=r"state/k has shape \(8,\), but state needs a row for each of 4"):
        run(lambda w, state, x: (x, state), {"k": typed(8)})
    with pytest.raises(TypeError, match=r"must return \(outputs, state\)"):
        run(lambda w, state, x: x, typed(4))
    with pytest.raises(TypeError, match="state must keep its type"):
        run(lambda w, state, x: (x, x), typed(4))
    other = ipujax.pipeline(lambda w, x: x * w, micro_batches=4).plan(typed(3), typed(4, 3))
    with pytest.raises(ValueError, match="like is a plan with micro_batches=4"):
        run(lambda w, state, x: (x, state), typed(4), like=other)


def test_a_lone_micro_batch_gives_its_state_back_in_the_same_shape():
    count = ipujax.pipeline(lambda w, calls, x: (x * w, calls + 1), has_state=True, system=chip(7))
    _, calls = count(normal(3), jnp.int32(4), normal(2, 3))
    assert calls.shape == () and calls == 5
