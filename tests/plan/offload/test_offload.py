import jax
import jax.numpy as jnp
from oracle import typed

from ipujax.graph.build import build_graph
from ipujax.plan.offload.copies import Offloading, insert_offload_copies


def copies(fn, *args, channel="streaming", outputs=()):
    """With the first argument off the chip."""
    graph = build_graph(jax.make_jaxpr(fn)(*args))
    graph = insert_offload_copies(
        graph, Offloading({graph.inputs[0]: channel}, dict.fromkeys(outputs, channel), ())
    )
    return [(node.name, str(node.outputs[0])) for node in graph.walk() if node.channel]


def twice(w, x):
    return x @ w @ w


def test_a_streamed_weight_is_loaded_for_each_product_and_one_from_the_host_once():
    args = typed(8, 8), typed(2, 8)
    assert copies(twice, *args) == [("copy", "float32[8,8]")] * 2
    assert copies(twice, *args, channel="host") == [("copy", "float32[8,8]")]


def test_only_the_rows_that_are_used_are_fetched_and_cast():
    def fn(table, ids):
        return table.astype(jnp.float16)[ids]

    assert copies(fn, typed(999, 8), typed(3, dtype=jnp.int32)) == [("gather", "float32[3,8]")]


def test_a_loop_loads_one_layer_on_each_trip():
    def fn(layers, x):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, layers)[0]

    assert copies(fn, typed(5, 8, 8), typed(2, 8)) == [("copy", "float32[8,8]")]


def test_elementwise_work_needs_no_copy_of_a_whole_tensor():
    assert copies(lambda w, g: w - g, typed(8, 8), typed(8, 8), outputs=[0]) == []
