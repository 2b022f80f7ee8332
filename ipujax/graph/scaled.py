"""Scale casts and products by a power of two, which a C600 applies within the operation itself.

A plan sees each as the plain operation, so a scale costs nothing, and partial sums are rounded after it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from ipujax.graph import accelerators, compat
from ipujax.graph.ir import Builtin, Node


def scaled_cast(x: Any, dtype: Any, log2_scale: int) -> jax.Array:
    """Return `x * 2**log2_scale` in this type, saturating."""
    largest = float(jnp.finfo(dtype).max)
    return _cast_p.bind(x, new_dtype=jnp.dtype(dtype), log2_scale=log2_scale, largest=largest)


def scaled_product(product: Primitive, operands: Sequence[Any], log2_scale: int, **params: Any) -> jax.Array:
    """Return a matmul or convolution with these parameters, times `2**log2_scale`, in float16."""
    params |= {"precision": None, "preferred_element_type": jnp.dtype(jnp.float16)}
    return _product_p.bind(*operands, product=product, log2_scale=log2_scale, **params)


def as_plain(node: Node) -> Node:
    """Give a scaled cast or product the name of the plain operation. Any other node is left alone."""
    if node.primitive is _cast_p:
        return node.replace(primitive=Builtin("convert_element_type", _cast))
    if node.primitive is _product_p:
        return node.replace(primitive=Builtin(node.params["product"].name, _product))
    return node


def without_saturation(node: Node) -> Node | None:
    """Return a scaled cast as it would be with no largest number, or None for any other node."""
    if node.primitive.bind is not _cast:
        return None
    return node.replace(params={**node.params, "largest": math.inf})


def _cast(x: Any, *, new_dtype: Any, log2_scale: int, largest: float) -> jax.Array:
    saturated = jnp.clip(jnp.asarray(x, jnp.float32) * 2.0**log2_scale, -largest, largest)
    return accelerators.rounded(saturated.astype(new_dtype))


def _product(
    left: Any, right: Any, *, product: Primitive, log2_scale: int, preferred_element_type: Any, **params: Any
) -> jax.Array:
    operands = accelerators.widened(left), accelerators.widened(right)
    sums = product.bind(*operands, preferred_element_type=jnp.dtype(jnp.float32), **params)
    return accelerators.rounded((sums * 2.0**log2_scale).astype(preferred_element_type))


def _primitive(name: str, run: Callable[..., jax.Array]) -> Primitive:
    """Make a primitive that JAX's transforms see through, to the operations that it stands for."""

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        return jax.jvp(functools.partial(run, **params), primals, tuple(map(ad.instantiate_zeros, tangents)))

    def batch(_: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        if all(dim is None for dim in dims):
            return primitive.bind(*operands, **params), None
        return jax.vmap(functools.partial(run, **params), tuple(dims))(*operands), 0

    primitive = Primitive(name)
    primitive.def_impl(run)
    mlir.register_lowering(primitive, mlir.lower_fun(run, multiple_results=False))
    ad.primitive_jvps[primitive] = jvp
    compat.define_batching(primitive, batch)
    return primitive


_cast_p = _primitive("scaled_cast", _cast)
_cast_p.def_abstract_eval(lambda x, *, new_dtype, **_: x.update(dtype=new_dtype, weak_type=False))
_product_p = _primitive("scaled_product", _product)
_product_p.def_effectful_abstract_eval(
    lambda *types, product, log2_scale, **params: product.abstract_eval(*types, **params)
)
