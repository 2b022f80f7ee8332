"""Timed links as a stream of events, and what was known of any node just before any moment.

A temporal network keeps two rows of memory for each node, and the node's instants write them in turn. A
score reads the row of the node's last instant before its own. So it cannot read what an event of its own
instant wrote, even if that event was in an earlier batch.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from ipujax.data.graphs.links import Links


class Events(NamedTuple):
    """A batch of events in order of time: a pytree of arrays with a leading axis of rows.

    A row's roots are its source, its target and any negatives. Each root has slots for its latest events
    before the row's time, newest first. A span of time `t` is given as `log(1 + t / unit)`.
    """

    roots: Any  #: int32 `[rows, roots]`, the row of memory to read. Node `n` has rows `2n` and `2n + 1`
    neighbours: Any  #: int32 `[rows, roots, slots]`, likewise for the other end of each earlier event
    directions: Any  #: float32 like it: 1 if the root was the source, -1 if the target, 0 for an empty slot
    ages: Any  #: float32 like it, the span from each earlier event to the row's time
    gaps: Any  #: float32 `[rows, roots]`, the span between a root's two latest events, or 0
    happened: Any = None  #: bool `[rows]`, true for an event to remember, and false for a mere question
    labels: Any = None  #: int32 `[rows, roots - 1]`, 1 for the target and 0 for a negative
    label_mask: Any = None  #: bool like it, true for the labels to score
    edges: Any = None  #: float32 `[rows, roots, slots, features]` of the earlier events, or None
    nodes: Any = None  #: float32 `[rows, roots, features]`, or None


@dataclasses.dataclass(frozen=True, eq=False)
class Timeline:
    """Every node's events in order of time. An entry is one end of an event, and all arrays follow `keys`."""

    instants: np.ndarray  #: the distinct times, ascending
    keys: np.ndarray  #: each entry's node and instant as one number, ascending
    ends: np.ndarray  #: twice the number of its event, plus 1 if the node is the target
    turns: np.ndarray  #: which of the node's two rows of memory it writes
    links: Links

    @classmethod
    def of(cls, links: Links, events: np.ndarray) -> Self:
        """Index the links whose numbers are `events`. They must have times, and are not copied."""
        instants, ranks = np.unique(np.asarray(links.times)[events], return_inverse=True)
        keys = _keys(np.stack([links.sources[events], links.targets[events]], axis=1), ranks[:, None]).ravel()
        order = np.argsort(keys, kind="stable")
        keys, ends = keys[order], (2 * events[order // 2] + order % 2).astype(np.int32)
        # A node's first instant has turn 0, whatever the other nodes have.
        counts = np.cumsum(np.diff(keys, prepend=keys[:1]) != 0)
        turns = (counts - counts[np.searchsorted(keys, _keys(keys >> 32, 0))]) % 2
        return cls(instants, keys, ends, turns.astype(np.int8), links)

    def before(self, roots: np.ndarray, times: np.ndarray, slots: int, unit: float) -> Events:
        """Return rows without labels, which hold nothing of their own time or a later one.

        Args:
            roots: nodes `[rows, roots]`.
            times: the time of each row.
            slots: the most events to give for a root.
            unit: the span of time that counts as short.
        """
        ranks = np.searchsorted(self.instants, times)[:, None]
        # The gap needs a second event, even if there is one slot.
        places, is_real = self._latest(roots, ranks, max(slots, 2))
        moments = self.instants[self.keys[places] & 0xFFFFFFFF]
        gaps = (moments[..., 0] - moments[..., 1]) * is_real[..., 1]
        places, is_real, moments = places[..., :slots], is_real[..., :slots], moments[..., :slots]
        events, is_target = np.divmod(self.ends[places], 2)
        others = np.where(is_target, self.links.sources[events], self.links.targets[events])
        return Events(
            roots=self._memory_rows(roots, ranks),
            neighbours=self._memory_rows(others, ranks[..., None]) * is_real,
            directions=((1 - 2 * is_target) * is_real).astype(np.float32),
            ages=np.log1p((times[:, None, None] - moments) * is_real / unit).astype(np.float32),
            gaps=np.log1p(gaps / unit).astype(np.float32),
            edges=None if self.links.edges is None else self.links.edges[events] * is_real[..., None],
        )

    def _latest(self, nodes: np.ndarray, ranks: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the places of each node's last `count` entries before an instant, and which it has."""
        places = np.searchsorted(self.keys, _keys(nodes, ranks))[..., None] - 1 - np.arange(count)
        is_real = (places >= 0) & (self.keys.take(places, mode="clip") >> 32 == nodes[..., None])
        return places * is_real, is_real

    def _memory_rows(self, nodes: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        places, is_real = self._latest(nodes, ranks, 1)
        return (2 * nodes + np.where(is_real, self.turns[places], 1)[..., 0]).astype(np.int32)


def _keys(nodes: np.ndarray, ranks: Any) -> np.ndarray:
    return nodes.astype(np.int64) << 32 | ranks
