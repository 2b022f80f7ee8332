"""Weights that stay: an argument is laid out for the first product that reads it, if that gains."""

from collections.abc import Iterator, Sequence

from ipujax import ops
from ipujax.graph.control import wiring
from ipujax.graph.ir import Graph, Node, Value
from ipujax.ops.rearranging import Origin, Storage
from ipujax.ops.views import source_axes
from ipujax.plan.tiles.layout import Layout
from ipujax.plan.tiles.search import weight_stationary_layout
from ipujax.plan.tiles.target import Target

Axes = tuple[int | None, ...]  # the argument's axis behind each axis of a view of it


def weight_stationary_layouts(
    graph: Graph, arguments: Sequence[Value], target: Target
) -> dict[Value, Layout]:
    """Of those arguments that gain by it, from tile 0."""
    layouts = {}
    unread = {value for value in arguments if len(value.shape) > 1}
    shown: dict[Value, tuple[Value, Axes]] = {
        value: (value, tuple(range(len(value.shape)))) for value in unread
    }
    for node, position, argument, axes in _products(graph, shown):
        if argument not in unread or node.placement != graph.placement(argument):
            continue
        unread.remove(argument)
        storages = [Storage.plain(value.shape) for value in node.inputs]
        storages[position] = Storage.plain(node.inputs[position].shape, Origin.ARGUMENT)
        rule = ops.describe(node, target.system, target.partials).reading(storages)
        if layout := weight_stationary_layout(rule, position, target.budget(node.placement)):
            own = [axes.index(axis) if axis in axes else None for axis in range(len(argument.shape))]
            counts = tuple(1 if axis is None else layout.counts[axis] for axis in own)
            strides = tuple(0 if axis is None else layout.strides[axis] for axis in own)
            layouts[argument] = Layout(counts, strides)
    return layouts


def _products(
    graph: Graph, shown: dict[Value, tuple[Value, Axes]]
) -> Iterator[tuple[Node, int, Value, Axes]]:
    """Each product that reads an argument, through loops and through views that keep its blocks intact."""
    for node in graph.nodes:
        if ops.is_product(node):
            yield from (
                (node, position, *shown[value])
                for position, value in enumerate(node.inputs)
                if value in shown
            )
        elif node.bodies:
            wires = wiring(node)
            for body, operands in zip(node.bodies, wires.operands):
                fixed = ((inner, i) for inner, i in zip(body.inputs, operands) if i not in wires.carried)
                whole = ((inner, node.inputs[i]) for inner, i in fixed if i not in wires.sliced)
                yield from _products(body, {inner: shown[outer] for inner, outer in whole if outer in shown})
        elif node.inputs and node.inputs[0] in shown and (sources := source_axes(node)) is not None:
            argument, axes = shown[node.inputs[0]]
            shown[node.outputs[0]] = argument, tuple(None if axis is None else axes[axis] for axis in sources)
