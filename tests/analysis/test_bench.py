"""The benchmarks that model times, and the command that prints and saves them."""

import csv
import json
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ipujax
from ipujax.analysis.bench import gnn_ops, models, networks, residency, sparse, table, workloads
from ipujax.cli import main
from ipujax.hardware.devices import A100
from ipujax.models import BertConfig

MIB = 2**20


@pytest.mark.parametrize(("mib", "stated"), [(50, 0.67), (200, 2.6), (800, 9.8), (2048, 0.044)])
def test_the_textbook_speedups(mib, stated):
    assert float(f"{residency.textbook_speedup(mib * MIB):.2g}") == stated


def test_the_textbook_crossover_and_cache():
    assert residency.textbook_speedup(74 * MIB) < 1 < residency.textbook_speedup(75 * MIB)
    assert residency.textbook_speedup(41 * MIB) > 50 * residency.textbook_speedup(40 * MIB)


def test_residency_leads_in_sram_and_falls_when_weights_stream(tmp_path, capsys):
    assert main(["bench", "residency", "2048", "200", "--out", str(tmp_path)]) == 0
    assert "a modeled A100" in capsys.readouterr().out
    assert (tmp_path / "residency.png").read_bytes().startswith(b"\x89PNG")
    with (tmp_path / "residency.csv").open() as file:
        held, streamed = csv.DictReader(file)
    assert held["streamed_mib"] == "0" and float(held["speedup"]) > 1
    assert streamed["fits"] == "True" and int(streamed["streamed_mib"]) > 2048 - 897
    assert float(streamed["ipu_us"]) > 1e6 * (2048 - 897) * MIB / 38.4e9
    assert float(streamed["a100_roofline_us"]) == pytest.approx(32 * 2.26 + 2048 * MIB / 1555e3, rel=0.01)


@pytest.mark.slow
def test_sparse_finds_where_blocks_begin_to_win(tmp_path, capsys):
    assert main(["bench", "sparse", "4", "--out", str(tmp_path), "--json"]) == 0
    tables = json.loads(capsys.readouterr().out)["tables"]
    assert (tmp_path / "sparse.png").read_bytes().startswith(b"\x89PNG")
    measured = [row for row in tables["sparse"]["rows"] if row["measured_speedup"]]
    assert len(measured) == 8 and all(
        0.6 < row["speedup"] / row["measured_speedup"] < 1.6 for row in measured
    )
    for row in tables["sparse-break-even"]["rows"]:
        assert row["modeled_density"] == pytest.approx(row["measured_density"], rel=0.3)


def test_the_break_even_density_is_interpolated_and_never_extrapolated():
    rows = [{"density": density, "speedup": 0.1 / density} for density in (1, 1 / 4, 1 / 16, 1 / 64)]
    assert sparse.break_even(rows, "speedup") == pytest.approx(0.1)
    assert sparse.break_even(rows[:2], "speedup") is sparse.break_even(rows[2:], "speedup") is None


def test_the_indexed_operations_compute_what_they_are_named_for():
    rng = np.random.default_rng(0)
    x, updates, ids = rng.random((5, 3), np.float32), rng.random((7, 3), np.float32), rng.integers(5, size=7)
    select, add = (gnn_ops.OPERATIONS[f"index_{name}_reduce"].fn for name in ("select", "add"))
    np.testing.assert_allclose(select(jnp.array(x), ids), x[ids].sum(), rtol=1e-5)
    added = x.copy()
    np.add.at(added, ids, updates)
    np.testing.assert_allclose(add(jnp.array(x), ids, updates), added[ids].sum(0), rtol=1e-5)


def test_the_modeled_a100_is_near_the_studys_measurements():
    for name, operation in gnn_ops.OPERATIONS.items():
        for args, measured in zip(operation.shapes, operation.a100_seconds, strict=True):
            modeled = ipujax.seconds_on("a100", operation.fn, *args, fused=False)
            assert modeled == pytest.approx(measured, rel=0.25), (name, args)


