"""What the loop needs from any data: items in splits, rows made from items, and batches of one shape.

An item is a text, a question, a node, a link or a graph; a row is what the model sees, and may hold several
items or part of one. Every shuffle, mask and sample comes from the seed and the epoch, so a position in the
run is all the random state there is.
"""

import abc
import dataclasses
import hashlib
import math
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from ipujax.models import family_of
from ipujax.reading import PathLike
from ipujax.train.config import RunConfig
from ipujax.train.tasks.classes import ClassScores, class_metrics, score_classes
from ipujax.train.tasks.holdout import Splits

#: What a run keeps of its data for `predict`, such as classes, features and scales. The export stores it.
Names = dict[str, Any]
Outputs = dict[str, np.ndarray]  #: those of `Objective.infer`, for all rows
Scored = tuple[np.ndarray, np.ndarray, Outputs]  #: labels, their weights, and the outputs for them

_EVALUATION, _TRAINING = 1, 2  # random streams, apart from that of `holdout`


@dataclasses.dataclass(kw_only=True, eq=False)
class Source:
    """The items that the files hold, before any is held out or anything is learned from them."""

    config: RunConfig  #: with its task, and with what the files decide
    items: Any  #: in a form that only their task knows
    splits: Splits  #: those that the files give
    strata: np.ndarray | None = None  #: each item's class, to balance the holdout
    names: Names = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)  #: whatever was held out or ignored


class Fitted(NamedTuple):
    """All that a run learns from its training items, besides the weights."""

    names: Names
    tokenizer: Any = None  #: a `Tokenizer`, for text


@dataclasses.dataclass(kw_only=True, eq=False)
class Dataset(abc.ABC):
    """The encoded items of one model, which a task makes from a `Source`."""

    config: RunConfig  #: resolved, with the sizes that the data decides
    splits: Splits
    names: Names = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)  #: whatever was cut

    @abc.abstractmethod
    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        """Return the rows that hold these items: a pytree of arrays with one leading axis, or `LazyRows`."""

    def export(self, folder: Path, params: Any) -> None:
        """Write the trained model into a folder."""
        classes = self.names.get("classes", ())
        family_of(self.config).export(folder, self.config, params, classes, self.token_ids())

    def token_ids(self) -> dict[str, int]:
        """Return the special tokens, by role, of a vocabulary that the run built."""
        return {}

    def with_weights(self, source: PathLike, params: Any) -> Any:
        """Return `params`, which may be shapes, with the values of a checkpoint or an export put in."""
        return family_of(self.config).load_params(source, params, self.names.get("classes", ()))

    def labels_of(self, items: np.ndarray) -> np.ndarray:
        """Return the labels of these items in one array. A task that reads `class_weights` defines this."""
        raise NotImplementedError

    def scored(self, items: np.ndarray, rows: Any, outputs: Outputs) -> Scored:
        """Line the labels of these items up with the outputs for their rows."""
        return rows["labels"], rows["weights"], outputs

    def metrics(self, items: np.ndarray, rows: Any, outputs: Outputs) -> dict[str, float]:
        """Score the outputs for the rows of these items."""
        labels, weights, outputs = self.scored(items, rows, outputs)
        metrics = label_metrics(labels, weights, outputs)
        if self._classifies(outputs):
            metrics |= class_metrics(
                labels[weights > 0], outputs["label"][weights > 0], self.names["classes"]
            )
        return metrics

    def class_scores(self, items: np.ndarray, rows: Any, outputs: Outputs) -> ClassScores:
        """Score each class on these items. The result is empty unless the answers are named classes."""
        if not self._classifies(outputs):
            return {}
        labels, weights, outputs = self.scored(items, rows, outputs)
        return score_classes(labels[weights > 0], outputs["label"][weights > 0], self.names["classes"])

    def _classifies(self, outputs: Outputs) -> bool:
        return "label" in outputs and bool(self.names.get("classes"))

    def fixed_rows(self, items: np.ndarray) -> Any:
        """Return rows that are the same at every evaluation."""
        return self.evaluation_rows(items, np.random.default_rng([self.config.seed, _EVALUATION]))

    def evaluation_rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        """Return the rows to score. They are those of training, unless a task draws them otherwise."""
        return self.rows(items, rng)

    def scored_digest(self, items: np.ndarray) -> str:
        """Return a hash that changes if these scored items do, however a batch is cut."""
        return Batches(self.fixed_rows(items), 1, items).digest()

    def training_rng(self, epoch: int) -> np.random.Generator:
        """Return the generator of all that is drawn for one epoch."""
        return np.random.default_rng([self.config.seed, _TRAINING, epoch])

    def epoch(self, index: int) -> "Batches":
        """Return the shuffled batches of one pass over the training items."""
        rng = self.training_rng(index)
        rows = self.rows(rng.permutation(self.splits["train"]), rng)
        return Batches(rows, self.config.need("batch_size"), rng.permutation(row_groups(rows)).ravel())


