"""Edges as things to predict: their splits and their score."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ipujax.data.graphs.neighbourhoods import Adjacency, mixed


@dataclasses.dataclass(frozen=True, eq=False)
class Links:
    """Links are pairs of nodes, each of which may have a time, features and a weight."""

    sources: np.ndarray
    targets: np.ndarray
    times: np.ndarray | None = None
    edges: np.ndarray | None = None
    weights: np.ndarray | None = None

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Put several lists of links end to end."""
        columns = zip(*(vars(part).values() for part in parts))
        joined: list[Any] = [None if column[0] is None else np.concatenate(column) for column in columns]
        return cls(*joined)

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, chosen: np.ndarray) -> Self:
        return type(self)(
            **{name: column[chosen] for name, column in vars(self).items() if column is not None}
        )

    def distinct(self, directed: bool) -> Self:
        """Drop loops and repeats, and sort the rest. Undirected, a link's reverse is a repeat of it."""
        links = self[self.sources != self.targets]
        keys = [(links if directed else links.ascending()).packed()]
        if links.times is not None:
            keys.append(links.times)
        order = np.lexsort(keys)
        is_first = np.ones(len(order), bool)
        is_first[1:] = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
        return links[order[is_first]]

    def ascending(self) -> Self:
        """Turn each link to run from its lower node to its higher."""
        ends = self.sources, self.targets
        return dataclasses.replace(self, sources=np.minimum(*ends), targets=np.maximum(*ends))

    def adjacency(self, nodes: int, directed: bool, *, timed: bool = True) -> Adjacency:
        """Return the edges along which messages cross these links, which must be distinct.

        Unless they are `timed`, they only say which pairs are linked, and have no features or weights either.
        """
        links = self if timed else Links(self.sources, self.targets)
        if not directed:
            links = Links.joined(
                [links, dataclasses.replace(links, sources=self.targets, targets=self.sources)]
            )
        return Adjacency.of(links.sources, links.targets, nodes, links.times, links.edges, links.weights)

    def split(self, test_share: float, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Hold out about `test_share` of the links for `"test"`, and half as many for `"val"`.

        With times, the latest are held out, and links of one time stay together. Without, the choice is
        random, and a link stays with its reverse.
        """
        if (ranks := self.times) is None:
            ranks = mixed(rng.integers(2**63), self.ascending().packed())
        ordered = np.sort(ranks)
        earliest = int(np.searchsorted(ordered, ordered[0], "right"))  # so many are always trained on
        splits = {}
        left = len(self)
        for name, share in (("test", test_share), ("val", test_share / 2)):
            cut = max(left - int(share * len(self)), earliest)
            if cut < left:
                splits[name] = np.flatnonzero((ranks >= ordered[cut]) & (ranks <= ordered[left - 1]))
                left -= len(splits[name])
        return {"train": np.flatnonzero(ranks <= ordered[left - 1])} | dict(reversed(splits.items()))

    def packed(self) -> np.ndarray:
        """Return each link's two ends as one number."""
        return self.sources.astype(np.int64) << 32 | self.targets


def area_under_curve(positives: np.ndarray, negatives: np.ndarray) -> float:
    """Return how often a positive outscores a negative, with half for a tie. That is the ROC's area."""
    if not len(positives) or not len(negatives) or np.isnan(positives).any() or np.isnan(negatives).any():
        return float("nan")
    ordered = np.sort(negatives)
    beaten = np.searchsorted(ordered, positives, "left") + np.searchsorted(ordered, positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))
