import jax
import jax.numpy as jnp
import pytest
from oracle import assert_close, normal

from ipujax.graph.top_level import top_level
from ipujax.plan.stages.names import module_starts
from ipujax.plan.stages.stacks import between_layers, with_scans_cut, with_scans_unrolled
from ipujax.runtime.program import part_of


def loss(head, layers, x):
    x, rows = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), x[0]), x, 2 * layers.swapaxes(0, 1), reverse=True)
    return (x @ head).sum() + (rows * jnp.arange(5)[:, None]).sum() + (layers**2).sum()


ARGS = normal(3, 2), normal(3, 5, 3), normal(4, 3)
WHOLE = top_level(
    jax.make_jaxpr(loss)(*ARGS), ["params/head", "params/layers", "x"], ["trained"] * 2, lambda _: False
)


def evaluated(cut):
    known = dict(zip(cut.graph.inputs, [*(part_of(ARGS[part.leaf], part) for part in cut.parts), ARGS[2]]))
    for node in cut.graph.nodes:
        known.update(zip(node.outputs, node.apply(*(known.get(value, value.data) for value in node.inputs))))
    return known[cut.graph.outputs[0]]


def test_each_part_of_a_scan_takes_its_own_rows_of_the_parameter():
    cut = with_scans_cut(WHOLE, [between_layers(WHOLE)[2]])
    assert [(part.leaf, part.rows, part.axis) for part in cut.parts[1:]] == [
        (1, range(3, 5), 1),
        (1, range(3), 1),
    ]
    assert_close(evaluated(cut), loss(*ARGS))


def test_an_unrolled_scan_leaves_no_loop():
    cut = with_scans_unrolled(WHOLE)
    assert len(cut.parts) == 1 + 5 and all(node.name != "scan" for node in cut.graph.nodes)
    assert_close(evaluated(cut), loss(*ARGS))


def test_names_find_trips_and_modules_or_say_what_there_is():
    head, layers, _ = WHOLE.graph.inputs
    scan, _ = between_layers(WHOLE)[0]
    uses = {layers: (scan, 0), head: (scan + 9, 0)}
    assert module_starts(["layers/3", "head"], WHOLE, uses) == [(scan, 3), (scan + 9, 0)]
    faults = {
        "layers/5": "past the last of 5",
        "tail": "There are: layers, head",
        "head layers/1": "out of order",
    }
    for names, message in faults.items():
        with pytest.raises(ValueError, match=message):
            module_starts(names.split(), WHOLE, uses)
