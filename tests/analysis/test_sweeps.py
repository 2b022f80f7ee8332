"""A sweep's rows are the estimates of its points, whoever does the work and whatever goes wrong."""

import csv
import itertools
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

import ipujax
from ipujax.analysis.sweeps.results import Outcome, Sweep, row_of
from ipujax.cli import main
from ipujax.train import RunConfig, estimate
from ipujax.train.objective import Objective

MODELS = """
import os, time, jax, optax, tqdm
tqdm.tqdm.get_lock()
x = jax.ShapeDtypeStruct((16, 16), "float32")
def build(act=lambda rows: None):
    def loss(w, rows):
        act(len(rows))
        return (rows @ w).sum()
    return loss, optax.sgd(0.1), x, x
def interrupt(rows):
    if rows == 8:
        raise KeyboardInterrupt
def hang(rows):
    print("hanging" if rows == 8 else "working", flush=True)
    time.sleep(600 if rows == 8 else 0)
def interrupted(): return build(interrupt)
def hanging(): return build(hang)
def dying(): return build(lambda rows: os._exit(1))
"""
TARGET = "models.py:build"
GRID = {"batch_size": [4, 8], "system.tile_bytes": [1024, 638976]}
HOSTILE = "=1+1</script><b>\x1b[2J"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", str(Path(ipujax.__file__).parents[1]), prepend=os.pathsep)
    Path("models.py").write_text(MODELS)


def sweep(target, over, **options):
    return ipujax.sweep(target, over, **{"workers": 1, "progress": False} | options)


def run(line):
    return main(line.split())


def figures(row):
    return row["verdict"], row["step_seconds"], row["samples_per_second"], row["joules"]


def expected(target, **changes):
    report = estimate(target, **changes)
    return report.verdict, report.step_seconds, report.samples_per_second, report.joules


def test_rows_are_the_estimates_in_order_on_any_executor():
    rows = sweep(TARGET, GRID, system="gc200").rows
    assert list(map(figures, rows)) == [
        expected(TARGET, batch_size=batch, system={"base": "gc200", "tile_bytes": size})
        for batch, size in itertools.product(*GRID.values())
    ]
    assert [row["verdict"] for row in rows] == ["does not fit", "fits"] * 2
    with ThreadPoolExecutor(2) as threads:
        assert sweep(TARGET, GRID, executor=threads, system="gc200").rows == rows


def test_a_model_is_traced_once_for_all_systems_and_anew_when_it_changes(monkeypatch):
    config = RunConfig(model="bert", layers=1, hidden=16, heads=1, vocab_size=64, sequence_length=8)
    traces, loss = [], Objective.loss
    monkeypatch.setattr(Objective, "loss", lambda self, *args: traces.append(1) or loss(self, *args))
    rows = sweep(config, {"system": ["gc200", "bow"], "activation": ["gelu", "relu"]}).rows
    assert len(traces) == 2
    assert figures(rows[3]) == expected(config, activation="relu") != figures(rows[2])


def test_an_imported_model_is_swept_with_its_assumptions():
    text = """<ir_version: 8, opset_import: ["" : 17]>
    net (float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"""
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    found = sweep("net.onnx", {"system": ["gc200", "bow"]})
    assert figures(found.rows[1]) == expected("net.onnx") and "The loss is assumed" in str(found)
    (row,) = sweep("net.onnx", {"batch_size": [4]}, inference=True).rows
    assert figures(row) == expected("net.onnx", batch_size=4, inference=True)


def test_a_failure_is_a_row_and_only_all_of_them_fail_the_command(capsys):
    assert run(f"sweep {TARGET} --over micro-batches=3,2 --workers 1 --json") == 0
    bad, good = json.loads(capsys.readouterr().out)["rows"]
    assert "3" in bad["error"] and figures(bad) == (None,) * 4 and good["error"] is None
    assert run(f"sweep {TARGET} --over layers=1,2 --workers 1") == 1
    assert "layers cannot apply" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--over system.tile=1", "system.tiles"),
        ("--over batch_size", "as in batch_size=8,16"),
        ("--over batch_size=", "no values"),
        ("--over batch_size=8,many", "whole number"),
        ("--over seed=1 --over seed=2", "twice"),
        ("--over replicas=1,2 --replicas 2", "both"),
        ("--over replicas=1,2 --precision half", "precision must be"),
        ("--over replicas=1 --save grid.xlsx", ".csv"),
        ("--over replicas=1 --workers 0", "workers"),
    ],
)
def test_a_mistake_is_refused(flags, cause, capsys):
    assert run(f"sweep {TARGET} {flags}") == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("over", [{"seed": itertools.count()}, {"seed": range(101), "layers": range(100)}])
def test_an_absurd_grid_is_refused(over):
    with pytest.raises(ValueError, match="10,000"):
        sweep("bert", over)


def test_an_interrupt_keeps_the_rows_so_far(capsys):
    assert run("sweep models.py:interrupted --over batch_size=4,8,2 --workers 1 --save a.json") == 130
    saved = json.loads(Path("a.json").read_text())
    assert [row["batch_size"] for row in saved["rows"]] == [4] and saved["missing"] == 2
    assert "lacks 2" in capsys.readouterr().out


