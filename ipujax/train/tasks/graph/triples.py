"""Completing a knowledge graph. A row is a query: a head and a relation, with the tail that answers them.

Each triple is asked both ways. Its second query has the tail as its head, and an inverse relation that is
learned apart. To be ranked among all the entities, a query has a row for each block of them.
"""

import dataclasses
import functools
import itertools
import math
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.data.graphs.formats.triples import Columns, Triples, read_queries, read_triples
from ipujax.data.tables.cells import category
from ipujax.models.graph.knowledge import BLOCK
from ipujax.reading import decoding
from ipujax.train.config import RunConfig
from ipujax.train.schema import suggest
from ipujax.train.tasks.datasets import (
    Answerable,
    Batches,
    Dataset,
    Fitted,
    LazyRows,
    Names,
    Outputs,
    Source,
    with_facts,
)
from ipujax.train.tasks.holdout import Splits
from ipujax.train.tasks.registry import register
from ipujax.train.tasks.task import NewInput, Task, batch_arrays

_BEST = 10  # the tails in an answer, and the ranks that count as a hit
_MOST_SUGGESTED = 10**4  # names that a misspelt one is compared with
_GRID_SIDE = 12
_GRID_MOVES = dict(
    east=(1, 0), north=(0, 1), north_east=(1, 1), north_west=(-1, 1), far_east=(2, 0), far_north=(0, 2)
)


