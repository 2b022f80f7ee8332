"""What texts and graphs share when each may have several labels, or none.

Every class is a question of yes or no, with a logit of its own. A label is 1, 0, or NaN where it is unknown.
"""

import abc
from typing import Any

import jax
import numpy as np
import optax

from ipujax.data.graphs.links import area_under_curve
from ipujax.train.tasks.classes import ClassScores, score_counts
from ipujax.train.tasks.datasets import Dataset, Outputs
from ipujax.train.tasks.task import Task


class LabelSetTask(Task, abc.ABC):
    """The task `multilabel`. Its `targets` count each class of an item as a label."""

    name = "multilabel"

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(logits, labels)

    def outputs(self, logits: jax.Array, batch: Any) -> dict[str, jax.Array]:
        return {"values": logits}


class LabelSetData(Dataset, abc.ABC):
    """The scores and answers of `multilabel`. Most answers are an easy no, so there is no accuracy."""

    def metrics(self, items: np.ndarray, rows: Any, outputs: Outputs) -> dict[str, float]:
        is_yes, is_no, logits = self._marks(items, rows, outputs)
        support, given, right = _counts(is_yes, is_no, logits)
        occurs = support + given > 0
        is_wrong = np.where(logits > 0, is_no, is_yes).any(1)
        scores = super().metrics(items, rows, outputs) | {
            "micro_f1": float(2 * right.sum() / max(support.sum() + given.sum(), 1)),
            "macro_f1": float((2 * right[occurs] / (support + given)[occurs]).sum() / max(occurs.sum(), 1)),
            "exact_match": float(1 - is_wrong.mean()),
        }
        by_class = zip(logits.T, is_yes.T, is_no.T)
        areas = [area_under_curve(x[yes], x[no]) for x, yes, no in by_class if yes.any() and no.any()]
        return scores | {"auc": float(np.mean(areas)) if areas else 0.5}

    def class_scores(self, items: np.ndarray, rows: Any, outputs: Outputs) -> ClassScores:
        return score_counts(*_counts(*self._marks(items, rows, outputs)), self.names["classes"])

    def _marks(self, items: np.ndarray, rows: Any, outputs: Outputs) -> tuple[np.ndarray, ...]:
        """Return where the label is yes, where it is no, and the logits, each as `[items, classes]`."""
        labels, weights, outputs = self.scored(items, rows, outputs)
        is_item = weights.any(-1)
        labels, is_known = np.asarray(labels)[is_item], weights[is_item] > 0
        return is_known & (labels == 1), is_known & (labels == 0), outputs["values"][is_item]

    def _results(self, outputs: Outputs) -> list[dict[str, Any]]:
        classes, logits = self.names["classes"], outputs["values"].astype(np.float64)
        return [
            {
                "labels": sorted(name for name, logit in zip(classes, row) if logit > 0),
                "probabilities": dict(zip(classes, probabilities)),
            }
            for row, probabilities in zip(logits.tolist(), np.exp(-np.logaddexp(0, -logits)).tolist())
        ]


def _counts(
    is_yes: np.ndarray, is_no: np.ndarray, logits: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return how often each class is a label, how often it is answered, and how often it is both."""
    is_given = (logits > 0) & (is_yes | is_no)
    return is_yes.sum(0), is_given.sum(0), (is_yes & is_given).sum(0)


def rarest_classes(marks: np.ndarray) -> np.ndarray:
    """Return each item's rarest class, or -1 if it has none. They balance the holdout."""
    is_yes = marks == 1
    order = np.argsort(is_yes.sum(0), kind="stable")
    return np.where(is_yes.any(1), order[is_yes[:, order].argmax(1)], -1)
