"""The graph networks against their papers' formulas on dense adjacency matrices, one graph at a time."""

import dataclasses
import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

from ipujax import data, models

SHARED = Path(__file__).parents[3] / "shared" / "data"
SCRIPT = Path(__file__).parents[2] / "benchmarks" / "graph_training.py"
graph_training = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def sparse_molecules():
    """With most edges gone, so that degrees differ, edges are one-way and some nodes are alone."""
    graphs = data.toy_molecules(5)
    keep = np.random.default_rng(0).random(len(graphs.senders)) < 0.25
    return dataclasses.replace(
        graphs, **{k: getattr(graphs, k)[keep] for k in ("senders", "receivers", "edges")}
    )


GRAPHS = sparse_molecules()
PACKS = data.pack_graphs(GRAPHS, data.PackSize(24, 64, 3), multiple=4)


def relu(x):
    return np.maximum(x, 0)


def dense(p, x):
    return x @ p["kernel"] + p.get("bias", 0)


def gcn(p, x, adjacency, is_output):
    loops = adjacency + np.eye(len(x))
    scale = np.diag(loops.sum(1) ** -0.5)
    x = dense(p, scale @ loops @ scale @ x)
    return x if is_output else relu(x)


def gat(p, x, adjacency, is_output):
    heads = []
    for h, sending, receiving in zip(np.split(x @ p["kernel"], p["attention"].shape[1], 1), *p["attention"]):
        scores = (h @ receiving)[:, None] + h @ sending
        weights = np.exp(np.maximum(scores, 0.2 * scores)) * (adjacency + np.eye(len(x)))
        heads.append(weights / weights.sum(1, keepdims=True) @ h)
    x = np.hstack(heads) + p["bias"]
    return x if is_output else np.where(x > 0, x, np.expm1(x))


def classifier(model, p, x, adjacency, *_):
    states = []
    for i in range(model.layers):
        layer = p[f"layer_{i}"]
        if isinstance(model, models.GIN):
            x = relu(dense(layer["output"], relu(dense(layer, x + adjacency @ x))))
        else:
            is_output = model.level == "node" and i == model.layers - 1
            x = (gcn if isinstance(model, models.GCN) else gat)(layer, x, adjacency, is_output)
        states.append(x)
    if isinstance(model, models.GIN):
        return dense(
            p["head"], np.hstack(states) if model.level == "node" else np.hstack(states).sum(0)[None]
        )
    return x if model.level == "node" else dense(p["head"], x.mean(0)[None])


def schnet(model, p, x, adjacency, positions, bonded):
    def softplus(x):
        return np.log(0.5 * np.exp(x) + 0.5)

    distance = np.linalg.norm(positions[:, None] - positions, axis=-1)[..., None]
    centres = np.linspace(0, model.cutoff, model.gaussians)
    basis = np.dstack([np.exp(-0.5 * ((distance - centres) / centres[1]) ** 2), bonded])
    envelope = (np.cos(np.pi * distance / model.cutoff) + 1) / 2 * (distance < model.cutoff)
    x = dense(p["embedding"], x)
    for layer in (p[f"layer_{i}"] for i in range(model.layers)):
        filters = dense(layer["filter_out"], softplus(dense(layer["filter_in"], basis))) * envelope
        received = np.einsum("ij,ijf,jf->if", adjacency, filters, dense(layer["message"], x))
        x = x + dense(layer["update_out"], softplus(dense(layer["update_in"], received)))
    return dense(p["head_out"], softplus(dense(p["head_in"], x))).sum(0)[None]


def expected_outputs(model, params):
    adjacency, bonded = np.zeros((2, len(GRAPHS.nodes), len(GRAPHS.nodes)))
    adjacency[GRAPHS.receivers, GRAPHS.senders], bonded[GRAPHS.receivers, GRAPHS.senders] = (
        1,
        GRAPHS.edges[:, 0],
    )
    formula, p = schnet if isinstance(model, models.SchNet) else classifier, jax.tree.map(np.float64, params)
    members = (GRAPHS.node_graph == g for g in range(len(GRAPHS)))
    return np.vstack(
        [
            formula(model, p, GRAPHS.nodes[m], adjacency[m][:, m], GRAPHS.positions[m], bonded[m][:, m])
            for m in members
        ]
    )


