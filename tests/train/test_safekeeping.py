"""A run's files describe the model beside them, whatever is damaged, deleted, interrupted or asked."""

import json
import logging
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from train.samples import assert_same_run, logged, saved_steps

from ipujax.train import RunConfig, join_processes, predict, train
from ipujax.train.loop.checkpoints import Checkpoints
from ipujax.train.loop.directory import new_directory
from ipujax.train.loop.trainer import Trainer


@pytest.fixture(scope="module")
def saved_twice(config, tmp_path_factory):
    return train(config.replace(checkpoint_every=3), tmp_path_factory.mktemp("twice"), progress=False)


@pytest.fixture
def run(saved_twice, tmp_path):
    return shutil.copytree(saved_twice.directory, tmp_path / "run")


def resume(run, **changes):
    return train(RunConfig.load(run).replace(**changes), run, resume=True, progress=False)


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != ".lock"}


def weights(run):
    return (run / "export/model.safetensors").read_bytes()


def flip(file, at=-3):
    data = bytearray(file.read_bytes())
    data[at] ^= 0x40
    file.write_bytes(data)


def kernel(folder):
    return max(folder.glob("*kernel/0*"), key=lambda file: file.stat().st_size)


def replace_in(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


DAMAGE = {
    "a weight": lambda step: flip(kernel(step / "params")),
    "a moment": lambda step: flip(kernel(step / "optimizer")),
    "a lost chunk": lambda step: kernel(step / "params").unlink(),
    "a lost item": lambda step: shutil.rmtree(step / "optimizer"),
    "the position": lambda step: replace_in(step / "record/metadata", '"step": 6', '"step": 7'),
    "the digest's name": lambda step: replace_in(step / "record/metadata", '"digest"', '"digesu"'),
    "a cut record": lambda step: (step / "record/metadata").write_text("{"),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, unbroken, damage, capsys):
    before = weights(run)
    DAMAGE[damage](run / "checkpoints/6")
    result = resume(run)
    assert "6 is damaged" in capsys.readouterr().err and "Going on from step 3" in result.notes[-1]
    assert result.metrics["measured_steps"] == 3 and weights(run) == before
    assert (run / "checkpoints/damaged-6-1").is_dir()
    assert_same_run(run, unbroken.directory)


def test_a_less_trained_model_never_replaces_the_export(run):
    flip(kernel(run / "checkpoints/6/params"))
    before = contents(run)
    with pytest.raises(ValueError, match="export of step 6 with a less trained one"):
        resume(run, steps=4)
    assert contents(run) == before


def test_resuming_without_checkpoints_is_refused(run):
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    with pytest.raises(ValueError, match=r"no checkpoints.*--overwrite"):
        resume(run, steps=9)
    assert contents(run) == before


def test_a_resume_that_trains_nothing_writes_nothing(run, saved_twice):
    before = contents(run)
    result = resume(run, steps=5, learning_rate=0.5)
    assert result.config == saved_twice.config and "learning_rate, steps had no effect" in result.notes[-1]
    assert contents(run) == before


def test_a_resume_that_fails_leaves_the_description_alone(run, monkeypatch):
    described = ["config.yaml", "report.json", "result.json", "export/ipujax.json"]
    before = [(run / name).read_bytes() for name in described]
    monkeypatch.setattr(Trainer, "_update", lambda self, call: (call.params, call.opt_state, np.inf))
    with pytest.raises(FloatingPointError):
        resume(run, steps=9, learning_rate=50, micro_batches=2)
    assert [(run / name).read_bytes() for name in described] == before and RunConfig.load(run).steps == 6


def test_the_result_tells_of_earlier_settings(run):
    resume(run, steps=7, learning_rate=0.5)
    resume(run, steps=8)
    assert json.loads((run / "result.json").read_text())["notes"][-2:] == [
        "Until step 6 the run had learning_rate 0.01, steps 6.",
        "Until step 7 the run had steps 7.",
    ]


def test_a_damaged_export_is_refused_and_a_resume_mends_it(run, config):
    before = weights(run)
    flip(run / "export/model.safetensors")
    with pytest.raises(ValueError, match="not what was exported"):
        predict(run, config.data)
    resume(run)
    assert weights(run) == before


def states_during(work, run, copies, monkeypatch):
    """The directory as a kill would leave it before each change of a name, which is how files are written."""
    states = []

    def watched(change):
        def call(*args, **kwargs):
            if not states or list(contents(run).values()) != list(contents(states[-1]).values()):
                states.append(shutil.copytree(run, copies / str(len(states))))
            return change(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(Path, name, watched(getattr(Path, name)))
        work()
    return states


def assert_one_model(state, models):
    """`models` maps a length in steps to its weights and its micro-batches."""
    lengths = set()
    if (state / "config.yaml").exists():
        lengths.add(RunConfig.load(state / "config.yaml").steps)
    if (state / "result.json").exists():
        result = json.loads((state / "result.json").read_text())
        lengths |= {result["steps"], result["config"]["steps"]}
        assert (state / "export").exists()
    if (state / "export").exists():
        lengths.add(json.loads((state / "export/ipujax.json").read_text())["config"]["steps"])
        lengths |= {steps for steps, model in models.items() if model["weights"] == weights(state)} or {None}
    if (state / "report.txt").exists():
        lengths |= {steps for steps, model in models.items() if model["report"] == report(state)}
    assert len(lengths) <= 1, (state, lengths)


def report(run):
    return (run / "report.txt").read_text()


def model(run):
    return {"weights": weights(run), "report": report(run)}


@pytest.mark.parametrize("how", ["resume", "overwrite"])
def test_a_kill_between_any_two_writes_leaves_one_model(run, config, tmp_path, monkeypatch, how):
    models = {6: model(run)}
    longer = config.replace(steps=8, micro_batches=2, checkpoint_every=7)
    states = states_during(lambda: train(longer, run, **{how: True}), run, tmp_path, monkeypatch)
    models[8] = model(run)
    assert len(states) > 8
    for state in states:
        assert_one_model(state, models)
        assert how == "overwrite" or list(state.glob("export*/ipujax.json"))


@pytest.mark.slow
def test_a_resume_that_is_killed_anywhere_can_be_resumed(run, config, tmp_path, monkeypatch):
    for state in states_during(lambda: resume(run, steps=8, checkpoint_every=7), run, tmp_path, monkeypatch):
        assert len(predict(state, config.data)) == 30
        has_saved = saved_steps(state)[-1] > 6
        resume(state, **{} if has_saved else {"steps": 8})
        assert weights(state) == weights(run) and logged(state) == logged(run)
        assert not (state / "unfinished.yaml").exists() and not (state / "export.old").exists()


def interrupt_saves(monkeypatch, at_step):
    save = Checkpoints.save

    def interrupted(self, step, *rest):
        if step == at_step:
            signal.raise_signal(signal.SIGINT)
        save(self, step, *rest)

    monkeypatch.setattr(Checkpoints, "save", interrupted)


def test_ctrl_c_in_a_folds_last_save_stops_the_other_folds(config, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="step 2"):
        interrupt_saves(patch, 2)
        train(config.replace(folds=2, steps=2), tmp_path, progress=False)
    assert saved_steps(tmp_path / "fold-0") == [2] and not (tmp_path / "fold-1").exists()
    with pytest.raises(ValueError, match=r"a fold has finished.*learning_rate was 0\.01"):
        resume(tmp_path, learning_rate=0.5)
    assert [fold["measured_steps"] for fold in resume(tmp_path).metrics["folds"]] == [0, 2]


def test_ctrl_c_in_the_last_evaluation_is_not_lost(config, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "_evaluate", lambda *_: signal.raise_signal(signal.SIGINT) or ({}, {}))
    with pytest.raises(KeyboardInterrupt, match="results are saved"):
        train(config, tmp_path, progress=False)
    assert (tmp_path / "result.json").exists()


def test_an_interrupted_run_cannot_be_declared_finished(config, tmp_path, monkeypatch):
    interrupt_saves(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        train(config.replace(checkpoint_every=3), tmp_path, progress=False)
    with pytest.raises(ValueError, match="already at step 3 of 6 steps"):
        resume(tmp_path, steps=2)


def test_the_logs_are_on_disk_at_each_checkpoint(config, tmp_path, monkeypatch):
    counts = []

    def count(*_):
        (events,) = (tmp_path / "tensorboard").iterdir()
        counts.append((len(logged(tmp_path)), events.read_bytes().count(b"learning_rate")))

    monkeypatch.setattr(Checkpoints, "save", count)
    train(config.replace(checkpoint_every=3), tmp_path, progress=False)
    assert counts == [(3, 3), (6, 6)]


def test_rivals_get_a_directory_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(new_directory, ["gcn"] * 40))) == 40


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Thesis [final]", "a*b? 100%20 #1 {é} **"])
def test_any_folder_may_hold_a_run(config, unbroken, tmp_path, name, caplog):
    train(config.replace(steps=3), tmp_path / name / "run", progress=False)
    assert resume(tmp_path / name / "run", steps=6).metrics["measured_steps"] == 3
    assert_same_run(tmp_path / name / "run", unbroken.directory)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_orbaxs_warnings_are_heard(config, tmp_path, monkeypatch, caplog):
    save = ocp.Checkpointer.save

    def warning(*args, **kwargs):
        logging.getLogger("absl").warning("mind this")
        save(*args, **kwargs)

    monkeypatch.setattr(ocp.Checkpointer, "save", warning)
    train(config, tmp_path, progress=False)
    assert "mind this" in caplog.text


def test_an_export_holds_no_path_and_needs_none(config, tmp_path):
    (tmp_path / "chip.yaml").write_text("base: gc2\ntiles: 8")
    train(config.replace(system=tmp_path / "chip.yaml"), tmp_path / "run", progress=False)
    before = predict(tmp_path / "run", config.data)
    (tmp_path / "chip.yaml").unlink()
    for file in (tmp_path / "run/export").iterdir():
        assert str(tmp_path.parent).encode() not in file.read_bytes()
    assert predict(tmp_path / "run/export", config.data) == before


def test_a_key_that_does_not_apply_gets_a_note(config, tmp_path):
    notes = train(config.replace(vocab_size=99), tmp_path, progress=False).notes
    assert "vocab_size does not apply to model gcn, and has no effect." in notes


@pytest.mark.parametrize("address", [None, "127.0.0.1:7778"])
def test_the_coordinator_listens_where_it_is_told(monkeypatch, address):
    """`initialize` is a mock, so no socket is opened."""
    seen = {}
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", address or "")
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: seen.update(options))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    join_processes("127.0.0.1:7777", 2, 0)
    assert seen["coordinator_bind_address"] == (address or "127.0.0.1:7777")
