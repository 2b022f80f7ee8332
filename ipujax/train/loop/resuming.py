"""Where a resumed run goes on from, and what it refuses. Nothing is written here."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ipujax.data.tables.records import read_json_object
from ipujax.train.config import KEYS, UNFINISHED, RunConfig
from ipujax.train.loop.checkpoints import Checkpoints, Damaged, Position
from ipujax.train.loop.exports import CURRENT, export_folder, read_export
from ipujax.train.loop.stopping import Best
from ipujax.train.tasks.datasets import Dataset

# What a resumed run must keep, since it decides the shape of the state or the order of the data.
_FIXED = (
    "model", "task", "layers", "hidden", "heads", "vocab_size", "outputs", "sequence_length", "packing",
    "mask_rate", "holdout", "folds", "pack_graphs", "pack_nodes", "pack_edges", "optimizer", "batch_size",
    "seed", "precision", "fused_qkv", "pairs", "split", "fanout", "negatives", "table_nodes", "table_width",
    "pack_texts", "relations", "lora_rank", "freeze",
)  # fmt: skip
# What it may change, though the model then owes something to both values.
_LEARNING = (
    "pretrained", "learning_rate", "decay", "warmup", "weight_decay", "clip_norm", "dropout",
    "attention_dropout", "epochs", "steps", "loss_scale", "partials", "overflow", "activation",
    "float32_norms", "class_weights", "patience",
)  # fmt: skip


@dataclasses.dataclass(eq=False)
class Fold:
    """One model of a run: its only one, or one of a cross-validation."""

    path: Path
    dataset: Dataset
    checkpoints: Checkpoints
    base_digest: str | None  #: of any pretrained weights that the checkpoints leave out

    @functools.cached_property
    def data_digest(self) -> str:
        """A hash of the data that decides the model, by which a resumed run knows that it is the same."""
        data = self.dataset
        digest = data.epoch(0).digest()
        if data.config.patience:  # the best loss so far means nothing on other items
            digest += data.scored_digest(data.splits["val"])
        return digest


class Start(NamedTuple):
    """The newest sound checkpoint of one model, or its very beginning."""

    position: Position = Position()
    config: RunConfig | None = None  # that the checkpoint was trained with
    loss: float = float("nan")
    history: tuple[str, ...] = ()  # the settings of earlier steps, in words
    notes: tuple[str, ...] = ()
    skipped_updates: int = 0
    best: Best = Best()

    def has_finished(self, config: RunConfig) -> bool:
        """Return whether the model has reached the configured length, or the end of its patience."""
        return self.position.has_finished(config) or self.best.stops(config)

    def history_under(self, config: RunConfig) -> list[str]:
        """Return the history, with the settings that `config` changes added to it."""
        if self.config is None or not (changed := _changed(self.config, config, _LEARNING)):
            return list(self.history)
        settings = ", ".join(f"{key} {getattr(self.config, key)}" for key in changed)
        return [*self.history, f"Until step {self.position.step:,} the run had {settings}."]


def find_start(fold: Fold, shapes: tuple[Any, Any]) -> Start:
    """Find where a model goes on from. `shapes` are those of the parameters and the optimizer's state."""
    path, config, checkpoints = fold.path, fold.dataset.config, fold.checkpoints
    damage = []
    for step in checkpoints.steps:
        try:
            record = checkpoints.record(step)
            before = RunConfig.from_dict(record["config"])
            _require_same_model(path, before, config)
            if record["data"] != fold.data_digest:
                data = "training or validation data" if config.patience else "training data"
                raise ValueError(f"cannot resume {path}: the {data} differs from {before.data or 'its own'}")
            if record.get("base") != fold.base_digest:
                raise ValueError(
                    f"cannot resume {path}: its checkpoints leave out the frozen weights, and those of "
                    f"{config.pretrained} are not the ones that it was trained on. Give the earlier model as "
                    "--pretrained."
                )
            checkpoints.arrays(step, *shapes)
        except Damaged as error:
            damage.append(f"{error}.")
            continue
        position = Position(**record["position"])
        _require_no_less_than_export(path, config, position)
        notes = (f"{' '.join(damage)} Going on from step {step}.",) if damage else ()
        skipped = record.get("skipped_updates", 0)  # earlier releases did not count them
        best = Best(**record.get("best", {}))
        return Start(position, before, record["loss"], tuple(record["history"]), notes, skipped, best)
    if damage:
        raise ValueError(
            f"cannot resume {path}: {' '.join(damage)} There is no earlier checkpoint. "
            "Restore a copy, or start again with --overwrite."
        )
    if export := export_folder(path):
        raise ValueError(
            f"cannot resume {path}: it has no checkpoints, and training from step 0 would replace {export}. "
            "Start again with --overwrite, or choose another --out."
        )
    return Start(notes=(f"{path} has no checkpoint yet, so it starts from step 0.",))


