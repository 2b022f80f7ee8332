"""`patience` stops on the validation loss alone, and gives the best model even after a kill."""

import numpy as np
import pytest
from train.samples import TINY_BERT, assert_same_run, killed_at, logged

from ipujax.train import RunConfig, train
from ipujax.train.loading import load


def write(path, original):
    """Split the graphs, and flip the labels of val, so that learning makes its loss worse."""
    arrays = dict(np.load(original), train=np.arange(16), val=np.arange(16, 24), test=np.arange(24, 30))
    arrays["labels"][arrays["val"]] ^= 1
    np.savez(path, **arrays)
    return path


@pytest.fixture(scope="module")
def patient(config, tmp_path_factory):
    data = write(tmp_path_factory.mktemp("data") / "graphs.npz", config.data)
    return config.replace(data=data, steps=100, patience=3, checkpoint_every=3, learning_rate=0.03)


@pytest.fixture(scope="module")
def stopped(patient, tmp_path_factory):
    return train(patient, tmp_path_factory.mktemp("stopped"), progress=False)


def exported(run):
    return (run / "export/model.safetensors").read_bytes()


def test_the_export_is_the_model_of_the_lowest_validation_loss(patient, stopped, tmp_path):
    losses = dict(logged(stopped.directory, "val_loss"))
    best, steps = min(losses, key=losses.get), stopped.metrics["steps"]
    assert list(losses) == list(range(2, steps + 1, 2)), "each epoch ends with one evaluation"
    assert steps == best + 3 * 2 < 100 and stopped.metrics["best_step"] == best
    assert [step for step, _ in logged(stopped.directory, "test_loss")] == [steps]
    shorter = train(patient.replace(patience=None, steps=best), tmp_path, progress=False)
    assert exported(tmp_path) == exported(stopped.directory)
    assert all(shorter.metrics[name] == stopped.metrics[name] for name in ("val_loss", "test_loss"))


def test_a_killed_run_remembers_its_best_model_and_how_long_it_has_waited(patient, stopped, tmp_path):
    with killed_at(stopped.metrics["steps"]):
        train(patient, tmp_path, progress=False)
    with pytest.raises(ValueError, match="patience was 3 and is now None"):
        train(patient.replace(patience=None), tmp_path, resume=True, progress=False)
    other = write(tmp_path / "other.npz", patient.data)
    with pytest.raises(ValueError, match="validation data differs"):
        train(patient.replace(data=other), tmp_path, resume=True, progress=False)
    train(patient, tmp_path, resume=True, progress=False)
    assert_same_run(tmp_path, stopped.directory)
    assert exported(tmp_path) == exported(stopped.directory)

    again = train(patient.replace(steps=200), tmp_path, resume=True, progress=False)
    assert again.metrics["measured_steps"] == 0 and any("more patience" in note for note in again.notes)
    longer = train(patient.replace(patience=4), tmp_path, resume=True, progress=False)
    assert longer.metrics["measured_steps"] == 2 and exported(tmp_path) == exported(stopped.directory)


@pytest.mark.parametrize("keys", [{"holdout": 0.2}, {"folds": 3}, {"holdout": 0}])
def test_a_missing_val_split_comes_from_the_training_items_and_never_from_the_test(config, keys):
    for plain, data in zip(load(config.replace(**keys)), load(config.replace(patience=1, **keys))):
        trained, val = data.splits["train"], data.splits["val"]
        assert len(val) and sorted([*trained, *val]) == sorted(plain.splits["train"])
        np.testing.assert_array_equal(data.splits.get("test", []), plain.splits.get("test", []))


def test_one_long_document_gives_a_val_split_and_one_repeated_text_is_refused(tmp_path):
    config = RunConfig(data=tmp_path, task="mlm", patience=1, **TINY_BERT)
    (tmp_path / "test.txt").write_text("Some other words.")
    (tmp_path / "train.txt").write_text("".join(f"This is line {i}.\n" for i in range(300)))
    assert list(load(config)[0].splits) == ["train", "val", "test"]
    (tmp_path / "train.txt").write_text("The same.\n\n" * 20)
    with pytest.raises(ValueError, match="patience needs a val split"):
        load(config)
