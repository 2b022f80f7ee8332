"""Data that needs no file and no download, so that every command runs out of the box."""

import re

import numpy as np

from ipujax.data.graphs import parts
from ipujax.data.graphs.dataset import Graphs

# Element, covalent radius in ångströms (Cordero et al., 2008), and an invented energy of the lone atom.
_ELEMENTS = (("H", 0.31, -0.1), ("C", 0.76, -0.6), ("N", 0.71, -0.4), ("O", 0.66, -0.3))


def python_documents() -> list[str]:
    """Return the paragraphs of the reference that CPython ships for `help()`. They vary with its version."""
    from pydoc_data.topics import topics  # A large module, so it is imported on use.

    paragraphs = (part for _, text in sorted(topics.items()) for part in re.split(r"\n\s*\n", text))
    cleaned = (" ".join(re.sub(r"[-=*~+|]{3,}", " ", paragraph).split()) for paragraph in paragraphs)
    return [text for text in dict.fromkeys(cleaned) if text.count(" ") >= 7]


def _splits(count: int, train: float, val: float) -> dict[str, np.ndarray]:
    pieces = np.split(np.arange(count, dtype=np.int32), [int(train * count), int((train + val) * count)])
    return dict(zip(("train", "val", "test"), pieces))


def community_graph(nodes: int = 600, classes: int = 4, features: int = 32, seed: int = 0) -> Graphs:
    """Generate a node task. Features only hint at a class, but most edges stay within one."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=nodes, dtype=np.int32)
    centres = rng.normal(size=(classes, features)) * 1.2 / np.sqrt(features)
    pairs = rng.integers(nodes, size=(8 * classes * nodes // 2, 2))
    keep = rng.random(len(pairs)) < np.where(labels[pairs[:, 0]] == labels[pairs[:, 1]], 0.8, 0.2 / classes)
    pairs = np.unique(np.sort(pairs[keep & (pairs[:, 0] != pairs[:, 1])]), axis=0).astype(np.int32)
    return Graphs(
        task="node",
        nodes=(centres[labels] + rng.normal(size=(nodes, features))).astype(np.float32),
        senders=pairs.T.ravel(),
        receivers=pairs.T[::-1].ravel(),
        node_graph=np.zeros(nodes, np.int32),
        labels=labels,
        classes=tuple(map(str, range(classes))),
        splits=_splits(nodes, 0.3, 0.2),
        node_features=tuple(map(str, range(features))),
    )


def message_stream(nodes: int = 200, events: int = 6000, seed: int = 0) -> Graphs:
    """Generate timed links. Most answer one of the last few, and the rest join nodes at random."""
    rng = np.random.default_rng(seed)
    senders = rng.integers(nodes, size=events, dtype=np.int32)
    receivers = (senders + rng.integers(1, nodes, size=events, dtype=np.int32)) % nodes
    for event in np.flatnonzero(rng.random(events) < 0.8):
        answered = max(event - rng.integers(1, 20), 0)
        senders[event], receivers[event] = receivers[answered], senders[answered]
    node_graph = np.zeros(nodes, np.int32)
    return Graphs(
        senders=senders,
        receivers=receivers,
        times=rng.exponential(60, events).cumsum(),
        node_graph=node_graph,
        **parts.feature_fields(nodes, [], []),
        **parts.label_fields("link", None, node_graph),
    )


def toy_molecules(count: int = 512, seed: int = 0) -> Graphs:
    """Generate a regression task: chains of 4 to 12 atoms, whose "energy" sums over atoms and pairs.

    Every pair of atoms is an edge, with one feature that says whether they are bonded. This is no chemistry.
    """
    rng = np.random.default_rng(seed)
    names, radii, energies = (np.array(column) for column in zip(*_ELEMENTS))
    molecules, first = [], 0
    for size in rng.integers(4, 13, count):
        kinds = rng.integers(len(names), size=size)
        steps = rng.normal(size=(size, 3))
        steps[:, 0] += 1  # A drift keeps the chain from folding onto itself.
        steps *= (radii[kinds] + np.roll(radii[kinds], 1))[:, None] / np.linalg.norm(
            steps, axis=1, keepdims=True
        )
        positions = steps.cumsum(0)
        senders, receivers = np.nonzero(~np.eye(size, dtype=bool))
        distances = np.linalg.norm(positions[senders] - positions[receivers], axis=1)
        energy = energies[kinds].sum() + 0.5 * np.exp(-distances).sum()
        molecules.append((kinds, positions, first + senders, first + receivers, [energy], [size]))
        first += size
    kinds, positions, senders, receivers, targets, sizes = map(np.concatenate, zip(*molecules))
    return Graphs(
        task="regression",
        nodes=np.eye(len(names), dtype=np.float32)[kinds],
        senders=senders.astype(np.int32),
        receivers=receivers.astype(np.int32),
        node_graph=np.repeat(np.arange(count, dtype=np.int32), sizes),
        labels=targets.astype(np.float32)[:, None],
        classes=("energy",),
        splits=_splits(count, 0.8, 0.1),
        edges=(abs(senders - receivers) == 1).astype(np.float32)[:, None],
        positions=positions.astype(np.float32),
        node_features=tuple(f"element={name}" for name in names),
        edge_features=("bonded",),
    )
