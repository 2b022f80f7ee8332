"""BERT (Devlin et al., 2019), with heads for masked LM, classification and span prediction.

A batch is a dict of integer arrays `[rows, length]`. Only `tokens` is required.

    tokens      vocabulary ids
    segments    which sequence of a packed row a token belongs to, from 1; 0 is padding. Default: all 1
    positions   a token's place in its own sequence. Default: 0, 1, 2, ...
    types       0 for the first text of a pair, 1 for the second. Default: all 0

A token attends only to its own segment, so packing and padding change no output (Krell et al., 2021).
Other keys are ignored, which lets labels travel in the same dict.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jax.typing import DTypeLike

Batch = Mapping[str, Any]

# Its exponential is 0, yet float16 can still subtract a row's maximum from it without overflow.
_MASKED_LOGIT = -1e4
_INIT = nn.initializers.normal(0.02)
# (layers, hidden) from Turc et al., 2019, and Devlin et al., 2019. A head is 64 wide in all of them.
_PRESETS = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertConfig:
    """Sizes and number types of a BERT. The defaults are BERT-Base; `remat` recomputes each layer."""

    vocab_size: int = 30522
    layers: int = 12
    hidden: int = 768
    heads: int = 12
    intermediate: int = 3072
    max_positions: int = 512
    type_vocab_size: int = 2
    hidden_dropout: float = 0.1
    attention_dropout: float = 0.1
    layer_norm_epsilon: float = 1e-12
    remat: bool = False
    dtype: DTypeLike = "float32"
    param_dtype: DTypeLike = "float32"

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is int and not (isinstance(value, int) and value > 0):
                raise ValueError(f"{field.name} must be a positive integer, not {value!r}")
            if field.type is float and not (isinstance(value, int | float) and 0 <= value < 1):
                raise ValueError(f"{field.name} must be at least 0 and below 1, not {value!r}")
        if self.hidden % self.heads:
            raise ValueError(f"hidden ({self.hidden}) must be a multiple of heads ({self.heads})")

    @classmethod
    def preset(cls, size: str, **fields: Any) -> Self:
        """One of `tiny`, `mini`, `small`, `medium`, `base` and `large`, with any fields replaced."""
        if size not in _PRESETS:
            raise ValueError(f"size must be one of {', '.join(_PRESETS)}, not {size!r}")
        layers, hidden = _PRESETS[size]
        sizes: dict[str, Any] = dict(
            layers=layers, hidden=hidden, heads=hidden // 64, intermediate=4 * hidden
        )
        return cls(**sizes | fields)

    def replace(self, **fields: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **fields)


class _Block(nn.Module):
    """What every part of BERT is built from."""

    config: BertConfig

    @nn.nowrap
    def dense(self, features: int, name: str) -> nn.Dense:
        c = self.config
        return nn.Dense(features, kernel_init=_INIT, dtype=c.dtype, param_dtype=c.param_dtype, name=name)

    @nn.nowrap
    def norm(self, name: str) -> nn.LayerNorm:
        # Flax takes the statistics in float32, where an epsilon of 1e-12 does not round to zero.
        c = self.config
        return nn.LayerNorm(c.layer_norm_epsilon, dtype=c.dtype, param_dtype=c.param_dtype, name=name)

    @nn.nowrap
    def dropout(self, x: jax.Array, train: bool) -> jax.Array:
        return nn.Dropout(self.config.hidden_dropout, deterministic=not train)(x)


class _Embeddings(_Block):
    @nn.compact
    def __call__(self, batch: Batch, train: bool) -> jax.Array:
        c, tokens = self.config, batch["tokens"]
        length = tokens.shape[-1]
        if length > c.max_positions:
            raise ValueError(f"rows of {length} tokens are longer than max_positions ({c.max_positions})")

        def table(rows: int, name: str) -> jax.Array:
            return self.param(name, _INIT, (rows, c.hidden), c.param_dtype)

        word = table(c.vocab_size, "word")
        position = table(c.max_positions, "position")
        kind = table(c.type_vocab_size, "type")
        x = word[tokens]
        x += position[batch["positions"]] if "positions" in batch else position[None, :length]
        x += kind[batch["types"]] if "types" in batch else kind[None, :1]
        return self.dropout(self.norm("norm")(x), train)


class _Attention(_Block):
    @nn.compact
    def __call__(self, x: jax.Array, segments: jax.Array | None, train: bool) -> jax.Array:
        c = self.config
        query, key, value = (
            rearrange(self.dense(c.hidden, name)(x), "b s (h d) -> b s h d", h=c.heads)
            for name in ("query", "key", "value")
        )
        # Scaled before the product, which could otherwise overflow float16.
        logits = jnp.einsum("bqhd,bkhd->bhqk", query * query.shape[-1] ** -0.5, key)
        if segments is not None:
            same_segment = segments[:, None, :, None] == segments[:, None, None, :]
            logits = jnp.where(same_segment, logits, _MASKED_LOGIT)
        weights = nn.Dropout(c.attention_dropout, deterministic=not train)(nn.softmax(logits))
        context = jnp.einsum("bhqk,bkhd->bqhd", weights, value)
        return self.dense(c.hidden, "output")(rearrange(context, "b s h d -> b s (h d)"))


class _Layer(_Block):
    @nn.compact
    def __call__(self, x: jax.Array, segments: jax.Array | None, train: bool) -> jax.Array:
        c = self.config
        attended = _Attention(c, name="attention")(x, segments, train)
        x = self.norm("attention_norm")(x + self.dropout(attended, train))
        wide = nn.gelu(self.dense(c.intermediate, "expand")(x), approximate=False)
        return self.norm("output_norm")(x + self.dropout(self.dense(c.hidden, "contract")(wide), train))


class Bert(_Block):
    """The encoder: a batch to hidden states `[rows, length, hidden]`."""

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> jax.Array:
        c = self.config
        layer = nn.remat(_Layer, static_argnums=(3,)) if c.remat else _Layer
        x = _Embeddings(c, name="embeddings")(batch, train)
        for i in range(c.layers):
            x = layer(c, name=f"layer_{i}")(x, batch.get("segments"), train)
        return x


def _select(x: jax.Array, places: jax.Array) -> jax.Array:
    """Hidden states `[rows, n, hidden]` at `places` `[rows, n]`, as one lookup of whole rows."""
    rows, length, hidden = x.shape
    return x.reshape(-1, hidden)[places + length * jnp.arange(rows)[:, None]]


class BertMaskedLM(_Block):
    """Logits `[rows, n, vocab_size]` at `batch["masked_positions"]` `[rows, n]`, or at every position.

    The output projection is the word embedding, transposed.
    """

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> jax.Array:
        c, bert = self.config, Bert(self.config, name="bert")
        x = bert(batch, train)
        if "masked_positions" in batch:
            x = _select(x, batch["masked_positions"])
        x = self.norm("transform_norm")(nn.gelu(self.dense(c.hidden, "transform")(x), approximate=False))
        words = bert.variables["params"]["embeddings"]["word"]
        bias = self.param("vocab_bias", nn.initializers.zeros, (c.vocab_size,), c.param_dtype)
        return jnp.einsum("bnh,vh->bnv", x, words.astype(c.dtype)) + bias.astype(c.dtype)[None, None]


class BertClassifier(_Block):
    """Logits `[rows, classes]` from each row's first token.

    For packed rows, `batch["starts"]` `[rows, n]` says where sequences begin, and gives `[rows, n, classes]`.
    """

    classes: int

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> jax.Array:
        x = Bert(self.config, name="bert")(batch, train)
        x = _select(x, batch["starts"]) if "starts" in batch else x[:, 0]
        pooled = jnp.tanh(self.dense(self.config.hidden, "pooler")(x))
        return self.dense(self.classes, "classifier")(self.dropout(pooled, train))


class BertSpanPredictor(_Block):
    """Logits `[rows, length]` for the start of an answer, and the same for its end. Padding is masked."""

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> tuple[jax.Array, jax.Array]:
        logits = self.dense(2, "span")(Bert(self.config, name="bert")(batch, train))
        if "segments" in batch:
            logits = jnp.where(batch["segments"][..., None] > 0, logits, _MASKED_LOGIT)
        return logits[..., 0], logits[..., 1]
