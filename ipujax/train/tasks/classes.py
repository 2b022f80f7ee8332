"""Scores and weights that count every class alike, however few labels it has. A label is a class's number."""

from collections.abc import Sequence

import numpy as np

ClassScores = dict[str, dict[str, float]]  #: the `precision`, `recall`, `f1` and `support` of each class


def score_classes(labels: np.ndarray, answers: np.ndarray, classes: Sequence[str]) -> ClassScores:
    """Score the answers for each class. A class that is never answered has a precision of 0."""
    support, given, right = (
        np.bincount(numbers, minlength=len(classes))
        for numbers in (labels, answers, labels[labels == answers])
    )
    return score_counts(support, given, right, classes)


def score_counts(
    support: np.ndarray, given: np.ndarray, right: np.ndarray, classes: Sequence[str]
) -> ClassScores:
    """Score each class by how often it is a label, how often it is answered, and how often it is both."""
    columns = {
        "precision": right / np.maximum(given, 1),
        "recall": right / np.maximum(support, 1),
        "f1": 2 * right / np.maximum(support + given, 1),
        "support": support,
    }
    return {
        name: {key: column[i].item() for key, column in columns.items()} for i, name in enumerate(classes)
    }


def class_metrics(labels: np.ndarray, answers: np.ndarray, classes: Sequence[str]) -> dict[str, float]:
    """Return the mean F1 of the classes that occur, and the accuracy of always giving the commonest label."""
    f1 = np.array([scores["f1"] for scores in score_classes(labels, answers, classes).values()])
    return {
        "macro_f1": float(f1[np.union1d(labels, answers)].mean()),
        "majority_accuracy": float(np.bincount(labels).max() / len(labels)),
    }


def balanced_weights(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return a weight for each class that gives all of them the same total over these labels.

    The commonest class weighs 1, since `Objective.loss` takes a total weight below 1 for an empty batch.
    """
    counts = np.bincount(labels, minlength=class_count)
    return (counts.max() / np.maximum(counts, 1)).astype(np.float32)
