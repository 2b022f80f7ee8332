"""A network on sampled trees against the same network on the whole graph."""

import jax
import numpy as np
import pytest

from ipujax import data, models

NODES = 12
RNG = np.random.default_rng(0)
SENDERS, RECEIVERS = RNG.integers(NODES - 1, size=(2, 30), dtype=np.int32)  # one-way, and one node is alone
GRAPH = data.Graphs(
    task="node",
    nodes=RNG.normal(size=(NODES, 3)).astype(np.float32),
    senders=SENDERS,
    receivers=RECEIVERS,
    node_graph=np.zeros(NODES, np.int32),
    labels=np.zeros(NODES, np.int32),
    classes=("a", "b"),
)
PACK = data.pack_graphs(GRAPH)
ADJACENCY = data.Adjacency.of(SENDERS, RECEIVERS, NODES)
MOST = int(np.bincount(RECEIVERS).max())


def trees(roots, fanout, features=GRAPH.nodes):
    return ADJACENCY.sample(features, roots, fanout, np.arange(len(roots)))


def random_params(model, batch):
    shapes = jax.eval_shape(model.init, jax.random.key(0), batch)
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), shapes)


@pytest.mark.parametrize("network", [models.GCN, models.GAT, models.GIN, models.GraphSAGE])
def test_a_fanout_that_covers_every_degree_gives_the_whole_graph(network):
    model = network(2, layers=2, hidden=3)
    params = random_params(model, PACK)
    both = jax.jit(lambda *batches: [model.apply(params, batch) for batch in batches])
    whole, sampled = both(PACK, trees(np.arange(NODES)[:, None], (MOST, MOST + 1)))
    np.testing.assert_allclose(sampled, whole[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("network", [models.GCN, models.GraphSAGE])
def test_a_sampled_layer_is_unbiased(network):
    model = network(2, layers=1)
    params = random_params(model, PACK)
    both = jax.jit(lambda *batches: [model.apply(params, batch) for batch in batches])
    whole, sampled = both(PACK, trees(np.tile(np.arange(NODES), 4000)[:, None], (2,)))
    np.testing.assert_allclose(np.reshape(sampled, (-1, NODES, 2)).mean(0), whole[0], atol=0.08)


def test_graphsage_and_its_links_follow_their_formulas():
    model = models.GraphSAGE(2, "link", layers=1, table=(NODES, 3), directed=True)
    roots = np.array([[0, 1, 11], [4, 0, 7]])
    batch = trees(roots, (MOST,), np.arange(NODES))
    variables = random_params(model, batch)
    p = variables["params"]
    counts = np.zeros((NODES, NODES))
    np.add.at(counts, (RECEIVERS, SENDERS), 1)
    means = counts / np.maximum(counts.sum(1, keepdims=True), 1) @ p["table"]
    z = p["table"] @ p["layer_0"]["own_kernel"] + means @ p["layer_0"]["kernel"] + p["layer_0"]["bias"]
    sources = z[roots[:, 0]] @ p["source"]["kernel"] + p["source"]["bias"]
    wanted = np.einsum("rf,rtf->rt", sources, z[roots[:, 1:]]) + p["offset"]
    np.testing.assert_allclose(jax.jit(model.apply)(variables, batch), wanted, rtol=1e-4, atol=1e-4)


def test_a_batch_of_the_wrong_kind_is_refused():
    one_hop = trees(np.zeros((1, 1), int), (2,))
    for model, batch, message in (
        (models.GCN(2), one_hop, "2 layers need as many hops, not 1"),
        (models.GCN(2, "graph", layers=1), one_hop, "needs whole graphs"),
        (models.GCN(2, "link"), PACK, "need Neighbourhoods"),
    ):
        with pytest.raises(ValueError, match=message):
            model.init(jax.random.key(0), batch)
