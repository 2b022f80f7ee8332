"""The tuner for inference, against trying every layout on chips small enough that memory decides."""

import functools
import itertools
import json
import shlex
from unittest.mock import Mock

import jax.numpy as jnp
import pytest
from oracle import typed

import ipujax
from ipujax.analysis.tuning import load_options
from ipujax.analysis.tuning.cost_table import CostTable
from ipujax.cli import build_parser, main
from ipujax.train import RunConfig

SMALL = ipujax.system("bow", ipus=4, tiles=8, tile_bytes=100 * 1024, host_call_seconds=1e-5)
PARAMS = {f"layer_{i}": typed(256, 256) for i in range(4)}  # 128 KiB a tile in all


def decode(params, caches, x):
    kept = []
    for name, cache in zip(sorted(params), caches):
        x = jnp.tanh((x + cache.mean(1)) @ params[name])
        kept.append(cache.at[:, 0].set(x))
    return x, kept


def shapes(rows):
    return [typed(rows, 8, 256)] * 4, typed(rows, 256)


def tune(**options):
    state, batch = shapes(3)
    options = {"system": SMALL, "progress": False} | options
    return ipujax.tune_inference(decode, PARAMS, batch, state=state, **options)


@functools.cache
def every_layout():
    """`(latency, samples/s, IPUs)` of those that surely fit."""
    splits = {1: [], 2: ["layer_2"], 4: ["layer_1", "layer_2", "layer_3"]}
    found = []
    for shards, stages, rows, micro_batches in itertools.product((1, 2, 4), splits, (1, 4, 16), (1, 4)):
        if 2 <= shards * stages <= 4:
            options = {"shards": shards, "stages": splits[stages], "micro_batches": micro_batches}
            step = ipujax.pipeline(decode, system=SMALL, has_state=True, **options)
            report = step.report(PARAMS, *shapes(rows * micro_batches))
            if report.verdict == "fits":
                replicas = 4 // (shards * stages)
                found.append((report.step_seconds, replicas * report.samples_per_second, shards * stages))
    return found


def test_throughput_within_a_latency_is_as_good_as_trying_everything():
    limit = 2 * min(every_layout())[0]
    for latency_seconds in None, limit:
        best = tune(latency_seconds=latency_seconds).best
        rates = [rate for seconds, rate, _ in every_layout() if seconds <= (latency_seconds or 1)]
        assert best.samples_per_second >= 0.9 * max(rates)
        assert best.latency_seconds <= (latency_seconds or 1)
        again = ipujax.pipeline(decode, **best.options).report(PARAMS, *shapes(best.batch_size))
        assert again.fits
        assert again.step_seconds == best.latency_seconds


def test_a_pipeline_of_many_stages_gets_enough_micro_batches_to_fill_it():
    options = {"system": SMALL.replace(tile_bytes=64 * 1024), "shards": 1}  # room for one layer
    filled = ipujax.pipeline(decode, has_state=True, micro_batches=4, schedule="continuous", **options)
    report = filled.report(PARAMS, *shapes(4))
    assert report.verdict == "fits" and len(report.stage_ipus) == 4
    best = tune(micro_batch_size=1, **options).best
    assert best.samples_per_second >= report.samples_per_second


def test_the_least_latency_and_the_fewest_ipus():
    quickest = tune(goal="latency").best
    assert quickest.batch_size == 1
    assert quickest.latency_seconds <= 1.05 * min(every_layout())[0]
    assert tune(goal="ipus").best.ipus == 2


def test_where_all_is_doubtful_the_fastest_still_wins(monkeypatch):
    roomy = SMALL.replace(ipus=1, tile_bytes=10**6)
    least = ipujax.pipeline(decode, system=roomy, has_state=True, micro_batches=1).report(PARAMS, *shapes(1))
    options = {
        "system": SMALL.replace(tile_bytes=int(1.05 * least.peak_bytes.max())),
        "shards": 1,
        "stages": [],
    }
    bold = tune(**options, allow_doubtful=True)
    monkeypatch.setattr(CostTable, "measure", measure := Mock(wraps=CostTable.measure))
    cautious = tune(**options)
    measured_rows = [call.args[0].rows for call in measure.call_args_list]
    assert measured_rows and sorted(measured_rows) == sorted(set(measured_rows))
    assert cautious.best.samples_per_second == bold.best.samples_per_second
    assert cautious.best.ipus == 4 and "beyond doubt" in cautious.notes[0]


def test_what_is_given_is_held_fixed():
    for found in tune(batch_size=12, shards=2).configurations:
        assert (found.batch_size, found.report.shards) == (12, 2)


def test_an_obstacle_says_how_near_the_search_came():
    assert "The quickest found takes a modeled" in tune(latency_seconds=1e-6).obstacle
    tuning = tune(system=SMALL.replace(ipus=1), offload=None)
    assert tuning.obstacle.startswith("Nothing fits on bow")
    with pytest.raises(ValueError, match="Nothing fits"):
        _ = tuning.best
    assert "streaming weights" in tune(system=SMALL.replace(ipus=1)).best.layout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"goal": "speed"}, "goal must be one of"),
        ({"latency_seconds": 0}, "latency_seconds must be above 0"),
        ({"batch_size": 7, "micro_batch_size": 2}, "no layout .* has batch_size=7, micro_batch_size=2"),
        ({"replicas": 4, "shards": 2}, "no layout on the 4 IPUs"),
    ],
)
def test_wrong_use_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tune(**options)


def test_options_are_saved_for_the_pipeline(tmp_path):
    best = tune(goal="latency", keep=1).best
    best.save(tmp_path / "options.yaml")
    step = ipujax.pipeline(decode, **load_options(tmp_path / "options.yaml"))
    assert step.report(PARAMS, *shapes(1)).step_seconds == best.latency_seconds


def test_the_command_tunes_an_encoder_and_plots_it(tmp_path, capsys):
    command = (
        f"tune bert-tiny --inference --latency-seconds 0.002 --keep 1 --quiet --json {tmp_path}/out.json"
    )
    assert main(shlex.split(f"{command} --plot {tmp_path}/plot.html --save {tmp_path}/best.yaml")) == 0
    data = json.loads((tmp_path / "out.json").read_text())
    (best,) = data["configurations"]
    assert best["latency_seconds"] <= 0.002
    assert RunConfig.load(tmp_path / "best.yaml").batch_size == best["batch_size"] > 1
    rates = [point["batch_size"] / point["latency_seconds"] for point in data["frontier"]]
    assert len(rates) > 2
    assert rates == sorted(rates)
    flags = build_parser().parse_args(["predict", "run", "--text", "a", *shlex.split(best["flags"])])
    assert int(flags.batch_size) == best["batch_size"]
    assert "modeled latency, ms" in (tmp_path / "plot.html").read_text("utf-8")
    assert main(["tune", "bert-tiny", "--goal", "latency"]) == 1
    assert "--goal needs --inference" in capsys.readouterr().err
