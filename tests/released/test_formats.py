"""What ipujax 0.1.0 stored still opens whole.

That release wrote the files in `0.1.0/`, and `expected.json` holds what it computed from them. Only absolute
paths and a host's name were then taken out. Never write them again: a new format gets a folder of its own.
"""

import json
import shutil
import tarfile
from pathlib import Path

import jax
import optax
import pytest

import ipujax
from ipujax.analysis.tuning import load_options
from ipujax.cli import main
from ipujax.train import RunConfig, estimate, predict, train

STORED = Path(__file__).parent / "0.1.0"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = shutil.copytree(STORED, tmp_path / "Thesis [final]")
    with tarfile.open(folder / "runs.tar.xz") as runs:
        runs.extractall(folder, filter="data")
    monkeypatch.chdir(folder)
    return folder


def resume(run, **changes):
    return train(RunConfig.load(run).replace(**changes), run, resume=True, progress=False)


def tuned_report():
    weights, x = [jax.ShapeDtypeStruct((32, 32), "float32")] * 2, jax.ShapeDtypeStruct((8, 32), "float32")
    options = load_options("options.yaml")
    step = ipujax.train_step(lambda w, x: (jax.nn.relu(x @ w[0]) @ w[1]).mean(), optax.sgd(0.1), **options)
    return step.report(weights, step.init(weights), x)


def test_an_export_predicts_what_it_did():
    assert predict("text-run/export", ["kettle 3"]) == [pytest.approx(EXPECTED["prediction"], abs=1e-3)]


def test_a_graph_run_goes_on_as_the_release_would_have():
    metrics = resume("graph-run", steps=6).metrics
    assert metrics["measured_steps"] == 2
    assert metrics["train_loss"] == pytest.approx(EXPECTED["graph_loss_at_step_6"], rel=1e-4)
    assert len(Path("graph-run/metrics.jsonl").read_text().split('"loss"')) - 1 == 6


def test_a_float16_text_run_with_a_loss_scale_goes_on():
    assert resume("text-run", steps=5).metrics["measured_steps"] == 1


def test_a_finished_run_is_left_as_it_is(folder):
    before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    stored = json.loads(Path("graph-run/result.json").read_text())
    assert resume("graph-run").metrics["test_loss"] == pytest.approx(stored["test_loss"], rel=1e-4)
    assert {file: file.read_bytes() for file in before} == before


def test_configurations():
    config = RunConfig.load("run.yaml")
    assert (config.model, config.hidden, config.system) == ("gcn", 4, {"base": "bow", "tiles": 8})
    assert estimate("graph-run").fits


def test_systems():
    assert ipujax.system("chip.yaml") == ipujax.system("bow", name="chip", ipus=2, tiles=4, clock_hz=2e9)
    assert ipujax.system("calibrated.yaml").launch_cycles == 249


def test_tuned_options():
    report = tuned_report()
    assert report.fits and report.peak_bytes.shape == (2, 4) and report.peak_bytes.all()


def test_reports_compare_and_make_a_page(capsys):
    tuned_report().save("today.json")
    for other in ("today.json", "graph-run", "text-run"):
        assert main(["compare", "report.json", other, "--save", "both.html"]) == 0, capsys.readouterr().err


def test_a_trace_keeps_its_fields():
    """Perfetto reads traces and ipujax does not, so it is the writer that must hold still."""

    def fields(name):
        events = json.loads(Path(name).read_text())["traceEvents"]
        return {(event["ph"], field) for event in events for field in event}

    tuned_report().save("today.trace.json")
    assert fields("report.trace.json") <= fields("today.trace.json")
