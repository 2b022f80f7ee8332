"""Advice can be followed, does what it says, and is worded for whoever asks."""

import json
import re
import shlex

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from oracle import typed

import ipujax
from ipujax.cli import main

ADAM = optax.adam(1e-3)


def loss(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return x.mean()


def report_of(kind, weights, batch, **options):
    if kind == "train_step":
        step = ipujax.train_step(loss, ADAM, **options)
        return step.report(weights, jax.eval_shape(step.init, weights), batch)
    if kind == "pipeline":
        return ipujax.pipeline(loss, **options).report(weights, batch)
    return ipujax.jit(jax.grad(loss) if kind == "gradient" else loss, **options).report(weights, batch)


@st.composite
def overflowing(draw):
    kind = draw(st.sampled_from(["train_step", "train_step", "pipeline", "gradient", "call"]))
    width = draw(st.sampled_from([64, 128, 256, 512]))
    weights = [typed(width, width)] * draw(st.integers(1, 6))
    batch = typed(draw(st.sampled_from([4, 24, 64])), draw(st.sampled_from([1, 16, 128])), width)
    options = {
        "system": ipujax.system("bow", tiles=8, tile_bytes=96 * 1024, ipus=draw(st.sampled_from([1, 2, 4]))),
        "offload": draw(st.sampled_from([None, None, "auto"])),
        "memory_proportion": draw(st.sampled_from([None, None, 0.9])),
    }
    if kind in ("train_step", "pipeline"):
        options["micro_batches"] = draw(st.sampled_from([1, 2, 4]))
    report = report_of(kind, weights, batch, **options)
    assume(not report.fits and report.remedies)
    return (kind, weights, batch), options, report


def followed(remedy, kind, weights, batch, options):
    if remedy.options:
        return report_of(kind, weights, batch, **options | remedy.options)
    if remedy.code.startswith("use float16"):
        weights, batch = jax.tree.map(lambda x: typed(*x.shape, dtype=jnp.float16), (weights, batch))
        return report_of(kind, weights, batch, **options)
    assume(remedy.code.startswith("use a smaller batch") or "each row smaller" in remedy.reason)
    rows, length, width = batch.shape
    smaller = typed(rows // 2, length, width) if remedy.code else typed(rows, length // 2, width)
    return report_of(kind, weights, smaller, **options)


@settings(max_examples=max(25, settings().max_examples))
@given(overflowing())
def test_the_first_remedy_shrinks_the_overflow(case):
    problem, options, before = case
    after = followed(before.remedies[0], *problem, options)
    assert after.peak_bytes.max() < before.peak_bytes.max(), before.remedies[0]


def test_no_remedy_asks_for_what_the_plan_has_or_cannot_take():
    half = typed(2048, 2048, dtype=jnp.float16)
    inference = report_of("call", [half] * 2, typed(200_000, 2048, dtype=jnp.float16), system="bow-pod16")
    one_row = report_of("train_step", [typed(512, 512)] * 8, typed(1, 100_000, 512))
    assert not inference.fits
    assert not re.search("checkpoint|float16|a split over|accumulate", str(inference.to_dict()["advice"]))
    assert not any("micro_batches" in remedy.options for remedy in one_row.remedies)


def options_of(report):
    return [remedy.options for remedy in report.remedies if remedy.options]


def test_more_ipus_come_first_when_the_model_alone_is_too_large():
    args = "train_step", [typed(1536, 1536)] * 12, typed(2048, 1536)
    first, micro_batches = options_of(report_of(*args, system="gc2"))
    assert report_of(*args, **first | micro_batches).fits
    assert micro_batches["micro_batches"] < 2048


def test_micro_batches_are_the_largest_that_divide_the_batch():
    report = report_of("train_step", [typed(1024, 1024)] * 4, typed(4 * 10007, 1024), system="gc2")
    assert options_of(report)[0] == {"micro_batches": 10007}


def test_stages_are_not_offered_for_the_activations_of_inference():
    report = report_of("pipeline", [typed(64, 64)] * 4, typed(32, 40_000, 64), system="gc2", micro_batches=1)
    assert not report.fits
    assert not any("system" in options for options in options_of(report))


def test_hosts_that_cannot_keep_up_are_not_blamed_on_the_call():
    options = {"system": "bow-pod16", "replicas": 16, "micro_batches": 16}
    report = report_of("train_step", [typed(128, 128)] * 2, typed(65536, 128), **options)
    assert next(iter(report.sensitivity)) == "host_server_bytes_per_second"
    assert [remedy.reason[:9] for remedy in report.remedies] == ["send less"]


def test_the_fixed_cost_of_a_call_is_shared_by_device_iterations():
    args = "train_step", [typed(128, 128)] * 2, typed(8, 128)
    before = report_of(*args, device_iterations=2)
    after = report_of(*args, **before.remedies[0].options)
    assert list(before.remedies[0].options) == ["device_iterations"]
    assert after.seconds["host"] < 0.15 * after.step_seconds < 0.15 * before.step_seconds
    assert "device_iterations" not in str(after)


def test_uneven_stages_are_told_from_an_empty_pipeline():
    args = "train_step", [typed(1024, 1024)] * 32, typed(1024, 1024)
    system = ipujax.system("bow", ipus=2, host_call_seconds=1e-9)
    uneven = report_of(*args, system=system, stages=["1"], micro_batches=8)
    empty = report_of(*args, system=system, stages=["16"], micro_batches=1)
    assert {"stages": "auto"} in options_of(uneven)
    assert "seldom full" not in str(uneven)
    assert {"stages": "auto"} not in options_of(empty)
    assert "seldom full" in str(empty)


def test_an_uneven_sequential_pipeline_is_told_to_overlap_its_stages():
    system = ipujax.system("bow", ipus=2, host_call_seconds=1e-9)
    options = {"system": system, "stages": ["1"], "micro_batches": 8, "schedule": "sequential"}
    report = report_of("train_step", [typed(1024, 1024)] * 32, typed(1024, 1024), **options)
    assert {"schedule": "grouped"} in options_of(report)


@pytest.mark.parametrize(("system", "is_offered"), [("bow", True), ("gc2", False)])
def test_float16_partials_are_offered_only_where_they_are_faster(system, is_offered):
    half = typed(1024, 1024, dtype="float16")
    report = report_of("call", [half] * 2, half, system=system)
    assert ({"partials": "float16"} in options_of(report)) == is_offered


def test_stages_are_offered_for_stacked_weights():
    def layers(stacks, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w[0]) @ w[1], None), x, stacks)[0]

    args = (typed(48, 1024, 1024),) * 2, typed(8, 1024)
    first, *_ = options_of(ipujax.jit(layers, system="gc2").report(*args))
    assert ipujax.jit(layers, **first).report(*args).fits


