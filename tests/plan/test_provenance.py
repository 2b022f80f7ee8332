"""Where weights flow, on graphs small enough to follow by eye."""

import jax
import jax.numpy as jnp
from oracle import typed

from ipujax.graph.build import build_graph
from ipujax.graph.ir import producers
from ipujax.plan.provenance import WeightFlow, parameter_sources


def graph_of(fn, **shapes):
    return build_graph(jax.make_jaxpr(fn)(*(typed(*shape) for shape in shapes.values())), list(shapes))


def test_a_weight_is_followed_through_views_casts_and_loops():
    def fn(w, stack, x):
        def layer(x, row):
            return x @ w.T @ row, None

        return jax.lax.scan(layer, x @ w, stack)[0].astype("float16") @ w.astype("float16").T

    graph = graph_of(fn, w=(4, 4), stack=(3, 4, 4), x=(2, 4))
    uses = WeightFlow(graph, graph.inputs[:2]).uses
    assert {(use.node.name, use.position) for use in uses} == {("dot_general", 1)}
    found = [(use.weight.name, use.axes) for use in uses]
    assert found == [("w", (0, 1)), ("w", (1, 0)), ("stack", None), ("w", None)]
    outside = WeightFlow(graph, graph.inputs[:2], enters=lambda node: False).uses
    assert [use.node.name for use in outside] == ["dot_general", "scan", "scan", "dot_general"]


def test_parameters_determine_what_no_activation_or_layer_reaches():
    def fn(a, b, x):
        return a * b + 1, jnp.sum(a * a), a @ b, a + x

    graph = graph_of(fn, a=(8, 8), b=(8, 8), x=(8, 8))
    a, b, _ = graph.inputs
    sources = parameter_sources(graph, (a, b))
    assert [sources.get(value) for value in graph.outputs] == [(a, b), (), (a, b), None]
    product = producers(graph.nodes)[graph.outputs[2]]
    assert graph.outputs[2] not in parameter_sources(graph, (a, b), lambda node, _: node is product)
