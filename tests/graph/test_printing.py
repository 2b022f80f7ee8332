import textwrap

import jax
import jax.numpy as jnp
import numpy as np
from oracle import typed

from ipujax.graph.build import build_graph
from ipujax.graph.ir import COPY, OFF_CHIP, Graph, Node, Value


def test_the_whole_text():
    def layer(x, w):
        return jax.lax.cond(x[0, 0] > 0.5, jnp.tanh, jnp.negative, x @ w), None

    def fn(x, weights):
        return jax.lax.scan(layer, x, weights, reverse=True)[0].sum(0) * np.ones(4, np.float32)

    with jax.default_matmul_precision(None):
        graph = build_graph(jax.make_jaxpr(fn)(typed(2, 4), typed(3, 4, 4)), ["x", "weights"])
    assert str(graph) == textwrap.dedent("""\
        graph:
          %0: float32[2,4] 'x' = input
          %1: float32[3,4,4] 'weights' = input
          %2: float32[2,4] = scan %0, %1 length=3 reverse=True
            body:
              %3: float32[2,4] = input
              %4: float32[4,4] = input
              %5: float32[1,1] = slice %3 limit_indices=(1,1) start_indices=(0,0)
              %6: float32[] = squeeze %5 dimensions=(0,1)
              %7: bool[] = gt %6, 0.5
              %8: float32[2,4] = dot_general %3, %4 dimension_numbers=(((1),(0)),((),()))
              %9: int32[] = convert_element_type %7
              %10: float32[2,4] = cond %9, %8
                branch 0:
                  %11: float32[2,4] = input
                  %12: float32[2,4] = neg %11
                  return %12
                branch 1:
                  %13: float32[2,4] = input
                  %14: float32[2,4] = tanh %13
                  return %14
              return %10
          %15: float32[4] = reduce_sum %2 axes=(0)
          %16: float32[4] = constant
          %17: float32[4] = mul %15, %16
          return %17""")


def test_placements_and_channels():
    stored = Value((8,), np.dtype("float16"), "w")
    loaded = Value(stored.shape, stored.dtype)
    node = Node(COPY, (stored,), (loaded,), placement=(2,), channel="streaming")
    assert str(Graph((stored,), (node,), (loaded,), {stored: OFF_CHIP})).splitlines() == [
        "graph:",
        "  %0: float16[8] 'w' off chip = input",
        "  %1: float16[8] = copy %0 on IPU 2 via streaming",
        "  return %1",
    ]


def test_no_address_or_key_is_printed():
    key = jax.random.key(0)

    def fn(x):
        return jax.pure_callback(np.sin, x, x.at[jnp.array([1])].add(jax.random.normal(key)))

    first, second = (str(build_graph(jax.make_jaxpr(lambda x: fn(x))(typed(4)))) for _ in range(2))
    assert first == second and "0x" not in first and "key<fry>[] = constant" in first
