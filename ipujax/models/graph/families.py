"""The graph networks as families of models. The sizes are those of the papers that their modules cite."""

import dataclasses
from typing import TYPE_CHECKING, Any

import flax.linen as nn

from ipujax.models.graph.gnn import GAT, GCN, GIN, GraphSAGE
from ipujax.models.graph.schnet import SchNet
from ipujax.models.registry import Family, family_named, register

if TYPE_CHECKING:
    from ipujax.train import RunConfig

_MODEL_FOR_TASK = {"node": "gcn", "link": "gcn", "graph": "gin", "regression": "schnet"}
_LINK_WIDTH = 64


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _GraphFamily(Family):
    inputs: str = "graph"
    tasks: tuple[str, ...] = tuple(_MODEL_FOR_TASK)
    network: type[nn.Module]

    def resolve(self, config: "RunConfig") -> "RunConfig":
        if config.task == "link":
            config = config.with_defaults(hidden=_LINK_WIDTH, dropout=0.0)
        return super().resolve(config)

    def build(self, config: "RunConfig") -> nn.Module:
        return self.network(**self.options(config))

    def options(self, config: "RunConfig") -> dict[str, Any]:
        """Return the arguments of the network. A link is scored from features as wide as a layer."""
        return dict(
            outputs=config.need("hidden" if config.task == "link" else "outputs"),
            level=config.task if config.task in ("node", "link") else "graph",
            layers=config.layers,
            hidden=config.hidden,
            dropout=config.dropout,
            dtype=self.dtype(config),
            table=(config.table_nodes, config.table_width) if config.has_table else None,
            directed=config.directed,
        )


class _GATFamily(_GraphFamily):
    def resolve(self, config: "RunConfig") -> "RunConfig":
        if config.task == "node" and config.fanout is None:  # Veličković et al.'s rate, which needs longer
            config = config.with_defaults(learning_rate=0.005, epochs=None if config.steps else 300)
        # Its heads together are already as wide as a link needs.
        return super().resolve(config.with_defaults(hidden=self.presets[config.model]["hidden"]))

    def options(self, config: "RunConfig") -> dict[str, Any]:
        options = super().options(config) | {"heads": config.need("heads")}
        if config.task == "link":
            options["outputs"] *= options["heads"]
        return options


class _SchNetFamily(Family):
    def build(self, config: "RunConfig") -> nn.Module:
        return SchNet(
            config.need("outputs"), config.need("hidden"), config.need("layers"), dtype=self.dtype(config)
        )


class _SuitedToTask(Family):
    """`gnn` stands for the network that suits the task."""

    def resolve(self, config: "RunConfig") -> "RunConfig":
        model = _MODEL_FOR_TASK[config.need("task")]
        return family_named(model).resolve(config.replace(model=model))

    def build(self, config: "RunConfig") -> nn.Module:
        config = self.resolve(config)
        return family_named(config.model).build(config)


register(
    _SuitedToTask(
        name="graph network",
        inputs="graph",
        tasks=tuple(_MODEL_FOR_TASK),
        presets={"gnn": {}},
        keys=("layers", "hidden", "dropout", "edge_features", "positions"),
    )
)
register(_GraphFamily(name="GCN", network=GCN, presets={"gcn": dict(layers=2, hidden=16, dropout=0.5)}))
register(_GATFamily(name="GAT", network=GAT, presets={"gat": dict(layers=2, hidden=8, heads=8, dropout=0.6)}))
register(_GraphFamily(name="GIN", network=GIN, presets={"gin": dict(layers=4, hidden=32, dropout=0.0)}))
register(
    _GraphFamily(
        name="GraphSAGE", network=GraphSAGE, presets={"sage": dict(layers=2, hidden=64, dropout=0.5)}
    )
)
register(
    _SchNetFamily(
        name="SchNet",
        inputs="graph",
        tasks=("regression", "graph"),
        presets={"schnet": dict(layers=4, hidden=100, edge_features=0, positions=True)},
    )
)
