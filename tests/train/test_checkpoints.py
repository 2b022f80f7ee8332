"""Saving changes nothing, resuming is exact, and nothing good is lost."""

import json
import resource
import shutil
import signal

import filelock
import jax.numpy as jnp
import pytest
from train.samples import assert_same_run, logged, saved_steps, small_system, write_graphs
from train.test_text_tasks import publish

import ipujax
from ipujax import models
from ipujax.train import RunConfig, predict, train
from ipujax.train.loop.checkpoints import Checkpoints
from ipujax.train.loop.trainer import Trainer
from ipujax.train.objective import Objective


@pytest.fixture
def copied(unbroken, tmp_path):
    return shutil.copytree(unbroken.directory, tmp_path / "run")


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_a_run_keeps_its_configuration_report_and_logs(unbroken):
    run = unbroken.directory
    assert RunConfig.load(run) == unbroken.config and unbroken.config.node_features == 3
    assert (
        json.loads((run / "report.json").read_text())
        == json.loads((run / "result.json").read_text())["report"]
    )
    assert [step for step, _ in logged(run)] == [1, 2, 3, 4, 5, 6]
    (events,) = (run / "tensorboard").iterdir()
    assert events.read_bytes().count(b"learning_rate") == 6


def test_saving_does_not_change_the_model(config, unbroken, tmp_path):
    train(config.replace(checkpoint_every=3), tmp_path, progress=False)
    assert saved_steps(tmp_path) == [3, 6]
    assert_same_run(tmp_path, unbroken.directory)


def test_ctrl_c_saves_and_the_resumed_run_is_bit_exact(config, unbroken, tmp_path, monkeypatch):
    update = Trainer._update
    handler = signal.getsignal(signal.SIGINT)

    def interrupted(self, call):
        if call.number == 3:
            signal.raise_signal(signal.SIGINT)
        return update(self, call)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match=r"step 3.*--resume"):
        patch.setattr(Trainer, "_update", interrupted)
        train(config, tmp_path, progress=False)
    assert saved_steps(tmp_path) == [3]
    assert signal.getsignal(signal.SIGINT) is handler
    train(RunConfig.load(tmp_path), tmp_path, resume=True, progress=False)
    assert_same_run(tmp_path, unbroken.directory)


@pytest.mark.slow
def test_resuming_on_other_replicas_agrees_to_rounding(config, tmp_path):
    config = config.replace(micro_batches=2)
    train(config, tmp_path / "one", progress=False)
    train(config.replace(steps=3), tmp_path / "two", progress=False)
    elsewhere = config.replace(system=small_system(2), replicas=2, micro_batches=1, execution="tiles")
    train(elsewhere, tmp_path / "two", resume=True, progress=False)
    assert_same_run(tmp_path / "two", tmp_path / "one", 1e-4)


def test_throughput_after_a_resume(config, unbroken, copied):
    train(config.replace(steps=90), copied, resume=True, progress=False)
    metrics = train(config.replace(steps=100), copied, resume=True, progress=False).metrics
    assert (metrics["steps"], metrics["measured_steps"]) == (100, 10)
    assert metrics["modeled_samples_per_second"] == unbroken.metrics["modeled_samples_per_second"]
    assert [step for step, _ in logged(copied)] == list(range(1, 101))


def test_resuming_a_finished_run_trains_nothing(config, unbroken, copied):
    metrics = train(config, copied, resume=True, progress=False).metrics
    assert metrics["measured_steps"] == 0 and metrics["train_loss"] == unbroken.metrics["train_loss"]
    assert_same_run(copied, unbroken.directory)


def test_the_first_loss_that_is_not_finite_is_shown(config, copied, monkeypatch):
    loss = Objective.loss

    def overflowing(self, params, piece, key):
        large = 300 * piece.node_mask.any().astype(jnp.float16)
        return loss(self, params, piece, key) + large * large

    monkeypatch.setattr(Objective, "loss", overflowing)
    with pytest.raises(FloatingPointError, match=r"loss is inf at step 7. The checkpoint of step 6 is kept"):
        train(config.replace(steps=9, checkpoint_every=1), copied, resume=True, progress=False)
    assert saved_steps(copied) == [6] and logged(copied)[-1] == (7, None)


def test_weights_that_are_not_finite_are_never_saved(copied):
    with pytest.raises(FloatingPointError, match="step 6 is kept"):
        Checkpoints(copied / "checkpoints").save(7, {"w": jnp.array([jnp.nan])}, {"count": jnp.ones(1)}, {})
    assert saved_steps(copied) == [6]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # writes that Orbax abandons
