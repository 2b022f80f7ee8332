import jax
import jax.numpy as jnp
from oracle import typed

from ipujax.graph.build import build_graph
from ipujax.plan.stages.placement import place_nodes


def placed(fn, *args, homes):
    graph = build_graph(jax.make_jaxpr(fn)(*args))
    return place_nodes(graph, {graph.inputs[index]: (ipu,) for index, ipu in homes.items()}, {})


def copies(graph):
    return [(node.outputs[0].shape, node.placement) for node in graph.walk() if node.channel]


def test_work_follows_its_weight_and_so_does_the_backward_pass():
    gradient = jax.grad(lambda a, b, x: jnp.sin(x @ a @ b).sum(), (0, 1))
    graph = placed(gradient, typed(8, 16), typed(16, 32), typed(4, 8), homes={0: 0, 1: 1})
    assert [graph.placements[value] for value in graph.outputs] == [(0,), (1,)]
    assert copies(graph) == [((4, 16), (1,)), ((4, 16), (0,))]


def test_a_broadcast_is_repeated_on_the_other_ipu_and_not_sent():
    def fn(a, b):
        return jnp.broadcast_to(a.sum(0), (64, 64)) @ b

    assert copies(placed(fn, typed(64, 64), typed(64, 64), homes={0: 0, 1: 1})) == [((64,), (1,))]


def test_a_loop_over_one_ipus_weights_has_its_carry_brought_once():
    def fn(a, layers, x):
        return jax.lax.scan(lambda x, w: (x @ w, None), x @ a, layers)[0]

    graph = placed(fn, typed(8, 8), typed(5, 8, 8), typed(4, 8), homes={0: 0, 1: 1})
    assert copies(graph) == [((4, 8), (1,))] and [node.name for node in graph.nodes if node.channel] == [
        "copy"
    ]
