"""The link task. A row is the trees of a link's two ends, and of the negatives for the first.

Messages cross training links only, and never the row's own: a model that saw it would learn to look for it.
With times they cross only links that are earlier than the row's.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from ipujax.data import Adjacency, Graphs, Neighbourhoods
from ipujax.data.graphs.links import Links, area_under_curve
from ipujax.data.graphs.neighbourhoods import below, mixed
from ipujax.data.graphs.sides import Sides
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import LazyRows, Splits, splitting_rng
from ipujax.train.tasks.graph.sampled import Sampled, without_edges

_TREES, _NEGATIVES, _ENDS = range(3)  # independent random streams of a row
_TYPE_FEATURES = ("type=", "node_type=", "kind=")


class Known(NamedTuple):
    """What negatives are drawn with: the links that are none, and the sides that those links show."""

    edges: Adjacency
    sides: Sides


@dataclasses.dataclass(kw_only=True, eq=False)
class SampledLinks(Sampled):
    """A data set whose items are `links`."""

    links: Links
    messages: Adjacency
    #: Training knows nothing of the held-out links, evaluation knows all, and prediction draws no negatives.
    trained: Known | None = None
    known: Known | None = None

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> LazyRows:
        return self._rows(items, rng, self.trained)

    def evaluation_rows(self, items: np.ndarray, rng: np.random.Generator) -> LazyRows:
        return self._rows(items, rng, self.known)

    def partitions(self) -> list[Splits]:
        return [self.splits]

    def _rows(self, items: np.ndarray, rng: np.random.Generator, known: Known | None) -> LazyRows:
        sources = self.links.sources, self.links.targets, self.links.times, self.messages.starts
        return self.lazy_rows(items, rng, functools.partial(self._sample, known), *sources)

    def _sample(self, known: Known | None, seed: int, items: np.ndarray) -> Neighbourhoods:
        links = self.links[items]
        roots = ends = np.stack([links.sources, links.targets], axis=1)
        keys = mixed(mixed(seed, links.sources), links.targets)
        label_mask = np.ones((len(items), 1), bool)
        if known is not None:
            keys = mixed(keys, items)  # a pair may be linked at several times
            if not self.config.directed:  # either end may be the one that is replaced
                roots = np.where(below(mixed(keys, _ENDS), 2)[:, None], ends, ends[:, ::-1])
            count = self.config.need("negatives")
            negatives, is_found = known.sides.draw_negatives(
                known.edges, roots, count, mixed(keys, _NEGATIVES)
            )
            roots = np.hstack([roots, negatives])
            label_mask = np.hstack([label_mask, is_found])
        hidden = {"without": ends} if self.messages.times is None else {"before": links.times}
        fanout = self.config.need("fanout")
        trees = self.messages.sample(self.graphs.nodes, roots, fanout, mixed(keys, _TREES), **hidden)
        labels = np.zeros(label_mask.shape, np.int32)
        labels[:, 0] = 1
        return trees._replace(labels=labels, label_mask=label_mask)

    def metrics(self, items: np.ndarray, rows: Any, outputs: dict[str, np.ndarray]) -> dict[str, float]:
        logits, is_scored = outputs["values"], outputs["is_scored"]
        return {
            "loss": float(outputs["loss"][is_scored].mean(dtype=np.float64)),
            # A link that has no negative is left out, so that both come from the same mix of sides.
            "auc": area_under_curve(logits[is_scored[:, 1:].any(1), 0], logits[:, 1:][is_scored[:, 1:]]),
        }

    def answers(self, items: np.ndarray, rows: Any, outputs: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        links = self.links[items]
        probabilities = expit(outputs["values"][:, 0].astype(np.float64))
        return [
            {"source": self.id_of(source), "target": self.id_of(target), "probability": probability}
            for source, target, probability in zip(
                links.sources.tolist(), links.targets.tolist(), probabilities.tolist()
            )
        ]


def split_links(config: RunConfig, graphs: Graphs, notes: list[str]) -> tuple[Links, Splits]:
    """Return the graph's distinct links and their splits, and add to `notes` what was left or held out."""
    if len(graphs) > 1:
        raise ValueError(f"task link takes one graph, and the data has {len(graphs):,}")
    listed = _listed(graphs)
    links = listed.distinct(config.directed)
    if not len(links):
        raise ValueError("task link needs an edge between two different nodes, and the data has none")
    if len(links) < len(listed):
        what = "loops and repeats" if config.directed else "loops, repeats and reverses"
        notes.append(f"Without {what}, the {len(listed):,} edges are {len(links):,} links.")
    splits = links.split(config.holdout, splitting_rng(config))
    if config.holdout and "test" not in splits:
        cause = (
            "all have one time"
            if int(config.holdout * len(links)) and links.times is not None
            else "are too few"
        )
        raise ValueError(
            f"the {len(links):,} links {cause}, so none can be held out. Set holdout to 0 to train on all"
        )
    if held := " and ".join(
        f"{len(items):,} for {name}" for name, items in splits.items() if name != "train"
    ):
        which = "at random" if links.times is None else "by time"
        notes.append(f"Of {len(links):,} links, {held} are held out {which}. No message crosses them.")
    return links, splits


def training_links(
    graphs: Graphs, links: Links, *, config: RunConfig, splits: Splits, **fields: Any
) -> SampledLinks:
    """Return the data set of distinct `links`, which run in the direction that the files list them."""
    nodes, directed, types = len(graphs.node_graph), config.directed, _node_types(graphs)
    train = links[splits["train"]]
    messages = train.adjacency(nodes, directed)
    trained = messages if links.times is None else train.adjacency(nodes, directed, timed=False)
    return SampledLinks(
        config=config,
        splits=splits,
        graphs=without_edges(graphs),
        links=links if directed else links.ascending(),
        messages=messages,
        trained=Known(trained, Sides.find(train, types, directed)),
        known=Known(links.adjacency(nodes, directed, timed=False), Sides.find(links, types, directed)),
        **fields,
    )


def _node_types(graphs: Graphs) -> np.ndarray:
    """Number the nodes by the first column of their table that gives a type. Without one, all are 0."""
    for prefix in _TYPE_FEATURES:
        if columns := [i for i, name in enumerate(graphs.node_features) if name.startswith(prefix)]:
            return (graphs.nodes[:, columns] @ np.arange(len(columns))).astype(np.int32)
    return np.zeros(len(graphs.node_graph), np.int32)


def new_links(graphs: Graphs, asked: Links | None, *, config: RunConfig, **fields: Any) -> SampledLinks:
    """Return the pairs that are `asked` about, or else the graph's edges. Messages cross all the others."""
    listed = _listed(graphs)
    links = listed if asked is None else asked
    messages = listed.distinct(config.directed).adjacency(len(graphs.node_graph), config.directed)
    splits = {"new": np.arange(len(links))}
    return SampledLinks(
        config=config, splits=splits, graphs=without_edges(graphs), links=links, messages=messages, **fields
    )


def _listed(graphs: Graphs) -> Links:
    return Links(graphs.senders, graphs.receivers, graphs.times)
