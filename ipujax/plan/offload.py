"""Keep inputs and outputs off the chip, with a copy wherever they are used or made."""

from collections.abc import Mapping

from ipujax.graph.control import wiring
from ipujax.graph.ir import COPY, OFF_CHIP, Graph, Node, Value, producers
from ipujax.ops import PRODUCTS, is_pointwise, is_view
from ipujax.plan.casts import with_late_casts


def offload(graph: Graph, inputs: Mapping[Value, str], outputs: Mapping[int, str]) -> Graph:
    """`inputs` and `outputs` name a channel each: "host" or "streaming".

    What comes from the host is sent once. Streaming Memory is read again after each matmul or loop,
    so that a weight does not stay on the chip from its forward to its backward use. Elementwise work
    reads and writes it directly, a slice at a time, so an update needs little room.
    """
    if not inputs and not outputs:
        return graph
    graph = with_late_casts(graph, {value for value, channel in inputs.items() if channel == "streaming"})
    remote, sites, nodes = dict(inputs), {**graph.sites, **dict.fromkeys(inputs, OFF_CHIP)}, []
    loaded: dict[str, dict[tuple[Value, object], Value]] = {"host": {}, "streaming": {}}

    def load(value: Value, reader: Node) -> Value:
        if value not in remote:
            return value
        copies, key = loaded[remote[value]], (value, reader.site)
        if key not in copies:
            copies[key] = value.twin()
            nodes.append(reader.beside(COPY, (value,), copies[key], channel=remote[value]))
        return copies[key]

    for node in graph.nodes:
        streamed = [i for i, value in enumerate(node.inputs) if remote.get(value) == "streaming"]
        if streamed == [0] and is_view(node) and len(node.inputs) == 1:
            remote.update(dict.fromkeys(node.outputs, "streaming"))
        elif streamed == [0] and node.name in ("gather", "dynamic_slice"):  # fetches only the rows it needs
            operands = node.inputs[0], *(load(value, node) for value in node.inputs[1:])
            node = node._replace(inputs=operands, channel="streaming")
        elif node.channel == "link" and node.inputs[0] in remote:
            node = node._replace(channel=remote[node.inputs[0]])
        else:
            left = set(streamed) if is_pointwise(node) else set()
            if node.bodies and (left := set(streamed).difference(wiring(node).carried)):
                node = _streaming_inside(node, left)
            node = node._replace(
                inputs=tuple(v if i in left else load(v, node) for i, v in enumerate(node.inputs))
            )
        nodes.append(node)
        if node.name in PRODUCTS or node.bodies:
            loaded["streaming"].clear()

    results, made_by = list(graph.outputs), producers(nodes)
    needed_whole = {value for node in nodes if not is_pointwise(node) for value in node.inputs}
    needed_whole.update(value for index, value in enumerate(results) if index not in outputs)
    unread = {results[index] for index, channel in outputs.items() if channel == "streaming"} - needed_whole
    unread.difference_update(value for node in nodes for value in node.inputs)
    branched = unread.intersection(value for node in nodes if node.name == "cond" for value in node.outputs)
    nodes[:] = [_stored_inside(node, branched) for node in nodes]
    for index, value in enumerate(results):
        maker = made_by.get(value) or Node(COPY, (), (), site=graph.site(value))
        if index not in outputs:
            results[index] = value if value in inputs else load(value, maker)
        elif value in branched or (
            outputs[index] == "streaming"
            and value in made_by
            and is_pointwise(maker)
            and value not in needed_whole
        ):
            sites[value] = OFF_CHIP
        elif value not in inputs:
            results[index] = value.twin()
            sites[results[index]] = OFF_CHIP
            site = graph.sites.get(value, maker.site)
            nodes.append(maker.beside(COPY, (value,), results[index], channel=outputs[index], site=site))
    return Graph(graph.inputs, tuple(nodes), tuple(results), sites)


def _streaming_inside(node: Node, operands: set[int]) -> Node:
    """A loop reads Streaming Memory on each trip, and so one layer of stacked weights at a time."""
    bodies = []
    for body, wires in zip(node.bodies, wiring(node).operands):
        streamed = {value: "streaming" for value, index in zip(body.inputs, wires) if index in operands}
        copies = {value: value.twin() for value in body.outputs if value in streamed}
        passed = tuple(node.beside(COPY, (value,), copy) for value, copy in copies.items())
        outputs = tuple(copies.get(value, value) for value in body.outputs)
        bodies.append(offload(body._replace(nodes=body.nodes + passed, outputs=outputs), streamed, {}))
    return node._replace(bodies=tuple(bodies))


def _stored_inside(node: Node, values: set[Value]) -> Node:
    """Each branch writes these results to Streaming Memory itself, so they are never all on the chip."""
    stored = {index: "streaming" for index, value in enumerate(node.outputs) if value in values}
    return node._replace(bodies=tuple(offload(body, {}, stored) for body in node.bodies)) if stored else node