def test_a_user_adds_an_operation(tmp_path):
    x = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    result = gnn_ops.compare({"gate": gnn_ops.Operation(lambda x, y: jnp.tanh(x) * y, [(x, x)])})
    (row,) = result.rows
    apart = ipujax.jit(jnp.tanh).report(x), ipujax.jit(jnp.multiply).report(x, x)
    assert row["ipu_kernels_us"] == pytest.approx(1e6 * sum(report.step_seconds for report in apart))
    assert row["ipu_fused_us"] < row["ipu_kernels_us"]
    a100, rdu = 2 * (2.26 + 1e6 * A100.dispatch_seconds) + 5 * 2**18 / 1555e3, 2.26 + 3 * 2**18 / 300e3
    assert row["rdu_speedup"] == pytest.approx(a100 / rdu)
    assert [path.name for path in table.save([result], tmp_path)] == ["gnn-ops.csv", "gnn-ops.png"]
    with pytest.raises(ValueError, match="at least one set of shapes"):
        gnn_ops.compare({"gate": gnn_ops.Operation(jnp.tanh, [])})


def test_json_and_tables_need_no_matplotlib(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(table, "find_spec", lambda name: None)
    assert main(["bench", "gnn-ops", "index_select_reduce", "--out", str(tmp_path), "--json"]) == 0
    printed = capsys.readouterr()
    assert "ipujax[bench]" in printed.err
    assert {row["published"] for row in json.loads(printed.out)["tables"]["gnn-ops"]["rows"]} == {"2 to 3"}
    assert [path.name for path in tmp_path.iterdir()] == ["gnn-ops.csv"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["accuracy"], "needs --measurements FOLDER"),
        (["accuracy", "--measurements", "absent"], "none of matmul.csv"),
        (["models", "--measurements", "."], "applies to accuracy"),
        (["workloads", "rnn"], "its parts are bert, lstm"),
    ],
)
def test_wrong_use_is_explained(arguments, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *arguments, "--out", str(tmp_path)]) == 1
    assert message in capsys.readouterr().err


def test_a_table_beyond_sram_is_streamed_and_the_a100_does_not_notice(tmp_path):
    (result,) = workloads.run(["embedding"])
    small, large = result.rows
    assert (small["weight_mib"], large["weight_mib"]) == (128, 8192)
    assert large["fits"] and large["mostly"] == "streaming" != small["mostly"]
    assert large["a100_roofline_us"] == small["a100_roofline_us"]
    assert table.save([result], tmp_path)[-1].stat().st_size


def test_the_lstm_does_the_products_of_an_lstm():
    fn, args = networks.lstm(width=64, steps=10, rows=4)
    assert ipujax.jit(fn).report(*args).flops == pytest.approx(10 * 4 * 2 * 8 * 64**2, rel=0.02)


def test_models_keep_their_batch_on_every_system(tmp_path, monkeypatch):
    gin = models.MODELS["gin"]
    small = gin._replace(training=gin.training.replace(layers=1), inference=gin.inference.replace(layers=1))
    monkeypatch.setattr(models, "MODELS", {"gin": small})
    monkeypatch.setattr(models, "_SYSTEMS", [("bow", 8), ("bow-pod64", 64)])
    training, latency = tables = models.run()
    few, many = training.rows
    assert [r["samples_per_second"] * r["step_ms"] / 1e3 for r in (few, many)] == pytest.approx([32768] * 2)
    assert 1 < few["step_ms"] / many["step_ms"] < 8
    by_chip = {row["chip"]: row["latency_us"] for row in latency.rows}
    assert 17.6 < by_chip["bow"] < by_chip["gc200"]  # the round trip to the host, then the clock
    assert len(table.save(tables, tmp_path)) == 3


def test_the_design_question_finds_the_closed_form():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "design_question.py"))
    design, config = example["design"], BertConfig.preset("mini", layers=1, dtype="float16")
    plan = example["plan_bert"](config, 4, ipujax.system("bow"))
    # For one plan the time is a / share + b / (1 - share) + c, which is least at √a / (√a + √b).
    shares = np.array([0.2, 0.5, 0.8])
    terms = np.stack([1 / shares, 1 / (1 - shares), np.ones(3)], 1)
    a, b, _ = np.linalg.solve(terms, [plan.step_seconds(design(share)) for share in shares])
    share, time = example["best_design"](config, 4, rounds=1)
    assert share == pytest.approx(a**0.5 / (a**0.5 + b**0.5), abs=0.005)
    assert time < 1


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "benchmarks.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec(page.partition("```python\n")[2].partition("```")[0], {})
    assert (tmp_path / "results" / "gnn-ops.csv").read_text().count("edge_softmax") == 2
