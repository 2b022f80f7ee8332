"""A run of every task that each release stored goes on with its own model, and its own held-out items.

The releases themselves wrote the archives, by `store_runs.py`.
"""

import json
import os
import shutil
import tarfile
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from released.store_runs import CORRECTED, IN_BOTH, IN_THE_SECOND, NEW_INPUT

from ipujax.data import Tokenizer
from ipujax.train import RunConfig, predict, train
from ipujax.train.inference.prediction import open_model
from ipujax.train.loop.migration import Migration

RUNS = [("0.1.0", name) for name in IN_BOTH] + [("0.2.0", name) for name in IN_BOTH | IN_THE_SECOND]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Unpack a run and the data, and return what the release found."""

    def unpack(release, name):
        file = "corrected.tar.xz" if name in CORRECTED else "tasks.tar.xz"
        with tarfile.open(Path(__file__).parent / release / file) as archive:
            others = (IN_BOTH | IN_THE_SECOND | CORRECTED).keys() - {name}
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
    if name in NEW_INPUT:
        leaves = map(jax.tree.leaves, (predict(name, NEW_INPUT[name]), expected["predictions"]))
        for now, then in zip(*leaves, strict=True):
            assert now == (pytest.approx(then, rel=1e-4) if isinstance(then, float) else then)

    original = RunConfig(**(IN_BOTH | IN_THE_SECOND)[name]).replace(steps=4)
    metrics = train(original, name, resume=True, progress=False).metrics
    assert metrics["measured_steps"] == (original.folds or 1)
    if vocabulary := json.loads(Path(name, "migration.json").read_text())["vocabulary"]:
        assert list(Tokenizer.load(f"{name}/export").vocab) == vocabulary


def test_further_steps_read_the_texts_that_the_release_cut(stored):
    [held_out] = stored("0.2.0", "cut")["held_out"]
    length = RunConfig.load("cut").sequence_length
    [dataset] = migrated("cut", steps=4)[1]
    assert length < dataset.packer.sizes.max() == dataset.packer.sizes[0] <= dataset.config.sequence_length
    assert dataset.splits["test"].tolist() == held_out
    assert migrated("cut")[1][0].config.sequence_length == length  # it has finished
    asked = Migration.of(Path("cut"), RunConfig.load("cut").replace(steps=4), flags=["sequence_length"])
    assert asked.settings["sequence_length"] == length


@pytest.mark.parametrize("name", ["cp1252", "emails"])
def test_a_run_keeps_its_code_page_and_its_columns(stored, name):
    expected = stored("0.2.0", name)
    migration, [dataset] = migrated(name, steps=4)
    assert not migration.notes and [dataset.splits["test"].tolist()] == expected["held_out"]
    assert "@example" not in json.dumps(dataset.names)


def test_a_decoder_sees_its_indentation_and_holds_out_the_same_parts_of_its_documents(stored):
    [held_out] = stored("0.2.0", "indented")["held_out"]
    migration, [dataset] = migrated("indented", steps=4)
    documents = Path("notes.txt").read_text().strip().split("\n\n")
    old, new = (  # a token for each character, and 32 to a row
        np.repeat(range(16), [-(-len(text.replace("\n    ", indentation)) // 32) for text in documents])
        for indentation in ("\n", "\n    ")
    )
    assert len(old) < len(new) == len(dataset.sequences) and not migration.notes
    assert set(new[dataset.splits["test"]]) == set(old[held_out])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cut", "emails"])
def test_a_run_whose_data_is_now_read_otherwise_goes_on_twice(stored, name):
    stored("0.2.0", name)
    assert resume(name, steps=6).metrics["measured_steps"] == 3
    recorded = Path(name, "migration.json").read_text()
    assert resume(name, steps=7).metrics["measured_steps"] == 1
    assert Path(name, "migration.json").read_text() == recorded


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


def test_an_older_file_of_other_data_is_refused(stored):
    stored("0.2.0", "classification")
    Path("other.csv").write_text(Path("moods.csv").read_text().replace("Tea", "pot"))
    os.utime("other.csv", (0, 0))
    with pytest.raises(ValueError, match="the training data differs from moods"):
        migrated("classification", data="other.csv")


def test_a_damaged_export_does_not_stop_a_migration(stored):
    stored("0.1.0", "mlm")
    whole = migrated("mlm")[0]
    Path("mlm/export/ipujax.json").write_text("{")
    assert migrated("mlm")[0] == whole


def test_copied_data_is_not(stored):
    stored("0.2.0", "text-regression")
    os.utime("scores.csv", (2**32,) * 2)
    assert not migrated("text-regression")[0].notes


def test_a_run_goes_on_without_the_edges_that_its_release_ignored(stored):
    stored("0.2.0", "graph-regression")
    digests = migrated("graph-regression", steps=9)[0].digests
    arrays = dict(np.load("targets.npz"))
    count = len(arrays["senders"])
    np.savez("targets.npz", edge_attr=np.ones((count, 2)), edge_weight=np.arange(count), **arrays)
    request = open_model("graph-regression").read("targets.npz")
    assert request.rows.edges is request.rows.weights is None
    assert migrated("graph-regression", steps=9)[0].digests == digests
    shutil.rmtree("graph-regression/export")
    assert migrated("graph-regression", steps=9)[0].digests == digests


def test_a_run_keeps_the_defaults_of_its_release(stored):
    stored("0.2.0", "graph-regression")
    before = RunConfig.load("graph-regression")
    [dataset] = migrated("graph-regression", model="gnn", hidden=None, learning_rate=None)[1]
    now = dataset.config
    assert (now.model, now.hidden, now.learning_rate) == (before.model, before.hidden, before.learning_rate)
