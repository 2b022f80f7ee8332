"""Running a model forward over any number of rows: evaluation, the exported model, and `predict`."""

import json
import os
import shutil
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from safetensors import SafetensorError
from safetensors.numpy import load_file

import ipujax
from ipujax.data.files import read_json_object
from ipujax.models import load_bert_params
from ipujax.train import graph_data, text_data
from ipujax.train.config import RunConfig
from ipujax.train.datasets import Batches, Dataset, row_count
from ipujax.train.defaults import resolve
from ipujax.train.tasks import Task
from ipujax.train.workloads import placement_options

FORMAT_VERSION = 1
_MANIFEST = "ipujax.json"
_MOST_MICRO_BATCHES = 8  # thousands, as training may have, would be nearly all padding


def over_rows(fn: Callable[[Any, Any], Any], config: RunConfig) -> Callable[[Any, Any], Any]:
    """`fn(params, piece)` on the configured IPUs, for any number of rows and with one compilation."""
    trained = config.need("micro_batches")
    micro_batches = min(trained, _MOST_MICRO_BATCHES)
    size = config.need("batch_size") // trained * micro_batches
    options = {"micro_batches": micro_batches, "offload": "auto" if config.offload == "auto" else None}
    forward = ipujax.pipeline(fn, **placement_options(config) | options)

    def run(params: Any, rows: Any) -> Any:
        count = row_count(rows)
        outputs = [jax.device_get(forward(params, batch)) for batch in Batches(rows, size, np.arange(count))]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *outputs)

    return run


def export(folder: Path, task: Task, dataset: Dataset, params: Any) -> None:
    """A folder that is all `predict` needs. An earlier one stays until this one is whole."""
    draft = folder.with_suffix(".tmp")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        dataset.export(draft, task.module, jax.device_get(params))
    except SafetensorError as error:
        raise OSError(f"could not write {folder}: {error}") from None
    manifest = {"version": FORMAT_VERSION, "config": task.config.to_dict(), "names": dataset.names}
    (draft / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)


def predict(
    run: str | os.PathLike[str], inputs: str | os.PathLike[str] | Sequence[Any], **changes: Any
) -> list[dict[str, Any]]:
    """What a trained model says of each input, in order.

    Args:
        run: a run directory, or its `export` folder.
        inputs: the path of a file or folder, a list of texts, or a list of (question, context) pairs.
        changes: to the run's configuration, such as `system` or `text_column`.
    """
    folder, config, names = _read_manifest(Path(run).expanduser())
    config = resolve(config.replace(pretrained=folder if config.is_bert else None, **changes))
    source = Path(inputs) if isinstance(inputs, str | os.PathLike) else inputs
    if not source:
        return []
    dataset = (text_data if config.is_bert else graph_data).read_new(config, names, source)
    for note in dataset.notes:
        warnings.warn(note, stacklevel=2)
    task, items = Task(dataset.config), dataset.splits["new"]
    if config.is_bert:
        params = load_bert_params(folder, task.param_shapes())
    else:
        try:
            params = traverse_util.unflatten_dict(load_file(folder / "model.safetensors"), sep=".")
        except SafetensorError as error:
            raise ValueError(f"{folder / 'model.safetensors'} is damaged: {error}") from None
    rows = dataset.fixed_rows(items)
    return dataset.answers(items, rows, over_rows(task.infer, config)(jax.device_put(params), rows))


def _read_manifest(run: Path) -> tuple[Path, RunConfig, dict[str, Any]]:
    folder = run if (run / _MANIFEST).is_file() else run / "export"
    if not (folder / _MANIFEST).is_file():
        if (run / "fold-0").is_dir():
            raise ValueError(f"{run} has a model for each fold; name one, such as {run / 'fold-0'}")
        if (run / "checkpoints").is_dir():
            raise ValueError(f"{run} has not finished. Resume it first: ipujax train {run} --resume")
        raise ValueError(f"{run} is not the directory of a training run")
    manifest = read_json_object(folder / _MANIFEST)
    if manifest.get("version") != FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format {manifest.get('version')}, and this ipujax reads {FORMAT_VERSION}"
        )
    if not all(isinstance(manifest.get(key), dict) for key in ("config", "names")):
        raise ValueError(f"{folder / _MANIFEST} is damaged: it must hold `config` and `names`")
    return folder, RunConfig.from_dict(manifest["config"]), manifest["names"]
