"""Attention and rotary positions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np

from ipujax.importers.onnx.operators.registry import Array, library, numpy_dtype, operator


def scaled_scores(q: Array, k: Array, scale: float | None) -> Array:
    """Multiply queries by keys. Both are `[..., heads, tokens, width]`, and heads may share their keys."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return jnp.einsum("...qd,...kd->...qk", q * scale, _for_each_head(k, q))


def attend(
    scores: Array, masks: Sequence[Array], v: Array, softmax: Callable[[Array], Array] = jax.nn.softmax
) -> tuple[Array, Array, Array]:
    """Return the attended values, the masked scores and the weights. A query that sees no key gets zeros."""
    if not masks:
        weights = softmax(scores)
        return weights @ _for_each_head(v, scores), scores, weights
    bias = functools.reduce(jnp.add, (_as_bias(mask, scores.dtype) for mask in masks))
    is_blind = (bias == -np.inf).all(-1, keepdims=True)
    weights = softmax(scores + jnp.where(is_blind, 0, bias))
    attended = jnp.where(is_blind, 0, weights @ _for_each_head(v, scores))
    return attended, scores + bias, jnp.where(is_blind, 0, weights)


def _as_bias(mask: Array, dtype: Any) -> Array:
    return (jnp.where(mask, 0, -np.inf) if mask.dtype == np.bool_ else mask).astype(dtype)


def _for_each_head(x: Array, like: Array) -> Array:
    is_shared = x.ndim > 3 and 1 < x.shape[-3] < like.shape[-3]
    return jnp.repeat(x, like.shape[-3] // x.shape[-3], -3) if is_shared else x


def _by_head(x: Array, heads: int | None) -> Array:
    return einops.rearrange(x, "b t (h d) -> b h t d", h=heads) if x.ndim == 3 else x


def _heads_joined(x: Array) -> Array:
    return einops.rearrange(x, "b h t d -> b t (h d)")


@operator("Attention", fixed=("mask",))
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array = None,
    past_k: Array = None,
    past_v: Array = None,
    lengths: Array = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Any:
    is_flat = q.ndim == 3
    q, k, v = _by_head(q, q_num_heads), _by_head(k, kv_num_heads), _by_head(v, kv_num_heads)
    queries, earlier, masks = q.shape[2], 0, []
    if past_k is not None:
        earlier = past_k.shape[2]
        k, v = jnp.concatenate([past_k, k], 2), jnp.concatenate([past_v, v], 2)
    keys = jnp.arange(k.shape[2])
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        masks.append(keys < lengths)
        earlier = lengths - queries
    if mask is not None:
        widths = [(0, 0)] * (mask.ndim - 1) + [(0, len(keys) - mask.shape[-1])]
        masks.append(jnp.pad(_as_bias(mask, q.dtype), widths, constant_values=-np.inf))
    ahead = keys - (jnp.arange(queries)[:, None] + earlier)
    if is_causal or right_window_size >= 0:
        masks.append(ahead <= (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        masks.append(ahead >= -left_window_size)

    def softmax(x: Array) -> Array:
        dtype = (
            jax.dtypes.canonicalize_dtype(numpy_dtype(softmax_precision)) if softmax_precision else x.dtype
        )
        return jax.nn.softmax(x.astype(dtype)).astype(x.dtype)

    scores = scaled_scores(q, k, scale)
    capped = softcap * jnp.tanh(scores / softcap) if softcap > 0 else scores
    y, masked, weights = attend(capped, masks, v, softmax)
    return _heads_joined(y) if is_flat else y, k, v, (scores, capped, masked, weights)[qk_matmul_output_mode]


@operator("RotaryEmbedding", fixed=("cos", "sin"))
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = _by_head(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    if positions is not None:
        cos, sin = (library(table, positions).take(table, positions, 0) for table in (cos, sin))
    cos, sin = cos[:, None, :, : width // 2], sin[:, None, :, : width // 2]
    pairs = "(d two)" if interleaved else "(two d)"
    a, b = einops.rearrange(heads[..., :width], f"... {pairs} -> two ... d", two=2)
    turned = einops.rearrange(jnp.stack([a * cos - b * sin, a * sin + b * cos]), f"two ... d -> ... {pairs}")
    y = jnp.concatenate([turned, heads[..., width:]], -1)
    return _heads_joined(y) if x.ndim == 3 else y