def random_params(model):
    rng, shapes = np.random.default_rng(0), jax.eval_shape(model.init, jax.random.key(0), PACKS)["params"]
    return jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype(x.dtype), shapes)


def real(model):
    return PACKS.node_mask if getattr(model, "level", "graph") == "node" else PACKS.graph_ids >= 0


SCHNET = models.SchNet(2, hidden=6, layers=2, gaussians=5, cutoff=3.0)
NETWORKS = [
    *(
        kind(3, level, hidden=4, layers=2)
        for level in ("node", "graph")
        for kind in (models.GCN, models.GAT, models.GIN)
    ),
    SCHNET,
]


def name(model):
    return f"{type(model).__name__}-{getattr(model, 'level', 'graph')}"


@pytest.mark.parametrize("model", NETWORKS, ids=name)
def test_outputs_follow_the_formulas_whatever_the_padding_holds(model):
    rng, params = np.random.default_rng(1), random_params(model)

    def noisy(field, mask, high):
        values = getattr(PACKS, field).copy()
        values[~mask] = rng.uniform(0, high, values[~mask].shape)
        return {field: values}

    packs = PACKS._replace(
        **noisy("nodes", PACKS.node_mask, 9) | noisy("positions", PACKS.node_mask, 9),
        **noisy("node_graph", PACKS.node_mask, 3) | noisy("edges", PACKS.edge_mask, 9),
        **noisy("senders", PACKS.edge_mask, 24) | noisy("receivers", PACKS.edge_mask, 24),
    )
    outputs = np.asarray(jax.jit(model.apply)({"params": params}, packs))
    np.testing.assert_allclose(outputs[real(model)], expected_outputs(model, params), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model", NETWORKS[3:], ids=name)
def test_pure_float16_is_close_and_has_finite_gradients(model):
    model = model.clone(dtype="float16", param_dtype="float16")
    params = random_params(model)

    def loss(params):
        outputs = model.apply({"params": params}, PACKS)[real(model)]
        return outputs.mean(), outputs

    gradient, outputs = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert all(x.dtype == np.float16 and np.isfinite(x).all() for x in jax.tree.leaves((gradient, outputs)))
    np.testing.assert_allclose(outputs, expected_outputs(model, params), rtol=0.02, atol=0.02)


def test_schnet_needs_something_to_describe_an_edge():
    shapes = jax.eval_shape(SCHNET.init, jax.random.key(0), PACKS._replace(positions=None))
    assert shapes["params"]["layer_0"]["filter_in"]["kernel"].shape == (1, 6)
    with pytest.raises(ValueError, match="positions or edge features"):
        jax.eval_shape(SCHNET.init, jax.random.key(0), PACKS._replace(positions=None, edges=None))


@pytest.mark.slow
def test_the_built_in_graph_is_learnt_from_its_edges():
    graph = data.community_graph()
    alone = dataclasses.replace(graph, receivers=graph.senders)
    train = graph_training.trainer(model := models.GCN(4), optax.adam(0.01))

    def accuracy(graph):
        seen, unseen = (data.pack_graphs(graph, indices=graph.splits[name]) for name in ("train", "test"))
        return graph_training.correct(model, train(seen, 60, 0), unseen).mean()

    assert accuracy(graph) > 0.9 > 0.7 > accuracy(alone)


@pytest.mark.slow
def test_schnet_learns_the_built_in_molecules():
    molecules, model = data.toy_molecules(256), models.SchNet(hidden=32, layers=2)
    size = data.pack_size(molecules, 16)
    seen, unseen = (data.pack_graphs(molecules, size, molecules.splits[name]) for name in ("train", "test"))
    params = graph_training.trainer(model, optax.adam(optax.linear_schedule(0.005, 0, 300)))(seen, 300, 0)
    errors = (np.asarray(jax.jit(model.apply)(params, unseen)) - unseen.labels)[unseen.label_mask]
    assert abs(errors).mean() < 0.2 * molecules.labels.std()


@pytest.mark.shared
@pytest.mark.parametrize("network", ["gcn", "gat", "gin"])
def test_documented_settings_reach_80_percent(network, optimized):
    assert graph_training.recipe(network, SHARED, [0])[0] >= 0.8
