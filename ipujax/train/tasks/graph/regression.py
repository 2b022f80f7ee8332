"""Regression on whole graphs: each has one or more targets, of which some may be missing."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ipujax import data
from ipujax.data import Graphs
from ipujax.data.files import listed
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Fitted, Outputs, Source
from ipujax.train.tasks.graph.packed import MOLECULE_KEYS, PackedGraphs, WholeGraphTask
from ipujax.train.tasks.registry import register


@dataclasses.dataclass(kw_only=True, eq=False)
class GraphTargets(PackedGraphs):
    """Graphs whose targets are standardised by `names["mean"]` and `names["scale"]`."""

    def metrics(self, items: np.ndarray, rows: Any, outputs: Outputs) -> dict[str, float]:
        errors = abs(outputs["values"] - rows.labels) * self.names["scale"]
        return super().metrics(items, rows, outputs) | {"mae": float(errors[rows.target_mask].mean())}

    def _results(self, outputs: Outputs) -> list[dict[str, Any]]:
        values = outputs["values"] * self.names["scale"] + self.names["mean"]
        return [{"values": dict(zip(self.names["classes"], row))} for row in values.tolist()]


class SeveralTargets(WholeGraphTask, abc.ABC):
    """A task whose graphs have a number for each output."""

    keys = (*WholeGraphTask.keys, *MOLECULE_KEYS)

    def label_shape(self, config: RunConfig) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((config.need("pack_graphs"), config.need("outputs")), jnp.float32)

    def targets(self, batch: Any) -> tuple[Any, Any]:
        """Count each target as a label. A missing one is NaN, which would spoil a gradient at any weight."""
        return jnp.where(batch.target_mask, batch.labels, 0), batch.target_mask


@register
class GraphRegression(SeveralTargets):
    """The task `regression` on graphs."""

    name = "regression"
    defaults: ClassVar[dict[str, Any]] = dict(
        optimizer="adamw", learning_rate=0.002, decay="cosine", warmup=0.05, weight_decay=0.0
    )
    epochs = 10
    dataset = GraphTargets
    answers_are_numbers = True

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.square(logits - labels)

    def outputs(self, logits: jax.Array, batch: Any) -> dict[str, jax.Array]:
        return {"values": logits}

    def generated(self) -> Graphs:
        return data.toy_molecules()

    def fit(self, source: Source, items: np.ndarray) -> Fitted:
        targets = source.items.labels[items].astype(np.float64)
        if absent := [name for name, gaps in zip(source.items.classes, np.isnan(targets).T) if gaps.all()]:
            raise ValueError(f"no training graph has a value for the target {listed(absent)}; remove it")
        mean, deviation = np.nanmean(targets, 0), np.nanstd(targets, 0)
        scales = {"mean": mean.tolist(), "scale": np.where(deviation > 0, deviation, 1).tolist()}
        return Fitted(super().fit(source, items).names | scales)
