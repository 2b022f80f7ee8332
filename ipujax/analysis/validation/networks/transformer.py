"""The layers of every rebuilt transformer. All of them approximate GELU by tanh."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import msgspec

from ipujax.analysis.validation.networks.layers import standardised

Affine = tuple[Any, Any]  # a matrix or a scale, and a bias
_MASKED = -1000  # added to the scores of what must not be attended to
_KEPT = 0.9  # by dropout


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a row's `settings` may change."""

    checkpoint: bool = False  # recompute each layer
    norm_after: bool = False  # each residual sum, as in BERT, and not before each branch
    wide_norms: bool = False  # layer norm and GELU in float32
    fused_qkv: bool = False  # one product for the three projections of attention
    gated: bool = False  # the feed-forward network multiplies two projections
    parallel: bool = False  # attention and the feed-forward network read one norm
    head_dim: int = 0  # by default, the width over the heads
    divide_scores: bool = False  # instead of multiplying by the reciprocal
    mask: Literal["padding", "causal"] | None = None
    dropout: bool = False  # on each branch
    attention_dropout: bool = False
    inner_dropout: bool = False  # after GELU
    accuracy: bool = False  # an argmax over the logits of each micro-batch
    mixup: bool = False  # images are normalised and blended on the IPU
    pixels: Literal["uint8", "float16", "float32"] = "uint8"

    def replace(self, **changes: Any) -> "Settings":
        return msgspec.structs.replace(self, **changes)


class Branch(NamedTuple):
    """The weights of one residual branch: attention, or a feed-forward network."""

    inward: Sequence[Affine]
    outward: Affine
    norm: Affine


class Layer(NamedTuple):
    """The weights of one layer. A run that puts its branches on different IPUs has each as a layer."""

    attention: Branch | None = None
    cross_attention: Branch | None = None
    feed_forward: Branch | None = None


