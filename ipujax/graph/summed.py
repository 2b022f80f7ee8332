"""A product that is only summed over devices is one longer product, which needs no memory for the terms.

The gradient of a weight that the devices share is one.
"""

from typing import Any, NamedTuple

import jax

from ipujax.graph import collectives, devices
from ipujax.graph.devices import Axes
from ipujax.graph.ir import Graph, Node, Value, producers


class SummedProducts(NamedTuple):
    """These are the products of a body that are only summed over devices, and their sums."""

    products: dict[Value, Axes]  # results of products that are only summed, and over which axes
    sums: set[Value]  # results of those sums


def summed_products(graph: Graph, mesh: Axes) -> SummedProducts:
    """Find the products whose only use is a sum over some axes of the mesh."""
    uses = graph.reads()
    makers = producers(graph.nodes)
    found = SummedProducts(products={}, sums=set())
    for node in graph.nodes:
        if node.name not in collectives.SUMS or node.params.get("axis_index_groups"):
            continue
        names = collectives.axis_names(node)
        if not all(name in mesh for name in names):
            continue
        axes = {name: mesh[name] for name in names}
        term = node.inputs[0]
        while uses[term] == 1 and term in makers and makers[term].name in ("reshape", "transpose"):
            term = makers[term].inputs[0]
        if uses[term] == 1 and term in makers and makers[term].name == "dot_general":
            found.products[term] = axes
            found.sums.add(node.outputs[0])
    return found


def product_of_all(node: Node, axes: Axes, left: Any, right: Any) -> jax.Array:
    """Return the sum of every device's product, as one product that also contracts over the devices."""
    if devices.count(axes) == 1:
        return node.apply(left, right)[0]
    inner, batch = node.params["dimension_numbers"]
    inner = tuple((0, *(dim + 1 for dim in dims)) for dims in inner)
    batch = tuple(tuple(dim + 1 for dim in dims) for dims in batch)
    rows = devices.gathered(left, axes), devices.gathered(right, axes)
    return node.apply(*rows, dimension_numbers=(inner, batch))[0]
