"""Find the most that each tile holds, and when."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipujax.plan.tiles.memory import FOREVER, Buffer

_STEPS_AT_ONCE = 64  # so that their table of bytes stays in the host's cache


class Memory:
    """This holds the buffers of one replica, and finds the peaks that they make."""

    def __init__(self, buffers: Sequence[Buffer], ipus: int, tiles: int) -> None:
        self.buffers = [buffer for buffer in buffers if buffer.tile_bytes and buffer.stop > buffer.start]
        self.ipus = ipus
        self.tiles = tiles

    def __str__(self) -> str:
        lines = (
            f"{b.name}: {b.tile_bytes} B on {b.tiles} tiles from {b.first} of IPU {b.placement}, "
            + ("always" if b.stop == FOREVER else f"in supersteps {b.start} to {b.stop - 1}")
            for b in self.buffers
        )
        return "\n".join(lines)

    def without(self, category: str) -> "Memory":
        others = [buffer for buffer in self.buffers if buffer.category != category]
        return Memory(others, self.ipus, self.tiles)

    @functools.cached_property
    def _by_ipu(self) -> list[list[Buffer]]:
        by_ipu: list[list[Buffer]] = [[] for _ in range(self.ipus)]
        for buffer in self.buffers:
            for ipu in buffer.placement:
                by_ipu[ipu].append(buffer)
        return by_ipu

    @functools.cached_property
    def _peaks(self) -> np.ndarray:
        """The peaks and their supersteps, as `[bytes or superstep, ipu, tile]`."""
        return np.stack([_peaks(_Spans.of(buffers), self.tiles) for buffers in self._by_ipu], 1)

    @property
    def peak_bytes(self) -> np.ndarray:
        """The most that each tile holds, as `[ipu, tile]`."""
        return self._peaks[0]

    @property
    def peak_steps(self) -> np.ndarray:
        """The superstep at which each tile first reaches its peak."""
        return self._peaks[1]

    @functools.cached_property
    def peak_temporary_bytes(self) -> np.ndarray:
        """The temporaries on each IPU's fullest tile, when it is fullest."""
        held = (self.at_peak(ipu, tile) for ipu, tile in enumerate(self.peak_bytes.argmax(1).tolist()))
        return np.array([sum(b.tile_bytes for b in each if b.category == "temporaries") for each in held])

    def at_peak(self, ipu: int, tile: int) -> list[Buffer]:
        """List what a tile holds when it is fullest, largest first."""
        step = int(self.peak_steps[ipu, tile])
        held = (b for b in self._by_ipu[ipu] if b.start <= step < b.stop and b.is_on(ipu, tile, self.tiles))
        return sorted(held, key=lambda buffer: -buffer.tile_bytes)


class _Spans(NamedTuple):
    """This holds some buffers as an array for each of their numbers."""

    first: np.ndarray
    tiles: np.ndarray
    tile_bytes: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    @staticmethod
    def of(buffers: Sequence[Buffer]) -> "_Spans":
        fields = dict(zip(Buffer._fields, zip(*buffers)))
        return _Spans._make(np.array(fields.get(name, ()), np.int64) for name in _Spans._fields)

    def where(self, is_kept: np.ndarray) -> "_Spans":
        return _Spans._make(field[is_kept] for field in self)

    def live_bytes(self, steps: np.ndarray, tiles: int) -> np.ndarray:
        """Count the bytes at ascending steps, as `[step, tile]`, from the corners of each buffer."""
        corners = np.zeros((len(steps) + 1, tiles), np.int64)
        wraps, end = np.divmod(self.first + self.tiles, tiles)
        for step, size in ((self.start, self.tile_bytes), (self.stop, -self.tile_bytes)):
            row = np.searchsorted(steps, step)
            np.add.at(corners, (row, self.first), size)
            np.add.at(corners, (row, end), -size)
            np.add.at(corners[:, 0], row, wraps * size)
        return corners[:-1].cumsum(1).cumsum(0)

    def total_bytes(self, steps: np.ndarray) -> np.ndarray:
        """Count the bytes at each step, as if all the buffers lay on one tile."""
        piled = self._replace(first=np.zeros_like(self.first), tiles=np.ones_like(self.tiles))
        return piled.live_bytes(steps, 1)[:, 0]


def _peaks(spans: _Spans, tiles: int) -> np.ndarray:
    """Find the peaks of one IPU, as `[bytes or superstep, tile]`."""
    is_resident = (spans.start == 0) & (spans.stop == FOREVER)
    passing = spans.where(~is_resident)
    peaks, peak_steps = result = np.zeros((2, tiles), np.int64)
    steps = np.unique(passing.start)
    most_bytes = passing.total_bytes(steps)
    while len(steps):
        some = steps[:_STEPS_AT_ONCE]
        live = passing.where((passing.start <= some[-1]) & (passing.stop > some[0])).live_bytes(some, tiles)
        higher = np.flatnonzero(live.max(0) > peaks)
        peaks[higher] = live[:, higher].max(0)
        peak_steps[higher] = some[live[:, higher].argmax(0)]
        could_be_higher = (steps > some[-1]) & (most_bytes > peaks.min())
        steps = steps[could_be_higher]
        most_bytes = most_bytes[could_be_higher]
    peaks += spans.where(is_resident).live_bytes(np.zeros(1, int), tiles)[0]
    return result
