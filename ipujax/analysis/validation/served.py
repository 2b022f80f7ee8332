"""The networks of Graphcore's published inference and decoding runs, from their sizes alone.

Matrices have the row's type. A float8 product gives float16, so its input is cast first and all else
stays in float16.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import msgspec

from ipujax import virtual_graph
from ipujax.analysis.validation.published import IMAGE_CLASSES, MASKED, PATCH_VALUES, normalised

Call = tuple[Callable[..., Any], tuple[Any, ...]]  # a function, and the shapes of its arguments
Affine = tuple[jax.Array, jax.Array]
_shape = jax.ShapeDtypeStruct
_RESNET_GROUPS = {64: 3, 128: 4, 256: 6, 512: 3}  # the blocks of each width


class Serving(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a row's `settings` may change."""

    wide_norms: bool = False  # layer norm and GELU in float32
    gated: bool = False  # the feed-forward network multiplies two projections
    parallel: bool = False  # attention and the feed-forward network read one norm
    head_dim: int = 0  # by default, the width over the heads


class Transformer(NamedTuple):
    hidden: int
    heads: int
    ffn: int
    vocab: int  # 0 for image patches
    dtype: str
    settings: Serving

    def encoder(self, layers: int, rows: int, length: int) -> Call:
        """Answer spans from tokens, or a class from patches."""

        def predict(params: dict[str, Any], inputs: jax.Array, lengths: jax.Array) -> jax.Array:
            x = params["places"] + (params["tokens"][inputs] if self.vocab else inputs @ params["tokens"])
            is_padding = jnp.arange(length) >= lengths.reshape(-1, 1, 1, 1)
            penalty = MASKED * is_padding.astype(x.dtype) if self.vocab else 0
            for block in params["blocks"]:
                x = self._block(block, x, penalty, lambda *projected: projected)
            return normalised(x if self.vocab else x[:, :1], params["norm"]) @ params["head"]

        dtype = _activation_dtype(self.dtype)
        params = {
            "tokens": _shape((self.vocab or PATCH_VALUES, self.hidden), dtype),
            "places": _shape((length, self.hidden), dtype),
            "blocks": [self._block_shapes()] * layers,
            "norm": _affine_shapes(dtype, self.hidden),
            "head": _shape((self.hidden, 2 if self.vocab else IMAGE_CLASSES), dtype),
        }
        inputs = (
            _shape((rows, length), "int32") if self.vocab else _shape((rows, length, PATCH_VALUES), dtype)
        )
        return predict, (params, inputs, _shape((rows,), "int32"))

    def decoder(self, layers_per_ipu: Sequence[int], rows: int, length: int) -> Call:
        """Greedy decoding of `length` tokens. The first IPUs that have no layers share the vocabulary."""
        holders = max(1, len(list(itertools.takewhile(lambda layers: not layers, layers_per_ipu))))
        words = -(-self.vocab // holders)
        ipus = [ipu for ipu, layers in enumerate(layers_per_ipu) for _ in range(layers)]
        dtype = _activation_dtype(self.dtype)

        def generate(params: dict[str, Any], first: jax.Array) -> jax.Array:
            def step(state: Any, place: jax.Array) -> Any:
                token, caches = state
                x, logits, updated = 0, [], []
                for ipu, table in enumerate(params["tokens"]):
                    with virtual_graph(ipu):
                        holder, word = jnp.divmod(token, words)
                        x += jnp.where(holder[..., None] == ipu, table[word], 0)
                for ipu, block, cache in zip(ipus, params["blocks"], caches):
                    with virtual_graph(ipu):
                        x, cache = self._cached_block(block, jnp.asarray(x), cache, place)
                        updated.append(cache)
                for ipu, table in enumerate(params["tokens"]):
                    with virtual_graph(ipu):
                        logits.append(jnp.einsum("bqh,vh->bqv", x, table))
                with virtual_graph(0):
                    token = jnp.argmax(jnp.concatenate(logits, -1), -1)
                return (token, updated), token

            empty = []
            for ipu in ipus:
                with virtual_graph(ipu):
                    empty.append([jnp.zeros((rows, length, self.heads, self._head_dim), dtype) for _ in "kv"])
            return jax.lax.scan(step, (first, empty), jnp.arange(length))[1]

        tokens = [_shape((words, self.hidden), dtype)] * holders
        params = {"tokens": tokens, "blocks": [self._block_shapes()] * len(ipus)}
        return generate, (params, _shape((rows, 1), "int32"))

    def uncached_decoder(self, layers: int) -> tuple[Callable[..., jax.Array], dict[str, Any]]:
        """The logits of every position from tokens, with each layer recomputed; and the weights' shapes."""

        @jax.checkpoint
        def layer(block: dict[str, Any], x: jax.Array) -> jax.Array:
            places = jnp.arange(x.shape[1])
            penalty = MASKED * (places > places[:, None]).astype(x.dtype)
            return self._block(block, x, penalty, lambda *projected: projected)

        def logits(params: dict[str, Any], tokens: jax.Array) -> jax.Array:
            x = params["tokens"][tokens]
            for block in params["blocks"]:
                x = layer(block, x)
            return normalised(x, params["norm"]) @ params["head"]

        dtype = _activation_dtype(self.dtype)
        return logits, {
            "tokens": _shape((self.vocab, self.hidden), dtype),
            "blocks": [self._block_shapes()] * layers,
            "norm": _affine_shapes(dtype, self.hidden),
            "head": _shape((self.hidden, self.vocab), dtype),
        }

    @property
    def _head_dim(self) -> int:
        return self.settings.head_dim or self.hidden // self.heads

    def _block_shapes(self) -> dict[str, Any]:
        inner = self.heads * self._head_dim
        return {
            "norms": [_affine_shapes(_activation_dtype(self.dtype), self.hidden)] * 2,
            "project": [_affine_shapes(self.dtype, self.hidden, inner)] * 3,
            "mix": _affine_shapes(self.dtype, inner, self.hidden),
            "expand": [_affine_shapes(self.dtype, self.hidden, self.ffn)] * (2 if self.settings.gated else 1),
            "shrink": _affine_shapes(self.dtype, self.ffn, self.hidden),
        }

    def _cached_block(self, block: dict[str, Any], x: jax.Array, cache: Any, place: jax.Array) -> Any:
        updated = []

        def remember(*projected: jax.Array) -> list[jax.Array]:
            for old, new in zip(cache, projected):
                updated.append(jax.lax.dynamic_update_slice_in_dim(old, new, place, 1))
            return updated

        penalty = MASKED * (jnp.arange(cache[0].shape[1]) > place).astype(x.dtype)
        return self._block(block, x, penalty, remember), updated

    def _block(self, block: dict[str, Any], x: jax.Array, penalty: Any, recall: Callable[..., Any]) -> Any:
        """`recall` gives the keys and values to attend to, from those of `x`."""
        dtype = x.dtype
        wide = jnp.float32 if self.settings.wide_norms else dtype
        normed = normalised(x.astype(wide), block["norms"][0]).astype(dtype)
        heads = *x.shape[:2], self.heads, self._head_dim
        query, *others = (_dense(normed, part).reshape(heads) for part in block["project"])
        keys, values = recall(*others)
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, keys) * self._head_dim**-0.5 + penalty
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), values)
        x = x + _dense(mixed.reshape(*x.shape[:2], -1), block["mix"])
        if not self.settings.parallel:
            normed = normalised(x.astype(wide), block["norms"][1]).astype(dtype)
        inner, *gates = (_dense(normed, part) for part in block["expand"])
        inner = jax.nn.gelu(inner.astype(wide)).astype(dtype)
        return x + _dense(inner * gates[0] if gates else inner, block["shrink"])


