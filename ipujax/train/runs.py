"""`train`: everything that can be refused is checked first, then the directory is taken and the loop runs."""

import contextlib
import os
import re
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

import ipujax
from ipujax.train import directory, graph_data, text_data
from ipujax.train.config import RunConfig
from ipujax.train.defaults import default_task
from ipujax.train.devices import Devices
from ipujax.train.loop import Trainer

_SUMMED = ("steps", "measured_steps")


class Result(NamedTuple):
    """A finished run. In cross-validation the metrics are means, and `metrics["folds"]` has each fold's."""

    directory: Path
    config: RunConfig
    metrics: dict[str, Any]
    notes: list[str]
    report: "ipujax.Report"

    def to_dict(self) -> dict[str, Any]:
        about = {"directory": str(self.directory), "config": self.config.to_dict(), "notes": self.notes}
        metrics = directory.finite(self.metrics)
        return {"version": directory.FORMAT_VERSION, **metrics, **about, "report": self.report.to_dict()}


def train(
    config: RunConfig,
    out: str | os.PathLike[str] | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> Result:
    """Train, evaluate and export a model.

    Args:
        out: the run's directory; by default a new one in `runs/`.
        resume: continue the run in `out` from its last checkpoint.
        overwrite: replace the run in `out`.
        progress: show notes and a progress bar on standard error.

    Raises:
        FloatingPointError: at the first loss that is not finite. Checkpoints are kept.
        KeyboardInterrupt: on Ctrl-C or SIGTERM, after saving.
    """
    devices = Devices(config.replicas)
    if out is None and (resume or not devices.alone):
        raise ValueError(
            f"{'resuming' if resume else 'a run of several processes'} needs its directory: give --out"
        )
    if out is not None:
        directory.check_directory(Path(out).expanduser(), resume=resume, overwrite=overwrite)
    default_task(config)
    dataset = (text_data if config.is_bert else graph_data).read(_with_absolute_paths(config))
    config, partitions = dataset.config, dataset.partitions()

    first = dataset.epoch(partitions[0]["train"], 0)
    if len(first.order) < first.size:
        dataset.notes.append(
            f"The data fills {len(first.order)} of a batch's {first.size} rows; the rest is padding."
        )
    progress = progress and devices.is_first
    for note in dataset.notes if progress else ():
        print(note, file=sys.stderr)
    trainer = Trainer(dataset, devices, config.steps or config.need("epochs") * len(first), progress)

    path = directory.new_directory(config.model) if out is None else Path(out).expanduser()
    paths = [path / f"fold-{fold}" for fold in range(config.folds)] if config.folds else [path]
    if not resume:
        trainer.initial_params  # noqa: B018 (a bad pretrained file must not cost an earlier run)
    elif (folds := RunConfig.load(path).folds) != config.folds:
        raise ValueError(f"cannot resume {path}: folds was {folds} and is now {config.folds}")
    for fold, splits in zip(paths, partitions) if resume else ():
        trainer.check_resumable(fold, splits)

    advice = f"To go on: ipujax train {path} --resume"
    with contextlib.ExitStack() as stack:
        stack.enter_context(devices.watching_peers(advice))
        devices.any(False)  # all have checked the directory before the first writes to it
        if devices.is_first:
            stack.enter_context(directory.owning(path, resume=resume, overwrite=overwrite))
            directory.write_text(path / "config.yaml", config.to_yaml())
            directory.write_text(path / "report.txt", f"{trainer.report}\n")
            directory.write_json(path / "report.json", trainer.report.to_dict())
        devices.any(False)
        try:
            runs = [trainer.fit(fold, splits) for fold, splits in zip(paths, partitions)]
        except KeyboardInterrupt as error:
            raise KeyboardInterrupt(f"{str(error) or 'Interrupted.'} {advice}") from None
        metrics = _over_folds(runs) if config.folds else runs[0]
        metrics["modeled_samples_per_second"] = float(trainer.report.samples_per_second)
        result = Result(path, config, metrics, dataset.notes, trainer.report)
        if devices.is_first:
            directory.write_json(path / "result.json", result.to_dict())
    return result


def _with_absolute_paths(config: RunConfig) -> RunConfig:
    """So that the run resumes from any working directory."""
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
    metrics: dict[str, Any] = {}
    for name in runs[0]:
        values = [run[name] for run in runs if run[name] is not None]
        metrics[name] = sum(values) if name in _SUMMED else sum(values) / len(values) if values else None
        if name.startswith("test_"):
            metrics[f"{name}_std"] = statistics.pstdev(values)
    return metrics | {"folds": [directory.finite(run) for run in runs]}
