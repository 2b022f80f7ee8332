"""Running a model forward over any number of rows: evaluation, and `predict`."""

import os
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
from ipujax.models import load_bert_params
from ipujax.train import graph_data, text_data
from ipujax.train.config import RunConfig
from ipujax.train.datasets import Batches, row_count
from ipujax.train.defaults import resolve
from ipujax.train.exports import read_export
from ipujax.train.tasks import Task
from ipujax.train.workloads import placement_options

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


def predict(
    run: str | os.PathLike[str], inputs: str | os.PathLike[str] | Sequence[Any], **changes: Any
) -> list[dict[str, Any]]:
    """What a trained model says of each input, in order.

    Args:
        run: a run directory, or its `export` folder.
        inputs: the path of a file or folder, a list of texts, or a list of (question, context) pairs.
        changes: to the run's configuration, such as `system` or `text_column`.
    """
    export = read_export(Path(run).expanduser())
    if not export.is_whole:
        raise ValueError(
            f"{export.folder / 'model.safetensors'} is missing or damaged: it is not what was exported. "
            "Resuming its run with --resume writes it again."
        )
    folder, config, names = export.folder, export.config, export.names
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
