"""The automatic split: the cuts with the least time for the slowest IPU, among those that should fit.

The piece is planned once, on one IPU of unbounded size, which gives each equation's time and stashed
bytes. Dynamic programming then tries every number of IPUs. Memory is only estimated here, so the caller
plans the choice in earnest and reports back what did not fit.
"""

import collections
from typing import NamedTuple

import numpy as np

from ipujax.graph.ir import Graph
from ipujax.graph.outline import Outline
from ipujax.plan import routes
from ipujax.plan.options import Options
from ipujax.plan.partition.schedule import Batching, Schedule
from ipujax.plan.partition.stacks import between_layers, with_scans_cut
from ipujax.plan.partition.stages import Flow, Staging, by_cuts
from ipujax.plan.tiles.supersteps import Tiler
from ipujax.plan.tiles.target import Target
from ipujax.timing import Work, seconds_by_kind

_LEAST_MARGIN = 0.1  # of a tile, for code and temporaries
_ACCUMULATION_SLOTS_PER_BYTE = 0.5


class Choice(NamedTuple):
    cuts: tuple[int, ...]  # among the candidate positions
    ipus: tuple[int, ...]
    tile_bytes: tuple[float, ...]  # estimated for each IPU, without the margin


class Balancer:
    def __init__(
        self, whole: Outline, states: int, options: Options, batching: Batching, state_ratio: float
    ) -> None:
        """`state_ratio` is the optimizer state that an IPU holds for each byte of trained parameters."""
        self.whole, self.states, self.system, self.batching = whole, states, options.system, batching
        self.outline = with_scans_cut(whole, between_layers(whole))
        flow, length = Flow(self.outline, states), len(self.outline.places)
        positions = {flow.cut_before(anchor) for anchor in flow.anchors}
        self.positions = np.array(
            sorted({0, length, *(p for p in positions if np.isfinite(flow.crossing_bytes[p]))})
        )
        self.margins = collections.defaultdict[str, float](lambda: _LEAST_MARGIN * self.system.tile_bytes)

        flat = self.outline.flattened([None] * length, batching.training)
        seconds, (weights, trained) = _seconds_by_origin(flat, length, options), np.zeros((2, length))
        kinds = {value: part.kind for value, part in zip(self.outline.graph.inputs, self.outline.parts)}
        for weight, uses in flow.uses.items():
            weights[uses[0]] += weight.nbytes / self.system.tiles
            trained[uses[0]] += weight.nbytes / self.system.tiles * (kinds[weight] == "trained")
        seconds[1] += trained * _ACCUMULATION_SLOTS_PER_BYTE / self.system.clock_hz
        stashed = _stashed_by_origin(flat, len(self.outline.parts), length) / self.system.tiles
        # Running totals at each candidate position.
        self.forward, self.backward, self.stashed, self.resident = (
            np.concatenate([[0], amounts.cumsum()])[self.positions]
            for amounts in (*seconds, stashed, weights + trained * (1 + state_ratio))
        )
        crossing = flow.crossing_bytes[self.positions]
        self.entering = crossing / self.system.tiles
        sent = np.array([routes.link_copy(self.system, 0, 1, size) for size in crossing], float)
        self.sending = seconds_by_kind(sent, self.system).sum(-1) * (crossing > 0)

        self.tail, self.copy_bytes = None, 0.0
        if tail := flow.tied_tail():
            self.tail = (
                int(self.positions.searchsorted(tail[0], "right")),
                int(self.positions.searchsorted(tail[1])),
            )
            self.copy_bytes = weights[tail[0]] + trained[tail[0]]

    def best(self, most_ipus: int) -> Choice:
        """The fastest choice that should fit, or else the one that overflows least."""
        tails = [False, True] if self.tail else [False]
        choices = [choice for tail in tails for choice in self._choices(most_ipus, tail, by_time=True)]
        if choices:  # another IPU must earn its place
            return min(choices, key=lambda choice: self._seconds(choice) * 1.005 ** len(choice.tile_bytes))
        choices = [choice for tail in tails for choice in self._choices(most_ipus, tail, by_time=False)]
        return min(choices, key=lambda choice: max(choice.tile_bytes))

    def staging(self, choice: Choice) -> Staging:
        cuts = [self.outline.places[self.positions[cut]] for cut in choice.cuts]
        return by_cuts(self.whole, self.states, cuts, choice.ipus)

    def overflowed(self, choice: Choice, ipu: int, tile_bytes: int) -> None:
        """Learn that an IPU would need at least this much, and leave more room on those like it."""
        role, needed = role_of(ipu, len(choice.tile_bytes)), max(tile_bytes, self.system.tile_bytes + 1)
        self.margins[role] = max(self.margins[role], needed - choice.tile_bytes[ipu])

    def _stage(self, start: np.ndarray, stop: np.ndarray, later_stages: int) -> tuple[np.ndarray, ...]:
        """Forward seconds, backward seconds and bytes a tile of the stages between these candidates."""
        batching, schedule = self.batching, Schedule.of(self.batching, later_stages + 1)
        forward, backward = (total[stop] - total[start] for total in (self.forward, self.backward))
        stashed = self.stashed[stop] - self.stashed[start]
        depth = schedule.depth(0, schedule.backward_slot(0))
        if batching.recompute and later_stages:
            backward, stashed = backward + forward, stashed + self.entering[start] * depth
        else:
            stashed = stashed * depth
        held = (
            self.resident[stop]
            - self.resident[start]
            + stashed
            + 2 * (self.entering[start] + self.entering[stop])
        )
        return forward + self.sending[stop], backward + self.sending[start] * batching.training, held

    def _choices(self, most_ipus: int, tail: bool, by_time: bool) -> list[Choice]:
        """The best choice for each number of IPUs, built from the last stage back."""
        last = len(self.positions) - 1
        least_first, end = self.tail if tail and self.tail else (0, last)
        tail_forward, tail_backward, tail_bytes = (
            self._stage(np.array(end), np.array(last), 0) if tail else (0, 0, 0)
        )
        start, stop = np.ogrid[: end + 1, : end + 1]
        rest, choices = np.where(np.arange(end + 1) == end, 0, np.inf), []
        # For each later stage: its best stop, and its bytes.
        following: list[tuple[np.ndarray, np.ndarray]] = []
        for ipus in range(1, min(most_ipus, end) + 1 if end else 2):
            forward, backward, held = self._stage(start, stop, ipus - 1 + tail)
            held = held + self.copy_bytes * (ipus == 1 and not tail) * (start > 0)

            def score(seconds: np.ndarray, held: np.ndarray, role: str) -> np.ndarray:
                if not by_time:
                    return held + self.margins[role]
                return np.where(held + self.margins[role] <= self.system.tile_bytes, seconds, np.inf)

            first = score(
                forward[0] + backward[0] + tail_forward + tail_backward,
                held[0] + tail_bytes,
                role_of(0, ipus),
            )
            first = np.where(stop[0] >= min(max(least_first, 1), end), np.maximum(first, rest), np.inf)
            if np.isfinite(first.min()) and not (tail and ipus == 1):
                stops, sizes = [int(first.argmin())], [float((held[0] + tail_bytes)[first.argmin()])]
                for next_stop, size in reversed(following):
                    sizes.append(float(size[stops[-1]]))
                    stops.append(int(next_stop[stops[-1]]))
                choices.append(
                    Choice(tuple(stops if tail else stops[:-1]), (*range(ipus), *[0] * tail), tuple(sizes))
                )
            scores = score(forward + backward, held, "last" if ipus == 1 else "middle")
            # The small second term breaks ties towards stages of even length.
            scores = np.where(start < stop, np.maximum(scores, rest) + 1e-6 * scores, np.inf)
            rest, picks = scores.min(1), scores.argmin(1)
            following.append((picks, held[start[:, 0], picks]))
        return choices

    def _seconds(self, choice: Choice) -> float:
        schedule = Schedule.of(self.batching, len(choice.ipus))
        bounds = 0, *choice.cuts, len(self.positions) - 1
        seconds = np.zeros((schedule.slots, max(choice.ipus) + 1))
        for stage, ipu in enumerate(choice.ipus):
            later = len(choice.ipus) - 1 - stage
            forward, backward, _ = self._stage(np.array(bounds[stage]), np.array(bounds[stage + 1]), later)
            seconds[stage, ipu] += forward
            seconds[schedule.backward_slot(stage), ipu] += backward
        working, repeats = schedule.phases()
        return float((working @ seconds).max(1) @ repeats)