@st.composite
def fitting(draw):
    kind = draw(st.sampled_from(["train_step", "train_step", "pipeline"]))
    width, dtype = draw(st.sampled_from([64, 128])), draw(st.sampled_from(["float16", "bfloat16", "float32"]))
    weights = [typed(width, width, dtype=dtype)] * draw(st.sampled_from([2, 5, 12]))
    batch = typed(draw(st.sampled_from([256, 2048])), width, dtype=dtype)
    options = {
        "system": ipujax.system("bow", tiles=8, tile_bytes=128 * 1024, ipus=2, host_call_seconds=1e-9),
        "memory_proportion": draw(st.sampled_from([None, 0.03, 0.15])),
        "micro_batches": draw(st.sampled_from([1, 4, 16, 64])),
        "stages": draw(st.sampled_from(["auto", ["1"]])),
    }
    if kind == "train_step":
        options["schedule"] = draw(st.sampled_from(["grouped", "sequential"]))
    report = report_of(kind, weights, batch, **options)
    assume(report.verdict == "fits" and options_of(report))
    return (kind, weights, batch), options, report


@settings(max_examples=max(25, settings().max_examples))
@given(fitting())
def test_remedies_for_speed_gain_time_and_stay_acceptable(case):
    problem, options, before = case
    for changes in options_of(before):
        after = report_of(*problem, **options | changes)
        is_same_split = "stages" in changes and after.step_seconds == before.step_seconds
        assert after.step_seconds < before.step_seconds or is_same_split, changes
        assert "would refuse" in str(before.notes) or "would refuse" not in str(after.notes), changes
        assert "memory_proportion" not in changes or after.verdict == "fits", changes


def test_python_gets_arguments_that_run():
    args = "train_step", [typed(4096, 4096)] * 8, typed(8, 4096)
    for remedy in report_of(*args).remedies:
        if remedy.options:
            options = eval(f"dict({remedy.wording().rpartition(': ')[0]})", {"ipujax": ipujax})
            assert report_of(*args, **options).peak_bytes.max() < report_of(*args).peak_bytes.max()
    assert "offload='auto': " in str(report_of(*args))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["bert-mini --batch-size 512", "bert-mini --layers 2 --hidden 2048"])
def test_a_command_gets_flags_that_run_and_no_advice_on_code(target, capsys):
    def estimate(flags):
        main(shlex.split(f"estimate {target} {flags} --json"))
        data = json.loads(capsys.readouterr().out)
        return max(map(max, data["replica_peak_bytes"])), data["advice"]

    before, advice = estimate("")
    assert all(line.startswith("--") for line in advice)
    assert estimate(advice[0].rpartition(": ")[0])[0] < before


@pytest.fixture
def own(tmp_path):
    """A user's file, as the start of a command's target."""
    (tmp_path / "own.py").write_text(
        "import ipujax, jax, optax\n"
        "x = jax.ShapeDtypeStruct((64, 64), 'float32')\n"
        "def training(): return lambda w, x: (x @ w).mean(), optax.sgd(0.1), x, x\n"
        "def inference(): return lambda w, x: x @ w, (x, x)\n"
        "def decoding(): return lambda w, state, x: (x @ w, state + x), (x, x, x)\n"
        "def transformed():\n"
        "    w = jax.ShapeDtypeStruct((8192, 8192), 'float32')\n"
        "    return ipujax.jit(lambda a, b, x: x @ a @ b, system='gc2'), (w, w, w.update(shape=(8, 8192)))\n"
    )
    return f"{tmp_path}/own.py"


def command(line, capsys):
    main(shlex.split(f"{line} --json"))
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "target",
    ["training", "training --batch-size 256", "inference --inference", "decoding --inference --batch-size 8"],
)
def test_estimate_takes_the_options_that_the_tuner_saved(target, own, tmp_path, capsys):
    saved = tmp_path / "saved.yaml"
    tuning = command(f"tune {own}:{target} --system bow-pod4 --replicas 2 --quiet --save {saved}", capsys)
    report = command(f"estimate {own}:{target.split()[0]} --options {saved}", capsys)
    assert report["samples_per_second"] == tuning["configurations"][0]["samples_per_second"]


def test_a_batch_size_on_the_command_line_beats_the_saved_one(own, tmp_path, capsys):
    (tmp_path / "saved.yaml").write_text("version: 1\nbatch_size: 256\ntrain_step: {micro_batches: 2}")
    report = command(f"estimate {own}:training --options {tmp_path}/saved.yaml --batch-size 32", capsys)
    assert report["pipeline"]["rows"] == 16


def test_a_transformed_function_gets_arguments_since_no_flag_applies(own, capsys):
    assert "system=ipujax.system(" in command(f"estimate {own}:transformed", capsys)["advice"][0]
