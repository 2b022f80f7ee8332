"""Find what each tile holds at each superstep.

Every tensor, temporary and block of code is a `Buffer`: some bytes on a run of tiles, for a run of
supersteps. A loop's body follows the loop on the same time axis.
"""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ipujax.graph.control import is_scan, wiring
from ipujax.graph.ir import Node, Placement, Shape, Value
from ipujax.ops import Rule
from ipujax.plan.tiles.exchanges import Direction
from ipujax.plan.tiles.layout import Layout, Split, block_bytes
from ipujax.plan.tiles.program import Program, Superstep
from ipujax.plan.tiles.target import Target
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
    """A buffer is some bytes on each of a run of tiles, for a run of supersteps."""

    category: str
    placement: Placement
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
        if self.node is None:
            return self.category
        return f"{self.node.name} at {self.node.source or 'an unknown line'}"

    def is_on(self, ipu: int, tile: int, tiles: int) -> bool:
        return ipu in self.placement and (tile - self.first) % tiles < self.tiles


def resident(
    category: str, value: Value, placement: Placement, layout: Layout, copies: int = 1, replicas: int = 1
) -> Buffer:
    """Return a buffer that holds a value for the whole plan."""
    size = block_bytes(value, layout.counts) * copies
    return Buffer(category, placement, *_per_ipu(layout, len(placement) * replicas), size, value=value)


def _per_ipu(run: Layout | Split, ipus: int) -> tuple[int, int]:
    """Return the first tile and the count of tiles on each of the IPUs that a run of tiles spans."""
    return run.first // ipus, ceil_div(run.tiles, ipus)


def tensor_buffers(program: Program, start: int = 0, inputs: str = "arguments") -> list[Buffer]:
    """Return the buffers of a program whose first superstep is number `start`."""
    graph, stop = program.graph, start + program.length
    starts = list(itertools.accumulate((step.length for step in program.supersteps), initial=start))
    spans = list(zip(program.supersteps, starts, starts[1:]))
    stops = dict.fromkeys(program.donated, start)
    for step, begin, end in spans:
        operands = step.operands
        if step.bodies and not step.is_call:  # the body takes over what a loop carries
            carried = wiring(step.nodes[0]).carried
            stops.update(dict.fromkeys(program.views.all_roots(operands), begin + 1))
            operands = operands[: carried.start] + operands[carried.stop :]
        for root in program.views.all_roots(operands):
            stops[root] = end
    is_body = inputs == "activations"
    lasting = (*graph.outputs, *(value for value in graph.inputs if value not in program.donated))
    last = stop if is_body else stop + 1
    stops.update((root, last) for value in lasting for root in program.views.roots(value))

    pooled_ipus = program.target.pooled_ipus
    buffers = []

    def hold(category: str, value: Value, begin: int, node: Node | None = None) -> None:
        if (layout := program.layouts.get(value)) and value not in program.external:
            placement = program.placements[value]
            first, tiles = _per_ipu(layout, pooled_ipus(placement))
            size = block_bytes(value, layout.counts)
            end = stops.get(value, begin + 1)
            buffers.append(Buffer(category, placement, first, tiles, size, begin, end, value, node))

    for value in graph.inputs:
        hold(inputs, value, start)
    constants = (value for value in program.layouts if value.data is not None)
    for value in constants:
        placement, layout = program.placements[value], program.layouts[value]
        buffers.append(
            resident("constants", value, placement, layout, replicas=program.target.pooled_replicas)
        )
    outputs = set() if is_body else set(graph.outputs)
    of_outlined = functools.cache(lambda body: tensor_buffers(body, 0, "activations"))
    for step, begin, end in spans:
        late = _made_late(step)
        for index, value in enumerate(step.results):
            category = "results" if value in outputs else "activations"
            hold(category, value, end if index < late else begin, step.nodes[-1])
        if size := _temporary_bytes(program, step, stops, end):
            first, tiles = _per_ipu(step.split, pooled_ipus(step.placement))
            buffers.append(
                Buffer("temporaries", step.placement, first, tiles, size, begin, end, node=step.nodes[-1])
            )
        if step.is_call:
            buffers += _called(of_outlined(step.bodies[0]), step, begin, program.target)
            continue
        begin += 1
        for body in step.bodies:
            buffers += tensor_buffers(body, begin, "activations")
            begin += body.length
    return buffers