def table(*outcomes, key="batch_size", values=None):
    points = ({key: value} for value in values or itertools.count(1))
    return Sweep(HOSTILE, [key], list(map(row_of, points, outcomes)))


def timed(seconds, verdict="fits"):
    return Outcome(verdict, 1, seconds, 8 / seconds, 300 * seconds)


def hostile_table():
    outcomes = timed(1.0), timed(2.0, "does not fit"), Outcome(error=HOSTILE)
    return table(*outcomes, key="system", values=[HOSTILE, "bow", "gc2"])


def test_a_rate_is_shown_briefly_but_never_rounded():
    lines = str(
        table(timed(1.0), timed(1.0), key="system.clock_hz", values=[1.85e9, 1850000001.0])
    ).splitlines()
    assert [line.split()[0] for line in lines[1:3]] == ["1.85e+09", "1850000001.0"]


def test_users_text_stays_text():
    found = hostile_table()
    found.save("a.csv")
    found.save("a.html")
    first, _, last = csv.DictReader(Path("a.csv").read_text().splitlines())
    assert first["system"] == last["error"] == r"'=1+1</script><b>\x1b[2J" and first["joules"] == "300.0"
    assert "\x1b" not in str(found) and "1+1</script>" not in Path("a.html").read_text("utf-8")


@pytest.mark.parametrize(
    "after, code",
    [
        ([timed(1.04), timed(0.5)], 0),
        ([timed(1.0), timed(1.0), timed(9.0)], 0),
        ([timed(1.0), timed(1.06)], 1),
        ([timed(1.0), timed(0.5, "doubtful")], 1),
        ([timed(1.0), Outcome(error="broken")], 1),
        ([timed(1.0)], 1),
    ],
)
def test_a_worse_point_fails_a_comparison(after, code, capsys):
    table(timed(1.0), timed(1.0)).save("a.json")
    table(*after).save("b.json")
    assert run("compare a.json b.json") == 0
    assert run("compare a.json b.json --max-slowdown 5%") == code
    assert capsys.readouterr().out.count("FAILED: at batch_size=2") == code


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"version": 2}, "version 2"),
        ({"rows": [{"batch_size": 1}]}, "damaged"),
        ({"keys": ["seed"]}, "damaged"),
        ({"rows": []}, "share no point"),
    ],
)
def test_a_sweep_that_cannot_be_compared_is_refused(change, cause, capsys):
    table(timed(1.0)).save("a.json")
    Path("b.json").write_text(json.dumps(table(timed(1.0)).to_dict() | change))
    assert run("compare a.json b.json") == 1 and cause in capsys.readouterr().err


def test_two_reports_are_held_to_the_limit(capsys):
    fast, slow = (estimate(TARGET, system={"host_call_seconds": seconds}) for seconds in (1e-3, 2e-3))
    fast.save("a.json")
    slow.save("b.json")
    percent = 100 * (slow.step_seconds / fast.step_seconds - 1)
    limits = percent - 0.1, percent + 0.1
    assert [run(f"compare a.json b.json --max-slowdown {limit}") for limit in limits] == [1, 0]
    table(timed(1.0)).save("b.json")
    assert run("compare a.json b.json") == 1 and "two of a kind" in capsys.readouterr().err


def test_energy_counts_the_ipus_in_use_if_their_power_is_known():
    report = estimate(TARGET, system="bow-pod16", replicas=4)
    assert report.joules == pytest.approx(1250 * report.step_seconds)  # one Bow-2000
    assert estimate(TARGET, system="gc2").joules is None
    with pytest.raises(ValueError, match="watts_per_ipu"):
        ipujax.system("bow", watts_per_ipu=-1)


@pytest.mark.slow
def test_a_script_needs_no_guard_to_use_processes():
    Path("script.py").write_text(f"import ipujax; ipujax.sweep({TARGET!r}, {GRID}, workers=2).save('a.json')")
    ran = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0 and "Warning" not in ran.stderr, ran.stderr
    assert json.loads(Path("a.json").read_text())["rows"] == sweep(TARGET, GRID).rows


@pytest.mark.slow
def test_a_worker_that_dies_gives_rows_with_the_cause():
    rows = sweep("models.py:dying", GRID, workers=2).rows
    assert ["BrokenProcessPool" in row["error"] for row in rows] == [True] * 4


@pytest.mark.slow
def test_ctrl_c_ends_busy_workers_and_prints_the_rest():
    line = "sweep models.py:hanging --over batch_size=4,8 --workers 2 --json"
    # A shell's background job, as the tests may be, inherits an order to ignore Ctrl-C.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    code += "; import runpy; runpy.run_module('ipujax', run_name='__main__')"
    command = [sys.executable, "-c", code, *line.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as process:
        said = ""
        while not ("hanging" in said and "1/2" in said):
            said += (character := process.stderr.read(1))
            assert character, said
        os.killpg(process.pid, signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert process.returncode == 130 and "Traceback" not in err
    assert [row["batch_size"] for row in json.loads(out)["rows"]] == [4]


@pytest.mark.slow
def test_a_dask_cluster_can_do_the_work():
    distributed = pytest.importorskip("distributed")
    local = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**local) as cluster, distributed.Client(cluster) as client:
        assert sweep(TARGET, GRID, executor=client.get_executor()).rows == sweep(TARGET, GRID).rows
