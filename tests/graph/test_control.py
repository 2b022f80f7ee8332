"""Loops and branches give JAX's results, whatever trees stand for their values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ipujax
from ipujax.graph.build import build_graph
from ipujax.graph.control import run_control

X = jnp.array([1.0, 5.0, 40.0])


def halves(x):
    return {"front": x[:1], "back": x[1:]} if x.shape == X.shape else x


def joined(tree):
    return jnp.concatenate([tree["front"], tree["back"]]) if isinstance(tree, dict) else tree


def run(graph, inputs):
    held = dict(zip(graph.inputs, map(joined, inputs)))

    def read(value):
        return held[value] if value.data is None else jnp.asarray(value.data, value.dtype)

    for node in graph.nodes:
        operands = [read(value) for value in node.inputs]
        if node.bodies:

            def run_body(index, trip, trees, is_taken, node=node):
                assert trip is None if node.name == "cond" else trip.dtype == jnp.uint32
                return [halves(x) for x in run(node.bodies[index], trees)]

            results = map(joined, run_control(node, [halves(x) for x in operands], run_body))
        else:
            results = node.apply(*operands)
        held.update(zip(node.outputs, results))
    return [read(value) for value in graph.outputs]


CASES = {
    "scan": lambda x: jax.lax.scan(lambda c, r: (c * r + x, c.sum()), x, jnp.arange(4.0), reverse=True),
    "while": lambda x: jax.lax.while_loop(lambda c: c.sum() < 9 * x[2], lambda c: 2 * c + x, x),
    "cond": lambda x: jax.lax.switch(x[0].astype(int), [jnp.sin, jnp.cos, jnp.tan], x),
    "mapped while": jax.vmap(lambda x: jax.lax.while_loop(lambda c: c < 30, lambda c: 2 * c + x, x)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_may_be_trees(name):
    fn = CASES[name]
    results = run(build_graph(jax.make_jaxpr(fn)(X)), [X])
    for got, expected in zip(results, jax.tree.leaves(fn(X)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-6)


def test_a_mapped_loop_stops_each_element_in_its_own_time():
    fn = CASES["mapped while"]
    np.testing.assert_array_equal(ipujax.jit(fn)(X), [31, 35, 40])
