"""What each tile holds at each superstep.

Every tensor, temporary and piece of code is a `Buffer`: some bytes on a run of tiles, for a run of
supersteps. A loop's body follows the loop on the same time axis.
"""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ipujax.graph.control import wiring
from ipujax.graph.ir import Node, Site, Value
from ipujax.plan.tiles.exchanges import Phase
from ipujax.plan.tiles.layout import Layout, block_bytes
from ipujax.plan.tiles.program import Program, Superstep
from ipujax.timing import ceil_div

FOREVER = 2**62

# Bytes a tile, derived from compiler reports for BERT inference (graphcore/popliner,
# tests/test_popart_bert_inf.py) and a dense layer (graphcore/ipu_tensorflow_addons).
_RESERVED_BYTES = 2048  # stacks and the runtime: the dense layer's total, less its listed parts
_KERNEL_BYTES = 1600  # vertex code of one family, shared by all its uses: one matmul
_MULTICAST_BYTES = 420  # exchange code and vertex state of a distinct operation that multicasts: one matmul
_OPERATION_BYTES = 40  # the same for any other, and for each further kernel that it launches: one add
_CALL_BYTES = 24  # control code of each use: one add


class Buffer(NamedTuple):
    category: str
    site: Site
    first: int
    tiles: int
    tile_bytes: int
    start: int = 0
    stop: int = FOREVER
    value: Value | None = None
    node: Node | None = None

    @property
    def name(self) -> str:
        """The parameter's path, or the line that made the tensor."""
        if self.value is not None and self.value.name:
            return self.value.name
        return (
            self.category
            if self.node is None
            else f"{self.node.name} at {self.node.source or 'an unknown line'}"
        )

    def is_on(self, ipu: int, tile: int, tiles: int) -> bool:
        return ipu in self.site and (tile - self.first) % tiles < self.tiles


