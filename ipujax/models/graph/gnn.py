"""GCN, GAT, GIN and GraphSAGE, for classifying nodes or whole graphs, and for predicting links.

Each maps a `GraphPack`, or a stack of them, to logits: `[..., nodes, outputs]` with `level="node"`, and
`[..., graphs, outputs]` with `level="graph"`. Messages go from sender to receiver, so an undirected graph
lists each edge both ways. The layers add a node's own features themselves; graphs need no self-loops.
A batch's `weights` are always used, and the features of its `edges` only with `use_edges`.

The same parameters map `Neighbourhoods`, with a hop for each layer, to `[rows, outputs]` for their roots.
With `level="link"` each root gets `outputs` features, and the logits `[rows, roots - 1]` are the products of
a row's first root with each of the others, plus a learned offset.
"""

import dataclasses
from typing import TYPE_CHECKING, Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ipujax.data.graphs.dataset import GraphPack
from ipujax.data.graphs.neighbourhoods import Neighbourhoods
from ipujax.models.graph.layers import GATLayer, GCNLayer, GINLayer, Graph, SAGELayer
from ipujax.models.graph.messages import Topology, Trees, rows
from ipujax.models.registry import Family, family_named, register

if TYPE_CHECKING:
    from ipujax.train import RunConfig

_MODEL_FOR_TASK = {"node": "gcn", "link": "gcn", "graph": "gin", "multilabel": "gin", "regression": "schnet"}
_SUITED_MODELS = _MODEL_FOR_TASK | {"triples": "complex"}  # what `gnn` stands for
_WIDE = 64  # a layer for links or regression, which need more features than classes do


class _Network(nn.Module):
    """The four networks share their options, and the way from batches to rows and back."""

    outputs: int
    level: Literal["node", "graph", "link"] = "node"
    hidden: int = 16
    layers: int = 2
    dropout: float = 0.5
    dtype: DTypeLike = "float32"
    param_dtype: DTypeLike = "float32"
    _: dataclasses.KW_ONLY
    table: tuple[int, int] | None = None  #: the shape of learned features, whose rows `Neighbourhoods` name
    directed: bool = False  #: whether a link may score otherwise than its reverse
    use_edges: bool = False  #: whether messages carry the features of their edges

    def __post_init__(self) -> None:
        if self.level not in ("node", "graph", "link"):
            raise ValueError(f"level must be 'node', 'graph' or 'link', not {self.level!r}")
        if min(self.outputs, self.hidden, self.layers) < 1:
            sizes = f"{self.outputs}, {self.hidden} and {self.layers}"
            raise ValueError(f"outputs, hidden and layers must be positive, not {sizes}")
        super().__post_init__()

    @nn.compact
    def __call__(self, pack: GraphPack | Neighbourhoods, train: bool = False) -> jax.Array:
        if isinstance(pack, Neighbourhoods):
            return self.sampled_logits(pack, train)
        if self.level == "link" or self.table:
            raise ValueError("links and a learned table need Neighbourhoods, not a GraphPack")
        logits = self.logits(rows(pack.nodes, self.dtype), self.as_used(Topology.of(pack)), train)
        return logits.reshape(*pack.node_mask.shape[:-1], -1, self.outputs)

    @nn.nowrap
    def as_used(self, graph: Graph) -> Graph:
        """Return the graph with the features of its edges only if the network uses them."""
        if self.use_edges and graph.edges is None:
            raise ValueError("use_edges needs features of edges, and these graphs have none")
        return graph if self.use_edges else graph._replace(edges=None)

    @nn.nowrap
    def sampled_logits(self, trees: Neighbourhoods, train: bool) -> jax.Array:
        """Return the logits of each row's root, or of its links."""
        if self.level == "graph":
            raise ValueError("level 'graph' needs whole graphs in a GraphPack, not Neighbourhoods")
        if len(trees.nodes) != self.layers + 1:
            raise ValueError(f"{self.layers} layers need as many hops, not {len(trees.nodes) - 1}")
        if self.table:
            init = nn.initializers.normal(self.table[1] ** -0.5)
            table = self.param("table", init, self.table, self.param_dtype)
            x = jnp.asarray(table)[jnp.concatenate([hop.ravel() for hop in trees.nodes])].astype(self.dtype)
        else:
            x = jnp.concatenate([rows(hop, self.dtype) for hop in trees.nodes])
        x = self.logits(x, self.as_used(Trees.of(trees)), train)
        if self.level == "node":
            return x
        x = x.reshape(*trees.degrees[0].shape, self.outputs)
        first = x[:, :1]
        if self.directed:
            first = nn.Dense(self.outputs, dtype=self.dtype, param_dtype=self.param_dtype, name="source")(
                first
            )
        # Unrelated nodes have a product near 0, and their odds of a link are below even.
        offset = self.param("offset", nn.initializers.constant(-1), (1,), self.param_dtype)
        return (first.astype(jnp.float32) * x[:, 1:]).sum(-1) + offset[None]

    @nn.nowrap
    def logits(self, x: jax.Array, graph: Graph, train: bool) -> jax.Array:
        """Apply the layers to the features `x` of all nodes."""
        raise NotImplementedError

    @nn.nowrap
    def is_output(self, layer: int) -> bool:
        """Return whether a layer gives the logits, as the last one does unless graphs are classified."""
        return self.level != "graph" and layer == self.layers - 1

    @nn.nowrap
    def drop(self, x: jax.Array, train: bool) -> jax.Array:
        return nn.Dropout(self.dropout, deterministic=not train)(x)

    @nn.nowrap
    def read_out(self, x: jax.Array, graph: Graph, train: bool) -> jax.Array:
        """Return the last layer's values, or for graphs apply a head to the mean of their nodes."""
        if self.level == "graph" and isinstance(graph, Topology):
            return self.head(graph.mean_nodes(x), train)
        return x

    @nn.nowrap
    def head(self, x: jax.Array, train: bool) -> jax.Array:
        dense = nn.Dense(self.outputs, dtype=self.dtype, param_dtype=self.param_dtype, name="head")
        return dense(self.drop(x, train))


