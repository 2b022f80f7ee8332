"""`predict`: from a trained or published model and new input to answers."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ipujax.data.hub import is_hub_name
from ipujax.models import family_named, family_of
from ipujax.train.config import RunConfig
from ipujax.train.defaults import resolve
from ipujax.train.inference.float8 import Answers, Change, Comparison, Float8Model
from ipujax.train.inference.forward import Forward, call_rows, in_batches, over_rows
from ipujax.train.loop.exports import MANIFEST, whole_export
from ipujax.train.tasks.datasets import Answerable
from ipujax.train.tasks.graph import loading as graph_data
from ipujax.train.tasks.graph.fanouts import suggesting_fanout
from ipujax.train.tasks.objectives import Task
from ipujax.train.tasks.text import inputs as text_inputs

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
            its context, or for tagging of lists of words.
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
        config = self.dataset.config
        return self._from(over_rows(Task(config).infer, config), self.params)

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
        own = self._from(in_batches(jax.jit(Task(config).infer), call_rows(config)), self.params)
        return answers, model.compared(config.precision, Change.between(own, answers, config))

    def _from(self, forward: Forward, params: Any) -> Answers:
        with suggesting_fanout(self.dataset, is_trained=True):
            outputs = forward(params, self.rows)
        return self.dataset.answers(self.dataset.splits["new"], self.rows, outputs)


class Predictor(NamedTuple):
    """A trained model. Its weights are those of `config.pretrained`, or else those in `folder`."""

    config: RunConfig
    names: dict[str, Any]
    folder: Path | None = None  #: an export that is not a Hugging Face checkpoint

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
        if config.is_sampled and not self.config.is_sampled:  # its batch counted packs, and now counts nodes
            config = config.replace(batch_size=changes.get("batch_size"))
        if links is not None and config.task != "link":
            raise ValueError(f"links does not apply to task {config.task}")
        source = Path(inputs) if isinstance(inputs, str | os.PathLike) else inputs
        if not source:
            return None
        family = family_of(config)
        if family.inputs == "text":
            dataset = text_inputs.read_new(config, self.names, source)
        else:
            dataset = graph_data.read_new(
                resolve(config), self.names, source, Path(links).expanduser() if links else None
            )
        for note in dataset.notes:
            warnings.warn(note, stacklevel=4)
        shapes = Task(dataset.config).param_shapes()
        params = family.load_params(self.folder, shapes) if self.folder else dataset.with_pretrained(shapes)
        with suggesting_fanout(dataset, is_trained=True):
            rows = dataset.fixed_rows(dataset.splits["new"])
        return Request(dataset, jax.device_put(params), rows)


def open_model(run: str | os.PathLike[str]) -> Predictor:
    """Open a run, its export or a published model. No weights are loaded yet."""
    if is_published(run):
        _refuse_generators(run, RunConfig().replace(pretrained=run))
        return Predictor(*text_inputs.published(os.fspath(run)))
    export = whole_export(Path(run).expanduser())
    config = export.config.replace(pretrained=None)
    _refuse_generators(run, config)
    if family_named(config.model).inputs != "text":
        return Predictor(config, export.names, export.folder)
    if config.task == "classification":
        config = config.with_defaults(pairs=False)  # 0.1.0 knew no pairs
    return Predictor(*text_inputs.trained(config.replace(pretrained=export.folder), export.names))


def _refuse_generators(run: str | os.PathLike[str], config: RunConfig) -> None:
    if family_of(config).task_of(config) == "clm":
        raise ValueError(f"{run} is a decoder; use `ipujax generate`")


def is_published(run: str | os.PathLike[str]) -> bool:
    """Return whether this names a Hugging Face model or folder, and not a run."""
    path = Path(run).expanduser()
    return is_hub_name(run) or ((path / "config.json").is_file() and not (path / MANIFEST).is_file())