def resident(
    category: str, value: Value, site: Site, layout: Layout, copies: int = 1, replicas: int = 1
) -> Buffer:
    """A value's buffer. The tiles of a layout that spans several IPUs are dealt out among them."""
    width = len(site) * replicas
    size = block_bytes(value, layout.counts) * copies
    return Buffer(category, site, layout.first // width, ceil_div(layout.tiles, width), size, value=value)


def tensor_buffers(program: Program, start: int = 0, inputs: str = "arguments") -> list[Buffer]:
    """The buffers of a program whose first superstep is number `start`."""
    graph, stop = program.graph, start + program.length
    starts = np.cumsum(
        [start] + [1 + sum(body.length for body in step.bodies) for step in program.supersteps]
    )
    spans = list(zip(program.supersteps, starts[:-1].tolist(), starts[1:].tolist()))
    stops = {value: start for value in program.donated}
    for step, begin, end in spans:
        carried = wiring(step.nodes[0]).carried if step.bodies else ()
        for index, value in enumerate(step.operands):
            for root in program.views.roots(value):  # a loop's body takes over what it carries
                stops[root] = max(stops.get(root, 0), begin + 1 if index in carried else end)
    is_body = inputs == "activations"
    lasting = (*graph.outputs, *(value for value in graph.inputs if value not in program.donated))
    stops.update((root, stop + (not is_body)) for value in lasting for root in program.views.roots(value))

    def held(category: str, value: Value, begin: int, node: Node | None = None) -> Iterator[Buffer]:
        if value in program.layouts and value not in program.external:
            buffer = resident(
                category,
                value,
                program.sites[value],
                program.layouts[value],
                1,
                program.target.pooled_replicas,
            )
            yield buffer._replace(start=begin, stop=stops.get(value, begin + 1), node=node)

    buffers = [buffer for value in graph.inputs for buffer in held(inputs, value, start)]
    constants = (value for value in program.layouts if value.data is not None)
    buffers += (
        resident("constants", value, program.sites[value], program.layouts[value]) for value in constants
    )
    outputs = set() if is_body else set(graph.outputs)
    for step, begin, end in spans:
        late = _made_late(step)
        for index, value in enumerate(step.results):
            category = "results" if value in outputs else "activations"
            buffers += held(category, value, end if index < late else begin, step.nodes[-1])
        if size := _temporary_bytes(program, step, stops, end):
            buffers.append(_on_busy_tiles("temporaries", step, program, size)._replace(start=begin, stop=end))
        begin += 1
        for body in step.bodies:
            buffers += tensor_buffers(body, begin, "activations")
            begin += body.length
    return buffers


def _made_late(step: Superstep) -> int:
    """How many of the first results are counted only afterwards, since they reuse room counted here."""
    if step.bodies and step.name == "scan":
        return len(wiring(step.nodes[0]).carried)
    return len(step.results) if step.bodies or (step.rule and step.rule.in_place) else 0


def _temporary_bytes(program: Program, step: Superstep, stops: Mapping[Value, int], end: int) -> int:
    """In place, results overwrite exchange buffers and dying operands, and need only what those lack."""
    if not (step.rule and step.rule.in_place):
        return step.temporary_bytes
    received = {exchange.place for exchange in step.exchanges if exchange.phase is Phase.IN}
    counts = step.split.counts
    written = sum(
        tensor.block_elements(counts) * tensor.itemsize
        for value, tensor in zip(step.results, step.rule.results)
        if value not in program.external
    )
    reused = sum(
        tensor.block_elements(counts) * tensor.itemsize
        for index, (value, tensor) in enumerate(zip(step.operands, step.rule.operands))
        if index not in received and stops.get(value) == end and value not in program.external
    )
    return max(step.temporary_bytes, written - reused)


def _on_busy_tiles(category: str, step: Superstep, program: Program, size: int) -> Buffer:
    width = program.target.pooled_ipus(step.site)
    split = step.split
    node = step.nodes[-1] if category != "code" else None
    return Buffer(category, step.site, split.first // width, ceil_div(split.tiles, width), size, node=node)


def code_buffers(programs: Iterable[Program], tiles: int) -> list[Buffer]:
    """Equal operations on an IPU share their code, and each use adds a call."""
    totals: dict[tuple[Site, int, int], int] = collections.defaultdict(int)
    seen: set[object] = set()
    for program in programs:
        for step, _ in program.walk():
            kernel = step.rule.kernel if step.rule else "control"
            size = _CALL_BYTES
            for ipu in step.site:
                for key, shared in ((ipu, _RESERVED_BYTES), ((ipu, kernel), _KERNEL_BYTES)):
                    totals[(ipu,), 0, tiles] += shared * (key not in seen)
                    seen.add(key)
            if (key := (step.site, step.rule, step.split.counts)) not in seen:
                seen.add(key)
                size += _MULTICAST_BYTES if step.rule and len(step.rule.groups) > 2 else _OPERATION_BYTES
                if step.rule:
                    size += _OPERATION_BYTES * max(0, round(step.work.launches / step.split.serial) - 1)
                    size += step.rule.table_bytes(step.split.counts, step.split.turns)
            totals[_on_busy_tiles("code", step, program, 0)[1:4]] += size
    return [Buffer("code", *where, size) for where, size in totals.items()]


class Memory:
    """The buffers of one replica, and the peaks they make."""

    def __init__(self, buffers: Sequence[Buffer], ipus: int, tiles: int) -> None:
        self.buffers = [buffer for buffer in buffers if buffer.tile_bytes and buffer.stop > buffer.start]
        self.ipus, self.tiles = ipus, tiles

    def without(self, category: str) -> "Memory":
        return Memory(
            [buffer for buffer in self.buffers if buffer.category != category], self.ipus, self.tiles
        )

    def live_bytes(self, ipu: int) -> Iterator[tuple[int, np.ndarray]]:
        """The bytes on each tile, at each superstep where they change. The array is reused."""
        changes: dict[int, list[tuple[int, int, int]]] = collections.defaultdict(list)
        for buffer in self.buffers:
            if ipu in buffer.site:
                changes[buffer.start].append((buffer.first, buffer.tiles, buffer.tile_bytes))
                changes[buffer.stop].append((buffer.first, buffer.tiles, -buffer.tile_bytes))
        live = np.zeros(self.tiles, np.int64)
        for step in sorted(changes.keys() - {FOREVER}):
            for first, tiles, size in changes[step]:
                live[first : first + tiles] += size
                if first + tiles > self.tiles:
                    live[: first + tiles - self.tiles] += size
            yield step, live

    @cached_property
    def _peaks(self) -> tuple[np.ndarray, np.ndarray]:
        peaks, steps = np.zeros((2, self.ipus, self.tiles), np.int64)
        for ipu in range(self.ipus):
            for step, live in self.live_bytes(ipu):
                np.putmask(steps[ipu], live > peaks[ipu], step)
                np.maximum(peaks[ipu], live, out=peaks[ipu])
        return peaks, steps

    @property
    def peak_bytes(self) -> np.ndarray:
        """`[ipu, tile]`"""
        return self._peaks[0]

    @property
    def peak_steps(self) -> np.ndarray:
        """The superstep at which each tile first reaches its peak."""
        return self._peaks[1]

    def at_peak(self, ipu: int, tile: int) -> list[Buffer]:
        """What a tile holds when it is fullest, largest first."""
        step = self.peak_steps[ipu, tile]
        held = (b for b in self.buffers if b.start <= step < b.stop and b.is_on(ipu, tile, self.tiles))
        return sorted(held, key=lambda buffer: -buffer.tile_bytes)
