"""Saving a report, reading it back, and comparing two."""

import errno
import json
import os
import re
import shlex
from pathlib import Path
from typing import is_typeddict

import numpy as np
import optax
import pytest
from report import samples

import ipujax
from ipujax.cli import compare, main
from ipujax.report import comparison, files, findings, schema
from ipujax.train import RunConfig
from ipujax.train.workloads import with_config


@pytest.fixture
def saved(tmp_path):
    samples.training().save(tmp_path / "a.json")
    return tmp_path / "a.json"


@pytest.mark.parametrize("kind", samples.EVERY_KIND)
def test_json_reads_back_unchanged(kind, tmp_path):
    report = samples.EVERY_KIND[kind]()
    report.save(str(tmp_path / "RUN.JSON"))
    assert files.read(tmp_path / "RUN.JSON") == report.to_dict()
    assert os.listdir(tmp_path) == ["RUN.JSON"]


def test_a_stage_that_sends_to_many_ipus_has_no_negative_time(tmp_path):
    def wide(_, x):
        with ipujax.virtual_graph(0):
            copies = [x * ipu for ipu in (2, 3, 4)]
        total = 0
        for ipu, copy in enumerate(copies, 1):
            with ipujax.virtual_graph(ipu):
                total += copy.sum(1)
        return total

    report = ipujax.pipeline(wide, system=samples.chips(4), micro_batches=8).report({}, samples.shape(64, 64))
    report.save(tmp_path / "a.json")
    assert min(files.read(tmp_path / "a.json")["supersteps"]["seconds"]["links"]) >= 0


def test_saved_buffers_give_each_tile_of_a_replica_its_peak():
    report = samples.training(replicas=2)
    data = report.to_dict()
    live = np.zeros((len(data["supersteps"]["name"]) + 1, 2, 48), int)
    keys = "ipus", "first", "tiles", "tile_bytes", "start", "stop"
    for ipus, first, tiles, size, start, stop in zip(*(data["buffers"][key] for key in keys)):
        for ipu in ipus:
            live[start:stop, ipu, (first + np.arange(tiles)) % 48] += size
    assert live.max(0).tolist() == data["replica_peak_bytes"] == report.peak_bytes[2:].tolist()
    assert live.argmax(0).tolist() == data["replica_peak_steps"]


@pytest.mark.parametrize("name", ["run.txt", "run", "run.json.gz", ""])
def test_other_suffixes_are_refused(name, tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.html .* \.json .* \.trace\.json"):
        samples.placed().save(tmp_path / name)
    assert not os.listdir(tmp_path)


def test_a_path_must_be_a_path():
    with pytest.raises(TypeError, match="path must be"):
        samples.placed().save(None)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_keeps_the_old_file(error, saved, monkeypatch):
    def fail(_):
        raise error

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        samples.placed().save(saved)
    assert saved.read_bytes() == before and os.listdir(saved.parent) == ["a.json"]


def test_an_error_names_the_file_that_was_asked_for(tmp_path):
    (tmp_path / "folder.json").mkdir()
    for path in tmp_path / "missing" / "a.json", tmp_path / "folder.json":
        with pytest.raises(OSError, match=re.escape(str(path))):
            samples.placed().save(path)
    assert os.listdir(tmp_path) == ["folder.json"]


def test_saving_again_keeps_links_and_permissions(saved):
    saved.chmod(0o600)
    (link := saved.with_name("link.json")).symlink_to(saved)
    samples.placed().save(link)
    assert (
        link.is_symlink() and files.read(saved)["pipeline"] is None and saved.stat().st_mode & 0o777 == 0o600
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_reformatted_report_with_later_keys_is_read(encoding, saved):
    data = samples.training().to_dict()
    text = json.dumps(data | {"added later": 1}, indent=1, sort_keys=True).replace("\n", "\r\n")
    saved.write_bytes(text.encode(encoding))
    assert files.read(saved) == data


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<!doctype html>", "is a page"),
        (b'{"traceEvents": []}', "is a trace"),
        (b"[1]", "is not an ipujax report"),
        (b'{"format": "other"}', "is not an ipujax report"),
        (b'{"format": "ipujax-report", "vers', "not valid JSON .*line 1"),
        (b"\x89PNG\xff\xfe", "not valid JSON"),
        (b'{"step_seconds": NaN}', "NaN is not a number"),
        (b'{"fits": true, "fits": false}', "'fits' has two values"),
        (b'{"format": "ipujax-report", "version": 2}', "version 2, .* upgrade ipujax"),
        (b'{"format": "ipujax-report", "version": 1}', "damaged .* missing"),
    ],
)
def test_a_wrong_file_is_named_with_its_fault(content, message, saved):
    saved.write_bytes(content)
    with pytest.raises(ValueError, match=f"a.json .*{message}"):
        files.read(saved)


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        (["version"], 0, "no version 0"),
        (["step_seconds"], "3 s", r"\$.step_seconds"),
        (["system", "tile_bytes"], 0, "tile_bytes"),
        (["replica_peak_steps", 1], [0], "2 rows of 48"),
        (["supersteps", "seconds", "sync"], [], "supersteps.sync` has 0 entries"),
        (["supersteps", "nested", 0], 10**6, "past the end of a section"),
        (["buffers", "type", 0], 10**6, "past the end of `strings`"),
        (["buffers", "ipus", 0], [2], "names an IPU"),
        (["sections", 1, "start"], 0, "cover the supersteps"),
        (["pipeline", "period"], 99, "period"),
        (["pipeline", "slots", 0, "ipu"], 2, "a stage is on an IPU"),
    ],
)
def test_a_damaged_report_is_refused(where, value, message, saved):
    part = data = json.loads(saved.read_text())
    for key in where[:-1]:
        part = part[key]
    part[where[-1]] = value
    saved.write_text(json.dumps(data))
    with pytest.raises(ValueError, match=f"damaged report: .*{message}"):
        files.read(saved)


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[2] / "docs" / "profiler.md").read_text("utf-8")
    parts = [part for part in vars(schema).values() if is_typeddict(part) and part is not schema.Capacity]
    assert schema.SavedTask in parts
    assert not [key for part in parts for key in part.__annotations__ if f"`{key}`" not in manual]


