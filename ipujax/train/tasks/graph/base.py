"""What all tasks on graphs share: reading the files, and finding the task from their labels."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from ipujax import data
from ipujax.data import Graphs
from ipujax.data.graphs.formats.smiles import has_smiles_features, smiles_graphs
from ipujax.data.graphs.options import ReadOptions
from ipujax.models import family_of
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Answerable, Fitted, LazyRows, Names, Source, with_facts
from ipujax.train.tasks.graph.names import (
    TableIds,
    apply_names,
    fit_names,
    fit_scales,
    needs_table,
    refuse_unknown_nodes,
)
from ipujax.train.tasks.registry import task_of
from ipujax.train.tasks.task import NewInput, Task


@dataclasses.dataclass(kw_only=True, eq=False)
class GraphData(Answerable):
    """A data set whose items are the nodes, the links or the graphs of `graphs`."""

    graphs: Graphs  #: as `apply_names` gives them: with the run's scales, and any rows of a learned table

    def id_of(self, item: int) -> str | int:
        """Return what the files call a node or a graph."""
        return self.graphs.ids[item] if self.graphs.ids else item

    def labels_of(self, items: np.ndarray) -> np.ndarray:
        return self.graphs.labels[items]

    def lazy_rows(self, items: np.ndarray, rng: np.random.Generator, make: Any, *sources: Any) -> LazyRows:
        """Return rows that `make(seed, items)` draws when they are wanted, from the nodes and `sources`."""
        nodes = self.graphs.nodes
        features = (nodes.data, nodes.indices, nodes.indptr) if sparse.issparse(nodes) else (nodes,)
        return LazyRows(items, functools.partial(make, rng.integers(2**63)), (*features, *sources))


class GraphTask(Task):
    """A task of a graph network. The items of its `Source` are a `Graphs`."""

    inputs = "graph"
    keys = ("directed", "label_column", "source_column", "target_column", "node_features")
    learns_table: ClassVar[bool] = False  #: nodes without features get a row of a learned table

    def generated(self) -> Graphs:
        """Return the built-in data."""
        raise ValueError(f"task {self.name} needs data: the built-in graphs are for the other tasks")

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
        config = with_facts(_as_trained(config, names), task=graphs.task)
        task: Any = task_of(config)
        # Which network `gnn` stands for may depend on whether there are positions.
        model = task.resolve(config.with_defaults(positions=graphs.positions is not None)).model
        config = config.replace(model=model)
        graphs, notes = _usable(config, graphs)
        return task.source(with_facts(config, **_edge_facts(config, graphs)), graphs, notes)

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
        graphs = source.items
        names = fit_names(graphs, has_table=self.learns_table and needs_table(graphs))
        return Fitted(names | self.scales(source, items))

    def scales(self, source: Source, items: np.ndarray) -> Names:
        """Return the scales of the edges that training sees, and of the columns that molecules were given."""
        graphs = source.items
        is_trained = np.isin(graphs.node_graph, graphs.node_graph[items] if graphs.task == "node" else items)
        nodes = None if graphs.molecules is None else graphs.nodes[is_trained]
        edges, weights = (
            x if x is None else x[is_trained[graphs.senders]] for x in (graphs.edges, graphs.weights)
        )
        return fit_scales(nodes, edges, weights)

    def for_prediction(self, config: RunConfig, names: Names) -> tuple[RunConfig, Names]:
        return _as_trained(config, names), names

    def new_graphs(self, config: RunConfig, names: Names, source: NewInput) -> tuple[Graphs, list[str]]:
        """Read unlabelled graphs with a trained model's columns and scales, and return notes on them too."""
        if isinstance(source, Path):
            graphs = self._read_files(config, source, names, labelled=False)
        elif has_smiles_features(names["node_features"]) and all(isinstance(text, str) for text in source):
            task: Any = config.task
            options = ReadOptions(task=task, labelled=False, feature_columns=config.feature_columns or ())
            graphs = smiles_graphs(source, options)
        else:
            raise ValueError(f"a {config.model} model takes a file or folder of graphs, not text")
        graphs, notes = _usable(config, graphs)
        for key, found in _edge_facts(config, graphs).items():
            if bool(trained := getattr(config, key)) != bool(found):
                what = key.replace("_", " ")
                raise ValueError(f"{source}: the model was trained {'with' if trained else 'without'} {what}")
        graphs = apply_names(graphs.unlabelled(), names)
        if config.has_table:
            beyond = np.flatnonzero(graphs.nodes >= config.need("table_nodes"))
            refuse_unknown_nodes([graphs.node_ids[node] for node in beyond])
        labels = np.zeros_like(graphs.labels)  # so that all are packed
        return dataclasses.replace(graphs, labels=labels), notes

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
            smiles_column=config.smiles_column,
            feature_columns=config.feature_columns or (),
            encoding=config.encoding,
            **self.reader_options(config, labelled=labelled),
        )


def _as_trained(config: RunConfig, names: Names) -> RunConfig:
    """Have a stored run use only the parts of the edges that it was trained with, whatever the files hold."""
    if "edge_features" not in names:
        return config
    used = {"edge_features": len(names["edge_features"]), "edge_weights": "weight_scale" in names}
    return config.replace(**{key: used[key] for key in used.keys() - family_of(config).unused_keys()})


def _usable(config: RunConfig, graphs: Graphs) -> tuple[Graphs, list[str]]:
    """Drop what the model cannot use or is told to leave, and return a note that says so."""
    unused = family_of(config).unused_keys()
    keys = {"edges": "edge_features", "weights": "edge_weights", "positions": "positions"}
    left = {field: key for field, key in keys.items() if key in unused or getattr(config, key) == 0}
    if "weights" not in left:
        graphs = graphs.weighted()
    what = " or ".join(
        key.replace("_", " ") for field, key in left.items() if getattr(graphs, field) is not None
    )
    if not what:
        return graphs, []
    edge_features = () if "edges" in left else graphs.edge_features
    graphs = dataclasses.replace(graphs, edge_features=edge_features, **dict.fromkeys(left))
    return graphs, [f"This {config.model} model does not use the data's {what}."]


def _edge_facts(config: RunConfig, graphs: Graphs) -> dict[str, Any]:
    """Return what the graphs say of the edges and positions, under those keys that the model reads."""
    facts = {
        "edge_features": len(graphs.edge_features),
        "edge_weights": graphs.weights is not None,
        "positions": graphs.positions is not None,
    }
    return {key: fact for key, fact in facts.items() if key not in family_of(config).unused_keys()}
