"""The transformer of Graphcore's published training runs, from its sizes alone.

Those runs fuse the three attention projections, approximate GELU by tanh, keep everything in float16
and recompute each layer. Some place the two halves of a layer on different IPUs.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ipujax import virtual_graph

HEADS: tuple[str, ...] = "tied", "span", "class"
_PATCH_VALUES, _IMAGE_CLASSES = 16 * 16 * 3, 1000
_KEEP = 0.9


def halves_of(layers_per_ipu: Sequence[int]) -> tuple[int, ...]:
    """The `half_ipus` of a layout in whole layers."""
    return tuple(ipu for ipu, layers in enumerate(layers_per_ipu) for _ in range(2 * layers))


class Encoder(NamedTuple):
    half_ipus: tuple[int, ...]  # the IPU of each layer's attention, then of its feed-forward network
    hidden: int
    heads: int
    vocab: int  # 0 for image patches
    seq_len: int
    head: str
    predictions: int  # of a tied head
    attention_dropout: bool = False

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
            "blocks": [block] * (len(self.half_ipus) // 2),
            "head": affine(width, dict(zip(HEADS, (width, 2, _IMAGE_CLASSES)))[self.head]),
        }

    def batch(self, rows: int) -> tuple[Any, ...]:
        """Inputs, their lengths, the positions to predict, and the answers."""
        inputs = ((self.seq_len,), jnp.int32) if self.vocab else ((self.seq_len, _PATCH_VALUES), jnp.uint8)
        answers = (dict(zip(HEADS, (self.predictions, 2, 1)))[self.head],), jnp.int32
        leaves = inputs, ((), jnp.int32), answers, answers
        return tuple(jax.ShapeDtypeStruct((rows, *shape), dtype) for shape, dtype in leaves)

    def arguments(
        self, optimizer: optax.GradientTransformation, rows: int, state_dtype: str = "float32"
    ) -> tuple[Any, ...]:
        """Those of a training step, with float16 parameters."""
        state = jax.eval_shape(optimizer.init, self.parameters(state_dtype))
        return self.parameters(jnp.float16), state, self.batch(rows), jax.random.key(0)

    def loss(self, params: dict[str, Any], batch: tuple[Any, ...], key: jax.Array) -> jax.Array:
        inputs, lengths, positions, answers = batch
        tokens = params["tokens"]
        with virtual_graph(0):
            x = tokens[inputs] if self.vocab else inputs.astype(tokens.dtype) @ tokens
            x = _normalised(x + params["places"], params["norm"])
            penalty = jnp.where(jnp.arange(self.seq_len) < lengths[:, None], 0, -1000).astype(x.dtype)
        recomputed = jax.checkpoint(self._halves)  # pyright: ignore[reportPrivateImportUsage]
        for layer, block in enumerate(params["blocks"]):
            for ipu, halves in itertools.groupby(
                zip(block, self.half_ipus[2 * layer :]), key=operator.itemgetter(1)
            ):
                with virtual_graph(ipu):
                    key, own = jax.random.split(key)
                    x = recomputed({name: block[name] for name, _ in halves}, x, penalty[:, None, None], own)
        with virtual_graph(0 if self.head == "tied" else max(self.half_ipus, default=0)):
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

    def _halves(self, params: dict[str, Any], x: jax.Array, penalty: jax.Array, key: jax.Array) -> jax.Array:
        def attend(x: jax.Array) -> jax.Array:
            query, keys, values = (part.reshape(*x.shape[:2], self.heads, -1) for part in jnp.split(x, 3, -1))
            scores = jnp.einsum("bqhd,bkhd->bhqk", query, keys) / query.shape[-1] ** 0.5 + penalty
            weights = jax.nn.softmax(scores)
            if self.attention_dropout:
                weights = _dropout(weights, jax.random.fold_in(key, 2))
            return jnp.einsum("bhqk,bkhd->bqhd", weights, values).reshape(*x.shape[:2], -1)

        for (name, (first, second, norm)), own in zip(params.items(), jax.random.split(key)):
            middle = attend if name == "attend" else jax.nn.gelu
            x = _normalised(x + _dropout(_affine(middle(_affine(x, first)), second), own), norm)
        return x


def _dropout(x: jax.Array, key: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key, _KEEP, x.shape), x / _KEEP, 0)


def _affine(x: jax.Array, params: tuple[jax.Array, jax.Array]) -> jax.Array:
    return x @ params[0] + params[1]


def _normalised(x: jax.Array, params: tuple[jax.Array, jax.Array]) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-3) * params[0] + params[1]