def test_compare_shows_what_changed(saved, capsys):
    a, b = samples.training(), samples.training(schedule="sequential")
    (run := saved.with_name("run")).mkdir()
    b.save(run / "report.json")
    figures, both = saved.with_name("figures.json"), saved.with_name("both.html")
    assert main(["compare", str(saved), str(run), "--json", str(figures), "--save", str(both)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    change = f"{a.step_seconds / b.step_seconds - 1:+.1%}"
    assert ["samples/s", f"{a.samples_per_second:,.0f}", f"{b.samples_per_second:,.0f}", change] in rows
    assert ["schedule", "grouped", "sequential"] in rows
    compared = json.loads(figures.read_text())
    assert compared["settings"] == {"schedule": ["grouped", "sequential"]}
    assert compared["totals"]["step_seconds"] == [a.step_seconds, b.step_seconds]
    assert both.read_text("utf-8").startswith("<!doctype html>")


def test_compare_judges_by_samples_where_both_have_them():
    few, many = samples.training(1).to_dict(), samples.training().to_dict()
    assert few["step_seconds"] < many["step_seconds"]
    assert [comparison.compare(*pair)["faster"] for pair in ((few, many), (many, few), (few, few))] == [
        "B",
        "A",
        None,
    ]
    said = comparison.headline(comparison.compare(samples.too_large().to_dict(), few))
    assert said.startswith("B is faster, by the time of a step: ") and said.endswith("; A does not fit")


def test_compare_says_when_only_one_report_has_its_configuration():
    old = samples.training().to_dict()
    compared = comparison.compare(old, old | {"config": {"optimizer": "sgd"}})
    assert not compared["settings"] and compared["notes"][0].startswith("A holds no run configuration")


def test_compare_tells_the_precision_of_a_function_from_its_tensors():
    negate = ipujax.jit(lambda x: -x, system=samples.chips())
    a, b = (negate.report(np.ones(8, dtype)).to_dict() for dtype in ("float32", "float16"))
    assert comparison.compare(a, b)["settings"]["float_types"] == [["float32"], ["float16"]]


def test_compare_tells_the_optimizer_and_the_length_of_a_function_from_its_tensors():
    def report(optimizer, length):
        options = {"system": samples.chips(), "loss_scale": "auto"}
        step = ipujax.train_step(lambda w, x: (x @ w["kernel"]).mean(), optimizer, **options)
        w = {"kernel": np.ones((8, 8), "float32")}
        return step.report(w, step.init(w), np.ones((2, length, 8), "float32")).to_dict()

    compared = comparison.compare(report(optax.adam(0.1), 16), report(optax.sgd(0.1), 32))
    assert compared["settings"] == {
        "optimizer_state": [
            ["count", "inner", "mu", "nu", "scale", "waiting_steps"],
            ["scale", "waiting_steps"],
        ],
        "batch": [["float32[2,16,8]"], ["float32[2,32,8]"]],
    }
    assert compared["notes"][0].startswith("Neither holds")


def test_a_reports_configuration_names_no_directory(tmp_path):
    config = RunConfig(
        data=str(tmp_path / "texts.csv"), pretrained=str(tmp_path), system=str(tmp_path / "s.yaml")
    )
    held = with_config(samples.empty(), config).to_dict()["config"]
    assert held["data"] == "texts.csv" and "/" not in json.dumps(held)


def test_compare_ranks_operations_by_their_change(saved, capsys):
    samples.training(1).save(other := saved.with_name("b.json"))
    assert main(["compare", str(saved), str(other), "--json"]) == 0
    lines = json.loads(capsys.readouterr().out)["operations"]
    changes = [abs((a or 0) - (b or 0)) for a, b in (line["seconds"] for line in lines)]
    assert changes == sorted(changes, reverse=True)
    assert lines[0]["name"].startswith("dot_general and ") and lines[0]["source"].startswith("samples.py:")
    for side, report in enumerate([samples.training(), samples.training(1)]):
        on_line = [o for o in findings.operations(report.to_dict()) if o.source == lines[0]["source"]]
        assert lines[0]["seconds"][side] == pytest.approx(sum(each.seconds for each in on_line))


@pytest.mark.parametrize("other", [samples.empty, samples.too_large, samples.hostile])
def test_unlike_reports_compare(other, saved, capsys):
    other().save(path := saved.with_name("b.json"))
    assert main(["compare", str(path), str(saved)]) == 0
    out = capsys.readouterr().out
    assert re.search(r"samples/s +- +[\d,]+\n", out) and "\x1b" not in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["missing.json"], "missing.json: No such file"), (["a.json", "--save", "a.json"], "must end in .html")],
)
def test_compare_fails_in_one_line(arguments, message, saved, capsys, monkeypatch):
    monkeypatch.chdir(saved.parent)
    assert main(["compare", "a.json", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and files.read(saved)["fits"]


@pytest.mark.slow
def test_the_example_of_compare_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in compare.EXAMPLE.strip().splitlines():
        assert main(shlex.split(line)[1:]) == 0
    assert (tmp_path / "both.html").exists()
