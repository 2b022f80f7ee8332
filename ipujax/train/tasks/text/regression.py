"""Regression on texts, or on pairs of texts: each gets one number."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ipujax.models import family_of
from ipujax.reading import PathLike
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Fitted, Names, Outputs, Source
from ipujax.train.tasks.registry import register
from ipujax.train.tasks.task import batch_arrays
from ipujax.train.tasks.text.classification import Texts, WholeTextTask
from ipujax.train.tasks.text.packed import LABEL_KEYS


@dataclasses.dataclass(kw_only=True, eq=False)
class Scores(Texts):
    """Texts with a target each, which the model learns standardised by `names["mean"]` and `names["scale"]`.

    In a checkpoint, a family's `regression_head` gives the targets' own units, as `transformers` expects.
    """

    def with_weights(self, source: PathLike, params: Any) -> Any:
        head = family_of(self.config).regression_head
        if head is None:
            return super().with_weights(source, params)
        mean, scale = self.names["mean"], self.names["scale"]
        loaded = super().with_weights(source, params | {head: _rescaled(params[head], scale, mean)})
        standard = _rescaled(_rescaled(loaded[head], 1, -mean), 1 / scale, 0)
        return loaded | {head: optax.tree.cast(standard, params[head]["bias"].dtype)}

    def export(self, folder: Path, params: Any) -> None:
        if head := family_of(self.config).regression_head:
            params = params | {head: _rescaled(params[head], self.names["scale"], self.names["mean"])}
        super().export(folder, params)

    def _results(self, outputs: Outputs) -> list[dict[str, Any]]:
        mean, scale = self.names["mean"], self.names["scale"]
        return [{"score": value * scale + mean} for value in outputs["values"][:, 0].tolist()]

    def metrics(self, items: np.ndarray, rows: Any, outputs: Outputs) -> dict[str, float]:
        given = self._of_items(items, rows, outputs)["values"][:, 0].astype(np.float64)
        right = self.labels_of(items)[:, 0]
        return super().metrics(items, rows, outputs) | {
            "mae": float(abs(given - right).mean() * self.names["scale"]),
            "pearson": _correlation(given, right),
            "spearman": _correlation(_ranks(given), _ranks(right)),
        }


@register
class Regression(WholeTextTask):
    """The task `regression` on text."""

    name = "regression"
    keys = (*WholeTextTask.keys, *LABEL_KEYS)
    defaults = WholeTextTask.defaults | {"outputs": 1}
    dataset = Scores
    answers_are_numbers = True

    def resolve(self, config: RunConfig) -> RunConfig:
        if config.outputs not in (None, 1):
            raise ValueError(f"outputs is {config.outputs}, but regression on text has one")
        return super().resolve(config)

    def batch_shapes(self, config: RunConfig, rows: int) -> Any:
        _, floats, _ = batch_arrays(rows)
        return super().batch_shapes(config, rows) | {"labels": floats(1)}

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.square(logits - labels).mean(-1)

    def outputs(self, logits: jax.Array, batch: Any) -> dict[str, jax.Array]:
        return {"values": logits}

    def read_texts(self, config: RunConfig, names: Names) -> Source:
        return self.examples(config, regression=True)

    def fit(self, source: Source, items: np.ndarray) -> Fitted:
        targets = source.items.labels[items].astype(np.float64)
        scales = {"mean": float(targets.mean()), "scale": float(targets.std()) or 1.0}
        return super().fit(source, items)._replace(names=source.names | scales)

    def encoded(self, labels: np.ndarray, names: Names) -> np.ndarray:
        return ((labels[:, None].astype(np.float64) - names["mean"]) / names["scale"]).astype(np.float32)


def _rescaled(head: Any, scale: float, shift: float) -> Any:
    """Make the head give `scale * output + shift`. It becomes float32, since targets may be of any size."""
    if isinstance(head["bias"], jax.ShapeDtypeStruct):
        return {name: x.update(dtype=np.float32) for name, x in head.items()}
    kernel, bias = (np.asarray(head[name], np.float32) for name in ("kernel", "bias"))
    return {"kernel": kernel * scale, "bias": bias * scale + shift}


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's correlation, or 0 if either never varies."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Return each value's rank. Equal values share the mean of their ranks."""
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - sizes / 2)[groups]
