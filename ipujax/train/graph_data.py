"""The data of the three graph tasks. A row is a pack of graphs, and each epoch packs afresh."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util
from safetensors.numpy import save_file

from ipujax import data
from ipujax.data import Graphs, PackSize
from ipujax.data.graph_request import listed
from ipujax.data.graphs import shares
from ipujax.train.config import RunConfig
from ipujax.train.datasets import Answerable, Dataset, with_facts
from ipujax.train.defaults import default_task, resolve

_GRAPHS_PER_PACK = 8


@dataclasses.dataclass(kw_only=True, eq=False)
class _Graphs(Answerable):
    graphs: Graphs  #: with regression targets standardised by `names["mean"]` and `names["scale"]`

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        c = self.config
        size = PackSize(c.need("pack_nodes"), c.need("pack_edges"), c.need("pack_graphs"))
        return data.pack_graphs(self.graphs, size, items, partly_labelled=True)

    def metrics(self, items: np.ndarray, rows: Any, outputs: dict[str, np.ndarray]) -> dict[str, float]:
        metrics = super().metrics(items, rows, outputs)
        if self.config.task == "regression":
            errors = abs(outputs["values"] - rows.labels) * self.names["scale"]
            metrics["mae"] = float(errors[rows.target_mask].mean())
        return metrics

    def answers(self, items: np.ndarray, rows: Any, outputs: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        classes, ids = self.names["classes"], self.graphs.ids
        packed = rows.graph_ids[rows.graph_ids >= 0]
        if self.config.task == "node":
            real, owners = rows.node_mask, np.concatenate([self.graphs.members[0][graph] for graph in packed])
        else:
            real, owners = rows.graph_ids >= 0, packed
        if self.config.task == "regression":
            values = outputs["values"][real] * self.names["scale"] + self.names["mean"]
            found = [{"values": dict(zip(classes, row))} for row in values.tolist()]
        else:
            best = zip(outputs["label"][real], outputs["probability"][real].tolist())
            found = [{"label": classes[label], "probability": probability} for label, probability in best]
        by_item = dict(zip(owners.tolist(), found))
        return [{"id": ids[item] if ids else item} | by_item[item] for item in items.tolist()]

    def export(self, folder: Path, module: Any, params: Any) -> None:
        leaves: dict[Any, Any] = traverse_util.flatten_dict(params, sep=".")
        save_file(leaves, folder / "model.safetensors")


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
            split=config.split,
            sparse=True,
        )
    elif config.split is not None:
        raise ValueError("split chooses among the splits of a file, so it needs data")
    elif default_task(config) == "graph":
        raise ValueError("task graph needs data: the built-in graphs are for the node and regression tasks")
    else:
        graphs = data.community_graph() if default_task(config) == "node" else data.toy_molecules()
    model = resolve(config.with_defaults(task=graphs.task)).model
    graphs, notes = _usable_by(model, graphs)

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

    facts = {"task": graphs.task, "outputs": len(graphs.classes), "node_features": graphs.nodes.shape[1]}
    if model == "schnet":
        edge_features = 0 if graphs.edges is None else graphs.edges.shape[1]
        facts |= {"edge_features": edge_features, "positions": graphs.positions is not None}
    return _Graphs(
        config=resolve(_with_room(with_facts(config, **facts), graphs)),
        splits={name: items for name, items in splits.items() if len(items)},
        names=names,
        notes=notes,
        strata=None if graphs.task == "regression" else graphs.labels,
        graphs=graphs,
    )


def _spread(graphs: Graphs, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the scale of each target, over the items that have it."""
    targets = graphs.labels[items].astype(np.float64)
    if absent := [name for name, gaps in zip(graphs.classes, np.isnan(targets).T) if gaps.all()]:
        raise ValueError(f"no training graph has a value for the target {listed(absent)}; remove it")
    deviation = np.nanstd(targets, 0)
    return np.nanmean(targets, 0), np.where(deviation > 0, deviation, 1)


def read_new(config: RunConfig, names: dict[str, Any], source: Path | Sequence[Any]) -> Answerable:
    """Unlabelled graphs for a trained model, in packs sized for them."""
    if not isinstance(source, Path):
        raise ValueError(f"a {config.model} model takes a file or folder of graphs, not text")
    graphs = data.read_graphs(
        source,
        config.label_column,
        task=config.need("task"),
        labelled=False,
        directed=config.directed,
        sparse=True,
        features={name.split("=")[0] for name in names["node_features"]},
    )
    graphs, notes = _usable_by(config.model, graphs)
    if bool(config.positions) != (graphs.positions is not None):
        raise ValueError(
            f"{source}: the model was trained {'with' if config.positions else 'without'} positions"
        )
    graphs = graphs.with_features(names["node_features"], names["edge_features"])
    if names.get("normalized"):  # as in training, whatever these features look like
        graphs = dataclasses.replace(graphs, nodes=shares(graphs.nodes))
    count = len(graphs.labels)
    blank = (
        np.zeros((count, config.need("outputs")), np.float32)
        if graphs.task == "regression"
        else np.zeros(count, np.int32)
    )
    graphs = dataclasses.replace(graphs, labels=blank)
    config = _with_room(config.replace(pack_nodes=None, pack_edges=None), graphs)
    return _Graphs(config=config, splits={"new": np.arange(count)}, names=names, notes=notes, graphs=graphs)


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
