"""The registry is the one place that knows primitives by name."""

import ast
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ipujax
from ipujax import ops
from ipujax.graph.build import build_graph
from ipujax.ops.lookups import Lookup
from ipujax.ops.registry import register


def last_node(fn, *args):
    return build_graph(jax.make_jaxpr(fn)(*args)).nodes[-1]


def test_a_primitive_is_registered_once():
    with pytest.raises(ValueError, match="dot_general is already registered"):
        register("dot_general", is_view=True)
    assert ops.OPERATIONS["dot_general"].is_product


@pytest.mark.parametrize(("dtype", "is_view"), [("int32", False), ("int8", True)])
def test_a_bitcast_is_a_view_only_if_it_changes_the_width(dtype, is_view):
    node = last_node(lambda x: jax.lax.bitcast_convert_type(x, dtype), np.ones(3, "float32"))
    assert (ops.is_view(node), ops.is_pointwise(node)) == (is_view, not is_view)


def test_a_gather_and_its_transpose_are_the_same_lookup():
    table, rows = jnp.ones((5, 7, 3)), np.array([[1, 2], [0, 4]])
    gather = Lookup.of(last_node(lambda x: x[:, rows], table))
    scatter = Lookup.of(last_node(jax.grad(lambda x: x[:, rows].sum()), table))
    assert gather[2:] == scatter[2:]
    assert (gather.window_shape, gather.lookup_axes) == ((5, 1, 3), (1, 2))


def test_no_pass_compares_a_node_with_a_primitives_name():
    package = Path(ipujax.__file__).parent
    names = {*ops.OPERATIONS, "cond", "scan", "while"}
    found = [
        f"{path.relative_to(package)}:{test.lineno}"
        for folder in ("plan", "report", "runtime")
        for path in (package / folder).rglob("*.py")
        for test in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(test, ast.Compare) and getattr(test.left, "attr", None) == "name"
        if any(getattr(part, "value", None) in names for part in ast.walk(test.comparators[0]))
    ]
    assert found == []