class Answerable(Dataset):
    """Data whose items can be told apart in the rows, as prediction needs."""

    @abc.abstractmethod
    def answers(self, items: np.ndarray, rows: Any, outputs: Outputs) -> list[dict[str, Any]]:
        """Return what the model says of each item, from the outputs for their rows."""

    def _results(self, outputs: Outputs) -> list[dict[str, Any]]:
        """Return the fields of each answer, from outputs with one entry for each. These are of classes."""
        best = zip(outputs["label"].tolist(), outputs["probability"].tolist())
        return [{"label": self.names["classes"][label], "probability": chance} for label, chance in best]


@dataclasses.dataclass(frozen=True)
class LazyRows:
    """A row for each item. They are too many to hold, so each batch is made when it is wanted."""

    items: np.ndarray
    make: Callable[[np.ndarray], Any]  #: new arrays, with the rows of these items
    sources: tuple[np.ndarray, ...]  #: all else that the rows depend on
    group: int = 1  #: so many rows in turn are the folds of one packed row, and must stay together

    def padded(self, chosen: np.ndarray, size: int) -> Any:
        """Make the chosen rows, followed by rows of zeros up to `size`."""
        batch = self.make(self.items[np.r_[chosen, np.arange(size - len(chosen)) % self.group]])
        for leaf in jax.tree.leaves(batch):
            leaf[len(chosen) :] = 0
        return batch


@dataclasses.dataclass(frozen=True)
class Batches:
    """Rows in `order`, in batches of `size`. The last is filled with rows of zeros, which weigh nothing."""

    rows: Any
    size: int
    order: np.ndarray

    def __len__(self) -> int:
        return math.ceil(len(self.order) / self.size)

    def share(self, index: int, process: int = 0, processes: int = 1) -> Any:
        """Return one process's rows of a batch."""
        size = self.size // processes
        chosen = self.order[index * self.size + process * size :][:size]
        if isinstance(self.rows, LazyRows):
            return self.rows.padded(chosen, size)

        def take(leaf: np.ndarray) -> np.ndarray:
            batch = np.zeros((size, *leaf.shape[1:]), leaf.dtype)
            np.take(leaf, chosen, axis=0, out=batch[: len(chosen)], mode="clip")
            return batch

        return jax.tree.map(take, self.rows)

    def __iter__(self) -> Iterator[Any]:
        return map(self.share, range(len(self)))

    def digest(self) -> str:
        """Return a hash that changes if the data does."""
        digest = hashlib.sha256()
        is_lazy = isinstance(self.rows, LazyRows)
        for leaf in jax.tree.leaves((self.rows.items, self.rows.sources) if is_lazy else self.rows):
            digest.update(np.ascontiguousarray(leaf).data)
        return digest.hexdigest()


def label_metrics(labels: np.ndarray, weights: np.ndarray, outputs: Outputs) -> dict[str, float]:
    """Return the mean loss of the labels that have a weight, and the accuracy if they are classes."""
    scores = {"loss": outputs["loss"]}
    if "label" in outputs:
        scores["accuracy"] = outputs["label"] == labels
    return {name: float(score[weights > 0].mean(dtype=np.float64)) for name, score in scores.items()}


def row_count(rows: Any) -> int:
    """Return the number of rows, whether they are arrays or lazy."""
    return len(rows.items if isinstance(rows, LazyRows) else jax.tree.leaves(rows)[0])


def row_groups(rows: Any) -> np.ndarray:
    """Return the numbers of the rows, with those that must stay together on one line."""
    return np.arange(row_count(rows)).reshape(-1, rows.group if isinstance(rows, LazyRows) else 1)


def one_ahead(batches: Iterator[Any]) -> Generator[Any, None, None]:
    """Yield the batches, making each on another thread while the one before is in use."""
    with ThreadPoolExecutor(1, "ipujax-batches") as pool:
        coming = pool.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = pool.submit(next, batches, None)
            yield batch


def with_facts(config: RunConfig, **facts: Any) -> RunConfig:
    """Fill in what the data decides, and refuse a configuration that says otherwise."""
    for key, value in facts.items():
        if getattr(config, key) not in (None, value):
            raise ValueError(f"{key} is {getattr(config, key)}, but the data has {value}")
    return config.with_defaults(**facts)
