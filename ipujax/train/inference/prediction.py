"""`predict`: from a trained or published model and new input to answers."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ipujax.data.hub import is_hub_name
from ipujax.train.config import RunConfig
from ipujax.train.inference.float8 import Answers, Change, Comparison, Float8Model
from ipujax.train.inference.forward import Forward, call_rows, in_batches, inference
from ipujax.train.loop.exports import MANIFEST, whole_export
from ipujax.train.objective import Objective
from ipujax.train.tasks.datasets import Answerable
from ipujax.train.tasks.graph.fanouts import suggesting_fanout
from ipujax.train.tasks.registry import task_of
from ipujax.train.tasks.text.inputs import published

Inputs = str | os.PathLike[str] | Sequence[Any]


def predict(
    run: str | os.PathLike[str],
    inputs: Inputs,
    *,
    links: str | os.PathLike[str] | None = None,
    **changes: Any,
) -> Answers:
    """Return what a trained model says of each input, in order.

    Args:
        run: a run directory, its `export` folder, or a Hugging Face name or folder that has a head.
        inputs: the path of a file or folder; or a list of texts, of pairs of texts such as a question and
            its context, of SMILES, or for tagging of lists of words.
        links: for a link model, a table of the pairs of nodes to score; by default the graph's own edges.
        changes: to the run's configuration, such as `system` or `text_column`. Here `precision` may
            also be `"float8"`.
    """
    return open_model(run).predict(inputs, links=links, **changes)


class Request(NamedTuple):
    """New input, and the weights that will answer it."""

    dataset: Answerable
    params: Any
    rows: Any

    def answers(self) -> Answers:
        """Return the answers at the configured precision."""
        return self._from(inference(Objective(self.dataset.config)), self.params)

    def float8_model(self) -> Float8Model:
        """Quantize the model, with scales from this input."""
        return Float8Model(self.dataset.config, self.params, self.rows)

    def float8_answers(self, model: Float8Model) -> Answers:
        """Return the answers of the quantized model."""
        return self._from(in_batches(model.step, call_rows(model.config)), model.quantized.params)

    def compared_in_float8(self) -> tuple[Answers, Comparison]:
        """Return the answers in float8, and how they compare with the model's own.

        Those come from plain JAX, since the wider weights may not fit the IPUs.
        """
        config = self.dataset.config
        model = self.float8_model()
        answers = self.float8_answers(model)
        # A micro-batch at a time, as in the pipeline, since its rows may share their candidates.
        own = self._from(in_batches(jax.jit(Objective(config).infer), config.micro_batch_rows), self.params)
        return answers, model.compared(config.precision, Change.between(own, answers, config))

    def _from(self, forward: Forward, params: Any) -> Answers:
        with suggesting_fanout(self.dataset, is_trained=True):
            outputs = forward(params, self.rows)
        return self.dataset.answers(self.dataset.splits["new"], self.rows, outputs)


class Predictor(NamedTuple):
    """A trained model, ready for new input."""

    config: RunConfig
    names: dict[str, Any]
    weights: str | Path  #: an export's folder, or a Hugging Face name or folder

    def predict(
        self,
        inputs: Inputs,
        *,
        links: str | os.PathLike[str] | None = None,
        **changes: Any,
    ) -> Answers:
        """Answer each input, with the arguments of `predict`."""
        is_float8 = changes.get("precision") == "float8"
        if is_float8:
            del changes["precision"]
        request = self.read(inputs, links=links, **changes)
        if request is None:
            return []
        return request.float8_answers(request.float8_model()) if is_float8 else request.answers()

    def read(
        self, inputs: Inputs, *, links: str | os.PathLike[str] | None = None, **changes: Any
    ) -> Request | None:
        """Read the inputs and the weights, or return None if there are no inputs."""
        config = self.config.replace(**changes)
        if config.fanout and not self.config.fanout:  # its batch counted packs, and now counts nodes
            config = config.replace(batch_size=changes.get("batch_size"))
        source = Path(inputs) if isinstance(inputs, str | os.PathLike) else inputs
        if not source:
            return None
        task = task_of(config)
        if links is None:
            dataset = task.read_new(config, self.names, source)
        else:
            dataset = task.read_links(config, self.names, source, Path(links).expanduser())
        for note in dataset.notes:
            warnings.warn(note, stacklevel=4)
        params = dataset.with_weights(self.weights, Objective(dataset.config).param_shapes())
        with suggesting_fanout(dataset, is_trained=True):
            rows = dataset.fixed_rows(dataset.splits["new"])
        return Request(dataset, jax.device_put(params), rows)


def open_model(run: str | os.PathLike[str]) -> Predictor:
    """Open a run, its export or a published model. No weights are loaded yet."""
    if is_published(run):
        _refuse_generators(run, RunConfig().replace(pretrained=run))
        return Predictor(*published(os.fspath(run)), os.fspath(run))
    export = whole_export(Path(run).expanduser())
    _refuse_generators(run, export.config)
    return Predictor(*task_of(export.config).for_prediction(export.config, export.names), export.folder)


def _refuse_generators(run: str | os.PathLike[str], config: RunConfig) -> None:
    if task_of(config).generates:
        raise ValueError(f"{run} is a decoder; use `ipujax generate`")


def is_published(run: str | os.PathLike[str]) -> bool:
    """Return whether this names a Hugging Face model or folder, and not a run."""
    path = Path(run).expanduser()
    return is_hub_name(run) or ((path / "config.json").is_file() and not (path / MANIFEST).is_file())
