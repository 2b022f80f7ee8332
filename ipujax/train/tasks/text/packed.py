"""What the tasks share whose batch counts texts, several of which may be packed in a row."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ipujax.data.text.rows import pack_in_order
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Answerable, LazyRows
from ipujax.train.tasks.holdout import Splits
from ipujax.train.tasks.task import batch_arrays
from ipujax.train.tasks.text.base import TextData, TextTask
from ipujax.train.tasks.text.inputs import with_prediction_batch
from ipujax.train.tasks.text.packing import (
    Packer,
    apply_unfolded,
    packed_entries,
    texts_for_prediction,
    texts_for_training,
    texts_per_row,
)

LABEL_KEYS = ("label_column", "outputs")


class PackedTask(TextTask):
    """A task on whole texts or sentences. `packing` describes its batches."""

    keys = (*TextTask.keys, "text_column", "packing", "pack_texts")

    def unused_keys(self, config: RunConfig) -> dict[str, str]:
        return {} if config.packing else {"pack_texts": "a run without packing"}

    def batch_shapes(self, config: RunConfig, rows: int) -> Any:
        """Return the shapes of the tokens. A subclass adds those of its labels."""
        ints, _, _ = batch_arrays(rows)
        count = texts_per_row(config)
        width = config.need("sequence_length") // count
        batch = {"tokens": ints(width), "segments": ints(width)}
        return batch | {"positions": ints(width)} if count > 1 else batch

    def logits(self, config: RunConfig, model: Callable[..., Any], batch: Any) -> jax.Array:
        return apply_unfolded(model, batch, config.need("sequence_length"))

    def shaped(self, config: RunConfig, splits: Splits, sizes: np.ndarray) -> RunConfig:
        """Resolve the configuration with the packing and the batch for sequences of these sizes."""
        length = config.need("sequence_length")
        if "train" not in splits:
            count = (config.pack_texts or texts_for_prediction(sizes, length)) if config.packing else 1
            rows = len(pack_in_order(sizes, length, count))
            return with_prediction_batch(config.replace(pack_texts=count), rows, count)
        config = self.resolve(config)
        if not config.packing:
            return config
        if (group := self.rows_together(config)) > 1:  # A row must not straddle two groups.
            count = math.gcd(config.pack_texts or texts_for_training(sizes, length, group), group)
            return config.replace(pack_texts=count)
        return config.replace(
            pack_texts=config.pack_texts or texts_for_training(sizes, length, config.need("batch_size"))
        )


@dataclasses.dataclass(kw_only=True, eq=False)
class PackedData(TextData, Answerable):
    """Data whose short sequences share rows."""

    packer: Packer

    def _packed_rows(self, sequences: np.ndarray) -> LazyRows:
        entries = packed_entries(self.packer.sizes, sequences, self.config)
        make = functools.partial(self.packer.batch, config=self.config)
        return LazyRows(entries.ravel(), make, self.packer.contents(sequences), group=entries.shape[1])
