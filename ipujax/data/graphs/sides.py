"""The sides of a graph, such as its buyers and its goods, and negatives drawn from the right one.

A negative keeps one end of a link and replaces the other. If a buyer's negatives were other buyers, a model
could score well by telling buyers from goods. So the replacement comes from the side of the end it replaces.

Files rarely say which node is on which side, and real graphs have a few links within a side. The sides are
therefore found from the links, by tests that tolerate those.
"""

import dataclasses
from typing import Self

import numpy as np
from scipy import sparse

from ipujax.data.graphs.links import Links
from ipujax.data.graphs.neighbourhoods import Adjacency, below, mixed

_DRAWS = 16  # for one negative. Only a node that is joined to most of a side runs out of them.
_TOLERANCE = 0.1  # the share of links that may disagree with the sides
_VOTES = 4
_ROLES = range(5)
_LONE, _SOURCE, _TARGET, _BOTH, _LAST_OF_CHAIN = _ROLES


@dataclasses.dataclass(frozen=True, eq=False)
class Sides:
    """A partition of the nodes, as CSR arrays."""

    side_of: np.ndarray  #: for each node
    starts: np.ndarray  #: for each side, the place of its first node in `members`
    members: np.ndarray

    @classmethod
    def find(cls, links: Links, types: np.ndarray, directed: bool) -> Self:
        """Find the sides of distinct links, each listed in the direction that its file has.

        `types` has a number from 0 for each node, and nodes of different types are never on one side.
        """
        nodes = len(types)
        out_degrees = np.bincount(links.sources, minlength=nodes)
        in_degrees = np.bincount(links.targets, minlength=nodes)
        kinds = _roles(links, out_degrees, in_degrees)
        if kinds is None:
            kinds = _colours(links, out_degrees + in_degrees)
        keys = len(_ROLES) * types.astype(np.int64) + (0 if kinds is None else kinds)
        if directed:  # A node that nothing points to cannot stand in for a target.
            keys = np.where(in_degrees > 0, keys, -1)
        _, side_of, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        members = np.argsort(side_of, kind="stable")
        return cls(side_of.astype(np.int32), np.append(0, np.cumsum(sizes)), members.astype(np.int32))

    def draw_beside(self, nodes: np.ndarray, bits: np.ndarray) -> np.ndarray:
        """Let random `bits` choose evenly among the members of each node's side."""
        first, stop = (self.starts[self.side_of[nodes] + step] for step in (0, 1))
        return self.members[first + below(bits, stop - first)]

    def draw_negatives(
        self, known: Adjacency, ends: np.ndarray, count: int, keys: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw `count` replacements for the second of each pair of `ends`, and say which were found.

        Each is on the side of the end that it replaces, and has no `known` edge from the first.
        """
        kept = ends[:, :1]
        negatives = np.zeros((len(ends), count), np.int32)
        is_found = np.zeros(negatives.shape, bool)
        for draw in range(_DRAWS):
            bits = mixed(keys[:, None], draw * count + np.arange(count))
            negatives = np.where(is_found, negatives, self.draw_beside(ends[:, 1:], bits))
            is_found = (negatives != kept) & (known.find(kept, negatives) < 0)
            if is_found.all():
                break
        return negatives, is_found


def _roles(links: Links, out_degrees: np.ndarray, in_degrees: np.ndarray) -> np.ndarray | None:
    """Number the nodes by whether each is a source, a target or both. Return None if that is only chance."""
    degrees = out_degrees + in_degrees
    ends = degrees.sum()
    one_sided_ends = degrees[(out_degrees == 0) | (in_degrees == 0)].sum()
    # If links just run from the lower id to the higher, a node is one-sided when it is the lowest or the
    # highest among its neighbours.
    by_chance = (degrees * 2 / (degrees + 1)).sum()
    if one_sided_ends <= by_chance + _TOLERANCE * (ends - by_chance):
        return None
    roles = np.where(out_degrees, _SOURCE, _LONE) + np.where(in_degrees, _TARGET, _LONE)
    # A good that has no category is only a target, as a category is. But no good points to it.
    is_last = roles[links.targets] == _TARGET
    roles[links.targets[is_last & (roles[links.sources] == _BOTH)]] = _LAST_OF_CHAIN
    return roles


def _colours(links: Links, degrees: np.ndarray) -> np.ndarray | None:
    """Number the two sides of a nearly bipartite graph 1 and 2, and lone nodes 0. Otherwise return None."""
    nodes = len(degrees)
    ones = np.ones(len(links), np.float32)
    ends = links.sources.astype(np.int32), links.targets.astype(np.int32)  # as SciPy's searches need
    graph = sparse.csr_array((ones, ends), shape=(nodes, nodes))
    signs = np.where(_is_at_odd_depth(graph, degrees), np.float32(-1), np.float32(1))
    # A link within a side misleads the search, so each node then goes opposite most of its neighbours.
    for _ in range(_VOTES):
        signs = np.sign(signs / 2 - graph @ signs - graph.T @ signs)
    if np.mean(signs[links.sources] == signs[links.targets]) > _TOLERANCE:
        return None
    return np.where(degrees > 0, np.where(signs > 0, 1, 2), 0)


def _is_at_odd_depth(graph: sparse.csr_array, degrees: np.ndarray) -> np.ndarray:
    """Return whether each node is an odd number of links from its component's node of highest degree."""
    from scipy.sparse import csgraph  # slow to import

    _, components = csgraph.connected_components(graph, directed=False)
    by_degree = np.argsort(-degrees, kind="stable")
    hubs = by_degree[np.unique(components[by_degree], return_index=True)[1]]
    depths = csgraph.dijkstra(graph, directed=False, indices=hubs, unweighted=True, min_only=True)
    return depths % 2 == 1
