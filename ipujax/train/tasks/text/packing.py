"""Several short texts in one row, for the tasks whose batch counts texts.

The leading axis of such a batch always has an entry for each text, so `batch_size`, micro-batches and a
report's samples mean the same with packing as without. A row that holds `n` texts is stored folded into `n`
entries of `sequence_length / n` tokens, and `apply_unfolded` reshapes it for the model. Where a long text
leaves no room for the others, their entries are empty and weigh nothing.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.data.text.rows import Batch, Sequences, lay_out, pack_in_order
from ipujax.train.config import RunConfig

_TOKEN_KEYS = ("tokens", "segments", "positions", "types")
_MOST_EXTRA_UPDATES = 1 / 8  # the share that empty entries may add to an epoch
_TRIAL_TEXTS = 2**14


def row_length(tokens: int, max_length: int) -> int:
    """Round a length up by at most an eighth or to a multiple of 8, so that it folds in many ways."""
    unit = max(2 ** (int(tokens).bit_length() - 4), 8)
    return min(math.ceil(tokens / unit) * unit, max_length)


def texts_for_training(sizes: np.ndarray, length: int, batch_size: int) -> int:
    """Return the most texts to put in a row while an update still gets about `batch_size` of them."""
    trial = np.random.default_rng(0).permutation(sizes)[:_TRIAL_TEXTS]
    most_updates = math.ceil(len(trial) / batch_size) * (1 + _MOST_EXTRA_UPDATES)
    common = math.gcd(length, batch_size)
    for count in range(common, 1, -1):
        if common % count or count * trial.mean() > length:
            continue
        if math.ceil(pack_in_order(trial, length, count).size / batch_size) <= most_updates:
            return count
    return 1


def texts_for_prediction(sizes: np.ndarray, length: int) -> int:
    """Return enough texts for a row that its tokens run out first. Empty entries cost little here."""
    most = min(2 * length / sizes.mean(), length / sizes.min(), len(sizes))
    return max(count for count in range(1, int(most) + 1) if length % count == 0)


def texts_per_row(config: RunConfig) -> int:
    """Return `pack_texts`, or its largest factor that divides both a micro-batch and a row."""
    return math.gcd(_pack_texts(config), config.micro_batch_rows, config.need("sequence_length"))


def _pack_texts(config: RunConfig) -> int:
    return (config.pack_texts or 1) if config.packing else 1


def packed_entries(sizes: np.ndarray, chosen: np.ndarray, config: RunConfig) -> np.ndarray:
    """Return the entries of each row that holds the chosen sequences, whatever the micro-batch is."""
    rows = pack_in_order(sizes[chosen], config.need("sequence_length"), _pack_texts(config))
    return np.where(rows >= 0, chosen[rows], -1)


def apply_unfolded(model: Callable[[dict], jax.Array], batch: dict, length: int) -> jax.Array:
    """Run `model` on the whole rows of a folded batch, and return logits that are folded like its labels."""
    if "positions" not in batch:  # each text has a row of its own
        return model(batch)
    texts, width = batch["tokens"].shape
    rows = texts // math.gcd(texts, length // width)
    # Each `resize` is a reshape, except where the tuner prices a micro-batch that is less than a row.
    whole = {key: jnp.resize(batch[key], (rows, length)) for key in _TOKEN_KEYS if key in batch}
    if "starts" in batch:
        whole["starts"] = batch["starts"].reshape(rows, -1)
    logits = model(whole)
    places = "starts" if "starts" in whole else "tokens"
    if logits.shape[:-1] != whole[places].shape:
        raise ValueError(
            f"several texts share a row, so the model must give logits for each of the batch's {places!r}. "
            "If it cannot keep a row's texts apart, set packing to false"
        )
    return jnp.resize(logits, (*batch["weights"].shape, logits.shape[-1]))


@dataclasses.dataclass(frozen=True, eq=False)
class Packer:
    """Puts sequences in folded rows, and finds their results again.

    `entries` give the index of the sequence at each place on a batch's leading axis, or -1.
    """

    sequences: Sequences
    labels: np.ndarray | None = None  #: one for each sequence, unless its tokens have their own
    pad_id: int = 0

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The number of tokens in each sequence."""
        return np.array([len(tokens) for tokens in self.sequences["tokens"]])

    def batch(self, entries: np.ndarray, config: RunConfig) -> Batch:
        """Return the folded rows that hold these entries."""
        count = texts_per_row(config)
        rows = [row[row >= 0] for row in entries.reshape(-1, count)]
        whole = lay_out(self.sequences, rows, config.need("sequence_length"), self.pad_id)
        batch = {key: x.reshape(len(entries), -1) for key, x in whole.items()}
        if self.labels is not None:
            batch |= {"labels": self.labels[entries], "weights": (entries >= 0).astype(np.float32)}
        if count == 1:
            del batch["positions"]
        elif self.labels is not None:
            batch["starts"] = self._starts(entries, count).astype(np.int32)
        return batch

    def contents(self, chosen: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return all that the rows of these sequences are made from."""
        columns = [np.concatenate([column[index] for index in chosen]) for column in self.sequences.values()]
        return self.sizes[chosen], *columns, *([] if self.labels is None else [self.labels[chosen]])

    def places(self, chosen: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """Return where each chosen sequence is among `entries`."""
        order = np.argsort(entries)
        return order[np.searchsorted(entries[order], chosen)]

    def token_places(self, chosen: np.ndarray, entries: np.ndarray, config: RunConfig) -> np.ndarray:
        """Return where each token of the chosen sequences is, once the rows of `entries` are flattened."""
        count, places = texts_per_row(config), self.places(chosen, entries)
        firsts = places // count * config.need("sequence_length") + self._starts(entries, count)[places]
        return np.concatenate([first + np.arange(size) for first, size in zip(firsts, self.sizes[chosen])])

    def _starts(self, entries: np.ndarray, count: int) -> np.ndarray:
        sizes = np.where(entries >= 0, self.sizes[entries], 0).reshape(-1, count)
        return np.where(sizes > 0, sizes.cumsum(1) - sizes, 0).ravel()
