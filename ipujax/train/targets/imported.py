"""An ONNX file, or a Hugging Face architecture that is none of our families, with no weights read."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

import ipujax
from ipujax.advice_style import rule_out
from ipujax.extras import require_extra
from ipujax.importers.sizes import Sized, sized
from ipujax.options import Transform, positive_count
from ipujax.train.config import KEYS, RunConfig
from ipujax.train.loop.optimizers import optimizer
from ipujax.train.targets.target import Target, narrowed
from ipujax.train.tasks.task import with_batch
from ipujax.train.workloads import STEP_KEYS, Inference, Workload, option_keys

_OTHER_KEYS = "batch_size", "micro_batch_size", "precision", "sequence_length"
_OPTIMIZER_KEYS = "optimizer", "weight_decay", "clip_norm"  # those that change an update's cost
_OPTIMIZER = {
    "optimizer": "adamw",
    "learning_rate": 1e-4,
    "decay": "constant",
    "warmup": 0,
    "weight_decay": 0.01,
}
_USUAL_TRAINING_ROWS = 32

Sizes = frozenset[tuple[str, int]]


def onnx_target(path: str) -> "Imported":
    """Return the target for an ONNX file."""
    require_extra("onnx", "reading an ONNX file")
    from ipujax.importers.onnx.files import read_model

    model = read_model(path, shapes_only=True)
    load = functools.cache(lambda sizes, _: sized(model, dict(sizes)))
    modes = "Dropout and batch norms are in the mode that the file gives them."
    return Imported(Path(path).name, load=load, modes=modes)


def hub_target(name: str) -> "Imported":
    """Return the target for a Hugging Face model or folder, which `transformers` builds."""
    require_extra("transformers", f"{name} is none of ipujax's own families, so importing it")
    from ipujax.importers.pytorch.hub import architecture

    load = functools.cache(lambda sizes, is_training: architecture(name, dict(sizes), is_training))
    modes = "Dropout is on, and batch norms use each micro-batch's statistics."
    return Imported(Path(name).resolve().name if Path(name).exists() else name, load=load, modes=modes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Imported(Target):
    """An imported model brings no loss and no optimizer, so a training step assumes them, and says so."""

    load: Callable[[Sizes, bool], Sized]  #: gives the model for some sizes, in training mode or not
    modes: str  #: says what dropout and batch norms do in training
    sizes: Sizes = frozenset()

    def training(self) -> Workload:
        model, config = self._sized(is_training=True), self._resolved(is_training=True)
        if not model.params:
            raise ValueError(f"{self.name} stores no weights to train; ask for --inference")
        options = self._options(Transform.TRAIN_STEP, *_OTHER_KEYS, *_OPTIMIZER_KEYS)
        return Workload(
            loss_fn=_objective(model),
            optimizer=optimizer(config, steps=1),
            params=self._params(model),
            batch=lambda rows: (model.inputs(rows), jax.ShapeDtypeStruct((rows,), jnp.int32)),
            options=options | {"micro_batches": config.micro_batches},
            batch_size=config.batch_size,
            key=jax.eval_shape(jax.random.key, 0),
        )

    def inference(self) -> Inference:
        model, config = self._sized(is_training=False), self._resolved(is_training=False)
        options = self._options(Transform.PIPELINE, *_OTHER_KEYS) | {"micro_batches": config.micro_batches}
        return Inference(model.apply, self._params(model), None, model.inputs, options, config.batch_size)

    def report(self, inference: bool = False, saved: Mapping[str, Any] | None = None) -> "ipujax.Report":
        if inference:
            rule_out(set(STEP_KEYS).difference(option_keys(Transform.PIPELINE)))
        if "micro_batch_size" in self.changed and saved:
            saved = {key: value for key, value in saved.items() if key != "micro_batches"}
        plan = super().report(inference, saved).plan
        config = self._resolved(not inference)
        keys = "batch_size", "precision", *(() if inference else _OPTIMIZER_KEYS)
        settings = {key: value for key, value in config.to_dict().items() if key in keys}
        return ipujax.Report(plan, {"model": self.name, **settings}, self.notes(inference))

    def notes(self, inference: bool) -> tuple[str, ...]:
        model = self._sized(not inference)
        if inference:
            return (model.description,)
        name = self._resolved(is_training=True).optimizer
        loss, outputs = _assumed_loss(model)
        assumed = (
            f"The loss is assumed to be {loss.wording} {', '.join(outputs)}, and the optimizer is {name}."
        )
        return model.description, f"{assumed} {self.modes}"

    def with_sizes(self, sizes: Mapping[str, int]) -> Self:
        checked = {name: positive_count(name, size) for name, size in sizes.items()}
        return dataclasses.replace(self, sizes=frozenset((dict(self.sizes) | checked).items()), functions={})

    def unused_keys(self) -> Collection[str]:
        return set(KEYS).difference(STEP_KEYS, _OTHER_KEYS, _OPTIMIZER_KEYS)

    def fixed_settings(self, inference: bool) -> dict[str, Any]:
        rows = self._sized(not inference).fixed_rows or 1
        return {"micro_batch_size": rows} if rows > 1 else {}

    def _sized(self, is_training: bool) -> Sized:
        length = self.config.sequence_length
        model = self.load(self.sizes | {("sequence_length", length)} if length else self.sizes, is_training)
        return model if self.config.precision == "float32" else model.half

    def _params(self, model: Sized) -> Any:
        return narrowed(model.params) if self.config.precision.startswith("float16") else model.params

    def _resolved(self, is_training: bool) -> RunConfig:
        fixed = self._sized(is_training).fixed_rows
        config = self.config.with_defaults(**_OPTIMIZER)
        if fixed and not config.batch_size:
            config = config.with_defaults(micro_batch_size=fixed)
        return with_batch(config, _USUAL_TRAINING_ROWS if is_training and not fixed else 1)


class _Loss(NamedTuple):
    """A loss that can be assumed for the outputs whose names hold a word."""

    word: str
    wording: str
    of: Callable[[jax.Array, jax.Array], jax.Array]  #: from an output and a label for each of its vectors


_LOSSES = (
    _Loss("loss", "the mean of", lambda output, _: output),
    _Loss("logits", "the cross-entropy of", optax.softmax_cross_entropy_with_integer_labels),
    _Loss("", "the mean square of", lambda output, _: jnp.square(output)),
)


def _assumed_loss(model: Sized) -> tuple[_Loss, list[str]]:
    """Return the first loss that applies to any float output, and the outputs that it applies to."""
    for loss in _LOSSES:
        if names := [name for name in model.float_outputs if loss.word in name.lower()]:
            return loss, names
    raise ValueError("the model has no output of floats, so it cannot be trained; ask for --inference")


def _objective(model: Sized) -> Callable[..., jax.Array]:
    """Return the assumed loss of a batch, which is the model's inputs and a label for each row."""
    loss, names = _assumed_loss(model)

    def loss_fn(params: Any, batch: Any, key: jax.Array) -> jax.Array:
        inputs, labels = batch
        outputs, total = model.apply(params, inputs, key), jnp.float32(0)
        for output in (outputs[name].astype(jnp.float32) for name in names):
            total += loss.of(output, jnp.resize(labels, output.shape[:-1])).mean()
        return total

    return loss_fn
