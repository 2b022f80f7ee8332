"""What the loop needs from any data: items in splits, rows made from items, and batches of one shape.

An item is a text, a question, a node, a link or a graph; a row is what the model sees, and may hold several
items or part of one. Every shuffle, mask and sample comes from the seed and the epoch, so a position in the
run is all the random state there is.
"""

import abc
import dataclasses
import hashlib
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ipujax.train.config import RunConfig
from ipujax.train.tasks.objectives import labels_and_weights

Splits = dict[str, np.ndarray]
_SPLITTING, _EVALUATION, _TRAINING = range(3)  # independent random streams


@dataclasses.dataclass(kw_only=True, eq=False)
class Dataset(abc.ABC):
    config: RunConfig  #: resolved, with the sizes that the data decides
    splits: Splits  #: the items of each split that the files give
    names: dict[str, Any] = dataclasses.field(default_factory=dict)  #: classes and features, for `predict`
    notes: list[str] = dataclasses.field(default_factory=list)  #: whatever was cut, held out or ignored
    strata: np.ndarray | None = None  #: each item's class, to balance folds

    @abc.abstractmethod
    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        """The rows that hold these items: a pytree of arrays with one leading axis, or `LazyRows`."""

    @abc.abstractmethod
    def export(self, folder: Path, module: Any, params: Any) -> None:
        """Write the model as safetensors."""

    def with_pretrained(self, params: Any) -> Any:
        """`params`, or their shapes, with the values of `config.pretrained` put in."""
        raise NotImplementedError

    def metrics(self, items: np.ndarray, rows: Any, outputs: dict[str, np.ndarray]) -> dict[str, float]:
        labels, weights = labels_and_weights(rows)
        scores = {"loss": outputs["loss"]}
        if "label" in outputs:
            scores["accuracy"] = outputs["label"] == labels
        return {name: float(score[weights > 0].mean(dtype=np.float64)) for name, score in scores.items()}

    def fixed_rows(self, items: np.ndarray) -> Any:
        """The same rows at every evaluation."""
        return self.evaluation_rows(items, np.random.default_rng([self.config.seed, _EVALUATION]))

    def evaluation_rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        return self.rows(items, rng)

    def epoch(self, items: np.ndarray, index: int) -> "Batches":
        rng = np.random.default_rng([self.config.seed, _TRAINING, index])
        rows = self.rows(rng.permutation(items), rng)
        return Batches(rows, self.config.need("batch_size"), rng.permutation(row_groups(rows)).ravel())

    def partitions(self) -> list[Splits]:
        """The splits of each training run: one, or one for each fold."""
        config, pool = self.config, self.splits["train"]
        order = splitting_rng(config).permutation(pool)
        if self.strata is not None:
            order = order[np.argsort(self.strata[order], kind="stable")]
        if config.folds:
            if config.folds > len(pool):
                raise ValueError(f"folds is {config.folds}, but there are only {len(pool)} training items")
            if len(self.splits) > 1:
                self.notes.append("Cross-validation uses the training split alone.")
            tests = [order[fold :: config.folds] for fold in range(config.folds)]
        elif len(self.splits) == 1 and (held := int(config.holdout * len(pool))):
            self.notes.append(f"The data has no test split, so {held:,} of {len(pool):,} items are held out.")
            tests = [order[(2 * np.arange(held) + 1) * len(pool) // (2 * held)]]
        else:
            return [self.splits]
        return [{"train": np.setdiff1d(pool, test), "test": np.sort(test)} for test in tests]


class Answerable(Dataset):
    """Data whose items can be told apart in the rows, as prediction needs."""

    @abc.abstractmethod
    def answers(self, items: np.ndarray, rows: Any, outputs: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        """What the model says of each item, from the outputs of `Task.infer` on its rows."""


@dataclasses.dataclass(frozen=True)
class LazyRows:
    """A row for each item. They are too many to hold, so each batch is made when it is wanted."""

    items: np.ndarray
    make: Callable[[np.ndarray], Any]  #: new arrays, with the rows of these items
    sources: tuple[np.ndarray, ...]  #: all else that the rows depend on
    group: int = 1  #: so many rows in turn are the folds of one packed row, and must stay together

    def padded(self, chosen: np.ndarray, size: int) -> Any:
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
        return -(-len(self.order) // self.size)

    def share(self, index: int, process: int = 0, processes: int = 1) -> Any:
        """One process's rows of a batch."""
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
        """Changes if the data does."""
        digest = hashlib.sha256()
        is_lazy = isinstance(self.rows, LazyRows)
        for leaf in jax.tree.leaves((self.rows.items, self.rows.sources) if is_lazy else self.rows):
            digest.update(np.ascontiguousarray(leaf).data)
        return digest.hexdigest()


def splitting_rng(config: RunConfig) -> np.random.Generator:
    return np.random.default_rng([config.seed, _SPLITTING])


def row_count(rows: Any) -> int:
    return len(rows.items if isinstance(rows, LazyRows) else jax.tree.leaves(rows)[0])


def row_groups(rows: Any) -> np.ndarray:
    """Return the numbers of the rows, with those that must stay together on one line."""
    return np.arange(row_count(rows)).reshape(-1, rows.group if isinstance(rows, LazyRows) else 1)


def one_ahead(batches: Iterator[Any]) -> Generator[Any, None, None]:
    """The same batches. Each is made on another thread while the one before is in use."""
    with ThreadPoolExecutor(1, "ipujax-batches") as pool:
        coming = pool.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = pool.submit(next, batches, None)
            yield batch


def number_splits(sizes: dict[str, int]) -> Splits:
    """Item numbers for splits that are laid end to end."""
    return dict(zip(sizes, np.split(np.arange(sum(sizes.values())), np.cumsum(list(sizes.values()))[:-1])))


def with_facts(config: RunConfig, **facts: Any) -> RunConfig:
    """With what the data decides. A configuration that says otherwise is refused."""
    for key, value in facts.items():
        if getattr(config, key) not in (None, value):
            raise ValueError(f"{key} is {getattr(config, key)}, but the data has {value}")
    return config.with_defaults(**facts)
