"""Keep inputs and outputs off the chip, with a copy wherever they are used or made."""

import functools
from collections.abc import Container, Mapping
from typing import NamedTuple

from ipujax.graph.control import is_cond, is_scan, wiring
from ipujax.graph.ir import COPY, OFF_CHIP, Graph, Node, Shape, Value, producers
from ipujax.graph.outlined import CALL, OutlinedFunction
from ipujax.ops import is_pointwise, is_product, is_view, traits
from ipujax.plan.offload.casts import with_late_casts
from ipujax.plan.tiles.exchanges import Level


class Offloading(NamedTuple):
    """An offloading lists a graph's inputs and outputs that are off the chip, each with its channel."""

    inputs: Mapping[Value, str]
    outputs: Mapping[int, str]
    spilled: Container[Shape]


def insert_offload_copies(graph: Graph, offloading: Offloading) -> Graph:
    """Insert the copies for a graph whose given inputs and outputs are at the host or in Streaming Memory.

    What comes from the host is sent once. Streaming Memory is read again after each matmul or loop,
    so that a weight does not stay on the chip from its forward to its backward use. Elementwise work
    and reductions use it directly, a slice at a time, so an update needs little memory. What elementwise
    work or a branch makes from it goes back there, if its shape is among the `spilled`.
    """
    inputs, outputs, spilled = offloading
    if not inputs and not outputs:
        return graph
    graph = with_late_casts(graph, {value for value, channel in inputs.items() if channel == Level.STREAMING})
    remote, placements, nodes = dict(inputs), {**graph.placements, **dict.fromkeys(inputs, OFF_CHIP)}, []
    loaded: dict[str, dict[tuple[Value, object], Value]] = {Level.HOST: {}, Level.STREAMING: {}}
    only_stored = {graph.outputs[index] for index, channel in outputs.items() if channel == Level.STREAMING}
    only_stored -= {
        value for index, value in enumerate(graph.outputs) if outputs.get(index) != Level.STREAMING
    }
    readers = [node for node in graph.nodes if not only_stored.isdisjoint(node.inputs)]
    only_stored -= {value for node in readers if not is_pointwise(node) for value in node.inputs}

    @functools.cache
    def streaming_in(
        outlined: OutlinedFunction, operands: tuple[int, ...], results: tuple[int, ...]
    ) -> OutlinedFunction:
        streamed = {outlined.graph.inputs[index]: Level.STREAMING for index in operands}
        inside = Offloading(streamed, dict.fromkeys(results, Level.STREAMING), spilled)
        return OutlinedFunction(insert_offload_copies(outlined.graph, inside))

    def load(value: Value, reader: Node) -> Value:
        if value not in remote:
            return value
        copies, key = loaded[remote[value]], (value, reader.placement)
        if key not in copies:
            copies[key] = value.another()
            nodes.append(reader.beside(COPY, (value,), copies[key], channel=remote[value]))
        return copies[key]

    for node in graph.nodes:
        is_on_chip = remote.keys().isdisjoint(node.inputs) and only_stored.isdisjoint(node.outputs)
        if is_on_chip and not node.bodies and not is_product(node):
            nodes.append(node)
            continue
        streamed = [i for i, value in enumerate(node.inputs) if remote.get(value) == Level.STREAMING]
        if streamed == [0] and is_view(node) and len(node.inputs) == 1:
            remote.update(dict.fromkeys(node.outputs, Level.STREAMING))
        elif streamed == [0] and (traits(node).is_lookup or node.scope.stationary):  # moves only its rows
            operands = node.inputs[0], *(load(value, node) for value in node.inputs[1:])
            node = node.replace(inputs=operands, channel=Level.STREAMING)
            if traits(node).is_update:
                remote[node.outputs[0]], placements[node.outputs[0]] = Level.STREAMING, OFF_CHIP
        elif node.channel == Level.LINK and node.inputs[0] in remote:
            node = node.replace(channel=remote[node.inputs[0]])
        else:
            left = set(streamed) if is_pointwise(node) or traits(node).is_reduction else set()
            stored = set()
            if is_cond(node) or is_pointwise(node):
                stored = {v for v in node.outputs if v in only_stored or (streamed and v.shape in spilled)}
            elif is_scan(node):
                stored = only_stored.intersection(node.outputs[len(wiring(node).carried) :])
            elif node.primitive is CALL:
                left, stored = set(streamed), only_stored.intersection(node.outputs)
                results = tuple(index for index, value in enumerate(node.outputs) if value in stored)
                outlined = streaming_in(node.params["outlined"], tuple(streamed), results)
                node = node.replace(params={**node.params, "outlined": outlined})
            if node.bodies:
                left = set(streamed).difference(wiring(node).carried)
                node = _streaming_inside(node, left, stored, spilled)
            node = node.reading(tuple(v if i in left else load(v, node) for i, v in enumerate(node.inputs)))
            remote.update(dict.fromkeys(stored, Level.STREAMING))
            placements.update(dict.fromkeys(stored, OFF_CHIP))
        nodes.append(node)
        if is_product(node) or node.bodies:
            loaded[Level.STREAMING].clear()

    results, made_by = list(graph.outputs), producers(nodes)
    for index, value in enumerate(results):
        maker = made_by.get(value) or Node(COPY, (), (), placement=graph.placement(value))
        if index not in outputs:
            results[index] = value if value in inputs else load(value, maker)
        elif placements.get(value) != OFF_CHIP:
            results[index] = value.another()
            placements[results[index]] = OFF_CHIP
            placement = graph.placements.get(value, maker.placement)
            nodes.append(
                maker.beside(COPY, (value,), results[index], channel=outputs[index], placement=placement)
            )
    return Graph(graph.inputs, tuple(nodes), tuple(results), placements)


def _streaming_inside(node: Node, operands: set[int], results: set[Value], spilled: Container[Shape]) -> Node:
    """Let a loop stream one layer of its weights at a time, and let bodies store results as they go."""
    stored = {index: Level.STREAMING for index, value in enumerate(node.outputs) if value in results}
    bodies = []
    for body, wires in zip(node.bodies, wiring(node).operands):
        streamed = {value: Level.STREAMING for value, index in zip(body.inputs, wires) if index in operands}
        copies = {v: v.another() for i, v in enumerate(body.outputs) if v in streamed and i not in stored}
        passed = tuple(node.beside(COPY, (value,), copy) for value, copy in copies.items())
        outputs = tuple(v if i in stored else copies.get(v, v) for i, v in enumerate(body.outputs))
        body = body._replace(nodes=body.nodes + passed, outputs=outputs)
        bodies.append(insert_offload_copies(body, Offloading(streamed, stored, spilled)))
    return node.replace(bodies=tuple(bodies))