def role_of(ipu: int, ipus: int) -> str:
    return "only" if ipus == 1 else {0: "first", ipus - 1: "last"}.get(ipu, "middle")


def _seconds_by_origin(flat: Graph, origins: int, options: Options) -> np.ndarray:
    """`[forward or backward, origin]`"""
    target = Target(options.system, options.proportions(1), options.partials)
    counts = np.zeros((2, origins, len(Work._fields)))
    for step, runs in Tiler(target).program(flat).walk():
        scope = step.nodes[-1].scope
        if scope.origin is not None:
            counts[scope.backward, scope.origin] += np.multiply(step.work, runs)
    return seconds_by_kind(counts, options.system).sum(-1)


def _stashed_by_origin(flat: Graph, parts: int, origins: int) -> np.ndarray:
    """The bytes that each equation's backward pass needs of the forward pass."""
    stashed, forward = np.zeros(origins), set()
    varying = set(flat.inputs[parts:])
    for node in flat.nodes:
        if not node.scope.backward and not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            forward.update(node.outputs if node.name != "broadcast_in_dim" else ())
        elif node.scope.backward and node.scope.origin is not None:
            stashed[node.scope.origin] += sum(value.nbytes for value in forward.intersection(node.inputs))
            forward.difference_update(node.inputs)
    return stashed
