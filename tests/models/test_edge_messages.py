"""The features and the weights of edges, against repeated edges, formulas, and whole graphs."""

import dataclasses

import jax
import numpy as np
import pytest

from ipujax import data, models

NODES = 8
RNG = np.random.default_rng(0)
SENDERS, RECEIVERS = np.divmod(RNG.choice(NODES * (NODES - 1), 20, replace=False).astype(np.int32), NODES - 1)
COUNTS = RNG.integers(4, size=20)
GRAPH = data.Graphs(
    task="node",
    nodes=RNG.normal(size=(NODES, 3)).astype(np.float32),
    senders=SENDERS,
    receivers=RECEIVERS,  # the last node receives nothing
    edges=RNG.normal(size=(20, 2)).astype(np.float32),
    weights=COUNTS.astype(np.float32),
    node_graph=np.zeros(NODES, np.int32),
    labels=np.zeros(NODES, np.int32),
    classes=("a", "b"),
)
SIZE = data.PackSize(NODES, 64, 1)
PACK = data.pack_graphs(GRAPH, SIZE)
NETWORKS = [models.GCN, models.GAT, models.GIN, models.GraphSAGE]


def with_edges(chosen, **changes):
    fields = {name: getattr(GRAPH, name)[chosen] for name in ("senders", "receivers", "edges", "weights")}
    return dataclasses.replace(GRAPH, **fields | changes)


def trees(graph, **hidden):
    adjacency = data.Adjacency.of(graph.senders, graph.receivers, NODES, None, graph.edges, graph.weights)
    return adjacency.sample(
        graph.nodes, np.arange(NODES)[:, None], (NODES, NODES), np.arange(NODES), **hidden
    )


def random_params(model):
    shapes, rng = jax.eval_shape(model.init, jax.random.key(0), PACK), np.random.default_rng(1)
    return jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(np.float32), shapes)


@pytest.mark.parametrize("network", NETWORKS)
def test_a_weight_counts_as_so_many_edges_in_packs_and_in_trees(network):
    model = network(2, layers=2, hidden=3, use_edges=True)
    repeated = data.pack_graphs(with_edges(np.repeat(range(20), COUNTS), weights=None), SIZE)
    apply = jax.jit(lambda params, *batches: [model.apply(params, batch) for batch in batches])
    wanted, whole, sampled = apply(random_params(model), repeated, PACK, trees(GRAPH))
    np.testing.assert_allclose(whole, wanted, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(sampled, wanted[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("network", NETWORKS)
def test_a_layer_follows_its_formula(network):
    model = network(2, layers=1, hidden=3, use_edges=True)
    variables = random_params(model)
    p = variables["params"]["layer_0"]
    x, along = GRAPH.nodes @ p["kernel"], GRAPH.edges @ p["edge_kernel"]
    messages, incoming = x[SENDERS] + along, np.eye(NODES)[RECEIVERS].T * COUNTS
    degrees = incoming.sum(1, keepdims=True)
    if network is models.GCN:
        scale = (1 + degrees) ** -0.5
        wanted = scale * (scale * x + incoming @ (scale[SENDERS] * messages)) + p["bias"]
    elif network is models.GraphSAGE:
        wanted = GRAPH.nodes @ p["own_kernel"] + incoming @ messages / np.maximum(degrees, 1) + p["bias"]
    elif network is models.GAT:
        sending, receiving = p["attention"].transpose(0, 2, 1)
        scores = x @ (sending + receiving), messages @ sending + x[RECEIVERS] @ receiving
        own, edge = (np.exp(np.maximum(score, 0.2 * score)) for score in scores)
        wanted = (own * x + incoming @ (edge * messages)) / (own + incoming @ edge) + p["bias"]
    else:
        wanted = x + incoming @ np.maximum(messages, 0) + p["bias"]
        for dense in (p["output"], variables["params"]["head"]):
            wanted = np.maximum(wanted, 0) @ dense["kernel"] + dense["bias"]
    np.testing.assert_allclose(jax.jit(model.apply)(variables, PACK)[0], wanted, rtol=1e-4, atol=1e-4)


def test_a_hidden_link_leaves_no_trace_of_its_weight():
    edge = np.flatnonzero((SENDERS != RECEIVERS) & (COUNTS > 0))[0]
    pair = [SENDERS[edge], RECEIVERS[edge]]
    others = ~(np.isin(SENDERS, pair) & np.isin(RECEIVERS, pair) & (SENDERS != RECEIVERS))
    hidden, absent = trees(GRAPH, without=np.tile(pair, (NODES, 1))), trees(with_edges(others))
    jax.tree.map(np.testing.assert_allclose, hidden, absent)
