"""Sampled trees against plain lists of edges."""

import collections

import numpy as np
import pytest
from scipy import sparse

from ipujax.data import Adjacency

NODES = 30
IDS = np.arange(NODES)
FANOUT = (4, 3)


def random_edges(seed, count=150):
    """Distinct, with a hub, and with nodes that receive nothing."""
    rng = np.random.default_rng(seed)
    pairs = np.stack([rng.integers(NODES, size=count), (25 * rng.random(count) ** 2).astype(int)])
    return rng.permutation(np.unique(pairs, axis=1), axis=1).astype(np.int32)


def check_row(trees, row, edges):
    """The row's trees are drawn from `edges`, and fill every slot that they can."""
    real = list(range(trees.nodes[0].shape[1]))
    for hop, slots in enumerate((*FANOUT, 0)):
        assert not np.delete(trees.degrees[hop][row], real).any()
        children = []
        for slot in real:
            senders = collections.Counter(s for s, r in edges if r == trees.nodes[hop][row, slot])
            assert trees.degrees[hop][row, slot] == senders.total()
            own = [slot * slots + i for i in range(min(slots, senders.total()))]
            assert collections.Counter(trees.nodes[hop + 1][row, i] for i in own) <= senders
            children += own
        real = children


@pytest.mark.parametrize("seed", range(3))
def test_trees_hold_real_edges_and_none_twice(seed):
    senders, receivers = random_edges(seed)
    trees = Adjacency.of(senders, receivers, NODES).sample(IDS, IDS[:, None], FANOUT, IDS + 100 * seed)
    assert [hop.shape for hop in trees.nodes] == [(NODES, 1), (NODES, 4), (NODES, 12)]
    for row in IDS:
        check_row(trees, row, list(zip(senders, receivers)))


def test_a_row_never_crosses_its_own_link():
    senders, receivers = random_edges(0)
    ends = np.stack([senders, receivers], 1)[senders != receivers]
    trees = Adjacency.of(senders, receivers, NODES).sample(
        IDS, ends, FANOUT, np.arange(len(ends)), without=ends
    )
    for row, pair in enumerate(ends):
        check_row(trees, row, [edge for edge in zip(senders, receivers) if {*edge} != {*pair}])


def test_a_row_sees_only_earlier_edges():
    senders, receivers = np.tile(random_edges(1), 2)
    times = np.random.default_rng(0).integers(10, size=len(senders)) + 1.7e9
    before = IDS % 12 + 1.7e9
    trees = Adjacency.of(senders, receivers, NODES, times).sample(
        IDS, IDS[:, None], FANOUT, IDS, before=before
    )
    for row in IDS:
        check_row(trees, row, [(s, r) for s, r, t in zip(senders, receivers, times) if t < before[row]])


@pytest.mark.parametrize("degree", [5, 7, 29])
def test_every_neighbour_is_as_likely(degree):
    rows = 20_000
    star = Adjacency.of(np.arange(1, degree + 1), np.zeros(degree, int), NODES)
    drawn = star.sample(IDS, np.zeros((rows, 1), int), [4], np.arange(rows)).nodes[1]
    np.testing.assert_allclose(np.bincount(drawn.ravel())[1:] / rows, 4 / degree, atol=0.012)


def test_a_row_follows_from_its_key_alone():
    adjacency = Adjacency.of(*random_edges(2), NODES)
    features = np.random.default_rng(0).normal(size=(NODES, 3)).astype(np.float32)
    whole = adjacency.sample(features, IDS[:, None], FANOUT, IDS)
    part = adjacency.sample(sparse.csr_array(features), IDS[::-7, None], FANOUT, IDS[::-7])
    np.testing.assert_array_equal(part.nodes[2], whole.nodes[2][::-7])
    assert (adjacency.sample(features, IDS[:, None], FANOUT, IDS + 1).nodes[2] != whole.nodes[2]).any()


def test_a_graph_without_edges():
    none = np.zeros(0, np.int32)
    trees = Adjacency.of(none, none, NODES).sample(IDS, IDS[:, None], FANOUT, IDS)
    check_row(trees, 3, [])