def resnet50(dtype: str, rows: int) -> Call:
    """Version 1.5, with batch norm folded into the weights. Its first and last layers are never float8."""
    wide = _activation_dtype(dtype)
    widths = [width for width, blocks in _RESNET_GROUPS.items() for _ in range(blocks)]
    blocks = []
    for before, width in zip([16, *widths], widths):
        sizes = {
            "in": (1, 1, 4 * before, width),
            "mid": (3, 3, width, width),
            "out": (1, 1, width, 4 * width),
        }
        if before != width:
            sizes["skip"] = 1, 1, 4 * before, 4 * width
        blocks.append({name: _affine_shapes(dtype, *size) for name, size in sizes.items()})

    def predict(params: dict[str, Any], images: jax.Array) -> jax.Array:
        x = jax.nn.relu(_convolved(images, params["stem"], 2))
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        for number, block in enumerate(params["blocks"]):
            stride = 2 if number and "skip" in block else 1
            y = jax.nn.relu(_convolved(x, block["in"], 1))
            y = jax.nn.relu(_convolved(y, block["mid"], stride))
            y = _convolved(y, block["out"], 1)
            x = jax.nn.relu(y + (_convolved(x, block["skip"], stride) if "skip" in block else x))
        return x.mean((1, 2)) @ params["head"]

    params = {
        "stem": _affine_shapes(wide, 7, 7, 3, 64),
        "blocks": blocks,
        "head": _shape((4 * widths[-1], IMAGE_CLASSES), wide),
    }
    return predict, (params, _shape((rows, 224, 224, 3), wide))


def _activation_dtype(dtype: str) -> str:
    return "float16" if dtype.startswith("float8") else dtype


def _affine_shapes(dtype: str, *shape: int) -> tuple[Any, Any]:
    return _shape(shape, dtype), _shape(shape[-1:], _activation_dtype(dtype))


def _dense(x: jax.Array, params: Affine) -> jax.Array:
    weight, bias = params
    return jnp.matmul(x.astype(weight.dtype), weight, preferred_element_type=bias.dtype) + bias


def _convolved(x: jax.Array, params: Affine, stride: int) -> jax.Array:
    weight, bias = params
    return bias + jax.lax.conv_general_dilated(
        x.astype(weight.dtype),
        weight,
        (stride, stride),
        "SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        preferred_element_type=bias.dtype,
    )
