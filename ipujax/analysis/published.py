"""The transformer of Graphcore's published training runs, from its sizes alone.

Those runs fuse the three attention projections, use no attention dropout, approximate GELU by tanh,
keep everything in float16 and recompute each layer.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ipujax import virtual_graph

HEADS: tuple[str, ...] = "tied", "span", "class"
_PATCH_VALUES, _IMAGE_CLASSES = 16 * 16 * 3, 1000
_KEEP = 0.9


class Encoder(NamedTuple):
    layers_per_ipu: tuple[int, ...]
    hidden: int
    heads: int
    vocab: int  # 0 for image patches
    seq_len: int
    head: str
    predictions: int  # of a tied head

    def parameters(self, dtype: Any) -> dict[str, Any]:
        def affine(*shape: int) -> tuple[Any, Any]:
            return jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[-1:], dtype)

        width = self.hidden
        block = {
            "attend": (affine(width, 3 * width), affine(width, width), affine(width)),
            "expand": (affine(width, 4 * width), affine(4 * width, width), affine(width)),
        }
        return {
            "tokens": jax.ShapeDtypeStruct((self.vocab or _PATCH_VALUES, width), dtype),
            "places": jax.ShapeDtypeStruct((self.seq_len, width), dtype),
            "norm": affine(width),
            "blocks": [block] * sum(self.layers_per_ipu),
            "head": affine(width, dict(zip(HEADS, (width, 2, _IMAGE_CLASSES)))[self.head]),
        }

    def batch(self, rows: int) -> tuple[Any, ...]:
        """Inputs, their lengths, the positions to predict, and the answers."""
        inputs = ((self.seq_len,), jnp.int32) if self.vocab else ((self.seq_len, _PATCH_VALUES), jnp.uint8)
        answers = (dict(zip(HEADS, (self.predictions, 2, 1)))[self.head],), jnp.int32
        leaves = inputs, ((), jnp.int32), answers, answers
        return tuple(jax.ShapeDtypeStruct((rows, *shape), dtype) for shape, dtype in leaves)

    def loss(self, params: dict[str, Any], batch: tuple[Any, ...], key: jax.Array) -> jax.Array:
        inputs, lengths, positions, answers = batch
        tokens, blocks = params["tokens"], iter(params["blocks"])
        block = jax.checkpoint(functools.partial(_block, self.heads))  # pyright: ignore[reportPrivateImportUsage]
        with virtual_graph(0):
            x = tokens[inputs] if self.vocab else inputs.astype(tokens.dtype) @ tokens
            x = _normalised(x + params["places"], params["norm"])
            penalty = jnp.where(jnp.arange(self.seq_len) < lengths[:, None], 0, -1000).astype(x.dtype)
        for ipu, layers in enumerate(self.layers_per_ipu):
            with virtual_graph(ipu):
                for _ in range(layers):
                    key, own = jax.random.split(key)
                    x = block(next(blocks), x, penalty[:, None, None], own)
        with virtual_graph(0 if self.head == "tied" else len(self.layers_per_ipu) - 1):
            if self.head != "tied":
                logits = (
                    _affine(x, params["head"]).mT
                    if self.head == "span"
                    else _affine(x[:, :1], params["head"])
                )
            else:
                if self.predictions < self.seq_len:
                    x = jax.nn.gelu(_affine(jax.vmap(lambda row, at: row[at])(x, positions), params["head"]))
                logits = x @ tokens.T
            return optax.softmax_cross_entropy_with_integer_labels(logits, answers).mean(dtype=jnp.float32)


def _block(heads: int, params: dict[str, Any], x: jax.Array, penalty: jax.Array, key: jax.Array) -> jax.Array:
    def attend(x: jax.Array) -> jax.Array:
        query, keys, values = (part.reshape(*x.shape[:2], heads, -1) for part in jnp.split(x, 3, -1))
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, keys) / query.shape[-1] ** 0.5 + penalty
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), values).reshape(*x.shape[:2], -1)

    for name, middle, own in zip(("attend", "expand"), (attend, jax.nn.gelu), jax.random.split(key)):
        first, second, norm = params[name]
        change = _affine(middle(_affine(x, first)), second)
        x = _normalised(x + jnp.where(jax.random.bernoulli(own, _KEEP, x.shape), change / _KEEP, 0), norm)
    return x


def _affine(x: jax.Array, params: tuple[jax.Array, jax.Array]) -> jax.Array:
    return x @ params[0] + params[1]


def _normalised(x: jax.Array, params: tuple[jax.Array, jax.Array]) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-3) * params[0] + params[1]
