"""Estimate a layout's best split in about a millisecond, from one look at a piece of that size.

This is the planner's `Balancer` with three changes. It cuts only where `stages=` can say so. A stage with
little room for temporaries is slower, so that the split and the memory proportions are chosen together.
And a copy can stand for another layout, or roughly for another size of piece.
"""

import bisect
import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import numpy as np

from ipujax.analysis.tuning.names import cut_names
from ipujax.analysis.tuning.space import Layout
from ipujax.hardware import System
from ipujax.plan.options import Options
from ipujax.plan.partition.balance import Balancer, Choice, role_of
from ipujax.plan.partition.schedule import Batching
from ipujax.plan.partition.stages import Flow, Piece, Staging, by_markers, by_names

_SAMPLED_PROPORTIONS = 0.06, 0.2, 0.6
_MOST_POSITIONS, _MOST_SPLITS = 96, 6
_EVERY_CHECKPOINT = 2**20  # as if for so many IPUs, since a cut inside a layer evens out the stages


class Split(NamedTuple):
    seconds: float  # estimated, without the update
    stages: str | tuple[str, ...]
    held_bytes: tuple[float, ...]  # on a tile of each IPU, without the margin
    weight_bytes: float  # of the IPU that has most


class Splitter(Balancer):
    def __init__(self, piece: Piece, options: Options, rows: int) -> None:
        whole, batching = piece.outline(options.stages, 1), Batching(rows, 1, 1, True)
        self.is_marked = any(node.scope.is_marked for node in whole.graph.nodes)
        if not self.is_marked:
            whole = piece.outline(options.stages, _EVERY_CHECKPOINT)
        given = options.memory_proportion
        self.proportions = _SAMPLED_PROPORTIONS if given is None else (float(np.mean(given)),)
        *tight, loose = (dataclasses.replace(options, memory_proportion=p) for p in self.proportions)
        super().__init__(whole, piece.states, loose, batching, 0)
        others = [Balancer(whole, piece.states, tighter, batching, 0) for tighter in tight]
        totals = np.array([other.forward[-1] + other.backward[-1] for other in (*others, self)])
        self.slowdowns = totals / totals[-1] if totals[-1] else np.ones(len(totals))
        self.weights, self.stages = self.resident / 2, options.stages

        self.fixed: Choice | None = None
        if self.is_marked:
            self.fixed = self._nearest(by_markers(whole, piece.states))
        elif options.stages != "auto":
            self.fixed = self._nearest(by_names(whole, piece.states, options.stages))
        else:
            self.names = cut_names(Flow(self.outline, piece.states))
            self._keep_named_positions()

    @property
    def piece_seconds(self) -> float:
        return float(self.forward[-1] + self.backward[-1])

    @property
    def least_ipus(self) -> int:
        return max(self.fixed.ipus) + 1 if self.fixed else 1

    def under(self, layout: Layout, system: System, margins: Mapping[str, float], growth: float) -> Self:
        """A copy for a layout whose pieces take `growth` times as long."""
        other, factor = copy.copy(self), layout.rows / self.batching.rows
        other.system, other.batching = system, layout.batching
        other.margins = collections.defaultdict(float, margins)
        other.forward, other.backward = growth * self.forward, growth * self.backward
        other.stashed, other.entering, other.sending = (
            factor * amounts for amounts in (self.stashed, self.entering, self.sending)
        )
        other.resident = self.weights * (2 + layout.held_state_ratio)
        return other

    def least_seconds(self, layout: Layout, most_ipus: int) -> float:
        """A bound on the time of any split of any layout of this size."""
        ipus = min(most_ipus, self.least_ipus if self.fixed else len(self.positions))
        held = self.weights[-1] * (2 + layout.held_state_ratio) + self.stashed[-1]
        if most_ipus < self.least_ipus or held > ipus * (self.system.tile_bytes - min(self.margins.values())):
            return np.inf
        busy = 1 if layout.batching.schedule == "sequential" else ipus
        # The first piece goes all the way through, and each later one waits for the slowest stage.
        slowest = max(self.piece_seconds / busy, self._uncut_seconds)
        return self.piece_seconds + (layout.batching.micro_batches - 1) * slowest

    @functools.cached_property
    def _uncut_seconds(self) -> float:
        return float(np.diff(self.forward + self.backward).max(initial=0))

    def splits(self, most_ipus: int) -> list[Split]:
        """For some numbers of IPUs, the fastest split that should fit."""
        if self.fixed:
            held = self._by_ipu(self.fixed, lambda *span: self._stage(*span)[2])
            fits = all(
                size + self.margins[role_of(ipu, len(held))] <= self.system.tile_bytes
                for ipu, size in enumerate(held)
            )
            choices = [self.fixed._replace(tile_bytes=tuple(held))] * (fits and len(held) <= most_ipus)
        elif self.tail:  # given names, the planner always brings a tied head back to IPU 0
            choices = self._choices(1, False, by_time=True) + self._choices(most_ipus, True, by_time=True)
        else:
            choices = self._choices(most_ipus, False, by_time=True)
        if len(choices) > _MOST_SPLITS:
            picks = np.unique(np.geomspace(1, len(choices), _MOST_SPLITS).round().astype(int))
            choices = [choices[pick - 1] for pick in picks]
        return [self._split(choice) for choice in choices]

    def room(self, split: Split) -> tuple[float, ...]:
        """The share of a tile that is left for temporaries on each IPU."""
        margins = [self.margins[role_of(ipu, len(split.held_bytes))] for ipu in range(len(split.held_bytes))]
        return tuple(1 - np.add(split.held_bytes, margins) / self.system.tile_bytes)

    def _split(self, choice: Choice) -> Split:
        cuts = choice.cuts[: len(choice.tile_bytes) - 1]
        stages = self.stages if self.fixed else tuple(self.names[self.positions[cut]] for cut in cuts)
        weights = self._by_ipu(choice, lambda start, stop, _: self.weights[stop] - self.weights[start])
        return Split(self._seconds(choice), stages, choice.tile_bytes, weights.max() * self.system.tiles)

    def _by_ipu(self, choice: Choice, amount: Callable[..., np.ndarray]) -> np.ndarray:
        """Sum `amount(start, stop, later_stages)` over each IPU's stages."""
        bounds, stages = np.array([0, *choice.cuts, len(self.positions) - 1]), len(choice.ipus)
        amounts = [amount(bounds[s], bounds[s + 1], stages - 1 - s) for s in range(stages)]
        return np.bincount(choice.ipus, amounts)

    def _stage(self, start: np.ndarray, stop: np.ndarray, later_stages: int) -> tuple[np.ndarray, ...]:
        forward, backward, held = super()._stage(start, stop, later_stages)
        is_last = later_stages <= (self.tail is not None)
        first, other = ("only", "last") if is_last else ("first", "middle")
        margin = np.where(start == 0, self.margins[first], self.margins[other])
        room = np.maximum(1 - (held + margin) / self.system.tile_bytes, 1e-3)
        slowdown = np.interp(np.log(room), np.log(np.maximum(self.proportions, 1e-3)), self.slowdowns)
        return forward * slowdown, backward * slowdown, held

    def _nearest(self, staging: Staging) -> Choice:
        """The candidate positions nearest to where each stage of a given staging starts."""
        staged = [(s, place) for s, place in zip(staging.stages, staging.outline.places) if s is not None]
        cuts = []
        for stage in range(1, len(staging.ipus)):
            place = next((place for s, place in staged if s >= stage), self.outline.places[-1])
            cuts.append(int(np.abs(self.positions - bisect.bisect_left(self.outline.places, place)).argmin()))
        return Choice(tuple(cuts), staging.ipus, ())

    def _keep_named_positions(self) -> None:
        """If there are too many, keep the narrowest in each stretch of the model's time and weights."""
        named = [i for i, at in enumerate(self.positions) if at in self.names]
        if len(named) > _MOST_POSITIONS:
            shares = (total / (total[-1] or 1) for total in (self.forward + self.backward, self.weights))
            stretch = (sum(shares, np.zeros(1)) * _MOST_POSITIONS / 2).astype(int)
            named.sort(
                key=lambda i: (self.entering[i], self.names[self.positions[i]].count("/")), reverse=True
            )
            named = list({stretch[i]: i for i in named}.values())
        kept = np.unique([0, len(self.positions) - 1, *(self.tail or ())[1:], *named])
        if self.tail:
            self.tail = int(kept.searchsorted(self.tail[0])), int(kept.searchsorted(self.tail[1]))
        for name in ("positions", "forward", "backward", "stashed", "weights", "entering", "sending"):
            setattr(self, name, getattr(self, name)[kept])
