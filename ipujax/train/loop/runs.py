"""`train`: everything that can be refused is checked first, then the directory is taken and the loop runs."""

import contextlib
import dataclasses
import math
import os
import re
import shlex
import statistics
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ipujax
from ipujax.advice_style import rule_out
from ipujax.train.config import RunConfig
from ipujax.train.loading import load
from ipujax.train.loop import directory, resuming
from ipujax.train.loop.checkpoints import Checkpoints
from ipujax.train.loop.devices import ReplicaDevices
from ipujax.train.loop.logs import finite
from ipujax.train.loop.migration import Migration
from ipujax.train.loop.resuming import Fold
from ipujax.train.loop.signals import deferring_signals
from ipujax.train.loop.storage import write_json
from ipujax.train.loop.trainer import Trainer
from ipujax.train.relevance import refuse_unused_flags, unused_keys, unused_notes
from ipujax.train.tasks.datasets import Dataset
from ipujax.train.tasks.graph.fanouts import suggesting_fanout
from ipujax.train.tasks.registry import task_of

_SUMMED = ("steps", "measured_steps", "skipped_updates")


class Result(NamedTuple):
    """A finished run. In cross-validation the metrics are means, and `metrics["folds"]` has each fold's."""

    directory: Path
    config: RunConfig
    metrics: dict[str, Any]
    notes: list[str]
    report: "ipujax.Report"
    classes: dict[str, Any]  #: each class's scores, by split; in cross-validation, a list of those in `folds`

    def to_dict(self) -> dict[str, Any]:
        """Return what `result.json` holds."""
        return {
            "version": directory.FORMAT_VERSION,
            **finite(self.metrics),
            "classes": self.classes,
            "directory": str(self.directory),
            "config": self.config.to_dict(),
            "notes": self.notes,
            "report": self.report.to_dict(),
        }


def train(
    config: RunConfig,
    out: str | os.PathLike[str] | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    flags: Collection[str] = (),
) -> Result:
    """Train, evaluate and export a model.

    Args:
        out: the run's directory; by default a new one in `runs/`.
        resume: continue the run in `out` from its last sound checkpoint.
        overwrite: replace the run in `out`.
        progress: show notes and a progress bar on standard error.
        flags: keys that are refused, and not merely noted, if they do not apply to the model or the task.

    Raises:
        FloatingPointError: at the first loss that is not finite, with what overflowed. Checkpoints are kept.
        KeyboardInterrupt: on Ctrl-C or SIGTERM, after saving.
    """
    devices = ReplicaDevices(config.replicas)
    if out is None and (resume or not devices.alone):
        raise ValueError(
            f"{'resuming' if resume else 'a run of several processes'} needs its directory: give --out"
        )
    path = None if out is None else Path(out).expanduser()
    if path:
        directory.check_directory(path, resume=resume, overwrite=overwrite)
    config = _checked(config, flags)
    if path and overwrite:
        directory.refuse_overwriting_inputs(path, config)
    migration = None
    if path and resume:
        _require_same_folds(path, config)
        migration = Migration.of(path, config, flags)
    datasets = migration.load(config) if migration else load(config)
    dataset = datasets[0]
    trainer = _trainer(dataset, devices, flags, progress and devices.is_first)
    if not resume:
        trainer.initial_params(dataset)  # a bad pretrained file must not cost an earlier run

    path = path or directory.new_directory(dataset.config.model)
    advice = f"To go on: ipujax train {shlex.quote(str(path))} --resume"
    with contextlib.ExitStack() as stack:
        stack.enter_context(devices.watching_peers(advice))
        devices.any(False)  # all have checked the directory before the first writes to it
        if devices.is_first:
            stack.enter_context(directory.owning(path, resume=resume, overwrite=overwrite))
        devices.any(False)
        try:
            return _train_in(path, trainer, datasets, resume, migration)
        except KeyboardInterrupt as error:
            raise KeyboardInterrupt(f"{str(error) or 'Interrupted.'} {advice}") from None


def check_numerics(config: RunConfig, *, flags: Collection[str] = ()) -> "ipujax.Numerics":
    """Watch the float16 results of a run's first step. Nothing is trained or written."""
    dataset = load(_checked(config, flags))[0]
    return _trainer(dataset, ReplicaDevices(config.replicas), flags, False).first_step_numerics(dataset)


def _checked(config: RunConfig, flags: Collection[str]) -> RunConfig:
    """Refuse what needs no data to be refused, and return the configuration with absolute paths."""
    config = _with_absolute_paths(config)
    task_of(config)  # refuses a task that the model cannot do
    if config.cache_length and "cache_length" in flags:
        raise ValueError("--cache-length does not apply to training, whose rows have --sequence-length")
    refuse_unused_flags(config, flags)
    return config