def _called(buffers: Iterable[Buffer], call: Superstep, start: int, target: Target) -> list[Buffer]:
    """Move the buffers of an outlined function's body to the tiles and the time of one call."""
    shift, _ = _per_ipu(call.split, target.pooled_ipus(call.placement))
    tiles = target.system.tiles
    return [
        Buffer(
            category, placement, (first + shift) % tiles, count, size, start + begin, start + end, value, node
        )
        for category, placement, first, count, size, begin, end, value, node in buffers
    ]


def _made_late(step: Superstep) -> int:
    """Return how many of the first results are counted only afterwards, since they reuse memory."""
    if step.is_call:
        return 0
    if step.bodies and is_scan(step.nodes[0]):
        return len(wiring(step.nodes[0]).carried)
    return len(step.results) if step.bodies or (step.rule and step.rule.in_place) else 0


def _temporary_bytes(program: Program, step: Superstep, stops: Mapping[Value, int], end: int) -> int:
    """Count a superstep's temporaries. In place, results reuse exchange buffers and dying operands."""
    if not (step.rule and step.rule.in_place):
        return step.temporary_bytes
    received = [exchange.position for exchange in step.exchanges if exchange.direction is Direction.IN]
    operand_bytes, result_bytes = _block_bytes(step.rule, step.split.parallel, step.split.serial_splits)
    lacking_bytes = 0
    for value, size in zip(step.results, result_bytes):
        if value not in program.external:
            lacking_bytes += size
    for position, (value, size) in enumerate(zip(step.operands, operand_bytes)):
        if position not in received and stops.get(value) == end and value not in program.external:
            lacking_bytes -= size
    return max(step.temporary_bytes, lacking_bytes)


@functools.lru_cache(2**12)
def _block_bytes(rule: Rule, parallel: Shape, serial_splits: Shape) -> list[list[int]]:
    """Return the size of each operand's block, and of each result's."""
    counts = Split(parallel, serial_splits, ()).counts
    return [
        [tensor.block_elements(counts) * tensor.itemsize for tensor in tensors]
        for tensors in (rule.operands, rule.results)
    ]


def code_buffers(programs: Iterable[Program], tiles: int) -> list[Buffer]:
    """Return the buffers of code. Equal operations on an IPU share theirs, and each use adds a call."""
    totals: dict[tuple[Placement, int, int], int] = collections.defaultdict(int)
    seen: set[object] = set()
    for program in programs:
        for step, shift in _with_shifts(program):
            size = _CALL_BYTES
            if (operation := (step.placement, step.rule, step.split.counts)) not in seen:
                seen.add(operation)
                size += _own_code_bytes(step)
                kernel = step.rule.kernel if step.rule else "control"
                for ipu in step.placement:
                    for key, shared in ((ipu, _RESERVED_BYTES), ((ipu, kernel), _KERNEL_BYTES)):
                        if key not in seen:
                            totals[(ipu,), 0, tiles] += shared
                            seen.add(key)
            ipus = program.target.pooled_ipus(step.placement)
            first, count = _per_ipu(step.split, ipus)
            totals[step.placement, (first + shift // ipus) % program.target.system.tiles, count] += size
    return [Buffer("code", *where, size) for where, size in totals.items()]


def _with_shifts(program: Program, shift: int = 0) -> Iterator[tuple[Superstep, int]]:
    """Yield every superstep that has code, and the tile from which a call runs it."""
    for step in program.supersteps:
        if not step.is_call:
            yield step, shift
        for body in step.bodies:
            yield from _with_shifts(body, shift + step.split.first)


def _own_code_bytes(step: Superstep) -> int:
    if step.rule is None:
        return _OPERATION_BYTES
    first_bytes = _MULTICAST_BYTES if len(step.rule.groups) > 2 else _OPERATION_BYTES
    kernels = step.rule.distinct_kernels(step.work.launches / step.split.serial)
    further_bytes = _OPERATION_BYTES * max(0, round(kernels) - 1)
    return first_bytes + further_bytes + step.rule.table_bytes(step.split.counts, step.split.serial_splits)
