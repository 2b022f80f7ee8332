"""From a configuration to the data set of a graph task, for training or for prediction."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ipujax import data
from ipujax.data import Graphs
from ipujax.data.files import MAX_ARRAY_BYTES
from ipujax.data.graphs.dataset import shares
from ipujax.data.graphs.formats.pairs import read_links
from ipujax.data.graphs.request import listed
from ipujax.reading import decoding
from ipujax.train.config import RunConfig
from ipujax.train.defaults import default_task, resolve, resolve_sampled, row_bytes
from ipujax.train.tasks.datasets import Answerable, Dataset, with_facts
from ipujax.train.tasks.graph import links as link_data
from ipujax.train.tasks.graph import node_tables
from ipujax.train.tasks.graph.sampled import sampled_nodes
from ipujax.train.tasks.graph.sets import PackedGraphs

_GRAPHS_PER_PACK = 8


def read(config: RunConfig) -> Dataset:
    """The configured data, or generated graphs."""
    if config.task is not None:
        default_task(config)
    if config.data is not None:
        task: Any = config.task
        graphs = data.read_graphs(
            config.data,
            config.label_column,
            task=task,
            directed=config.directed,
            split=None if task == "link" else config.split,
            sparse=True,
            encoding=config.encoding,
            time_column=config.time_column if task == "link" else None,
        )
    elif config.split is not None:
        raise ValueError("split chooses among the splits of a file, so it needs data")
    elif default_task(config) == "graph":
        raise ValueError("task graph needs data: the built-in graphs are for the other tasks")
    else:
        graphs = data.community_graph() if default_task(config) != "regression" else data.toy_molecules()
    model = resolve(config.with_defaults(task=graphs.task)).model
    graphs, notes = _usable_by(model, graphs)
    if config.task == "link":
        return _read_links(config, graphs, notes)

    splits = graphs.splits or {"train": np.arange(len(graphs.labels))}
    splits = {name: items[graphs.partly_labelled[items]] for name, items in splits.items()}
    if unlabelled := int((~graphs.partly_labelled).sum()):
        notes.append(f"{unlabelled:,} of {len(graphs.labels):,} items have no label, and are not scored.")
    names: dict[str, Any] = {
        key: getattr(graphs, key) for key in ("classes", "node_features", "edge_features")
    }
    if graphs.task == "regression":
        mean, scale = _spread(graphs, splits["train"])
        if partial := int((graphs.partly_labelled & ~graphs.labelled).sum()):
            notes.append(f"{partial:,} graphs lack some of their targets, and are scored on the others.")
        graphs = dataclasses.replace(graphs, labels=((graphs.labels - mean) / scale).astype(np.float32))
        names |= {"mean": mean.tolist(), "scale": scale.tolist()}
    elif graphs.task == "node":
        plain, graphs = graphs, graphs.normalized()
        names["normalized"] = graphs is not plain

    splits = {name: items for name, items in splits.items() if len(items)}
    strata = None if graphs.task == "regression" else graphs.labels
    config = with_facts(config, task=graphs.task, outputs=len(graphs.classes))
    if config.is_sampled:
        config, graphs = _for_sampling(config, graphs, names, len(splits["train"]))
        return sampled_nodes(graphs, config=config, splits=splits, names=names, notes=notes, strata=strata)
    config = with_facts(config, node_features=graphs.nodes.shape[1])
    if model == "schnet":
        edge_features = 0 if graphs.edges is None else graphs.edges.shape[1]
        config = with_facts(config, edge_features=edge_features, positions=graphs.positions is not None)
    config = resolve(_with_room(config, graphs))
    return PackedGraphs(config=config, splits=splits, names=names, notes=notes, strata=strata, graphs=graphs)


def _read_links(config: RunConfig, graphs: Graphs, notes: list[str]) -> Dataset:
    links, splits = link_data.split_links(config, graphs, notes)
    names = {"node_features": graphs.node_features, "edge_features": ()}
    config, graphs = _for_sampling(config, graphs, names, len(splits["train"]))
    return link_data.training_links(graphs, links, config=config, splits=splits, names=names, notes=notes)


def _for_sampling(
    config: RunConfig, graphs: Graphs, names: dict[str, Any], items: int
) -> tuple[RunConfig, Graphs]:
    """The resolved configuration for so many training items, and the graphs with what a sample holds."""
    if not node_tables.needs_table(graphs):
        config = with_facts(config, node_features=graphs.nodes.shape[1])
    elif config.node_features not in (None, 1):
        raise ValueError(f"node_features is {config.node_features}, but the data has none; set table_width")
    else:
        config = with_facts(config.replace(node_features=None), table_nodes=len(graphs.node_graph))
        graphs = node_tables.with_own_rows(graphs)
        names["node_ids"] = graphs.ids
    return _within_host(resolve_sampled(config, items)), graphs


def _within_host(config: RunConfig) -> RunConfig:
    if (batch_bytes := config.need("batch_size") * row_bytes(config)) > MAX_ARRAY_BYTES:
        raise ValueError(
            f"the features of a sampled batch would take {batch_bytes:,} bytes, and the limit is "
            f"{MAX_ARRAY_BYTES:,}. Lower batch_size or fanout"
        )
    return config


def _spread(graphs: Graphs, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the scale of each target, over the items that have it."""
    targets = graphs.labels[items].astype(np.float64)
    if absent := [name for name, gaps in zip(graphs.classes, np.isnan(targets).T) if gaps.all()]:
        raise ValueError(f"no training graph has a value for the target {listed(absent)}; remove it")
    deviation = np.nanstd(targets, 0)
    return np.nanmean(targets, 0), np.where(deviation > 0, deviation, 1)


