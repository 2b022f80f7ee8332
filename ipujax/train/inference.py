"""Running a model forward over any number of rows: evaluation, and `predict`."""

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util
from safetensors import SafetensorError
from safetensors.numpy import load_file

import ipujax
from ipujax.models.decoder_files import is_decoder
from ipujax.train import graph_data, text_inputs
from ipujax.train.config import HUB_NAME, RunConfig
from ipujax.train.datasets import Batches, one_ahead, row_count
from ipujax.train.defaults import resolve
from ipujax.train.exports import MANIFEST, read_export
from ipujax.train.fanouts import suggesting_fanout
from ipujax.train.tasks import Task
from ipujax.train.workloads import placement_options

_MOST_MICRO_BATCHES = 8  # thousands, as training may have, would be nearly all padding


def over_rows(fn: Callable[[Any, Any], Any], config: RunConfig) -> Callable[[Any, Any], Any]:
    """`fn(params, piece)` on the configured IPUs, for any number of rows and with one compilation."""
    trained = config.need("micro_batches")
    micro_batches = min(trained, _MOST_MICRO_BATCHES)
    size = config.need("batch_size") // trained * micro_batches
    options = {
        "micro_batches": micro_batches,
        "offload": "auto" if config.offload == "auto" else None,
        "schedule": "phased" if config.schedule == "phased" else "grouped",
    }
    forward = ipujax.pipeline(fn, **placement_options(config) | options)

    def run(params: Any, rows: Any) -> Any:
        count = row_count(rows)
        batches = one_ahead(iter(Batches(rows, size, np.arange(count))))
        outputs = [jax.device_get(forward(params, batch)) for batch in batches]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *outputs)

    return run


def predict(
    run: str | os.PathLike[str],
    inputs: str | os.PathLike[str] | Sequence[Any],
    *,
    links: str | os.PathLike[str] | None = None,
    **changes: Any,
) -> list[dict[str, Any]]:
    """What a trained model says of each input, in order.

    Args:
        run: a run directory, its `export` folder, or a Hugging Face name or folder that has a head.
        inputs: the path of a file or folder; or a list of texts, of pairs of texts such as a question and
            its context, or for tagging of lists of words.
        links: for a link model, a table of the pairs of nodes to score; by default the graph's own edges.
        changes: to the run's configuration, such as `system` or `text_column`.
    """
    return open_model(run).predict(inputs, links=links, **changes)


class Model(NamedTuple):
    """A trained model. The weights of an encoder are those of `config.pretrained`."""

    config: RunConfig
    names: dict[str, Any]
    folder: Path | None = None  # of an export

    def predict(
        self,
        inputs: str | os.PathLike[str] | Sequence[Any],
        *,
        links: str | os.PathLike[str] | None = None,
        **changes: Any,
    ) -> list[dict[str, Any]]:
        config = self.config.replace(**changes)
        if config.is_sampled and not self.config.is_sampled:  # its batch counted packs, and now counts nodes
            config = config.replace(batch_size=changes.get("batch_size"))
        if links is not None and config.task != "link":
            raise ValueError(f"links does not apply to task {config.task}")
        source = Path(inputs) if isinstance(inputs, str | os.PathLike) else inputs
        if not source:
            return []
        if config.is_bert:
            dataset = text_inputs.read_new(config, self.names, source)
        else:
            dataset = graph_data.read_new(
                resolve(config), self.names, source, Path(links).expanduser() if links else None
            )
        for note in dataset.notes:
            warnings.warn(note, stacklevel=3)
        task, items = Task(dataset.config), dataset.splits["new"]
        params = dataset.with_pretrained(task.param_shapes()) if config.is_bert else self._graph_params()
        with suggesting_fanout(dataset, is_trained=True):
            rows = dataset.fixed_rows(items)
            outputs = over_rows(task.infer, dataset.config)(jax.device_put(params), rows)
        return dataset.answers(items, rows, outputs)

    def _graph_params(self) -> Any:
        assert self.folder is not None
        file = self.folder / "model.safetensors"
        try:
            return traverse_util.unflatten_dict(load_file(file), sep=".")
        except SafetensorError as error:
            raise ValueError(f"{file} is damaged: {error}") from None


def open_model(run: str | os.PathLike[str]) -> Model:
    """No weights are loaded yet."""
    if _is_published(run):
        if is_decoder(run):
            raise ValueError(f"{run} is a decoder; use `ipujax generate`")
        return Model(*text_inputs.published(os.fspath(run)))
    export = read_export(Path(run).expanduser())
    if export.config.is_decoder:
        raise ValueError(f"{run} is a decoder; use `ipujax generate`")
    if not export.is_whole:
        raise ValueError(
            f"{export.folder / 'model.safetensors'} is missing or damaged: it is not what was exported. "
            "Resuming its run with --resume writes it again."
        )
    config = export.config.replace(pretrained=export.folder if export.config.is_bert else None)
    if config.task == "classification":
        config = config.with_defaults(pairs=False)  # 0.1.0 knew no pairs
    return Model(config, export.names, export.folder)


def _is_published(run: str | os.PathLike[str]) -> bool:
    path = Path(run).expanduser()
    if path.exists():
        return (path / "config.json").is_file() and not (path / MANIFEST).is_file()
    # A slip in "runs/name" is not worth a question to the Hub, nor its puzzling answer.
    is_in_a_folder = len(path.parts) > 1 and path.parent.is_dir()
    return isinstance(run, str) and bool(HUB_NAME.fullmatch(run)) and not is_in_a_folder