@dataclasses.dataclass(kw_only=True, eq=False)
class Queries(Answerable):
    """A data set whose items are the rows of `triples`."""

    triples: np.ndarray
    has_tails: bool = True

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        return _batch(self._queries(items), np.zeros(2 * len(items), np.int32))

    def evaluation_rows(self, items: np.ndarray, rng: np.random.Generator) -> LazyRows:
        """Return the rows of one block after another. Each block fills whole micro-batches."""
        queries, size = self._queries(items), self.config.micro_batch_rows
        padded = math.ceil(len(queries) / size) * size

        def make(rows: np.ndarray) -> Any:
            asked, first = queries[rows % padded % len(queries)], (rows // padded * BLOCK).astype(np.int32)
            batch = _batch(asked, first)
            return batch | {"known": self._known(asked, first)} if self.has_tails else batch

        return LazyRows(np.arange(padded * self._blocks), make, ())

    def scored_digest(self, items: np.ndarray) -> str:
        """Hash the triples themselves, since their rows depend on the size of a micro-batch."""
        return Batches(self.triples[items], 1, items).digest()

    @property
    def _blocks(self) -> int:
        return math.ceil(self.config.need("table_nodes") / BLOCK)

    def _queries(self, items: Any) -> np.ndarray:
        forward = self.triples[items]
        inverse = forward[:, ::-1] + np.int32([0, self.config.need("relations"), 0])
        return np.concatenate([forward, inverse]) if self.has_tails else forward

    @functools.cached_property
    def _answers(self) -> tuple[np.ndarray, np.ndarray]:
        """The sorted keys of the queries of every split, and the tail of each."""
        queries = self._queries(slice(None))
        order = np.argsort(_key(queries), kind="stable")
        return _key(queries)[order], queries[order, 2]

    def _known(self, queries: np.ndarray, first: np.ndarray) -> np.ndarray:
        """Mark the entities in each query's block that any split gives as its answer."""
        keys, tails = self._answers
        known = np.zeros((len(queries), min(self.config.need("table_nodes"), BLOCK)), bool)
        starts, stops = (np.searchsorted(keys, _key(queries), side) for side in ("left", "right"))
        for row, (start, stop) in enumerate(zip(starts, stops)):
            places = tails[start:stop] - first[row]
            known[row, places[(places >= 0) & (places < BLOCK)]] = True
        return known

    def _by_block(self, outputs: Outputs, queries: int) -> Outputs:
        """Arrange each output as `[query, block, ...]`."""
        return {
            name: x.reshape(self._blocks, -1, *x.shape[1:])[:, :queries].swapaxes(0, 1)
            for name, x in outputs.items()
        }

    def metrics(self, items: np.ndarray, rows: Any, outputs: Outputs) -> dict[str, float]:
        found = self._by_block(outputs, 2 * len(items))
        ranks = 1 + found["ahead"].sum(1, dtype=np.float64)
        losses = np.logaddexp.reduce(found["log_sum"] - found["score"], axis=1, initial=0, dtype=np.float64)
        return {
            "loss": float(losses.mean()),
            "mrr": float((1 / ranks).mean()),
            "hits_at_10": float((ranks <= _BEST).mean()),
        }

    def answers(self, items: np.ndarray, rows: Any, outputs: Outputs) -> list[dict[str, Any]]:
        found, entities = self._by_block(outputs, len(items)), self.names["entities"]
        scores, tails = (found[name].reshape(len(items), -1) for name in ("scores", "tails"))
        probabilities = np.exp(scores - np.logaddexp.reduce(found["log_sum"], axis=1)[:, None])
        answers = []
        for row, (head, relation, _) in enumerate(self.triples[items].tolist()):
            best = np.argsort(-scores[row], kind="stable")[:_BEST]
            (tail, probability), *others = (
                (entities[tails[row, i]], float(probabilities[row, i])) for i in best
            )
            asked = {"head": entities[head], "relation": self.names["relations"][relation]}
            answers.append(asked | {"tail": tail, "probability": probability, "others": dict(others)})
        return answers


@register
class TripleCompletion(Task):
    """The task `triples`."""

    inputs = "graph"
    name = "triples"
    keys = (
        "source_column",
        "label_column",
        "target_column",
        "negatives",
        "relations",
        "table_nodes",
        "table_width",
    )
    defaults: ClassVar[dict[str, Any]] = dict(
        optimizer="adamw", learning_rate=0.03, decay="linear", warmup=0.0, weight_decay=0.0, negatives=256,
        table_width=128,
    )  # fmt: skip
    epochs = 20
    batch_size = 512

    def resolve(self, config: RunConfig) -> RunConfig:
        if config.data is None:  # an estimate, which may give either size
            config = config.with_defaults(table_nodes=_GRID_SIDE**2, relations=len(_GRID_MOVES))
        return super().resolve(config)

    def batch_shapes(self, config: RunConfig, rows: int) -> Any:
        ints, floats, _ = batch_arrays(rows)
        return {name: ints() for name in ("heads", "relations", "tails", "first")} | {"weights": floats()}

    def targets(self, batch: Any) -> tuple[Any, Any]:
        return batch["tails"], batch["weights"]

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(logits, -1) - logits[:, 0]

    def outputs(self, logits: jax.Array, batch: Any) -> dict[str, jax.Array]:
        own, others = logits[:, :1], logits[:, 1:]
        outputs = {"log_sum": jax.nn.logsumexp(others, -1)}
        if "known" not in batch:
            scores, places = jax.lax.top_k(others, min(_BEST, others.shape[1]))
            return outputs | {"scores": scores, "tails": batch["first"][:, None] + places}
        # A rival that ties is half ahead, and one that cannot be compared is wholly so.
        ahead = 1 - 0.5 * (others <= own) - 0.5 * (others < own)
        return outputs | {"score": own[:, 0], "ahead": jnp.where(batch["known"], 0, ahead).sum(-1)}

    def read(self, config: RunConfig, names: Names) -> Source:
        with decoding(config.encoding):
            triples = _grid() if config.data is None else read_triples(config.data, _columns(config))
        sizes = {"table_nodes": len(triples.entities), "relations": len(triples.relations)}
        config = with_facts(config, **sizes)
        config = self.resolve(self.with_enough_epochs(config, 2 * len(triples.splits["train"])))
        names = {"entities": triples.entities, "relations": triples.relations}
        return Source(config=config, items=triples.ids, splits=triples.splits, names=names)

    def groups(self, source: Source) -> np.ndarray:
        _, queries = np.unique(_key(source.items), return_inverse=True)
        return np.unique(queries << 32 | source.items[:, 2], return_inverse=True)[1]

    def prepare(self, source: Source, splits: Splits, fitted: Fitted) -> Dataset:
        dataset = Queries(config=source.config, splits=splits, names=fitted.names, triples=source.items)
        ends = source.items[:, ::2]
        is_trained = np.zeros(source.config.need("table_nodes"), bool)
        is_trained[ends[splits["train"]]] = True
        for name, items in splits.items():
            if unseen := np.count_nonzero(~is_trained[ends[items]].all(1)):
                dataset.notes.append(
                    f"{unseen:,} of {len(items):,} {name} triples have an entity that no training "
                    "triple has. They are scored too."
                )
        return dataset

    def read_new(self, config: RunConfig, names: Names, source: NewInput) -> Answerable:
        table = None
        if isinstance(source, Path):
            with decoding(config.encoding):
                table, columns = read_queries(source, _columns(config))
            asked = [table.categories(column) for column in columns]
        elif all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in source):
            asked = [[category(str(cell).strip()) for cell in cells] for cells in zip(*source)]
        else:
            raise ValueError(f"model {config.model} takes pairs, such as --text HEAD --pair RELATION")
        # The missing tail is past the last entity, so that no candidate is taken for it.
        triples = np.full((len(asked[0]), 3), config.need("table_nodes"), np.int32)
        for place, (cells, kind) in enumerate(zip(asked, ("entities", "relations"))):
            numbers = {name: number for number, name in enumerate(names[kind])}
            for row, cell in enumerate(cells):
                if cell not in numbers:
                    hint = suggest(cell, names[kind][:_MOST_SUGGESTED])
                    cause = f"{cell[:40]!r} is none of the model's {kind}.{hint}"
                    raise table.error(row, cause) if table else ValueError(cause)
            triples[:, place] = [numbers[cell] for cell in cells]
        splits = {"new": np.arange(len(triples))}
        return Queries(
            config=self.resolve(config), splits=splits, names=names, triples=triples, has_tails=False
        )


def _columns(config: RunConfig) -> Columns:
    return config.source_column, config.label_column, config.target_column


def _key(queries: np.ndarray) -> np.ndarray:
    """Join each head and its relation in one number."""
    return queries[:, 0].astype(np.int64) << 32 | queries[:, 1]


def _batch(queries: np.ndarray, first: np.ndarray) -> dict[str, np.ndarray]:
    heads, relations, tails = np.array(queries.T, order="C")
    return dict(
        heads=heads, relations=relations, tails=tails, first=first, weights=np.ones(len(first), np.float32)
    )


def _grid() -> Triples:
    """Generate the built-in graph. Its entities are the squares of a board, and its relations are moves."""
    squares = {square: number for number, square in enumerate(itertools.product(range(_GRID_SIDE), repeat=2))}
    ids = [
        (head, relation, squares[x + dx, y + dy])
        for (x, y), head in squares.items()
        for relation, (dx, dy) in enumerate(_GRID_MOVES.values())
        if (x + dx, y + dy) in squares
    ]
    entities = [f"{chr(ord('a') + x)}{y + 1}" for x, y in squares]
    return Triples(entities, list(_GRID_MOVES), np.int32(ids), {"train": np.arange(len(ids))})