def test_a_full_disk_keeps_the_last_checkpoint(config, unbroken, copied, monkeypatch):
    save, limits = Checkpoints.save, resource.getrlimit(resource.RLIMIT_FSIZE)

    def without_room(*args):
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
        try:
            save(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"save step 7.*step 6 is kept"):
        patch.setattr(Checkpoints, "save", without_room)
        train(config.replace(steps=7), copied, resume=True, progress=False)
    train(config, copied, resume=True, progress=False)
    assert_same_run(copied, unbroken.directory)


def test_what_is_refused_leaves_the_run_untouched(config, copied, tmp_path):
    before, other = contents(copied), write_graphs(tmp_path / "other.npz", seed=1)
    refusals = [
        (config, {}, "already holds a run"),
        (config.replace(hidden=5, seed=1), {"resume": True}, "hidden was 4 and is now 5, seed was 0"),
        (RunConfig.load(copied).replace(data=other), {"resume": True}, "training data differs"),
        (config.replace(data=tmp_path / "absent"), {"overwrite": True}, "no such file"),
        (config.replace(pack_nodes=6), {"overwrite": True}, r"pack_nodes is 6, but graph \d+ needs 7"),
    ]
    for changed, how, message in refusals:
        with pytest.raises(ValueError, match=message):
            train(changed, copied, progress=False, **how)
    cramped = config.replace(system={"base": "bow", "tiles": 1, "tile_bytes": 1024})
    with pytest.raises(ipujax.OutOfTileMemory, match="What would help"):
        train(cramped, copied, overwrite=True, progress=False)
    with filelock.FileLock(copied / ".lock"), pytest.raises(ValueError, match="another run is writing"):
        train(config, copied, overwrite=True, progress=False)
    assert contents(copied) | {copied / ".lock": b""} == before | {copied / ".lock": b""}


def test_overwriting_takes_only_a_runs_own_files(config, copied, tmp_path):
    (copied / "notes.txt").write_text("mine")
    train(config.replace(steps=2), copied, overwrite=True, progress=False)
    assert saved_steps(copied) == [2] and len(logged(copied)) == 2 and (copied / "notes.txt").exists()

    publish(copied / "export", models.Bert)
    inside = shutil.copy(config.data, copied / "export")
    for reader in config.replace(data=inside), RunConfig(pretrained=copied / "export"):
        with pytest.raises(ValueError, match=r"export.*which overwriting .* would delete"):
            train(reader, copied, overwrite=True)
    assert saved_steps(copied) == [2]

    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(ValueError, match="is not a run"):
        train(config, tmp_path, overwrite=True)
    with pytest.raises(ValueError, match="no run to resume"):
        train(config, tmp_path / "absent", resume=True)


@pytest.mark.parametrize("file", ["run.json", "checkpoints/6/record/metadata", "export/ipujax.json"])
def test_a_later_format_is_refused(config, copied, file):
    (copied / file).write_text(json.dumps(json.loads((copied / file).read_text()) | {"version": 9}))
    with pytest.raises(ValueError, match="format 9"):
        predict(copied, config.data) if "export" in file else train(
            config, copied, resume=True, progress=False
        )


def test_a_damaged_checkpoint_says_what_to_do(config, copied):
    next(copied.glob("checkpoints/6/params/*/.zarray")).write_bytes(b"cut")
    with pytest.raises(ValueError, match=r"6 is damaged.*no earlier checkpoint"):
        train(config, copied, resume=True, progress=False)


@pytest.mark.parametrize("damage", ["", "[]", '{"version": 2}'])
def test_a_damaged_marker_is_named(config, copied, damage):
    (copied / "run.json").write_text(damage)
    with pytest.raises(ValueError, match=r"run\.json|has format 2"):
        train(config, copied, resume=True, progress=False)


@pytest.mark.parametrize("damage", ["{", "[]", '{"version": 1}'])
def test_a_damaged_manifest_is_named(config, copied, damage):
    (copied / "export/ipujax.json").write_text(damage)
    with pytest.raises(ValueError, match=r"ipujax\.json"):
        predict(copied, config.data)


def test_a_damaged_log_does_not_stop_a_resume(config, copied, unbroken):
    with (copied / "metrics.jsonl").open("ab") as log:
        log.write(b'{"step": 2, "lo\0\0\xff\n{"step"')
    train(config.replace(steps=7), copied, resume=True, progress=False)
    assert logged(copied)[:-1] == logged(unbroken.directory)


def test_a_file_does_not_hide_the_preset_of_its_name(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bow").write_text("tiles: 8")
    assert train(config.replace(system="bow", steps=1), "run", progress=False).config.system == "bow"