def read_new(
    config: RunConfig, names: dict[str, Any], source: Path | Sequence[Any], links: Path | None = None
) -> Answerable:
    """Unlabelled graphs for a trained model, sampled or in packs sized for them.

    `links` is a table of the pairs to score, in place of the graph's own edges.
    """
    if not isinstance(source, Path):
        raise ValueError(f"a {config.model} model takes a file or folder of graphs, not text")
    graphs = data.read_graphs(
        source,
        config.label_column,
        task=config.need("task"),
        labelled=False,
        directed=config.directed,
        sparse=True,
        encoding=config.encoding,
        features={name.split("=")[0] for name in names["node_features"]},
        time_column=config.time_column if config.task == "link" else None,
    )
    graphs, notes = _usable_by(config.model, graphs)
    if bool(config.positions) != (graphs.positions is not None):
        raise ValueError(
            f"{source}: the model was trained {'with' if config.positions else 'without'} positions"
        )
    graphs = graphs.with_features(names["node_features"], names["edge_features"])
    if names.get("normalized"):  # as in training, whatever these features look like
        graphs = dataclasses.replace(graphs, nodes=shares(graphs.nodes))
    if config.has_table:
        graphs = node_tables.with_trained_rows(graphs, config, names)
    if config.task == "link":
        with decoding(config.encoding):
            asked = read_links(links, graphs, config.time_column) if links else None
        return link_data.new_links(graphs, asked, config=_within_host(config), names=names, notes=notes)
    count = len(graphs.labels)
    blank = (
        np.zeros((count, config.need("outputs")), np.float32)
        if graphs.task == "regression"
        else np.zeros(count, np.int32)
    )
    graphs = dataclasses.replace(graphs, labels=blank)
    splits = {"new": np.arange(count)}
    if config.is_sampled:
        return sampled_nodes(graphs, config=_within_host(config), splits=splits, names=names, notes=notes)
    config = _with_room(config.replace(pack_nodes=None, pack_edges=None), graphs)
    return PackedGraphs(config=config, splits=splits, names=names, notes=notes, graphs=graphs)


def _usable_by(model: str, graphs: Graphs) -> tuple[Graphs, list[str]]:
    if model == "schnet" or (graphs.edges is None and graphs.positions is None):
        return graphs, []
    note = f"Model {model} does not use edge features or positions; schnet does."
    return dataclasses.replace(graphs, edges=None, positions=None, edge_features=()), [note]


def _with_room(config: RunConfig, graphs: Graphs) -> RunConfig:
    size = data.pack_size(graphs, config.pack_graphs or _GRAPHS_PER_PACK)
    config = config.with_defaults(pack_nodes=size.nodes, pack_edges=size.edges, pack_graphs=size.graphs)
    for key, counts in {"pack_nodes": graphs.node_counts, "pack_edges": graphs.edge_counts}.items():
        if counts.max() > config.need(key):
            raise ValueError(f"{key} is {config.need(key)}, but graph {counts.argmax()} needs {counts.max()}")
    return config
