"""What the ways to predict links share: a row scores one pair of nodes, and then the negatives for it."""

import dataclasses
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np
import optax

from ipujax.data import Graphs
from ipujax.data.graphs.formats.edge_tables import Ends
from ipujax.data.graphs.formats.pairs import read_links
from ipujax.data.graphs.links import Links, area_under_curve
from ipujax.reading import decoding
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Answerable, Names, Outputs
from ipujax.train.tasks.graph.base import GraphData, GraphTask
from ipujax.train.tasks.holdout import Splits, splitting_rng
from ipujax.train.tasks.task import NewInput

_TYPE_FEATURES = ("type=", "node_type=", "kind=")


@dataclasses.dataclass(kw_only=True, eq=False)
class LinkData(GraphData):
    """A data set whose items are `links`."""

    links: Links

    def metrics(self, items: np.ndarray, rows: Any, outputs: Outputs) -> dict[str, float]:
        logits, is_scored = outputs["values"], outputs["is_scored"]
        return {
            "loss": float(outputs["loss"][is_scored].mean(dtype=np.float64)),
            # A link that has no negative is left out, so that both come from the same mix of sides.
            "auc": area_under_curve(logits[is_scored[:, 1:].any(1), 0], logits[:, 1:][is_scored[:, 1:]]),
        }

    def answers(self, items: np.ndarray, rows: Any, outputs: Outputs) -> list[dict[str, Any]]:
        from scipy.special import expit  # slow to import

        sources, targets = self.links.sources[items].tolist(), self.links.targets[items].tolist()
        probabilities = expit(outputs["values"][:, 0].astype(np.float64))
        return [
            {"source": self.id_of(source), "target": self.id_of(target), "probability": probability}
            for source, target, probability in zip(sources, targets, probabilities.tolist())
        ]


class LinkTask(GraphTask):
    """The task `link`, whatever its rows hold."""

    name = "link"
    defaults: ClassVar[dict[str, Any]] = dict(
        optimizer="adamw", learning_rate=0.003, decay="linear", warmup=0.0, weight_decay=0.0
    )
    answers_are_numbers = True

    def resolve(self, config: RunConfig) -> RunConfig:
        if config.folds:
            raise ValueError("folds does not apply to task link: holdout sets the share of edges to test on")
        return super().resolve(config)

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(logits, labels)

    def outputs(self, logits: jax.Array, batch: Any) -> dict[str, jax.Array]:
        return {"values": logits, "is_scored": batch.label_mask}

    def reader_options(self, config: RunConfig, *, labelled: bool) -> dict[str, Any]:
        return {"time_column": config.time_column}

    def read_new(self, config: RunConfig, names: Names, source: NewInput) -> Answerable:
        return self.read_links(config, names, source, None)


def listed_links(graphs: Graphs) -> Links:
    """Return the edges of one graph as its files list them."""
    if len(graphs) > 1:
        raise ValueError(f"task link takes one graph, and the data has {len(graphs):,}")
    return Links(graphs.senders, graphs.receivers, graphs.times, graphs.edges, graphs.weights)


def asked_links(config: RunConfig, graphs: Graphs, table: Path | None) -> Links:
    """Return the pairs in a table, or without one the graph's own edges."""
    if table is None:
        return listed_links(graphs)
    with decoding(config.encoding):
        return read_links(table, graphs, config.time_column, Ends(config.source_column, config.target_column))


def require_links(count: int, where: str) -> None:
    """Refuse to train on no link."""
    if not count:
        raise ValueError(f"task link needs an edge between two different nodes, and {where} has none")


def held_out(config: RunConfig, links: Links) -> Splits:
    """Split the links by `holdout`, and refuse if there are none to train on or to hold out."""
    require_links(len(links), "the data")
    splits = links.split(config.holdout, splitting_rng(config))
    if config.holdout and "test" not in splits:
        is_enough = int(config.holdout * len(links)) and links.times is not None
        cause = "all have one time" if is_enough else "are too few"
        raise ValueError(
            f"the {len(links):,} links {cause}, so none can be held out. Set holdout to 0 to train on all"
        )
    return splits


def node_types(graphs: Graphs) -> np.ndarray:
    """Number the nodes by the first column of their table that gives a type. Without one, all are 0."""
    for prefix in _TYPE_FEATURES:
        if columns := [i for i, name in enumerate(graphs.node_features) if name.startswith(prefix)]:
            return (graphs.nodes[:, columns] @ np.arange(len(columns))).astype(np.int32)
    return np.zeros(len(graphs.node_graph), np.int32)
