"""Train the graph networks in plain JAX, and print the table of accuracies in docs/models.md.

    python benchmarks/graph_training.py DATA [gcn] [gat] [gin]

`DATA` holds the folders `cora` and `mutag`. The tests train with the same functions, for fewer steps.
"""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ipujax import data, models


def trainer(model: Any, optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    """Return a function from (packs, steps, seed) to parameters. The steps go round the packs."""

    def loss(params: Any, pack: Any, key: jax.Array) -> jax.Array:
        outputs = model.apply(params, pack, train=True, rngs={"dropout": key})
        if isinstance(model, models.SchNet):
            losses = jnp.square(outputs - pack.labels).mean(-1)
        else:
            losses = optax.softmax_cross_entropy_with_integer_labels(outputs, pack.labels)
        return (losses * pack.label_mask).sum() / jnp.maximum(pack.label_mask.sum(), 1)

    @jax.jit
    def train(packs: Any, steps: int, seed: int) -> Any:
        def pack(i: Any) -> Any:
            return jax.tree.map(lambda x: x[i % len(x)], packs)

        def step(i: Any, carry: Any) -> Any:
            params, state = carry
            gradient = jax.grad(loss)(params, pack(i), jax.random.fold_in(key, i))
            updates, state = optimizer.update(gradient, state, params)
            return optax.apply_updates(params, updates), state

        key = jax.random.key(seed)
        params = model.init(key, pack(0))
        return jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))[0]

    return train


def correct(model: Any, params: Any, packs: Any) -> np.ndarray:
    """Return whether each scored label is predicted."""
    return (np.argmax(jax.jit(model.apply)(params, packs), -1) == packs.labels)[packs.label_mask]


def node_accuracies(
    model: Any, graphs: data.Graphs, learning_rate: float, steps: int, seeds: Iterable[int]
) -> list[float]:
    train = trainer(model, optax.chain(optax.add_decayed_weights(5e-4), optax.adam(learning_rate)))
    seen, unseen = (data.pack_graphs(graphs, indices=graphs.splits[name]) for name in ("train", "test"))
    return [float(correct(model, train(seen, steps, seed), unseen).mean()) for seed in seeds]


def cross_validated_accuracies(
    model: Any, graphs: data.Graphs, learning_rate: float, steps: int, seeds: Iterable[int]
) -> list[float]:
    """Train on ten folds, and score each after its last step."""
    train = trainer(model, optax.adam(optax.linear_schedule(learning_rate, 0, steps)))
    size, accuracies = data.pack_size(graphs, 32), []
    for seed in seeds:
        rng, hits = np.random.default_rng(seed), []
        for fold in np.array_split(rng.permutation(len(graphs)), 10):
            rest = np.setdiff1d(np.arange(len(graphs)), fold)
            order = np.concatenate([rng.permutation(rest) for _ in range(10)])
            params = train(data.pack_graphs(graphs, size, order), steps, seed)
            hits += list(correct(model, params, data.pack_graphs(graphs, size, fold)))
        accuracies.append(float(np.mean(hits)))
    return accuracies


def recipe(name: str, folder: Path, seeds: Iterable[int]) -> list[float]:
    """Return the test accuracy of each seed, for one row of the table."""
    if name == "gin":
        mutag = data.read_graphs(folder / "mutag")
        return cross_validated_accuracies(models.GIN(2, "graph"), mutag, 0.01, 600, seeds)
    recipes = {"gcn": (models.GCN(7), 0.01, 200), "gat": (models.GAT(7), 0.005, 300)}
    model, learning_rate, steps = recipes[name]
    return node_accuracies(model, data.read_graphs(folder / "cora").normalized(), learning_rate, steps, seeds)


if __name__ == "__main__":
    for name in sys.argv[2:] or ("gcn", "gat", "gin"):
        print(name, np.round(recipe(name, Path(sys.argv[1]), range(3)), 3), flush=True)
