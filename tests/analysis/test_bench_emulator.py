"""The benchmarks that measure this machine run, at toy sizes. No test judges a time."""

import csv
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ipujax.analysis.bench import emulator, host
from ipujax.train import RunConfig

BERT = RunConfig(layers=1, hidden=16, vocab_size=32, sequence_length=8, batch_size=2)
STAGED = BERT.replace(layers=4, micro_batch_size=1, micro_batches=8)
CUTS = "layer_1", "layer_2", "layer_3"
TOY = emulator.Sizes(
    bert=BERT,
    gcn=emulator.Sizes().gcn.replace(layers=1, node_features=4, pack_nodes=20, pack_edges=40),
    staged=STAGED,
    planned=STAGED.replace(system="bow-pod16", stages=CUTS, replicas=4),
    arrays=4,
    layers=4,
    rounds=1,
)


def test_both_sides_of_a_ratio_do_the_same_work():
    updates = emulator._updates(TOY.gcn)
    (ours, _, our_loss), (plain, _, plain_loss) = updates["tiles"](), updates["jax"]()
    assert our_loss == pytest.approx(plain_loss) and plain_loss == pytest.approx(np.log(16), rel=0.05)
    np.testing.assert_allclose(ours["layer_0"]["bias"], plain["layer_0"]["bias"], atol=1e-5)


def test_calls_alternate_after_a_warm_up():
    order = []
    assert len(host.warm_seconds(lambda: order.append("a"), lambda: order.append("b"), rounds=2)) == 2
    assert "".join(order) == "ababab"


@pytest.mark.slow
def test_a_fresh_process_does_not_inherit_a_peak():
    held = np.ones(2**30, np.uint8)
    assert host.in_fresh_process(os.getpid) != os.getpid()
    assert host.in_fresh_process(host.peak_bytes) < held.nbytes < host.peak_bytes()


@pytest.mark.slow
def test_figures_are_chosen_by_name():
    names = ["call", "gcn-memory", "planning-arrays"]
    (result,) = emulator.run(names, TOY)
    assert [row["figure"] for row in result.rows] == names
    assert all(row["ratio"] == row["value"] / row["baseline"] > 0 for row in result.rows)


@pytest.mark.slow
def test_the_pipeline_checks_pass_and_can_fail():
    checks = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "pipeline.py"))
    toy = dict(layers=4, hidden=16, vocab_size=32, sequence_length=8, stages=CUTS)
    assert checks["update"](checks["BASE"].replace(**toy))
    assert checks["split"](STAGED.replace(system={"tiles": 4, "tile_bytes": 4000}), CUTS)
    assert not checks["split"](STAGED, CUTS)  # it fits one Bow, so it is not refused


@pytest.mark.slow
def test_the_benchmark_of_every_feature_times_a_call_a_command_and_a_step(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks" / "speed.py"
    command = [sys.executable, script, "onnx", "kernel", "--size", "small", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = list(csv.DictReader((tmp_path / "speed.csv").read_text().splitlines()))
    assert [row["through"] for row in rows] == ["python", "command", "step"]
    assert all(float(row["ratio"]) > 0 for row in rows)
