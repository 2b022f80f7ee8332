"""The runs of benchmarks/measurements, against what their papers and sources say of them."""

import csv
from pathlib import Path

import jax
import pytest

from ipujax.analysis.validation.cells import read_rows
from ipujax.analysis.validation.measurements import TABLES, read_cases
from ipujax.cli import main

ROOT = Path(__file__).parents[3]
FOLDER = ROOT / "benchmarks/measurements"


def rebuilt(table, name):
    (row,) = (row for row in read_rows([FOLDER], table) if row.text("id") == name)
    return TABLES[table](row)


def test_every_figure_has_a_source():
    rows = [row for path in FOLDER.glob("*.csv") for row in csv.DictReader(path.read_text().splitlines())]
    assert len(rows) > 100 and all(row["source"] for row in rows)


@pytest.mark.parametrize(
    ("table", "name", "millions"),
    [
        ("open_models", "dl001", 12.624),
        ("open_models", "un001", 31.03),
        ("open_models", "sw001", 28.29),
        ("inference", "ri044", 25.53),
        ("large_models", "tp003", 2850),
        ("large_models", "tp004", 6738),
    ],
)
def test_a_network_has_its_published_number_of_weights(table, name, millions):
    params = rebuilt(table, name).run.args[0]
    assert sum(weight.size for weight in jax.tree.leaves(params)) == pytest.approx(millions * 1e6, rel=2e-3)


def test_a_rate_of_nodes_and_a_time_for_an_update_both_become_seconds():
    assert rebuilt("open_models", "cg001").seconds == pytest.approx(3101 / 807389.7)
    assert rebuilt("open_models", "e0090").seconds == pytest.approx(2.2161e-3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("481280", "481281", "the 481280 of the rebuilt"), ("layers=5;", "", "no column named layers")],
)
def test_a_row_that_its_network_contradicts_is_refused(old, new, message, tmp_path):
    header, *lines = (FOLDER / "open_models.csv").read_text().splitlines()
    (line,) = (line for line in lines if line.startswith("cg001"))
    (tmp_path / "open_models.csv").write_text(f"{header}\n{line.replace(old, new)}")
    with pytest.raises(ValueError, match=message):
        read_cases([tmp_path])


def test_the_benchmark_finds_its_measurements_in_a_clone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    assert main(["bench", "accuracy", "mlp_offload", "--out", str(tmp_path)]) == 0
    assert "MLP, state in sram" in capsys.readouterr().out
