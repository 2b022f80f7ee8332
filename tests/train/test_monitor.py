"""A run in float16 explains itself."""

import json
import re
import shlex

import numpy as np
import pytest
from train.samples import SMALL, logged

from ipujax.cli import main
from ipujax.train import RunConfig, train


def gin(path, feature=1.0, **changes):
    """Each layer sums over 20 neighbours."""
    senders, receivers = np.nonzero(~np.eye(20, dtype=bool))
    features = np.full((20, 2), feature, np.float32)
    np.savez(
        path / "g.npz", features=features, senders=senders, receivers=receivers, labels=np.arange(20) % 2
    )
    sizes = dict(layers=1, hidden=4, steps=2, holdout=0, precision="float16")
    return RunConfig(model="gin", data=path / "g.npz", **sizes | SMALL | changes)


def test_a_run_that_diverges_names_the_place_and_a_flag_that_mends_it(tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(gin(tmp_path, 20_000).to_yaml())
    command = ["train", str(tmp_path / "run.yaml"), "--quiet", "--out"]
    assert main([*command, str(tmp_path / "first")]) == 1
    said = capsys.readouterr().err
    assert re.search(r"first overflow is in GIN/layer_0 at \w+\.py:\d+, in the forward pass", said)
    flags = shlex.split(re.search(r"Try a new run with (.*)\.", said)[1])
    assert main([*command, str(tmp_path / "second"), *flags]) == 0


@pytest.mark.slow
def test_gradients_that_spoil_the_weights_are_found_a_step_later(tmp_path):
    config = gin(tmp_path, loss_scale=2.0**24)
    with pytest.raises(FloatingPointError, match=r"at step 2(?s:.*)Step 1 .* backward pass") as error:
        train(config, tmp_path / "run", progress=False)
    scale = float(re.search(r"--loss-scale ([\d.e-]+)", str(error.value))[1])
    assert train(config.replace(loss_scale=scale), tmp_path / "again", progress=False).metrics["steps"] == 2


@pytest.mark.slow
def test_skipped_updates_are_logged_noted_and_counted_across_a_resume(tmp_path, capsys):
    config, run = gin(tmp_path, 200, loss_scale="auto"), tmp_path / "run"
    train(config, run, progress=False)
    result = train(config.replace(steps=3), run, resume=True, progress=False)
    assert logged(run, "loss_scale") == [(1, 1024), (2, 512), (3, 256)]
    assert result.metrics["skipped_updates"] == 3 and "3 of 3 updates were skipped" in capsys.readouterr().err
    assert all(b"skipped_updates" in events.read_bytes() for events in (run / "tensorboard").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("feature", [0.01, 20_000])
def test_saturation_is_noted_only_if_it_changed_values(tmp_path, feature):
    result = train(gin(tmp_path, feature, overflow="saturate"), tmp_path / "run", progress=False)
    assert any("Saturation changed values in step 1" in note for note in result.notes) == (feature > 1)


def test_the_first_step_can_be_checked_without_a_run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text(gin(tmp_path, 20_000, replicas=2, system="bow-pod4").to_yaml())
    assert main(["train", "run.yaml", "--check-numerics", "--page", "found.html", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert "GIN/layer_0" in found["headline"] and found["advice"][0].startswith("--precision float32")
    assert {path.name for path in tmp_path.iterdir()} == {"g.npz", "run.yaml", "found.html"}
