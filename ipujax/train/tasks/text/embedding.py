"""Embeddings: a vector for each text, learned from pairs of texts that belong together.

The loss is Henderson et al.'s (2017): a pair's first text must pick its own second text out of those of a
group of pairs. A group has `negatives + 1` pairs and lies within one micro-batch, so an update does not
depend on how the groups are shared among micro-batches and replicas.

A batch has an entry for each pair. Its tokens are `[pairs, 2, width]`, and each half is folded as `packing`
describes. Its labels `[pairs, negatives + 1]` mark the pairs of the group that serve as negatives.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange

from ipujax import data
from ipujax.data.text.rows import Batch
from ipujax.data.text.sequences import text_sequences
from ipujax.data.tokenizers.tokenizer import Text
from ipujax.models.text.pooling import unit_length
from ipujax.models.text.sentences import load_sentence_head
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Fitted, LazyRows, Names, Outputs, Source
from ipujax.train.tasks.duplicates import same_texts
from ipujax.train.tasks.holdout import Splits
from ipujax.train.tasks.registry import register
from ipujax.train.tasks.task import Task, batch_arrays
from ipujax.train.tasks.text.base import TextData, cut_notes, joined, length_limit, numbered, with_length
from ipujax.train.tasks.text.classification import Texts, WholeTextTask
from ipujax.train.tasks.text.packing import Packer, packed_entries

_SCALE = 20  # of the cosines, as in sentence-transformers
_TIE = 1e-6  # cosines so close differ only by rounding
_MOST_RANKED = 4096  # pairs at once, since each is compared with all the others


@dataclasses.dataclass(kw_only=True, eq=False)
class _NewTexts(Texts):
    def _results(self, outputs: Outputs) -> list[dict[str, Any]]:
        return [{"embedding": vector} for vector in outputs["values"].tolist()]


@register
class Embedding(WholeTextTask):
    """The task `embedding`. With `pairs: false` it embeds single texts, as `predict` does."""

    name = "embedding"
    keys = (*WholeTextTask.keys, "negatives")
    dataset = _NewTexts
    answers_are_numbers = True

    def variant(self, config: RunConfig) -> Task:
        return self if config.pairs is False else _FromPairs()

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.zeros(len(logits))

    def outputs(self, logits: jax.Array, batch: Any) -> dict[str, jax.Array]:
        return {"values": logits}

    def read_texts(self, config: RunConfig, names: Names) -> Source:
        raise ValueError("task embedding learns from pairs of texts, but pairs is false")

    def head_notes(self, source: Source) -> list[str]:
        return []

    def prepared(self, config: RunConfig, texts: list[Any]) -> list[Text]:
        return list(map(load_sentence_head(config.pretrained).prepared, texts))

    def for_inference(self, config: RunConfig) -> RunConfig:
        return config.replace(pair_column=None, text_column=None, pairs=False, negatives=None)

    def for_prediction(self, config: RunConfig, names: Names) -> tuple[RunConfig, Names]:
        return super().for_prediction(self.for_inference(config), names)


class _FromPairs(Embedding):
    """Training. The items of its `Source` are `Examples` without labels."""

    def resolve(self, config: RunConfig) -> RunConfig:
        config = super().resolve(config.with_defaults(pairs=True))
        micro_batch = config.micro_batch_rows
        if micro_batch == 1:
            raise ValueError(
                "a pair's negatives come from its own micro-batch, so that needs at least 2 pairs"
            )
        config = config.with_defaults(negatives=micro_batch - 1)
        if micro_batch % _group_size(config):
            raise ValueError(
                f"negatives is {config.negatives}, so a micro-batch must hold whole groups of "
                f"{_group_size(config)} pairs, and this one holds {micro_batch}"
            )
        return config

    def usual_batch_size(self, config: RunConfig) -> int:
        if config.negatives is None:
            return self.batch_size
        unit = _group_size(config) * (config.micro_batches or 1) * config.replicas
        return math.ceil(self.batch_size / unit) * unit

    def rows_together(self, config: RunConfig) -> int:
        return _group_size(self.resolve(config))

    def batch_shapes(self, config: RunConfig, rows: int) -> Any:
        _, floats, flags = batch_arrays(rows)
        half = super().batch_shapes(config.replace(pairs=False), rows)
        batch = {key: x.update(shape=(rows, 2, *x.shape[1:])) for key, x in half.items()}
        return batch | {"labels": flags(_group_size(config)), "weights": floats()}

    def logits(self, config: RunConfig, model: Callable[..., Any], batch: Any) -> jax.Array:
        """Return the embeddings `[pairs, 2, width]`. Both halves go through the model at once."""
        halves = {key: x for key, x in batch.items() if key not in ("labels", "weights")}
        texts = {key: rearrange(x, "pairs two ... -> (two pairs) ...") for key, x in halves.items()}
        vectors = super().logits(config, model, texts | {"weights": jnp.tile(batch["weights"], 2)})
        return rearrange(vectors, "(two pairs) width -> pairs two width", two=2)

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        size = math.gcd(*labels.shape)  # a group, except where the tuner prices a smaller micro-batch
        firsts, seconds = rearrange(unit_length(logits), "(group pair) two w -> two group pair w", pair=size)
        scores = _SCALE * jnp.einsum("gaw,gbw->gab", firsts, seconds)
        own = _SCALE * (firsts * seconds).sum(-1)
        is_candidate = labels[:, :size].reshape(scores.shape) | np.eye(size, dtype=bool)[None]
        return (jax.nn.logsumexp(scores, -1, where=is_candidate) - own).ravel()

    def read_texts(self, config: RunConfig, names: Names) -> Source:
        path = self.data_path(config)
        splits = data.read_pairs(path, config.text_column, config.pair_column, encoding=config.encoding)
        items = data.Examples(joined(splits), None, ())
        return Source(config=config.with_defaults(pairs=True), items=items, splits=numbered(splits))

    def prepare(self, source: Source, splits: Splits, fitted: Fitted) -> Any:
        config, tokenizer = source.config, fitted.tokenizer
        texts = [half for pair in source.items.texts for half in pair]
        sequences, shortened = text_sequences(tokenizer, self.prepared(config, texts), length_limit(config))
        packer = Packer(sequences, np.zeros(len(texts), bool), tokenizer.pad_id)
        sizes = packer.sizes.reshape(-1, 2).max(1)
        config = self.shaped(with_length(config, sizes.max()), splits, sizes)
        group, ids = _group_size(config), same_texts(texts).reshape(-1, 2)
        if len(np.unique(ids[splits["train"], 1])) < 2:
            raise data.DataError(self.data_path(config), "every training pair has the same second text")
        notes = cut_notes(config, shortened, len(texts), "texts")
        if source.config.negatives is None and group < config.need("batch_size"):
            notes.append(
                f"A pair has {group - 1} negatives, the others of its micro-batch. A larger one gives more."
            )
        return Pairs(config=config, splits=splits, notes=notes, tokenizer=tokenizer, packer=packer, ids=ids)


def _group_size(config: RunConfig) -> int:
    return config.need("negatives") + 1


@dataclasses.dataclass(kw_only=True, eq=False)
class Pairs(TextData):
    """Pairs of texts that belong together. Pair `i` is the packer's sequences `2 * i` and `2 * i + 1`."""

    packer: Packer
    ids: np.ndarray  #: `[pairs, 2]`, equal for texts that are the same

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> LazyRows:
        group = _group_size(self.config)
        sizes = self.packer.sizes.reshape(-1, 2).max(1)
        entries = packed_entries(sizes, items, self.config).ravel()
        entries = np.pad(entries, (0, -len(entries) % group), constant_values=-1)
        contents = self.packer.contents(np.r_[2 * items, 2 * items + 1])
        return LazyRows(entries, functools.partial(self._batch, self._matches(items)), contents, group)

    def evaluation_rows(self, items: np.ndarray, rng: np.random.Generator) -> LazyRows:
        """Shuffle the pairs, since neighbours in a file are often alike."""
        return self.rows(rng.permutation(items), rng)

    def _matches(self, items: np.ndarray) -> np.ndarray:
        """Return the sorted keys of the texts that these pairs join, in either order."""
        first, second = self.ids[items].T
        return np.unique(np.r_[first * self.ids.size + second, second * self.ids.size + first])

    def _are_negatives(self, matches: np.ndarray, pairs: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """Return, for each of `pairs`, which of the texts `seconds` are not known to go with its first."""
        firsts = self.ids[pairs, :1]
        keys = firsts * self.ids.size + seconds
        is_match = matches[np.searchsorted(matches, keys) % len(matches)] == keys
        return ~is_match & (firsts != seconds)

    def _batch(self, matches: np.ndarray, entries: np.ndarray) -> Batch:
        is_pair, group = entries >= 0, _group_size(self.config)
        halves = [self.packer.batch(np.where(is_pair, 2 * entries + i, -1), self.config) for i in (0, 1)]
        others = np.repeat(entries.reshape(-1, group), group, axis=0)
        are_negatives = self._are_negatives(matches, entries, self.ids[others, 1]) & (others >= 0)
        batch = {key: np.stack([half[key] for half in halves], 1) for key in halves[0]}
        return batch | {"labels": are_negatives, "weights": is_pair.astype(np.float32)}

    def metrics(self, items: np.ndarray, rows: LazyRows, outputs: Outputs) -> dict[str, float]:
        """Rank each pair's second text among those of the whole split, and not only of its group."""
        is_pair, matches = rows.items >= 0, self._matches(items)
        pairs, vectors = rows.items[is_pair], outputs["values"][is_pair]
        blocks = np.array_split(np.arange(len(pairs)), math.ceil(len(pairs) / _MOST_RANKED))
        ranks = np.concatenate([self._ranks(matches, pairs[block], vectors[block]) for block in blocks])
        return {
            "loss": float(outputs["loss"][is_pair].mean(dtype=np.float64)),
            "mrr": float((1 / ranks).mean()),
            "hits_at_1": float((ranks == 1).mean()),
            "hits_at_10": float((ranks <= 10).mean()),
        }

    def _ranks(self, matches: np.ndarray, pairs: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Count a tie against a pair, so that a model that gives all texts one vector comes last."""
        vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
        seconds, places, owns = np.unique(self.ids[pairs, 1], return_index=True, return_inverse=True)
        cosines = vectors[:, 0] @ vectors[places, 1].T
        is_beaten = cosines < np.take_along_axis(cosines, owns[:, None], 1) - _TIE
        return 1 + (~is_beaten & self._are_negatives(matches, pairs, seconds)).sum(1)
