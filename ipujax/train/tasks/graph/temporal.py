"""Link prediction on a stream of events, for a model that remembers. A row is an event with its negatives.

Rows come in order of time, and hold only what happened before their own. Evaluation and prediction replay the
stream from its start with the weights as they are, so an export needs no memory and names no node.
"""

import dataclasses
import functools
import itertools
import math
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ipujax import data
from ipujax.data import Graphs
from ipujax.data.graphs.events import Events, Timeline
from ipujax.data.graphs.links import Links
from ipujax.data.graphs.neighbourhoods import mixed, rows_of
from ipujax.data.graphs.sides import Sides
from ipujax.train.config import RunConfig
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
from ipujax.train.tasks.graph.base import GraphTask
from ipujax.train.tasks.graph.names import apply_names, fit_scales, needs_table, standardised
from ipujax.train.tasks.graph.pairs import (
    LinkData,
    LinkTask,
    asked_links,
    held_out,
    listed_links,
    node_types,
    require_links,
)
from ipujax.train.tasks.holdout import Splits
from ipujax.train.tasks.registry import register
from ipujax.train.tasks.task import NewInput, batch_arrays

_ESTIMATED_NODES = 10_000
_LONG_STREAM = 50_000  # so many events repay the compilation of a second shape of batch
_SCALE_EVENTS = 2**15  # so many training events are enough for the features' scales


@dataclasses.dataclass(kw_only=True, eq=False)
class _Stream(LinkData):
    """A data set whose rows are made from the events before them."""

    timeline: Timeline

    def _rows_at(self, roots: np.ndarray, times: np.ndarray, happened: np.ndarray, is_scored: bool) -> Events:
        """Return rows whose first candidate is labelled as a link, and the others as none."""
        # A batch that only brings the memory up to date needs no more than each node's latest event.
        is_brief = not is_scored and len(self.timeline.links) >= _LONG_STREAM
        slots = 1 if is_brief else self.config.need("fanout")[0]
        rows = self.timeline.before(roots, times, slots, self.names["time_unit"])
        labels = np.zeros_like(roots[:, 1:], np.int32)
        labels[:, 0] = 1
        if rows.edges is not None:  # A batch at a time, so that the features are never held twice.
            edges = standardised(rows.edges, self.names.get("edge_scales"))
            rows = rows._replace(edges=edges * (rows.directions[..., None] != 0))
        if self.config.node_features:
            rows = rows._replace(nodes=rows_of(self.graphs.nodes, roots))
        return rows._replace(happened=happened, labels=labels, label_mask=np.ones(labels.shape, bool))


@dataclasses.dataclass(kw_only=True, eq=False)
class TrainingStream(_Stream):
    """Its items are `links`, and its splits follow each other in time."""

    trained_sides: Sides  #: Training's negatives know nothing of the held-out events.
    sides: Sides

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> LazyRows:
        links, make = self.links, functools.partial(self._with_negatives, self.trained_sides, -np.inf)
        return self.lazy_rows(items, rng, make, links.sources, links.targets, links.times, links.edges)

    def epoch(self, index: int) -> Batches:
        items = self.splits["train"]
        rows = self.rows(items, self.training_rng(index))
        return Batches(rows, self.config.need("batch_size"), np.arange(len(items)))

    def evaluation_rows(self, items: np.ndarray, rng: np.random.Generator) -> LazyRows:
        """Return the rows of every event up to the last of these, which are the only ones to be scored."""
        stream = np.concatenate(list(self.splits.values()))
        stream = stream[: np.flatnonzero(stream == items[-1])[0] + 1]
        start = float(np.asarray(self.links.times)[items[0]])
        return self.lazy_rows(stream, rng, functools.partial(self._with_negatives, self.sides, start))

    def _with_negatives(self, sides: Sides, scored_from: float, seed: int, items: np.ndarray) -> Events:
        """Draw other targets on the true one's side. One that has met the source before is not spared."""
        ends = np.stack([self.links.sources[items], self.links.targets[items]], axis=1)
        bits = mixed(mixed(seed, items)[:, None], np.arange(self.config.need("negatives")))
        negatives = sides.draw_beside(ends[:, 1:], bits)
        times = np.asarray(self.links.times)[items]
        happened = np.ones(len(items), bool)
        rows = self._rows_at(np.hstack([ends, negatives]), times, happened, times.max() >= scored_from)
        rows.label_mask[:, 1:] = (negatives != ends[:, :1]) & (negatives != ends[:, 1:])
        return rows

    def metrics(self, items: np.ndarray, rows: Any, outputs: Outputs) -> dict[str, float]:
        outputs = {name: values[-len(items) :] for name, values in outputs.items()}
        baseline = super().metrics(items, rows, outputs | {"values": outputs["recency"]})
        return super().metrics(items, rows, outputs) | {"recency_auc": baseline["auc"]}