class Transformer(NamedTuple):
    hidden: int
    heads: int
    ffn: int
    vocab: int  # 0 for image patches
    dtype: str  # of the matrices
    settings: Settings

    @property
    def activation_dtype(self) -> str:
        return activation_dtype(self.dtype)

    @property
    def head_dim(self) -> int:
        return self.settings.head_dim or self.hidden // self.heads

    def masked(self, mask: str | None) -> "Transformer":
        return self._replace(settings=self.settings.replace(mask=mask))

    def shape(self, *dims: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(dims, self.activation_dtype)

    def norm_shapes(self) -> Affine:
        return self.shape(self.hidden), self.shape(self.hidden)

    def dense_shapes(self, inputs: int, outputs: int) -> Affine:
        return jax.ShapeDtypeStruct((inputs, outputs), self.dtype), self.shape(outputs)

    def layer_shapes(self, cross_attention: bool = False) -> Layer:
        def branch(widths: Sequence[int], inner: int) -> Branch:
            inward = [self.dense_shapes(self.hidden, width) for width in widths]
            return Branch(inward, self.dense_shapes(inner, self.hidden), self.norm_shapes())

        inner = self.heads * self.head_dim
        return Layer(
            attention=branch([3 * inner] if self.settings.fused_qkv else [inner] * 3, inner),
            cross_attention=branch([inner] * 3, inner) if cross_attention else None,
            feed_forward=branch([self.ffn] * (2 if self.settings.gated else 1), self.ffn),
        )

    def layer_function(self) -> Callable[..., jax.Array]:
        """Return `layer` as the run calls it. Layers that share the result share one trace."""
        return jax.checkpoint(self.layer) if self.settings.checkpoint else self.layer  # pyright: ignore[reportPrivateImportUsage]

    def layer(
        self,
        weights: Layer,
        x: jax.Array,
        penalty: jax.Array | None = None,
        key: Any = None,
        memory: jax.Array | None = None,
        recall: Callable[..., Sequence[jax.Array]] | None = None,
    ) -> jax.Array:
        """Apply one layer. `recall` gives the keys and values to attend to, from those of `x`."""
        settings, source = self.settings, x
        keys = [None] * 2 if key is None else list(jax.random.split(key))
        for name, branch in weights._asdict().items():
            if branch is None:
                continue
            is_attention = name != "feed_forward"
            own_key = keys[0 if is_attention else 1]
            if settings.norm_after:
                source = x
            elif is_attention or not settings.parallel:
                source = self.norm(x, branch.norm)
            if name == "attention":
                projected = [dense(source, each) for each in branch.inward]
                projected = jnp.split(projected[0], 3, -1) if settings.fused_qkv else projected
                middle = self._attended(projected, self._own_penalty(x, penalty), own_key, recall)
            elif is_attention:
                projected = list(map(dense, (source, memory, memory), branch.inward))  # pyright: ignore[reportArgumentType]
                middle = self._attended(projected, None, own_key, None)
            else:
                middle = self._activated([dense(source, each) for each in branch.inward], own_key)
            change = dense(middle, branch.outward)
            x = x + (_dropout(change, own_key, 0) if settings.dropout else change)
            x = self.norm(x, branch.norm) if settings.norm_after else x
        return x

    def norm(self, x: jax.Array, weights: Affine) -> jax.Array:
        return normalised(self._widened(x), weights).astype(x.dtype)

    def _widened(self, x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32) if self.settings.wide_norms else x

    def _own_penalty(self, x: jax.Array, given: jax.Array | None) -> jax.Array | None:
        """Make a causal mask inside the layer, so that it never crosses the stages."""
        if self.settings.mask != "causal":
            return given
        places = jnp.arange(x.shape[1])
        return penalty_of(places > places[:, None], x.dtype)

    def _attended(
        self, projected: Sequence[jax.Array], penalty: jax.Array | None, key: Any, recall: Any
    ) -> jax.Array:
        query, *others = (part.reshape(*part.shape[:2], self.heads, -1) for part in projected)
        keys, values = recall(*others) if recall else others
        scores, scale = jnp.einsum("bqhd,bkhd->bhqk", query, keys), self.head_dim**0.5
        scores = scores / scale if self.settings.divide_scores else scores * (1 / scale)
        weights = jax.nn.softmax(scores if penalty is None else scores + penalty)
        weights = _dropout(weights, key, 1) if self.settings.attention_dropout else weights
        return jnp.einsum("bhqk,bkhd->bqhd", weights, values).reshape(*query.shape[:2], -1)

    def _activated(self, projected: Sequence[jax.Array], key: Any) -> jax.Array:
        inner = jax.nn.gelu(self._widened(projected[0])).astype(projected[0].dtype)
        inner = inner * projected[1] if self.settings.gated else inner
        return _dropout(inner, key, 1) if self.settings.inner_dropout else inner


def activation_dtype(matrix_dtype: str) -> str:
    """Return the type of all but the matrices. A float8 product gives float16."""
    return "float16" if matrix_dtype.startswith("float8") else matrix_dtype


def penalty_of(is_hidden: jax.Array, dtype: Any) -> jax.Array:
    return _MASKED * is_hidden.astype(dtype)


def dense(x: jax.Array, weights: Affine) -> jax.Array:
    matrix, bias = weights
    return jnp.matmul(x.astype(matrix.dtype), matrix, preferred_element_type=bias.dtype) + bias


def normalised(x: jax.Array, weights: Affine) -> jax.Array:
    scale, bias = weights
    return standardised(x) * scale + bias


def _dropout(x: jax.Array, key: Any, use: int) -> jax.Array:
    """Apply dropout for one `use` of a branch's key. Inference has no key, and drops nothing."""
    if key is None:
        return x
    is_kept = jax.random.bernoulli(jax.random.fold_in(key, use) if use else key, _KEPT, x.shape)
    return jnp.where(is_kept, x / _KEPT, 0)
