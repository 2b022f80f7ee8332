"""Sampled neighbourhoods in fixed shapes, for graphs that are too large to hold whole.

A neighbourhood is a tree: each node of one hop has `fanout` slots in the next. A node that is reached twice
is there twice, so the shapes follow from the fan-out alone and a layer needs no gather. Each row's random
bits come from its own key, so a row is the same in any batch, on any process and after any resume.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse


class Neighbourhoods(NamedTuple):
    """A batch of trees: a pytree of arrays with a leading axis of rows. Hop 0 holds a row's roots."""

    nodes: tuple[Any, ...]  #: for each hop, float32 `[rows, slots, features]`, or int32 rows of a table
    degrees: tuple[Any, ...]  #: for each hop, int32 `[rows, slots]`; so many of a node's slots are filled
    labels: Any = None  #: int32 `[rows]` for nodes, and `[rows, roots - 1]` of 1 and 0 for links
    label_mask: Any = None  #: bool, true for the labels to score
    #: for each hop from 1, float32 `[rows, slots, features]` of the edge from each node towards the root
    edges: tuple[Any, ...] = ()
    weights: tuple[Any, ...] = ()  #: likewise, float32 `[rows, slots]`
    #: for each hop, the total weight of the edges that `degrees` counts
    weighted_degrees: tuple[Any, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Adjacency:
    """The edges that end at each node, as CSR arrays: by time if they have one, and otherwise by sender."""

    starts: np.ndarray
    senders: np.ndarray
    times: np.ndarray | None = None
    edges: np.ndarray | None = None
    weights: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        senders: np.ndarray,
        receivers: np.ndarray,
        nodes: int,
        times: np.ndarray | None = None,
        edges: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> Self:
        """Sort lists of edges between so many `nodes` by their receivers, with any features and weights."""
        if any(values is not None for values in (times, edges, weights)):
            order = np.lexsort((senders, receivers) if times is None else (senders, times, receivers))
            starts = np.searchsorted(receivers[order], np.arange(nodes + 1))
            return cls(
                starts, senders[order], *(x if x is None else x[order] for x in (times, edges, weights))
            )
        pairs = receivers.astype(np.int64)
        pairs *= nodes
        pairs += senders
        pairs.sort()
        starts = np.searchsorted(pairs, nodes * np.arange(nodes + 1))
        pairs %= nodes
        return cls(starts, pairs.astype(np.int32))

    def find(self, senders: np.ndarray, receivers: np.ndarray) -> np.ndarray:
        """Return the place of each edge among those of its receiver, or -1. The edges must have no times."""
        first = self.starts[receivers]
        stop = self.starts[receivers + 1]
        place = _bisect(self.senders, first, stop, senders)
        return np.where((place < stop) & (_take(self.senders, place) == senders), place - first, -1)

    def sample(
        self,
        features: Any,
        roots: np.ndarray,
        fanout: Sequence[int],
        keys: np.ndarray,
        *,
        before: np.ndarray | None = None,
        without: np.ndarray | None = None,
    ) -> Neighbourhoods:
        """Draw trees without labels. No edge is drawn twice for one node, and each is as likely as any.

        Args:
            features: a row for each node, dense or CSR.
            roots: nodes `[rows, roots]`.
            fanout: the most neighbours of a node at each hop, from the roots outwards.
            keys: a whole number for each row, which decides its draws.
            before: for edges with times, a time for each row. Its trees have only earlier edges.
            without: for edges without times, two nodes for each row. Its trees have no edge between them.
        """
        nodes = roots
        is_real = np.ones(roots.shape, bool)
        hops, edges, weights, weighted_degrees = [], [], [], []
        for hop, slots in enumerate((*fanout, 0)):
            degrees, gaps = self._visible(nodes, before, without)
            degrees *= is_real
            hops.append((rows_of(features, nodes), degrees.astype(np.int32)))
            if self.weights is not None:
                weighted_degrees.append(self._total_weights(nodes, degrees, gaps) * is_real)
            if slots:
                places = _draw(degrees, slots, mixed(keys, hop))
                if without is not None:
                    places += places >= gaps[..., None]
                drawn = (self.starts.take(nodes)[..., None] + places).reshape(len(roots), -1)
                is_real = (np.arange(slots) < degrees[..., None]).reshape(len(roots), -1)
                nodes = _take(self.senders, drawn) * is_real
                if self.edges is not None:
                    edges.append(_take(self.edges, drawn) * is_real[..., None])
                if self.weights is not None:
                    weights.append(_take(self.weights, drawn) * is_real)
        return Neighbourhoods(
            *zip(*hops), edges=tuple(edges), weights=tuple(weights), weighted_degrees=tuple(weighted_degrees)
        )

    def _total_weights(self, nodes: np.ndarray, degrees: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        """Sum the weights of each node's first `degrees` edges, stepping over the one at `gaps`."""
        first, sums = self.starts.take(nodes), self._weights_before
        below_gap = sums[first + gaps] - sums[first]
        above_gap = _take(sums, first + degrees + 1) - _take(sums, first + gaps + 1)
        return (below_gap + above_gap).astype(np.float32)

    @functools.cached_property
    def _weights_before(self) -> np.ndarray:
        """The total weight of the edges before each place."""
        assert self.weights is not None
        return np.append(0, np.cumsum(self.weights, dtype=np.float64))

    @functools.cached_property
    def _degrees(self) -> np.ndarray:
        """The degree of each node. Looking it up misses the cache half as often as using `starts`."""
        return np.diff(self.starts).astype(np.int32)

    def _visible(self, nodes: np.ndarray, before: Any, without: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return how many edges each node has for its row, and the place of the one to step over."""
        degrees = self._degrees.take(nodes)
        if before is not None:
            first = self.starts.take(nodes)
            degrees = _bisect(self.times, first, first + degrees, before[:, None]) - first
        gaps = degrees.copy()
        for sender, receiver in () if without is None else (without.T, without.T[::-1]):
            place = self.find(sender, receiver)[:, None]
            has_gap = (nodes == receiver[:, None]) & (place >= 0)
            gaps = np.where(has_gap, place, gaps)
            degrees = degrees - has_gap
        return degrees, gaps


def mixed(keys: Any, counters: Any) -> np.ndarray:
    """Return 64 random bits for each key and counter, by SplitMix64 (Steele, Lea and Flood, 2014)."""
    steps = np.atleast_1d(counters).astype(np.uint64) + 1
    bits = np.asarray(keys).astype(np.uint64) + steps * 0x9E3779B97F4A7C15
    bits ^= bits >> 30
    bits *= 0xBF58476D1CE4E5B9
    bits ^= bits >> 27
    bits *= 0x94D049BB133111EB
    bits ^= bits >> 31
    return bits


def below(bits: np.ndarray, bounds: Any) -> np.ndarray:
    """Turn random bits into whole numbers from 0 to below `bounds`, which are under 2³¹."""
    return ((bits >> 32).view(np.int64) * bounds) >> 32


def _draw(degrees: np.ndarray, slots: int, keys: np.ndarray) -> np.ndarray:
    """Draw distinct places in each node's edges. A node with at most `slots` edges gets them all.

    The edges are cut into equal runs, and one is drawn from each, which costs the same for any degree. The
    runs start at a random edge, so that rounding their lengths favours none.
    """
    # Slots are the first axis here, since NumPy is slow along a short last one.
    runs = np.arange(slots + 1)[:, None, None]
    bits = mixed(keys, np.arange(degrees.shape[1])[:, None] * (slots + 1) + runs)
    lengths = np.maximum(degrees.T, slots, dtype=np.int64, order="C")
    bounds = runs * lengths // slots
    places = below(bits[1:], np.diff(bounds, axis=0))
    places += bounds[:-1]
    places += below(bits[0], lengths) * (lengths > slots)
    places -= lengths * (places >= lengths)
    return np.ascontiguousarray(places.T)


def _bisect(values: Any, first: np.ndarray, stop: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Find the first place that holds `wanted` or more, in each sorted run `values[first:stop]`."""
    for _ in range(int((stop - first).max(initial=0)).bit_length()):
        middle = (first + stop) >> 1
        is_low = (middle < stop) & (_take(values, middle) < wanted)
        first = np.where(is_low, middle + 1, first)
        stop = np.where(is_low, stop, middle)
    return first


def _take(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Look up `values`. A place past the end gives any value."""
    if not len(values):
        return np.zeros((*places.shape, *values.shape[1:]), values.dtype)
    return values.take(places, axis=0, mode="clip")


def rows_of(features: Any, nodes: np.ndarray) -> np.ndarray:
    """Return the features of these nodes as a dense array, even if they are held sparse."""
    if sparse.issparse(features):
        return features[nodes.ravel()].toarray().reshape(*nodes.shape, -1)
    return features.take(nodes, axis=0)
