"""What a task is: one object with its defaults, its batches, its loss, and the way from files to a data set.

Training calls `read`, `partitions`, and then `fit` and `prepare` for each model. Only `fit` learns from the
data, and it is given only the training items. The data set from `prepare` has the metrics and answers.

Every label in a batch has a weight, which is 0 for padding, and a row of zeros is all padding.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ipujax.models import family_of
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Answerable, Dataset, Fitted, Names, Source
from ipujax.train.tasks.holdout import Splits, is_split_at_random, partition

NewInput = Path | Sequence[Any]  #: for `predict`: a file or folder, or a list of texts, pairs or sentences

_LEAST_STEPS = 300


class Task(abc.ABC):
    """A subclass needs only `batch_shapes` to be estimated and tuned. By default its labels are classes."""

    inputs: ClassVar[str]  #: the `inputs` of the families that can do it
    name: ClassVar[str]
    keys: ClassVar[tuple[str, ...]] = ()  #: the keys of a configuration that it reads, and some tasks do not
    defaults: ClassVar[dict[str, Any]] = {}  #: for what the user, the data and the family leave open
    epochs: ClassVar[int] = 3
    batch_size: ClassVar[int] = 32
    generates: ClassVar[bool] = False  #: its models are used with `generate`, and not with `predict`
    converses: ClassVar[bool] = False  #: `generate` puts its models' prompts in their chat template
    takes_word_lists: ClassVar[bool] = False  #: to `predict`, two strings are two words, and not a pair
    answers_are_numbers: ClassVar[bool] = False  #: its answers have no discrete part, such as a class

    # The configuration

    def variant(self, config: RunConfig) -> "Task":
        """Return the task that does the work, if the configuration chooses among several ways."""
        return self

    def unused_keys(self, config: RunConfig) -> dict[str, str]:
        """Return the keys that have no effect in this configuration, each with what it does not apply to."""
        return {}

    def resolve(self, config: RunConfig) -> RunConfig:
        """Make every open choice that needs no data. Resolving the result again changes nothing."""
        config = family_of(config).resolve(config.with_defaults(task=self.name))
        config = config.with_defaults(**self.defaults, epochs=None if config.steps else self.epochs)
        return with_batch(config, self.usual_batch_size(config))

    def usual_batch_size(self, config: RunConfig) -> int:
        """Return the rows of an update, for a configuration that leaves them open."""
        return self.batch_size

    def with_enough_epochs(self, config: RunConfig, epoch_rows: int) -> RunConfig:
        """Give a run of open length the usual epochs, or more if so few rows would make too few steps."""
        if config.steps:
            return config
        batches = math.ceil(epoch_rows / self.resolve(config).need("batch_size"))
        return config.with_defaults(epochs=max(math.ceil(_LEAST_STEPS / batches), self.epochs))

    def rows_together(self, config: RunConfig) -> int:
        """Return how many rows the loss compares with each other. A micro-batch holds a multiple of them."""
        return 1

    # The objective

    @abc.abstractmethod
    def batch_shapes(self, config: RunConfig, rows: int) -> Any:
        """Return the shapes of a batch of so many rows, for a resolved configuration."""

    def targets(self, batch: Any) -> tuple[Any, Any]:
        """Return a batch's labels and their weights."""
        return batch["labels"], batch["weights"]

    def reweighted(self, batch: Any, weights: Any) -> Any:
        """Return the batch with other weights for its labels."""
        return batch | {"weights": weights}

    def logits(self, config: RunConfig, model: Callable[..., Any], batch: Any) -> jax.Array:
        """Run the model, which is the module's `apply` with its parameters, `train` and `rngs` given."""
        return model(batch)

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """Return the loss of each label, in the shape of the weights."""
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    def outputs(self, logits: jax.Array, batch: Any) -> dict[str, jax.Array]:
        """Return what the metrics and the answers need. A vocabulary of logits need not leave the IPU."""
        probability = jnp.exp(logits.max(-1) - jax.nn.logsumexp(logits, -1))
        return {"label": logits.argmax(-1), "probability": probability}

    # Training data

    def read(self, config: RunConfig, names: Names) -> Source:
        """Read the configured files. `names` are empty, unless a stored run dictates classes and features.

        If the configuration leaves the task open, the data may choose another, which `Source.config` names.
        """
        raise ValueError(
            f"model {config.model} can be estimated and tuned, but there is no reader for its data"
        )

    def groups(self, source: Source) -> np.ndarray | None:
        """Number the items so that those that give each other away are equal, or return None if none do."""
        return None

    def partitions(self, source: Source) -> list[Splits]:
        """Return the splits of each model to train: one model, or one for each fold."""
        is_scored = len(source.splits) > 1 or is_split_at_random(source.config, source.splits)
        groups = self.groups(source) if is_scored else None
        return partition(source.config, source.splits, groups, source.strata, source.notes)

    def fit(self, source: Source, items: np.ndarray) -> Fitted:
        """Learn a vocabulary, scales and the like from these training items, and from no others."""
        return Fitted(source.names)

    def prepare(self, source: Source, splits: Splits, fitted: Fitted) -> Dataset:
        """Encode the items. A task that defines `read` defines this too."""
        raise NotImplementedError

    # Prediction

    def for_inference(self, config: RunConfig) -> RunConfig:
        """Return the configuration of the forward pass, if its rows are not those of training."""
        return config

    def for_prediction(self, config: RunConfig, names: Names) -> tuple[RunConfig, Names]:
        """Return a run's configuration and names as `read_new` takes them, before the user's changes."""
        return config, names

    def read_new(self, config: RunConfig, names: Names, source: NewInput) -> Answerable:
        """Read unlabelled input for a trained model, as the split `new`."""
        raise ValueError(f"task {self.name} gives no predictions")

    def read_links(self, config: RunConfig, names: Names, source: NewInput, links: Path | None) -> Answerable:
        """Do as `read_new` does, with a table of the pairs of nodes to answer for."""
        raise ValueError(f"links does not apply to task {self.name}")


def batch_arrays(rows: int) -> tuple[Callable[..., jax.ShapeDtypeStruct], ...]:
    """Return three functions from a row's shape to a batch's array: of integers, of floats and of flags."""

    def array(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, *shape), dtype)

    return tuple(functools.partial(array, dtype) for dtype in (jnp.int32, jnp.float32, bool))


def with_batch(config: RunConfig, usual_rows: int) -> RunConfig:
    """Settle `batch_size` and `micro_batches`.

    The micro-batch size is left to follow from them, so that another replica count keeps the same update.
    """
    batch, size = config.batch_size, config.micro_batch_size
    count, replicas = config.micro_batches, config.replicas
    if size and count:
        if batch not in (None, size * count * replicas):
            raise ValueError(
                f"batch_size is {batch}, but micro_batch_size {size} × micro_batches {count} × replicas "
                f"{replicas} is {size * count * replicas}. Leave one of the first three out."
            )
        batch = size * count * replicas
    factor, name = (size, "micro_batch_size") if size else (count or 1, "micro_batches")
    unit = factor * replicas
    batch = batch or math.ceil(usual_rows / unit) * unit
    if batch % unit:
        near = " or ".join(str(n) for n in (batch // unit * unit, batch // unit * unit + unit) if n)
        raise ValueError(
            f"batch_size {batch} does not divide into {name} {factor} × replicas {replicas}. Use {near}."
        )
    count = batch // unit if size else factor
    return dataclasses.replace(config, batch_size=batch, micro_batches=count, micro_batch_size=None)
