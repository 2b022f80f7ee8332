"""The export: a folder that is all `predict` needs, and that may be given to others."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
from safetensors import SafetensorError

from ipujax.data.tables.records import read_json_object
from ipujax.models import family_named
from ipujax.train.config import RunConfig
from ipujax.train.loop.checkpoints import Position
from ipujax.train.loop.migration import upgraded_manifest
from ipujax.train.loop.storage import remove
from ipujax.train.tasks.datasets import Dataset
from ipujax.train.workloads import system_of
from ipujax.writing import sync, write_text

FORMAT_VERSION = 1
CURRENT = "export"
RETIRED = "export.old"  # the one before, until its successor and the files that describe it are in place
MANIFEST = "ipujax.json"
_WEIGHTS = "model.safetensors"


class Export(NamedTuple):
    """An export as its manifest describes it."""

    folder: Path
    config: RunConfig  #: with the folder as `pretrained`, if its family takes one
    names: dict[str, Any]
    position: Position | None  #: if it is known
    weights_digest: str | None  #: likewise

    @property
    def is_whole(self) -> bool:
        """Whether the weights are there, as they were written."""
        weights = self.folder / _WEIGHTS
        return weights.is_file() and self.weights_digest in (None, _digest(weights))


def draft_export(run: Path, dataset: Dataset, params: Any, position: Position) -> Path:
    """Write a new export beside the run's current one, which stays as it is, and return its folder."""
    draft = run / "export.tmp"
    remove(draft)
    draft.mkdir()
    try:
        dataset.export(draft, jax.device_get(params))
        manifest = {
            "version": FORMAT_VERSION,
            "config": _without_paths(dataset.config).to_dict(),
            "names": dataset.names,
            "position": position._asdict(),
            "weights_digest": _digest(draft / _WEIGHTS),
        }
        for file in filter(Path.is_file, draft.rglob("*")):
            sync(file)
        write_text(draft / MANIFEST, json.dumps(manifest, indent=2) + "\n")
    except (OSError, SafetensorError) as error:
        remove(draft)
        raise OSError(f"could not write {run / CURRENT}: {error}") from None
    return draft


def export_folder(run: Path) -> Path | None:
    """Return the folder of a run's export, or None if it has none."""
    return next((run / name for name in (CURRENT, RETIRED) if (run / name).is_dir()), None)


def read_export(run: Path) -> Export:
    """Read the manifest of an export, given its own folder or its run's."""
    folder = run if (run / MANIFEST).is_file() else export_folder(run)
    if folder is None or not (folder / MANIFEST).is_file():
        if (run / "fold-0").is_dir():
            raise ValueError(f"{run} has a model for each fold; name one, such as {run / 'fold-0'}")
        if (run / "checkpoints").is_dir():
            raise ValueError(f"{run} has not finished. Resume it first: ipujax train {run} --resume")
        raise ValueError(f"{run} is not the directory of a training run")
    manifest = read_json_object(folder / MANIFEST)
    if manifest.get("version") != FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format {manifest.get('version')}, and this ipujax reads {FORMAT_VERSION}"
        )
    if not all(isinstance(manifest.get(key), dict) for key in ("config", "names")):
        raise ValueError(f"{folder / MANIFEST} is damaged: it must hold `config` and `names`")
    manifest = upgraded_manifest(manifest)
    match manifest["position"]:
        case {"step": int(step), "epoch": int(epoch), "batch": int(batch)}:
            position = Position(step, epoch, batch)
        case _:
            position = None
    config = RunConfig.from_dict(manifest["config"]).replace(lora_rank=None)  # the adapters are merged in
    config = config.replace(pretrained=folder if family_named(config.model).takes_pretrained else None)
    return Export(folder, config, manifest["names"], position, manifest["weights_digest"])


def whole_export(run: Path) -> Export:
    """Read an export's manifest, and refuse the export unless its weights are those that were written."""
    export = read_export(run)
    if not export.is_whole:
        raise ValueError(
            f"{export.folder / _WEIGHTS} is missing or damaged: it is not what was exported. "
            "Resuming its run with --resume writes it again."
        )
    return export


def _digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _without_paths(config: RunConfig) -> RunConfig:
    """Drop the paths, which tell of the trainer's machine. A system's file is replaced by its fields."""
    config = config.replace(data=None, encoding=None)  # new files need not be encoded like the training data
    if config.pretrained is not None and os.path.isabs(config.pretrained):
        config = config.replace(pretrained=None)
    base = config.system.get("base", "bow") if isinstance(config.system, dict) else config.system
    if not os.path.isfile(os.path.expanduser(base)):
        return config
    return config.replace(system=system_of(config))
