"""`predict`: from a trained or published model and new input to answers."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from flax import traverse_util
from safetensors import SafetensorError
from safetensors.numpy import load_file

from ipujax.models.text.decoder_files import is_decoder
from ipujax.train.config import HUB_NAME, RunConfig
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
    """What a trained model says of each input, in order.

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
        config = self.dataset.config
        return self._from(over_rows(Task(config).infer, config), self.params)

    def float8_model(self) -> Float8Model:
        return Float8Model(self.dataset.config, self.params, self.rows)

    def float8_answers(self, model: Float8Model) -> Answers:
        return self._from(in_batches(model.step, call_rows(model.config)), model.quantized.params)

    def compared_in_float8(self) -> tuple[Answers, Comparison]:
        """The model's own answers come from plain JAX, since its wider weights may not fit the IPUs."""
        config = self.dataset.config
        model = self.float8_model()
        answers = self.float8_answers(model)
        own = self._from(in_batches(jax.jit(Task(config).infer), call_rows(config)), self.params)
        return answers, model.compared(config.precision, Change.between(own, answers, config))

    def _from(self, forward: Forward, params: Any) -> Answers:
        with suggesting_fanout(self.dataset, is_trained=True):
            outputs = forward(params, self.rows)
        return self.dataset.answers(self.dataset.splits["new"], self.rows, outputs)


class Model(NamedTuple):
    """A trained model. The weights of an encoder are those of `config.pretrained`."""

    config: RunConfig
    names: dict[str, Any]
    folder: Path | None = None  # of an export

    def predict(
        self,
        inputs: Inputs,
        *,
        links: str | os.PathLike[str] | None = None,
        **changes: Any,
    ) -> Answers:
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
        """None if there are no inputs."""
        config = self.config.replace(**changes)
        if config.is_sampled and not self.config.is_sampled:  # its batch counted packs, and now counts nodes
            config = config.replace(batch_size=changes.get("batch_size"))
        if links is not None and config.task != "link":
            raise ValueError(f"links does not apply to task {config.task}")
        source = Path(inputs) if isinstance(inputs, str | os.PathLike) else inputs
        if not source:
            return None
        if config.is_bert:
            dataset = text_inputs.read_new(config, self.names, source)
        else:
            dataset = graph_data.read_new(
                resolve(config), self.names, source, Path(links).expanduser() if links else None
            )
        for note in dataset.notes:
            warnings.warn(note, stacklevel=4)
        task = Task(dataset.config)
        params = dataset.with_pretrained(task.param_shapes()) if config.is_bert else self._graph_params()
        with suggesting_fanout(dataset, is_trained=True):
            rows = dataset.fixed_rows(dataset.splits["new"])
        return Request(dataset, jax.device_put(params), rows)

    def _graph_params(self) -> Any:
        assert self.folder is not None
        file = self.folder / "model.safetensors"
        try:
            return traverse_util.unflatten_dict(load_file(file), sep=".")
        except SafetensorError as error:
            raise ValueError(f"{file} is damaged: {error}") from None


def open_model(run: str | os.PathLike[str]) -> Model:
    """No weights are loaded yet."""
    if is_published(run):
        if is_decoder(run):
            raise ValueError(f"{run} is a decoder; use `ipujax generate`")
        return Model(*text_inputs.published(os.fspath(run)))
    export = whole_export(Path(run).expanduser())
    if export.config.is_decoder:
        raise ValueError(f"{run} is a decoder; use `ipujax generate`")
    config = export.config.replace(pretrained=export.folder if export.config.is_bert else None)
    if config.task == "classification":
        config = config.with_defaults(pairs=False)  # 0.1.0 knew no pairs
    if config.is_bert:
        return Model(*text_inputs.trained(config, export.names), export.folder)
    return Model(config, export.names, export.folder)


def is_published(run: str | os.PathLike[str]) -> bool:
    """Whether it names a Hugging Face model or folder, and not a run."""
    path = Path(run).expanduser()
    if path.exists():
        return (path / "config.json").is_file() and not (path / MANIFEST).is_file()
    # A slip in "runs/name" is not worth a question to the Hub, nor its puzzling answer.
    is_in_a_folder = len(path.parts) > 1 and path.parent.is_dir()
    return isinstance(run, str) and bool(HUB_NAME.fullmatch(run)) and not is_in_a_folder
