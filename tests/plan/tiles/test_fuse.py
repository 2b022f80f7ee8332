import jax
import jax.numpy as jnp
from jax import lax
from oracle import typed

from ipujax.graph.build import build_graph
from ipujax.plan.tiles.fuse import Views, expose_broadcasts, fuse


def fused(fn, *args):
    graph = expose_broadcasts(build_graph(jax.make_jaxpr(fn)(*args)))
    return fuse(graph, Views(graph.nodes), set(graph.inputs))


def names(fn, *args):
    return [[node.name for node in each.nodes] for each in fused(fn, *args)]


def test_a_chain_is_one_kernel_until_a_view_or_a_product_breaks_it():
    def fn(x):
        return lax.neg(lax.cos(lax.sin(lax.exp(x)).T) @ x)

    assert names(fn, typed(64, 64)) == [["exp", "sin"], ["cos"], ["dot_general"], ["neg"]]


def test_a_chain_reads_what_a_broadcast_repeats():
    (chain,) = fused(lambda x, row: x + jnp.broadcast_to(row, x.shape), typed(64, 32), typed(32))
    assert [value.shape for value in chain.operands] == [(64, 32), (1, 32)]


def test_a_cast_waits_for_its_reader():
    def fn(x, w):
        wide = w.astype(jnp.float32)
        return (x @ x) @ wide

    order = names(fn, typed(64, 64), typed(64, 64, dtype=jnp.float16))
    assert order == [["dot_general"], ["convert_element_type"], ["dot_general"]]
