"""The transformer of Graphcore's published training runs, from its sizes alone.

Those runs approximate GELU by tanh and keep everything in float16. Some place the two halves of a layer
on different IPUs.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import optax

from ipujax import virtual_graph

HEADS: tuple[str, ...] = "tied", "span", "class"
PATCH_VALUES, IMAGE_CLASSES = 16 * 16 * 3, 1000
MASKED = -1000  # added to the scores of what must not be attended to
_KEEP = 0.9


class Training(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a row's `settings` may change. The defaults are those of BERT's pretraining."""

    checkpoint: bool = True  # recompute each layer
    fused_qkv: bool = True  # one product for the three projections of attention
    divide_scores: bool = False  # instead of multiplying by the reciprocal
    mask: Literal["padding", "causal"] | None = "padding"
    attention_dropout: bool = False
    inner_dropout: bool = False  # after GELU
    accuracy: bool = False  # an argmax over the logits of each micro-batch
    mixup: bool = False  # images are normalised and blended on the IPU
    pixels: Literal["uint8", "float16", "float32"] = "uint8"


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
    settings: Training = Training()

    def parameters(self, dtype: Any) -> dict[str, Any]:
        def affine(*shape: int) -> tuple[Any, Any]:
            return jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[-1:], dtype)

        width = self.hidden
        projections = [affine(width, 3 * width)] if self.settings.fused_qkv else [affine(width, width)] * 3
        block = {
            "attend": (projections, affine(width, width), affine(width)),
            "expand": ([affine(width, 4 * width)], affine(4 * width, width), affine(width)),
        }
        return {
            "tokens": jax.ShapeDtypeStruct((self.vocab or PATCH_VALUES, width), dtype),
            "places": jax.ShapeDtypeStruct((self.seq_len, width), dtype),
            "norm": affine(width),
            "blocks": [block] * (len(self.half_ipus) // 2),
            "head": affine(width, dict(zip(HEADS, (width, 2, IMAGE_CLASSES)))[self.head]),
        }

    def batch(self, rows: int) -> tuple[Any, ...]:
        """Inputs, their lengths, the positions to predict, and the answers."""
        patches = (self.seq_len, PATCH_VALUES), self.settings.pixels
        inputs = ((self.seq_len,), jnp.int32) if self.vocab else patches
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
            x = tokens[inputs] if self.vocab else self._pixels(inputs, tokens.dtype) @ tokens
            x = normalised(x + params["places"], params["norm"])
            is_padding = jnp.arange(self.seq_len) >= lengths.reshape(-1, 1, 1, 1)
            padding = MASKED * is_padding.astype(x.dtype) if self.settings.mask == "padding" else None
        halves = jax.checkpoint(self._halves) if self.settings.checkpoint else self._halves  # pyright: ignore[reportPrivateImportUsage]
        for layer, block in enumerate(params["blocks"]):
            placed = zip(block, self.half_ipus[2 * layer :])
            for part, (ipu, names) in enumerate(itertools.groupby(placed, key=operator.itemgetter(1))):
                with virtual_graph(ipu):
                    own = jax.random.fold_in(key, 2 * layer + part)
                    x = halves({name: block[name] for name, _ in names}, x, padding, own)
        with virtual_graph(0 if self.head == "tied" else max(self.half_ipus, default=0)):
            logits = self._logits(params, x, positions)
            chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), answers[..., None], -1)
            loss = -chosen.mean(dtype=jnp.float32)
            if self.settings.accuracy:  # a step has one result, so this joins it
                loss += 0 * jnp.mean(jnp.argmax(logits, -1) == answers)
            return loss

    def _pixels(self, inputs: jax.Array, dtype: Any) -> jax.Array:
        if not self.settings.mixup:
            return inputs.astype(dtype)
        x = ((inputs / 255 - 0.5) / 0.25).astype(dtype)
        return 0.7 * x + 0.3 * jnp.roll(x, 1, 0)

    def _logits(self, params: dict[str, Any], x: jax.Array, positions: jax.Array) -> jax.Array:
        if self.head == "span":
            return _affine(x, params["head"]).mT
        if self.head == "class":
            return _affine(x[:, :1], params["head"])
        if self.predictions < self.seq_len:
            x = jax.nn.gelu(_affine(jax.vmap(lambda row, at: row[at])(x, positions), params["head"]))
        return x @ params["tokens"].T

    def _halves(self, params: dict[str, Any], x: jax.Array, padding: Any, key: jax.Array) -> jax.Array:
        for (name, (firsts, second, norm)), own in zip(params.items(), jax.random.split(key)):
            projected, inner_key = [_affine(x, first) for first in firsts], jax.random.fold_in(own, 1)
            if name == "attend":
                middle = self._attended(projected, padding, inner_key)
            else:
                middle = jax.nn.gelu(projected[0])
                middle = _dropout(middle, inner_key) if self.settings.inner_dropout else middle
            x = normalised(x + _dropout(_affine(middle, second), own), norm)
        return x

    def _attended(self, projected: Sequence[jax.Array], penalty: Any, key: jax.Array) -> jax.Array:
        rows, length = projected[0].shape[:2]
        parts = jnp.split(projected[0], 3, -1) if self.settings.fused_qkv else projected
        query, keys, values = (part.reshape(rows, length, self.heads, -1) for part in parts)
        scores, scale = jnp.einsum("bqhd,bkhd->bhqk", query, keys), query.shape[-1] ** 0.5
        scores = scores / scale if self.settings.divide_scores else scores * (1 / scale)
        if self.settings.mask == "causal":
            penalty = MASKED * (jnp.arange(length)[:, None] < jnp.arange(length)).astype(scores.dtype)
        weights = jax.nn.softmax(scores if penalty is None else scores + penalty)
        weights = _dropout(weights, key) if self.settings.attention_dropout else weights
        return jnp.einsum("bhqk,bkhd->bqhd", weights, values).reshape(rows, length, -1)


def _dropout(x: jax.Array, key: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key, _KEEP, x.shape), x / _KEEP, 0)


def _affine(x: jax.Array, params: tuple[jax.Array, jax.Array]) -> jax.Array:
    return x @ params[0] + params[1]


def normalised(x: jax.Array, params: tuple[jax.Array, jax.Array]) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-3) * params[0] + params[1]
