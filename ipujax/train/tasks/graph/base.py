"""What all tasks on graphs share: reading the files, and finding the task from their labels."""

import abc
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from ipujax import data
from ipujax.data import Graphs
from ipujax.models import family_of
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import (
    Answerable,
    Fitted,
    Names,
    Outputs,
    Source,
    with_facts,
)
from ipujax.train.tasks.graph.names import (
    TableIds,
    apply_names,
    fit_names,
    refuse_unknown_nodes,
)
from ipujax.train.tasks.registry import task_of
from ipujax.train.tasks.task import NewInput, Task


@dataclasses.dataclass(kw_only=True, eq=False)
class GraphData(Answerable):
    """A data set whose items are the nodes, the links or the graphs of `graphs`."""

    graphs: Graphs  #: with regression targets standardised by `names["mean"]` and `names["scale"]`

    def id_of(self, item: int) -> str | int:
        """Return what the files call a node or a graph."""
        return self.graphs.ids[item] if self.graphs.ids else item

    def labels_of(self, items: np.ndarray) -> np.ndarray:
        return self.graphs.labels[items]

    def _results(self, outputs: Outputs) -> list[dict[str, Any]]:
        """Return what the model says of each item, from outputs that have one entry for each."""
        best = zip(outputs["label"].tolist(), outputs["probability"].tolist())
        return [{"label": self.names["classes"][label], "probability": chance} for label, chance in best]


class GraphTask(Task):
    """A task of a graph network. The items of its `Source` are a `Graphs`."""

    inputs = "graph"
    keys = ("directed", "label_column", "source_column", "target_column", "node_features")

    @abc.abstractmethod
    def generated(self) -> Graphs:
        """Return the built-in data."""

    def targets(self, batch: Any) -> tuple[Any, Any]:
        return batch.labels, batch.label_mask

    def reweighted(self, batch: Any, weights: Any) -> Any:
        return batch._replace(label_mask=weights)

    def reader_options(self, config: RunConfig, *, labelled: bool) -> dict[str, Any]:
        """Return the arguments of `read_graphs` that only some tasks take."""
        return {"split": config.split} if labelled else {}

    def read(self, config: RunConfig, names: Names) -> Source:
        if config.data is not None:
            graphs = self._read_files(config, Path(config.data), names, labelled=True)
        elif config.split is not None:
            raise ValueError("split chooses among the splits of a file, so it needs data")
        else:
            graphs = self.generated()
        config = with_facts(config, task=graphs.task)
        task: Any = task_of(config)
        graphs, notes = _usable(task.resolve(config), graphs)
        return task.source(config, graphs, notes)

    def source(self, config: RunConfig, graphs: Graphs, notes: list[str]) -> Source:
        """Return the items of graphs that are known to be for this task: those that have a label."""
        splits = graphs.splits or {"train": np.arange(len(graphs.labels))}
        splits = {name: items[graphs.labelled[items]] for name, items in splits.items()}
        if unlabelled := int((~graphs.labelled).sum()):
            notes.append(f"{unlabelled:,} of {len(graphs.labels):,} items have no label, and are not scored.")
        if partial := int((graphs.labelled & ~graphs.fully_labelled).sum()):
            notes.append(f"{partial:,} graphs lack some of their targets, and are scored on the others.")
        return Source(
            config=config,
            items=graphs,
            splits={name: items for name, items in splits.items() if len(items)},
            strata=None if self.answers_are_numbers else graphs.labels,
            notes=notes,
        )

    def fit(self, source: Source, items: np.ndarray) -> Fitted:
        return Fitted(fit_names(source.items))

    def new_graphs(self, config: RunConfig, names: Names, source: NewInput) -> tuple[Graphs, list[str]]:
        """Read unlabelled graphs with a trained model's columns and scales, and return notes on them too."""
        if not isinstance(source, Path):
            raise ValueError(f"a {config.model} model takes a file or folder of graphs, not text")
        graphs, notes = _usable(config, self._read_files(config, source, names, labelled=False))
        if bool(config.positions) != (graphs.positions is not None):
            raise ValueError(
                f"{source}: the model was trained {'with' if config.positions else 'without'} positions"
            )
        graphs = apply_names(graphs.unlabelled(), names)
        if config.has_table:
            beyond = np.flatnonzero(graphs.nodes >= config.need("table_nodes"))
            refuse_unknown_nodes([graphs.node_ids[node] for node in beyond])
        return dataclasses.replace(
            graphs, labels=np.zeros_like(graphs.labels)
        ), notes  # so that all are packed

    def _read_files(self, config: RunConfig, path: Path, names: Names, *, labelled: bool) -> Graphs:
        task: Any = config.task
        return data.read_graphs(
            path,
            config.label_column,
            task=task,
            labelled=labelled,
            directed=config.directed,
            sparse=True,
            features=(*names.get("node_features", ()), *names.get("edge_features", ())),
            known_ids=TableIds(names) if "salt" in names else (),
            source_column=config.source_column,
            target_column=config.target_column,
            every_edge=names.get("every_edge", False),
            encoding=config.encoding,
            **self.reader_options(config, labelled=labelled),
        )


def reads_edges(config: RunConfig) -> bool:
    """Return whether the model uses the features of edges and the positions of nodes."""
    return "edge_features" not in family_of(config).unused_keys()


def _usable(config: RunConfig, graphs: Graphs) -> tuple[Graphs, list[str]]:
    """Drop what the resolved model cannot use, and return a note that says so."""
    if reads_edges(config) or (graphs.edges is None and graphs.positions is None):
        return graphs, []
    note = f"Model {config.model} does not use edge features or positions; schnet does."
    return dataclasses.replace(graphs, edges=None, positions=None, edge_features=()), [note]
