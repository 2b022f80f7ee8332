"""Keep weights stationary: lay out an argument for the first product or stationary lookup that reads it."""

from collections.abc import Collection, Sequence

from ipujax import ops
from ipujax.graph.ir import Graph, Node, Value
from ipujax.ops.rearranging import Origin, Storage
from ipujax.ops.views import source_axes
from ipujax.plan.provenance import WeightFlow
from ipujax.plan.tiles.layout import Layout
from ipujax.plan.tiles.search import search, weight_stationary_layout
from ipujax.plan.tiles.target import Target

Axes = tuple[int | None, ...]  # a tensor's axis behind each axis of a view of it


def weight_stationary_layouts(
    graph: Graph, arguments: Sequence[Value], target: Target
) -> dict[Value, Layout]:
    """Lay out each argument, from tile 0, where its first product reads it or is added to it, if faster."""
    layouts = {}
    unread = {value for value in arguments if len(value.shape) > 1}
    for node, position, argument, axes in WeightFlow(graph, unread).uses:
        if axes is None or not (ops.is_product(node) or (node.scope.stationary and position == 0)):
            continue
        if argument not in unread or node.placement != graph.placement(argument):
            continue
        unread.remove(argument)
        storages = [Storage.plain(value.shape) for value in node.inputs]
        storages[position] = Storage.plain(node.inputs[position].shape, Origin.ARGUMENT)
        rule = ops.describe(node, target.system, target.partials).reading(storages)
        if layout := weight_stationary_layout(rule, position, target.budget(node.placement)):
            own = [axes.index(axis) if axis in axes else None for axis in range(len(argument.shape))]
            layouts[argument] = layout.viewed(own)
    return layouts | accumulator_layouts(graph, unread, target)


def accumulator_layouts(graph: Graph, values: Collection[Value], target: Target) -> dict[Value, Layout]:
    """Lay out each value that a product is added to where that product's result is made, from tile 0."""
    waiting = {value for value in values if len(value.shape) > 1}
    layouts = {}
    products: dict[Value, tuple[Node, Axes]] = {}  # results, and transpositions and multiples of them
    for node in graph.nodes:
        if not waiting:
            break
        if ops.is_product(node):
            products[node.outputs[0]] = node, tuple(range(len(node.outputs[0].shape)))
        elif made := next((products[value] for value in node.inputs if value in products), None):
            product, axes = made
            if (sources := source_axes(node)) is not None:
                products[node.outputs[0]] = product, tuple(None if i is None else axes[i] for i in sources)
            elif ops.is_pointwise(node) and len(axes) == len(node.outputs[0].shape):
                products[node.outputs[0]] = made
                for value in waiting.intersection(node.inputs):
                    if value.shape == node.outputs[0].shape and (layout := _result_layout(product, target)):
                        layouts[value] = layout.viewed(axes)
        waiting.difference_update(node.inputs)
    return layouts


def _result_layout(product: Node, target: Target) -> Layout | None:
    """Return where a product leaves its result, unless it has to join or store it."""
    rule = ops.describe(product, target.system, target.partials)
    stored_bytes = tuple(value.nbytes for value in product.inputs)
    choice = search(rule, stored_bytes, target.budget(product.placement))
    return choice.split.layout(rule.results[0])
