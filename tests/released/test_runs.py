"""A run of every task that each release stored goes on with its own model, and its own held-out items.

The releases themselves wrote the archives, by `store_runs.py`.
"""

import json
import os
import shutil
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest
from released.store_runs import IN_BOTH, IN_THE_SECOND, NEW_INPUT

from ipujax.data import Tokenizer
from ipujax.train import RunConfig, predict, train
from ipujax.train.loop.migration import Migration

RUNS = [("0.1.0", name) for name in IN_BOTH] + [("0.2.0", name) for name in IN_BOTH | IN_THE_SECOND]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Unpack a run and the data, and return what the release found."""

    def unpack(release, name):
        with tarfile.open(Path(__file__).parent / release / "tasks.tar.xz") as archive:
            others = (IN_BOTH | IN_THE_SECOND).keys() - {name}
            wanted = [entry for entry in archive if entry.name.split("/")[0] not in others]
            archive.extractall(tmp_path, wanted, filter="data")
        monkeypatch.chdir(tmp_path)
        return json.loads(Path("expected.json").read_text())[name]

    return unpack


def migrated(name, **changes):
    config = RunConfig.load(name).replace(**changes)
    migration = Migration.of(Path(name), config)
    return migration, migration.load(config)


def resume(name, **changes):
    return train(RunConfig.load(name).replace(**changes), name, resume=True, progress=False)


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_what_a_run_learned_and_held_out_is_found_even_without_its_export(stored, release, name):
    expected = stored(release, name)
    migration, datasets = migrated(name, steps=9)
    assert not migration.notes  # its rows have the digest that the release gave them
    if name != "link":  # its splits are not drawn by `partitions`, and the digest covers them
        assert [dataset.splits["test"].tolist() for dataset in datasets] == expected["held_out"]
    for dataset in datasets:
        assert not np.isin(dataset.splits["test"], dataset.splits["train"]).any()
    exports = list(Path(name).glob("**/export"))
    names = json.loads((exports[0] / "ipujax.json").read_text())["names"]
    assert all(migration.names[key] == names[key] for key in names.keys() & {"classes", "mean", "scale"})
    if migration.vocabulary:
        assert migration.vocabulary == (exports[0] / "vocab.txt").read_text().split()
    for export in exports:  # as if it had been killed after a checkpoint
        shutil.rmtree(export)
    again = migrated(name, steps=9)[0]
    assert (again.vocabulary, again.digests, again.notes) == (migration.vocabulary, migration.digests, [])


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_run_scores_and_predicts_as_it_did_and_goes_on(stored, release, name):
    expected = stored(release, name)
    before = {file: file.read_bytes() for file in Path(name).rglob("*") if file.is_file()}
    scores = json.loads(Path(name, "result.json").read_text())
    metrics = resume(name).metrics
    if name != "link":  # its negatives were corrected
        assert metrics["test_loss"] == pytest.approx(scores["test_loss"], rel=1e-4)
    assert {file: file.read_bytes() for file in Path(name).rglob("*") if file.is_file()} == before
    for now, then in (
        zip(predict(name, NEW_INPUT[name]), expected["predictions"]) if name in NEW_INPUT else ()
    ):
        assert now == {key: pytest.approx(value, rel=1e-4) for key, value in then.items()}

    folds = scores["config"].get("folds", 1)
    assert resume(name, steps=4).metrics["measured_steps"] == folds
    recorded = Path(name, "migration.json").read_text()
    original = RunConfig(**(IN_BOTH | IN_THE_SECOND)[name]).replace(steps=5)
    assert train(original, name, resume=True, progress=False).metrics["measured_steps"] == folds
    assert Path(name, "migration.json").read_text() == recorded
    if vocabulary := json.loads(recorded)["vocabulary"]:
        assert list(Tokenizer.load(f"{name}/export").vocab) == vocabulary


def test_changed_data_is_refused(stored):
    stored("0.2.0", "text-regression")
    data = Path("scores.csv")
    saved = max(file.stat().st_mtime for file in Path("text-regression").rglob("*"))
    header, *rows = data.read_text().splitlines(keepends=True)
    data.write_text("".join([header, *reversed(rows)]))
    os.utime(data, (max(saved, time.time()) + 60,) * 2)
    with pytest.raises(ValueError, match="the training data differs"):
        resume("text-regression", steps=4)
    assert not Path("text-regression/migration.json").exists()


def test_copied_data_is_not(stored):
    stored("0.2.0", "text-regression")
    os.utime("scores.csv", (2**32,) * 2)
    assert not migrated("text-regression")[0].notes