@dataclasses.dataclass(kw_only=True, eq=False)
class AskedStream(_Stream):
    """Its items are `links` to score. Item `i` is numbered `-1 - i` among the rows, beside the `events`."""

    events: np.ndarray  #: the numbers of the timeline's links, in order of time

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> LazyRows:
        """Put micro-batches of questions between those of events, so that no question affects another."""
        size = self.config.need("batch_size") // self.config.need("micro_batches")
        times = np.asarray(self.timeline.links.times)[self.events]
        turns = np.searchsorted(times, np.asarray(self.links.times)[items]) // size
        order = np.argsort(turns, kind="stable")
        starts = np.searchsorted(turns[order], np.arange(turns.max() + 2))
        parts = []
        for turn, (start, stop) in enumerate(itertools.pairwise(starts)):
            asked = -1 - items[order[start:stop]]
            parts.append(np.resize(asked, size * math.ceil(len(asked) / size)))
            parts.append(self.events[turn * size :][:size])
        return LazyRows(np.concatenate(parts[:-1]), self._events_or_questions, ())

    def _events_or_questions(self, numbers: np.ndarray) -> Events:
        happened = numbers >= 0
        events = self.timeline.links[np.where(happened, numbers, 0)]
        asked = self.links[np.where(happened, 0, -1 - numbers)]
        sources, targets, times = (
            np.where(happened, getattr(events, name), getattr(asked, name))
            for name in ("sources", "targets", "times")
        )
        return self._rows_at(np.stack([sources, targets], axis=1), times, happened, not happened.all())

    def answers(self, items: np.ndarray, rows: Any, outputs: Outputs) -> list[dict[str, Any]]:
        row_of = np.zeros(len(self.links), np.int64)
        asked = np.flatnonzero(rows.items < 0)
        row_of[-1 - rows.items[asked]] = asked
        return super().answers(items, rows, {"values": outputs["values"][row_of[items]]})