def _trainer(dataset: Dataset, devices: ReplicaDevices, flags: Collection[str], progress: bool) -> Trainer:
    config = dataset.config
    refuse_unused_flags(config, flags)  # the data may have decided the task
    rule_out(unused_keys(config))
    dataset.notes.extend(unused_notes(config))
    has_adapters = config.lora_rank and "lora_rank" not in unused_keys(config)
    if (has_adapters or config.freeze) and not config.pretrained:
        dataset.notes.append("No model is given as pretrained, so any frozen weights stay random.")
    first = dataset.epoch(0)
    if len(first.order) < first.size:
        dataset.notes.append(
            f"The data fills {len(first.order)} of a batch's {first.size} rows; the rest is padding."
        )
    _say(dataset.notes, progress)
    with suggesting_fanout(dataset):
        return Trainer(config, devices, config.steps or config.need("epochs") * len(first), progress)


def _train_in(
    path: Path, trainer: Trainer, datasets: Sequence[Dataset], resume: bool, migration: Migration | None
) -> Result:
    """Train each fold in a directory that this run already holds."""
    devices, config = trainer.devices, trainer.config
    paths = [path / f"fold-{fold}" for fold in range(config.folds)] if config.folds else [path]
    base_digest = trainer.base_digest(datasets[0])
    folds = []
    for number, (own, dataset) in enumerate(zip(paths, datasets, strict=True)):
        folder = own / "checkpoints"
        checkpoints = migration.checkpoints(folder, number) if migration else Checkpoints(folder)
        folds.append(Fold(own, dataset, checkpoints, base_digest))
    starts = [
        resuming.find_start(fold, trainer.state_shapes) if resume else resuming.Start() for fold in folds
    ]
    config, notes = resuming.config_in_force(path, config, starts)
    notes += [note for start in starts for note in start.notes]
    _say(notes, devices.is_first)  # even without progress: this is not what was asked for
    if config != trainer.config:
        trainer = dataclasses.replace(trainer, config=config)
        for fold in folds:
            fold.dataset = dataclasses.replace(fold.dataset, config=config)
    history = dict.fromkeys(line for start in starts for line in start.history_under(config))

    is_finished = all(start.has_finished(config) for start in starts)
    if migration and devices.is_first and not is_finished:
        migration.save(path)
    files = None
    if devices.is_first and not (is_finished and resuming.is_described(path, paths, starts)):
        files = directory.RunFiles(path, paths, config, trainer.report)
    with deferring_signals() as interrupted:

        def must_stop() -> bool:
            return devices.any(interrupted.is_set())

        if files and not any(start.position.step for start in starts):
            files.describe()
        runs = []
        for fold, start in zip(folds, starts):
            if must_stop():
                raise KeyboardInterrupt
            runs.append(trainer.fit(fold, start, files, must_stop))
            _say(runs[-1].notes, devices.is_first)
            notes += runs[-1].notes
        metrics = _over_folds([run.metrics for run in runs]) if config.folds else runs[0].metrics
        classes = {"folds": [run.classes for run in runs]} if config.folds else runs[0].classes
        metrics["modeled_samples_per_second"] = float(trainer.report.samples_per_second or 0)
        result = Result(
            path, config, metrics, [*datasets[0].notes, *notes, *history], trainer.report, classes
        )
        if files:
            write_json(path / "result.json", result.to_dict())
        if must_stop():  # the caller may have more runs to start
            raise KeyboardInterrupt("Interrupted as the run finished. Its results are saved.")
    return result


def _require_same_folds(path: Path, config: RunConfig) -> None:
    # A kill may have come before the first configuration was written.
    if (path / "config.yaml").exists() and (before := RunConfig.load(path).folds) != config.folds:
        raise ValueError(f"cannot resume {path}: folds was {before} and is now {config.folds}")


def _say(notes: Sequence[str], aloud: bool) -> None:
    if aloud:
        for note in notes:
            print(note, file=sys.stderr)


def _with_absolute_paths(config: RunConfig) -> RunConfig:
    """Make the paths absolute, so that the run resumes from any working directory."""
    named = {
        key: Path(value).expanduser()
        for key in ("data", "pretrained", "system")
        if isinstance(value := getattr(config, key), str)
    }
    # A bare word is a preset first, even beside a file of that name.
    if "system" in named and not (named["system"].is_file() and re.search(r"[./\\]", str(config.system))):
        del named["system"]
    return config.replace(**{key: path.resolve() for key, path in named.items() if path.exists()})


def _over_folds(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the sums or the means of the folds' metrics, and the deviations of their test scores."""
    metrics: dict[str, Any] = {}
    for name in runs[0]:
        values = [run[name] for run in runs if run[name] is not None]
        if name in _SUMMED:
            metrics[name] = sum(values)
        else:
            metrics[name] = sum(values) / len(values) if values else None
        if name.startswith("test_"):
            metrics[f"{name}_std"] = statistics.pstdev(values) if math.isfinite(metrics[name]) else math.nan
    return metrics | {"folds": [finite(run) for run in runs]}
