"""What all data sets of graphs share, and those whose graphs are packed whole."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from ipujax import data
from ipujax.data import Graphs, PackSize
from ipujax.models import family_of
from ipujax.train.tasks.datasets import Answerable


@dataclasses.dataclass(kw_only=True, eq=False)
class GraphData(Answerable):
    """A data set whose items are the nodes, the links or the graphs of `graphs`."""

    graphs: Graphs  #: with regression targets standardised by `names["mean"]` and `names["scale"]`

    def id_of(self, item: int) -> str | int:
        """Return what the files call a node or a graph."""
        return self.graphs.ids[item] if self.graphs.ids else item

    def export(self, folder: Path, module: Any, params: Any) -> None:
        family_of(self.config).export(folder, self.config, params)


@dataclasses.dataclass(kw_only=True, eq=False)
class PackedGraphs(GraphData):
    """A row is a pack of whole graphs, and each epoch packs afresh."""

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        c = self.config
        size = PackSize(c.need("pack_nodes"), c.need("pack_edges"), c.need("pack_graphs"))
        return data.pack_graphs(self.graphs, size, items)

    def metrics(self, items: np.ndarray, rows: Any, outputs: dict[str, np.ndarray]) -> dict[str, float]:
        metrics = super().metrics(items, rows, outputs)
        if self.config.task == "regression":
            errors = abs(outputs["values"] - rows.labels) * self.names["scale"]
            metrics["mae"] = float(errors[rows.target_mask].mean())
        return metrics

    def answers(self, items: np.ndarray, rows: Any, outputs: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        classes = self.names["classes"]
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
        return [{"id": self.id_of(item)} | by_item[item] for item in items.tolist()]