@register
class TemporalLinkPrediction(LinkTask):
    """The task `link` of a model whose inputs are events."""

    inputs = "events"
    keys = (
        *(key for key in GraphTask.keys if key != "directed"),
        *("fanout", "negatives", "time_column", "table_nodes"),
    )
    defaults: ClassVar[dict[str, Any]] = LinkTask.defaults | dict(fanout=(10,), negatives=1)
    batch_size = 200

    def unused_keys(self, config: RunConfig) -> dict[str, str]:
        return {"batch_on_chip": "a stream of events"}

    def resolve(self, config: RunConfig) -> RunConfig:
        if config.fanout and len(config.fanout) > 1:
            raise ValueError(f"model {config.model} looks one hop away, so fanout must be one number")
        if config.data is None:  # an estimate from sizes alone
            config = config.with_defaults(table_nodes=_ESTIMATED_NODES)
        return super().resolve(config.replace(batch_on_chip=None))

    def batch_shapes(self, config: RunConfig, rows: int) -> Any:
        ints, floats, flags = batch_arrays(rows)
        roots, [slots] = 2 + config.need("negatives"), config.need("fanout")
        return Events(
            roots=ints(roots),
            neighbours=ints(roots, slots),
            directions=floats(roots, slots),
            ages=floats(roots, slots),
            gaps=floats(roots),
            happened=flags(),
            labels=ints(roots - 1),
            label_mask=flags(roots - 1),
            edges=floats(roots, slots, config.edge_features) if config.edge_features else None,
            nodes=floats(roots, config.node_features) if config.node_features else None,
        )

    def outputs(self, logits: Any, batch: Any) -> dict[str, Any]:
        """Add the baseline's score, which is higher the more recently a candidate had an event."""
        recency = abs(batch.directions[:, 1:, 0]) / (1 + batch.ages[:, 1:, 0])
        return super().outputs(logits, batch) | {"recency": recency}

    def generated(self) -> Graphs:
        return data.message_stream()

    def reader_options(self, config: RunConfig, *, labelled: bool) -> dict[str, Any]:
        options = super().reader_options(config, labelled=labelled)
        return options | {"edge_features": config.edge_features != 0}

    def read(self, config: RunConfig, names: Names) -> Source:
        return super().read(config.with_defaults(task=self.name), names)

    def source(self, config: RunConfig, graphs: Graphs, notes: list[str]) -> Source:
        events = _in_order(config, graphs, notes)
        own = {name: events[np.isin(events, rows)] for name, rows in graphs.edge_splits.items()}
        splits = {name: items for name, items in own.items() if len(items)} if own else {"train": events}
        _require_successive(splits, np.asarray(graphs.times))
        return Source(config=config, items=graphs, splits=splits, notes=notes)

    def partitions(self, source: Source) -> list[Splits]:
        """Hold out the latest events, unless the table has a split. A repeated pair is scored again."""
        graphs, splits = source.items, source.splits
        if len(splits) == 1:
            events = splits["train"]
            links = Links(graphs.senders, graphs.receivers, graphs.times)[events]
            splits = {name: events[part] for name, part in held_out(source.config, links).items()}
        sizes = ", ".join(f"{len(items):,} for {name}" for name, items in splits.items())
        source.notes.append(f"In order of time, the events are {sizes}.")
        return [splits]

    def scales(self, source: Source, items: np.ndarray) -> Names:
        """Take the usual wait between two instants as the unit of time, whatever unit the files have."""
        graphs = source.items
        waits = np.diff(np.unique(graphs.times[items]))
        edges = None if graphs.edges is None else graphs.edges[items[:: 1 + len(items) // _SCALE_EVENTS]]
        unit = float(np.median(waits)) if len(waits) else 1.0
        return fit_scales(None, edges, None) | {"time_unit": unit}

    def prepare(self, source: Source, splits: Splits, fitted: Fitted) -> Dataset:
        graphs = apply_names(source.items, _without_edge_scales(fitted.names))
        config = with_facts(source.config, table_nodes=len(graphs.node_graph))
        config = with_facts(config, node_features=None if needs_table(graphs) else graphs.nodes.shape[1])
        events, types = np.concatenate(list(splits.values())), node_types(graphs)
        pairs = Links(graphs.senders, graphs.receivers)
        return TrainingStream(
            config=self.resolve(config),
            splits=splits,
            names=fitted.names,
            graphs=graphs,
            links=listed_links(graphs),
            timeline=Timeline.of(listed_links(graphs), events),
            trained_sides=Sides.find(pairs[splits["train"]].distinct(True), types, directed=True),
            sides=Sides.find(pairs[events].distinct(True), types, directed=True),
        )

    def for_prediction(self, config: RunConfig, names: Names) -> tuple[RunConfig, Names]:
        return super().for_prediction(config.replace(table_nodes=None), names)  # new files have other nodes

    def read_links(self, config: RunConfig, names: Names, source: NewInput, links: Path | None) -> Answerable:
        """Score the pairs in `links`, or else the graph's own events. Pairs without times come next."""
        graphs, notes = self.new_graphs(config, _without_edge_scales(names), source)
        events = _in_order(config, graphs, notes)
        asked = asked_links(config, graphs, links)
        if asked.times is None:
            last = np.asarray(graphs.times)[events[-1]]
            asked = dataclasses.replace(asked, times=np.full(len(asked), last + names["time_unit"]))
        config = with_facts(config, table_nodes=len(graphs.node_graph))
        return AskedStream(
            config=self.resolve(config),
            splits={"new": np.arange(len(asked))},
            names=names,
            notes=notes,
            graphs=graphs,
            links=asked,
            timeline=Timeline.of(listed_links(graphs), events),
            events=events,
        )


def _in_order(config: RunConfig, graphs: Graphs, notes: list[str]) -> np.ndarray:
    """Return the numbers of the edges that are no loops, by time. A repeated pair is an event each time."""
    links = listed_links(graphs)
    if links.times is None:
        raise ValueError(
            f"model {config.model} needs the time of each edge. Name their column 'time', or set time_column"
        )
    events = np.flatnonzero(links.sources != links.targets)
    require_links(len(events), "the data")
    if loops := len(links) - len(events):
        notes.append(f"{loops:,} edges join a node to itself, and do not count as events.")
    return events[np.argsort(links.times[events], kind="stable")]


def _require_successive(splits: Splits, times: np.ndarray) -> None:
    require_links(len(splits.get("train", ())), "the train split")
    for (first, earlier), (second, later) in itertools.pairwise(splits.items()):
        if times[earlier[-1]] > times[later[0]]:
            raise ValueError(
                f"the {second} split starts at time {times[later[0]]:.15g}, before the {first} split ends at "
                f"{times[earlier[-1]]:.15g}. Events go in order, so split them by time, or remove the split"
            )


def _without_edge_scales(names: Names) -> Names:
    return {key: value for key, value in names.items() if key != "edge_scales"}
