"""The copies of a pipeline that cost less than their sum, because they are made at the same time."""

import collections
from collections.abc import Sequence

import numpy as np

from ipujax.hardware import System
from ipujax.plan.partition.slots import Pipeline
from ipujax.plan.tiles.exchanges import Level
from ipujax.plan.tiles.program import Program
from ipujax.timing import Work

_IO_TILE_SHARE = 0.9  # of an I/O tile that data may fill (graphcore/tensorflow, ipu/config.py)


def overlaps(pipeline: Pipeline, slots: Sequence[Program], system: System) -> np.ndarray:
    """By what factor overlap multiplies the work of each IPU's slots: `[IPU, field of Work]`."""
    counts = np.sum([program.work_by_ipu() for program in slots], 0)
    factors = np.ones_like(counts)
    if pipeline.schedule.period == 1:
        for ipu, by_target in _sent_bytes(pipeline, slots).items():
            # A tick's copies are made together, so only those to one IPU wait for each other.
            factors[ipu, Work._fields.index("link_bytes")] = max(by_target.values()) / by_target.total()
    host = Work._fields.index("host_bytes")
    # The first piece must still arrive, and the last must leave.
    factors[counts[:, host] <= io_tile_bytes(system), host] = 1 / pipeline.schedule.pieces
    return factors


def io_tile_bytes(system: System) -> float:
    """The most of one piece's inputs and outputs that an IPU's I/O tiles can hold."""
    return _IO_TILE_SHARE * system.io_tiles * system.tile_bytes


def _sent_bytes(pipeline: Pipeline, slots: Sequence[Program]) -> dict[int, collections.Counter[object]]:
    """The bytes that each IPU's slots send over the links, by where they go."""
    sent: dict[int, collections.Counter[object]] = collections.defaultdict(collections.Counter)
    for slot, program in zip(pipeline.slots, slots):
        for step, runs in program.walk():
            for exchange in step.exchanges:
                if exchange.level is Level.LINK and exchange.value.nbytes and runs:
                    sent[slot.ipu][exchange.memories[1].site] += runs * exchange.value.nbytes
    return sent
