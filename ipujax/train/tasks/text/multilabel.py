"""Texts, or pairs of texts, that may have several labels each."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Names, Outputs, Scored, Source
from ipujax.train.tasks.label_sets import LabelSetData, LabelSetTask, rarest_classes
from ipujax.train.tasks.registry import register
from ipujax.train.tasks.task import batch_arrays
from ipujax.train.tasks.text.base import listed
from ipujax.train.tasks.text.classification import Texts, WholeTextTask
from ipujax.train.tasks.text.packed import LABEL_KEYS


@dataclasses.dataclass(kw_only=True, eq=False)
class MarkedTexts(LabelSetData, Texts):
    """Texts with a mark for each class."""

    def scored(self, items: np.ndarray, rows: Any, outputs: Outputs) -> Scored:
        marks, _, outputs = super().scored(items, rows, outputs)
        return marks, np.isfinite(marks), outputs


@register
class TextMultilabel(LabelSetTask, WholeTextTask):
    """The task `multilabel` on text."""

    keys = (*WholeTextTask.keys, *LABEL_KEYS)
    defaults = WholeTextTask.defaults | {"outputs": 2}
    dataset = MarkedTexts

    def batch_shapes(self, config: RunConfig, rows: int) -> Any:
        _, floats, _ = batch_arrays(rows)
        return super().batch_shapes(config, rows) | {"labels": floats(config.need("outputs"))}

    def targets(self, batch: Any) -> tuple[Any, Any]:
        is_known = jnp.isfinite(batch["labels"])
        return jnp.where(is_known, batch["labels"], 0), batch["weights"][:, None] * is_known

    def read_texts(self, config: RunConfig, names: Names) -> Source:
        source = self.examples(config, multilabel=True)
        marks = source.items.labels
        is_trained = (marks[source.splits["train"]] == 1).any(0)
        if unseen := [name for name, trained in zip(source.items.classes, is_trained) if not trained]:
            source.notes.append(f"No training text has these labels: {listed(unseen)}.")
        return dataclasses.replace(source, strata=rarest_classes(marks))

    def encoded(self, labels: np.ndarray, names: Names) -> np.ndarray:
        is_new = labels.ndim == 1
        return np.zeros((len(labels), len(names["classes"])), np.float32) if is_new else labels