def config_in_force(path: Path, config: RunConfig, starts: Sequence[Start]) -> tuple[RunConfig, list[str]]:
    """Return what the models will have been trained with, and a note if that is not `config`."""
    finished = [start for start in starts if start.has_finished(config)]
    for start in finished:
        before = start.config
        assert before is not None
        if not start.has_finished(before):
            length = f"{before.steps} steps" if before.steps else f"{before.epochs} epochs"
            limit = "patience" if start.best.stops(config) else "length"
            raise ValueError(
                f"cannot resume {path}: it is already at step {start.position.step} of {length}, "
                f"and this {limit} would train nothing. Give a longer one."
            )
        if len(finished) < len(starts) and (changed := _changed(before, config, _LEARNING)):
            raise ValueError(
                f"cannot resume {path}: a fold has finished, and the others must be trained like it, but "
                f"{_changes(before, config, changed)}"
            )
    if len(finished) < len(starts):
        return config, []
    assert finished[-1].config is not None
    used = finished[-1].config.replace(data=config.data, pretrained=config.pretrained)  # they may have moved
    unused = _changed(used, config, KEYS)
    more = "patience" if finished[-1].best.stops(config) else "steps"
    note = (
        f"The run has finished, so the new {', '.join(unused)} had no effect. To go on, give it more {more}."
    )
    return used, [note] if unused else []


def is_described(path: Path, folds: Sequence[Path], starts: Sequence[Start]) -> bool:
    """Return whether the exports and the result are already those of these checkpoints."""
    if (path / UNFINISHED).exists() or _result_steps(path) != sum(start.position.step for start in starts):
        return False
    try:
        exports = [read_export(fold / CURRENT) for fold in folds]
    except ValueError:
        return False
    return all(e.is_whole and e.position in (None, start.position) for e, start in zip(exports, starts))


def exported_position(path: Path) -> Position:
    """Return how far the export was trained, as far as can be told."""
    try:
        return read_export(path).position or Position(step=_result_steps(path))
    except ValueError:  # there is none, or none that could be used
        return Position()


def _result_steps(path: Path) -> int:
    try:
        return int(read_json_object(path / "result.json")["steps"])
    except (OSError, KeyError, TypeError, ValueError):
        return 0


def _require_no_less_than_export(path: Path, config: RunConfig, position: Position) -> None:
    exported = exported_position(path)
    is_shorter = config.steps < exported.step if config.steps else config.need("epochs") < exported.epoch
    if position.step < exported.step and is_shorter:
        raise ValueError(
            f"cannot resume {path}: its last sound checkpoint is of step {position.step}, and this length "
            f"would replace the export of step {exported.step} with a less trained one. Give a longer one."
        )


def _require_same_model(path: Path, before: RunConfig, now: RunConfig) -> None:
    changed = _changed(before, now, _FIXED)
    if (before.loss_scale == "auto") != (now.loss_scale == "auto"):
        changed.append("loss_scale")
    for key in "pretrained", "patience":
        if (getattr(before, key) is None) != (getattr(now, key) is None):
            changed.append(key)
    if changed:
        raise ValueError(f"cannot resume {path}: {_changes(before, now, changed)}")


def _changed(before: RunConfig, now: RunConfig, keys: Sequence[str]) -> list[str]:
    return [key for key in keys if getattr(before, key) != getattr(now, key)]


def _changes(before: RunConfig, now: RunConfig, keys: Sequence[str]) -> str:
    return ", ".join(f"{key} was {getattr(before, key)} and is now {getattr(now, key)}" for key in keys)