class GCN(_Network):
    """Graph convolutional network (Kipf and Welling, 2017). A graph is read out by the mean of its nodes."""

    @nn.nowrap
    def logits(self, x: jax.Array, graph: Graph, train: bool) -> jax.Array:
        scale = jax.lax.rsqrt(1 + graph.degrees).astype(self.dtype)
        for i in range(self.layers):
            features = self.outputs if self.is_output(i) else self.hidden
            layer = GCNLayer(features, self.dtype, self.param_dtype, name=f"layer_{i}")
            x = layer(self.drop(x, train) if self.level != "graph" else x, graph, scale)
            x = x if self.is_output(i) else nn.relu(x)
            scale = graph.own(scale)
            graph = graph.next_layer()
        return self.read_out(x, graph, train)


class GraphSAGE(_Network):
    """GraphSAGE (Hamilton, Ying and Leskovec, 2017) with the mean aggregator. A node's own features and its
    neighbours' have separate weights. Outputs are not normalised."""

    hidden: int = 64

    @nn.nowrap
    def logits(self, x: jax.Array, graph: Graph, train: bool) -> jax.Array:
        for i in range(self.layers):
            features = self.outputs if self.is_output(i) else self.hidden
            x = SAGELayer(features, self.dtype, self.param_dtype, name=f"layer_{i}")(x, graph)
            x = x if self.is_output(i) else self.drop(nn.relu(x), train and self.level != "graph")
            graph = graph.next_layer()
        return self.read_out(x, graph, train)


class GAT(_Network):
    """Graph attention network (Veličković et al., 2018), with `heads` heads of `hidden` features each."""

    hidden: int = 8
    dropout: float = 0.6
    heads: int = 8

    @nn.nowrap
    def logits(self, x: jax.Array, graph: Graph, train: bool) -> jax.Array:
        # Dropping a node's few one-hot features would change what molecule it is in.
        drop_inside = train and self.level != "graph"
        for i in range(self.layers):
            features, heads = (self.outputs, 1) if self.is_output(i) else (self.hidden, self.heads)
            layer = GATLayer(features, self.dtype, self.param_dtype, heads, self.dropout, name=f"layer_{i}")
            x = layer(self.drop(x, drop_inside), graph, drop_inside)
            x = x if self.is_output(i) else nn.elu(x)
            graph = graph.next_layer()
        return self.read_out(x, graph, train)


class GIN(_Network):
    """Graph isomorphism network (Xu et al., 2019). The head sees every layer, summed over a graph's nodes."""

    hidden: int = 32
    layers: int = 4
    dropout: float = 0.0

    @nn.nowrap
    def logits(self, x: jax.Array, graph: Graph, train: bool) -> jax.Array:
        states = []
        for i in range(self.layers):
            x = GINLayer(self.hidden, self.dtype, self.param_dtype, name=f"layer_{i}")(x, graph)
            states.append(graph.roots(x))
            graph = graph.next_layer()
        x = jnp.concatenate(states, axis=-1)
        if self.level == "graph" and isinstance(graph, Topology):
            x = graph.sum_nodes(x)
        return self.head(x, train)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _GraphFamily(Family):
    inputs: str = "graph"
    tasks: tuple[str, ...] = tuple(_MODEL_FOR_TASK)
    keys: tuple[str, ...] = ("edge_features", "edge_weights")
    network: type[nn.Module]

    def resolve(self, config: "RunConfig") -> "RunConfig":
        if config.task == "link":
            config = config.with_defaults(hidden=_WIDE, dropout=0.0)
        if config.task == "regression":  # The task's own defaults are SchNet's.
            epochs = None if config.steps else 100
            config = config.with_defaults(hidden=_WIDE, learning_rate=0.01, epochs=epochs)
        return super().resolve(config)

    def tables(self, config: "RunConfig") -> tuple[str, ...]:
        return ("table",) if config.has_table else ()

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
            use_edges=bool(config.edge_features),
        )


class _GATFamily(_GraphFamily):
    def resolve(self, config: "RunConfig") -> "RunConfig":
        if config.task == "node" and config.fanout is None:  # Veličković et al.'s rate, which needs longer
            config = config.with_defaults(learning_rate=0.005, epochs=None if config.steps else 300)
        # Its heads together are already as wide as a link or a regression needs.
        return super().resolve(config.with_defaults(hidden=self.presets[config.model]["hidden"]))

    def options(self, config: "RunConfig") -> dict[str, Any]:
        options = super().options(config) | {"heads": config.need("heads")}
        if config.task == "link":
            options["outputs"] *= options["heads"]
        return options


class _SuitedToTask(Family):
    """`gnn` stands for the network that suits the task."""

    def resolve(self, config: "RunConfig") -> "RunConfig":
        model = _SUITED_MODELS[config.need("task")]
        if model == "schnet" and config.positions is False:
            model = "gin"
        return family_named(model).resolve(config.replace(model=model))

    def build(self, config: "RunConfig") -> nn.Module:
        config = self.resolve(config)
        return family_named(config.model).build(config)


register(
    _SuitedToTask(
        name="graph network",
        inputs="graph",
        tasks=tuple(_SUITED_MODELS),
        presets={"gnn": {}},
        keys=("layers", "hidden", "dropout", "edge_features", "edge_weights", "positions"),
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
