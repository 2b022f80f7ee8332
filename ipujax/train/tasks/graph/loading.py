"""From a configuration to the data set of a graph task, for training or for prediction."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ipujax import data
from ipujax.data import Graphs
from ipujax.data.files import MAX_ARRAY_BYTES
from ipujax.data.graphs.formats.pairs import read_links
from ipujax.reading import decoding
from ipujax.train.config import RunConfig
from ipujax.train.defaults import default_task, resolve, resolve_sampled, row_bytes
from ipujax.train.tasks.datasets import Answerable, Dataset, with_facts
from ipujax.train.tasks.graph import links as link_data
from ipujax.train.tasks.graph.names import (
    Names,
    TableIds,
    apply_names,
    concealed,
    fit_names,
    needs_table,
    refuse_unknown_nodes,
)
from ipujax.train.tasks.graph.sampled import sampled_nodes
from ipujax.train.tasks.graph.sets import PackedGraphs

_GRAPHS_PER_PACK = 8


def read(config: RunConfig, names: Names | None = None) -> Dataset:
    """Read the configured data, or generate graphs. A resumed run gives the `names` that it stored."""
    graphs = _training_graphs(config, names)
    model = resolve(config.with_defaults(task=graphs.task)).model
    graphs, notes = _usable_by(model, graphs)
    if config.task == "link":
        return _link_dataset(config, graphs, names, notes)

    splits = graphs.splits or {"train": np.arange(len(graphs.labels))}
    splits = {name: items[graphs.labelled[items]] for name, items in splits.items()}
    splits = {name: items for name, items in splits.items() if len(items)}
    notes += _missing_label_notes(graphs)
    config = with_facts(config, task=graphs.task)
    names = concealed(names) if names else fit_names(config, graphs, splits["train"])
    graphs = apply_names(graphs, names)

    strata = None if graphs.task == "regression" else graphs.labels
    config = with_facts(config, outputs=len(graphs.classes))
    if config.is_sampled:
        config = _for_sampling(config, graphs, names, len(splits["train"]))
        return sampled_nodes(graphs, config=config, splits=splits, names=names, notes=notes, strata=strata)
    config = with_facts(config, node_features=graphs.nodes.shape[1])
    if model == "schnet":
        edge_features = 0 if graphs.edges is None else graphs.edges.shape[1]
        config = with_facts(config, edge_features=edge_features, positions=graphs.positions is not None)
    config = resolve(_with_pack_size(config, graphs))
    return PackedGraphs(config=config, splits=splits, names=names, notes=notes, strata=strata, graphs=graphs)


def read_new(
    config: RunConfig, names: Names, source: Path | Sequence[Any], links: Path | None = None
) -> Answerable:
    """Read unlabelled graphs for a trained model, to be sampled or put in packs sized for them.

    `links` is a table of the pairs to score, in place of the graph's own edges.
    """
    if not isinstance(source, Path):
        raise ValueError(f"a {config.model} model takes a file or folder of graphs, not text")
    names = concealed(names)
    graphs, notes = _usable_by(config.model, _read_files(config, source, names, labelled=False))
    if bool(config.positions) != (graphs.positions is not None):
        raise ValueError(
            f"{source}: the model was trained {'with' if config.positions else 'without'} positions"
        )
    graphs = apply_names(graphs.unlabelled(), names)
    if config.has_table:
        beyond = np.flatnonzero(graphs.nodes >= config.need("table_nodes"))
        refuse_unknown_nodes([graphs.node_ids[node] for node in beyond])
    if config.task == "link":
        with decoding(config.encoding):
            asked = read_links(links, graphs, config.time_column) if links else None
        return link_data.new_links(graphs, asked, config=_within_host(config), names=names, notes=notes)
    graphs = dataclasses.replace(graphs, labels=np.zeros_like(graphs.labels))  # so that each item is packed
    splits = {"new": np.arange(len(graphs.labels))}
    if config.is_sampled:
        return sampled_nodes(graphs, config=_within_host(config), splits=splits, names=names, notes=notes)
    config = _with_pack_size(config.replace(pack_nodes=None, pack_edges=None), graphs)
    return PackedGraphs(config=config, splits=splits, names=names, notes=notes, graphs=graphs)


def _training_graphs(config: RunConfig, names: Names | None) -> Graphs:
    if config.task is not None:
        default_task(config)  # refuses a task that the model cannot do
    if config.data is not None:
        return _read_files(config, Path(config.data), names, labelled=True)
    if config.split is not None:
        raise ValueError("split chooses among the splits of a file, so it needs data")
    if default_task(config) == "graph":
        raise ValueError("task graph needs data: the built-in graphs are for the other tasks")
    if config.task == "link":
        return dataclasses.replace(data.community_graph().unlabelled(), task="link")
    return data.toy_molecules() if default_task(config) == "regression" else data.community_graph()


def _read_files(config: RunConfig, path: Path, names: Names | None, *, labelled: bool) -> Graphs:
    task: Any = config.task
    return data.read_graphs(
        path,
        config.label_column,
        task=task,
        labelled=labelled,
        directed=config.directed,
        split=config.split if labelled and task != "link" else None,
        sparse=True,
        features=(*names["node_features"], *names["edge_features"]) if names else (),
        known_ids=TableIds(names) if names else (),
        time_column=config.time_column if task == "link" else None,
        encoding=config.encoding,
    )


def _missing_label_notes(graphs: Graphs) -> list[str]:
    notes = []
    if unlabelled := int((~graphs.labelled).sum()):
        notes.append(f"{unlabelled:,} of {len(graphs.labels):,} items have no label, and are not scored.")
    if partial := int((graphs.labelled & ~graphs.fully_labelled).sum()):
        notes.append(f"{partial:,} graphs lack some of their targets, and are scored on the others.")
    return notes


def _link_dataset(config: RunConfig, graphs: Graphs, names: Names | None, notes: list[str]) -> Dataset:
    links, splits = link_data.split_links(config, graphs, notes)
    names = concealed(names) if names else fit_names(config, graphs, splits["train"])
    graphs = apply_names(graphs, names)
    config = _for_sampling(config, graphs, names, len(splits["train"]))
    return link_data.training_links(graphs, links, config=config, splits=splits, names=names, notes=notes)


def _for_sampling(config: RunConfig, graphs: Graphs, names: Names, items: int) -> RunConfig:
    """Resolve the configuration for sampling from these graphs, with so many training items."""
    if not needs_table(graphs):
        config = with_facts(config, node_features=graphs.nodes.shape[1])
    elif config.node_features not in (None, 1):
        raise ValueError(f"node_features is {config.node_features}, but the data has none; set table_width")
    else:
        rows = len(names["node_ids"]) or len(graphs.node_graph)
        config = with_facts(config.replace(node_features=None), table_nodes=rows)
    return _within_host(resolve_sampled(config, items))


def _within_host(config: RunConfig) -> RunConfig:
    if (batch_bytes := config.need("batch_size") * row_bytes(config)) > MAX_ARRAY_BYTES:
        raise ValueError(
            f"the features of a sampled batch would take {batch_bytes:,} bytes, and the limit is "
            f"{MAX_ARRAY_BYTES:,}. Lower batch_size or fanout"
        )
    return config


def _usable_by(model: str, graphs: Graphs) -> tuple[Graphs, list[str]]:
    """Drop what the model cannot use, and return a note that says so."""
    if model == "schnet" or (graphs.edges is None and graphs.positions is None):
        return graphs, []
    note = f"Model {model} does not use edge features or positions; schnet does."
    return dataclasses.replace(graphs, edges=None, positions=None, edge_features=()), [note]


def _with_pack_size(config: RunConfig, graphs: Graphs) -> RunConfig:
    size = data.pack_size(graphs, config.pack_graphs or _GRAPHS_PER_PACK)
    config = config.with_defaults(pack_nodes=size.nodes, pack_edges=size.edges, pack_graphs=size.graphs)
    for key, counts in {"pack_nodes": graphs.node_counts, "pack_edges": graphs.edge_counts}.items():
        if counts.max() > config.need(key):
            raise ValueError(f"{key} is {config.need(key)}, but graph {counts.argmax()} needs {counts.max()}")
    return config
