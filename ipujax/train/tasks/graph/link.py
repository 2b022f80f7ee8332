"""Link prediction. A row is the trees of a link's two ends, and of the negatives for the first.

Messages cross training links only, and never the row's own: a model that saw it would learn to look for it.
With times they cross only links that are earlier than the row's.
"""

import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ipujax import data
from ipujax.data import Adjacency, Graphs, Neighbourhoods
from ipujax.data.graphs.links import Links
from ipujax.data.graphs.neighbourhoods import below, mixed
from ipujax.data.graphs.sides import Sides
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Answerable, Dataset, Fitted, LazyRows, Names, Source
from ipujax.train.tasks.graph.names import apply_names, fit_scales, scaled_edges
from ipujax.train.tasks.graph.pairs import (
    LinkData,
    LinkTask,
    asked_links,
    held_out,
    listed_links,
    node_types,
    require_links,
)
from ipujax.train.tasks.graph.sampled import SampledTask, without_edges
from ipujax.train.tasks.holdout import Splits, without_trained_groups
from ipujax.train.tasks.registry import register
from ipujax.train.tasks.task import NewInput, batch_arrays

_TREES, _NEGATIVES, _ENDS = range(3)  # independent random streams of a row


class Known(NamedTuple):
    """What negatives are drawn with: the links that are none, and the sides that those links show."""

    edges: Adjacency
    sides: Sides


@dataclasses.dataclass(kw_only=True, eq=False)
class SampledLinks(LinkData):
    """A data set whose rows are the trees of `links`."""

    messages: Adjacency
    #: Training knows nothing of the held-out links, evaluation knows all, and prediction draws no negatives.
    trained: Known | None = None
    known: Known | None = None

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> LazyRows:
        return self._rows(items, rng, self.trained)

    def evaluation_rows(self, items: np.ndarray, rng: np.random.Generator) -> LazyRows:
        return self._rows(items, rng, self.known)

    def _rows(self, items: np.ndarray, rng: np.random.Generator, known: Known | None) -> LazyRows:
        sources = self.links.sources, self.links.targets, self.links.times, self.messages.starts
        sources += self.messages.edges, self.messages.weights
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


@dataclasses.dataclass(kw_only=True, eq=False)
class LinkSource(Source):
    """One graph, with the distinct `links` that the splits count."""

    links: Links


@register
class LinkPrediction(LinkTask, SampledTask):
    """The task `link` of a graph network."""

    keys = (*SampledTask.keys, "negatives", "time_column")

    def resolve(self, config: RunConfig) -> RunConfig:
        fanout = (10, *[5] * ((config.layers or 2) - 1))
        return super().resolve(config.with_defaults(fanout=fanout, negatives=1))

    def roots(self, config: RunConfig) -> int:
        return 2 + config.need("negatives")

    def batch_shapes(self, config: RunConfig, rows: int) -> Any:
        ints, _, flags = batch_arrays(rows)
        pairs = self.roots(config) - 1
        return super().batch_shapes(config, rows)._replace(labels=ints(pairs), label_mask=flags(pairs))

    def generated(self) -> Graphs:
        return dataclasses.replace(data.community_graph().unlabelled(), task="link")

    def source(self, config: RunConfig, graphs: Graphs, notes: list[str]) -> Source:
        links, splits = _split_links(config, graphs, notes)
        return LinkSource(config=config, items=graphs, links=links, splits=splits, notes=notes)

    def partitions(self, source: Any) -> list[Splits]:
        """Score no pair that training has too, as at an earlier time, since a model need only remember it."""
        if source.links.times is None and not source.items.edge_splits:
            return [source.splits]
        links = source.links if source.config.directed else source.links.ascending()
        return [without_trained_groups(source.splits, links.packed(), source.notes)]

    def scales(self, source: Any, items: np.ndarray) -> Names:
        trained = source.links[items]
        return fit_scales(None, trained.edges, trained.weights)

    def prepare(self, source: Any, splits: Splits, fitted: Fitted) -> Dataset:
        graphs, links = apply_names(source.items, fitted.names), scaled_edges(source.links, fitted.names)
        config = self.shaped(source, graphs, fitted.names)
        nodes, directed, types = len(graphs.node_graph), config.directed, node_types(graphs)
        train = links[splits["train"]]
        messages = train.adjacency(nodes, directed)
        trained = messages if links.times is None else train.adjacency(nodes, directed, timed=False)
        return SampledLinks(
            config=config,
            splits=splits,
            names=fitted.names,
            graphs=without_edges(graphs),
            links=links if directed else links.ascending(),
            messages=messages,
            trained=Known(trained, Sides.find(train, types, directed)),
            known=Known(links.adjacency(nodes, directed, timed=False), Sides.find(links, types, directed)),
        )

    def read_links(self, config: RunConfig, names: Names, source: NewInput, links: Path | None) -> Answerable:
        """Score the pairs in `links`, or else the graph's own edges. Messages cross all the other edges."""
        config = self.within_host(self.resolve(config))
        graphs, notes = self.new_graphs(config, names, source)
        asked = asked_links(config, graphs, links)
        given = listed_links(graphs).distinct(config.directed)
        return SampledLinks(
            config=config,
            splits={"new": np.arange(len(asked))},
            names=names,
            notes=notes,
            graphs=without_edges(graphs),
            links=asked,
            messages=given.adjacency(len(graphs.node_graph), config.directed),
        )


def _split_links(config: RunConfig, graphs: Graphs, notes: list[str]) -> tuple[Links, Splits]:
    """Return the graph's distinct links and their splits, and add to `notes` what was left or held out."""
    listed = listed_links(graphs)
    if len(graphs.edge_splits) > 1:
        return _own_splits(config, listed, graphs.edge_splits, notes)
    if graphs.edge_splits:
        listed = listed[graphs.edge_splits["train"]]
    links = listed.distinct(config.directed)
    if len(links) < len(listed):
        what = "loops and repeats" if config.directed else "loops, repeats and reverses"
        notes.append(f"Without {what}, the {len(listed):,} edges are {len(links):,} links.")
    splits = held_out(config, links)
    held = " and ".join(f"{len(items):,} for {name}" for name, items in splits.items() if name != "train")
    if held:
        which = "at random" if links.times is None else "by time"
        notes.append(f"Of {len(links):,} links, {held} are held out {which}. No message crosses them.")
    return links, splits


def _own_splits(config: RunConfig, listed: Links, own: Splits, notes: list[str]) -> tuple[Links, Splits]:
    """Return the distinct links of each split that the edge table gives, one split after another."""
    parts = {name: listed[rows].distinct(config.directed) for name, rows in own.items()}
    require_links(len(parts["train"]), "the train split")
    sizes = ", ".join(f"{len(part):,} for {name}" for name, part in parts.items())
    notes.append(f"The table's own split is used, and its {len(listed):,} edges give these links: {sizes}.")
    names = np.repeat(list(parts), [len(part) for part in parts.values()])
    splits = {name: np.flatnonzero(names == name) for name, part in parts.items() if len(part)}
    return Links.joined(list(parts.values())), splits
