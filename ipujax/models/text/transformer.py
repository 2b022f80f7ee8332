"""The parts of a transformer that do not depend on its family: sizes, attention, norms and feed-forward."""

import dataclasses
import functools
from typing import Any, Literal, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jax.typing import DTypeLike

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]

# Its exponential is 0, yet float16 can still subtract a row's maximum from it without overflow.
MASKED_LOGIT = -1e4
INIT = nn.initializers.normal(0.02)
_ACTIVATIONS = {
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(nn.gelu, approximate=True),
    "relu": nn.relu,
    "silu": nn.silu,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """Sizes and number types. The defaults are BERT-Base."""

    vocab_size: int = 30522
    layers: int = 12
    hidden: int = 768
    heads: int = 12
    intermediate: int = 3072
    max_positions: int = 512  #: rows of the table of positions
    activation: Activation = "gelu"
    hidden_dropout: float = 0.1
    attention_dropout: float = 0.1
    layer_norm_epsilon: float = 1e-12
    float32_norms: bool = True  #: take a norm's statistics in float32, whatever `dtype` is
    fused_qkv: bool = False  #: one matrix for queries, keys and values
    remat: bool = False  #: recompute each layer in the backward pass
    dtype: DTypeLike = "float32"
    param_dtype: DTypeLike = "float32"

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            least = field.metadata.get("least", 1)
            if field.type is int and not (isinstance(value, int) and value >= least):
                kind = "a positive integer" if least else "an integer from 0"
                raise ValueError(f"{field.name} must be {kind}, not {value!r}")
            if field.type is float and not (isinstance(value, int | float) and 0 <= value < 1):
                raise ValueError(f"{field.name} must be at least 0 and below 1, not {value!r}")
        if self.hidden % self.heads:
            raise ValueError(f"hidden ({self.hidden}) must be a multiple of heads ({self.heads})")
        if self.activation not in _ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(_ACTIVATIONS)}, not {self.activation!r}")

    @property
    def usable_epsilon(self) -> float:
        """The norms' epsilon. One that rounded to zero would turn a constant row into NaN."""
        least = 0.0 if self.float32_norms else float(jnp.finfo(self.dtype).smallest_normal)
        return max(self.layer_norm_epsilon, least)

    def replace(self, **fields: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **fields)


class Block(nn.Module):
    """What every part is built from."""

    config: TransformerConfig

    @nn.nowrap
    def dense(self, features: int, name: str, *, bias: bool = True) -> nn.Dense:
        c = self.config
        return nn.Dense(features, bias, kernel_init=INIT, dtype=c.dtype, param_dtype=c.param_dtype, name=name)

    @nn.nowrap
    def norm(self, name: str) -> nn.LayerNorm:
        c = self.config
        return nn.LayerNorm(
            c.usable_epsilon,
            dtype=c.dtype,
            param_dtype=c.param_dtype,
            force_float32_reductions=c.float32_norms,
            use_fast_variance=c.float32_norms,  # the mean square less the squared mean cancels in float16
            name=name,
        )

    @nn.nowrap
    def dropout(self, x: jax.Array, train: bool) -> jax.Array:
        return nn.Dropout(self.config.hidden_dropout, deterministic=not train)(x)

    @nn.nowrap
    def attention_weights(self, logits: jax.Array, train: bool) -> jax.Array:
        return nn.Dropout(self.config.attention_dropout, deterministic=not train)(nn.softmax(logits))

    @nn.nowrap
    def activate(self, x: jax.Array) -> jax.Array:
        return _ACTIVATIONS[self.config.activation](x)

    @nn.nowrap
    def feed_forward(self, x: jax.Array) -> jax.Array:
        wide = self.activate(self.dense(self.config.intermediate, "expand")(x))
        return self.dense(self.config.hidden, "contract")(wide)


class Attention(Block):
    """Self-attention over `[rows, length, hidden]`.

    `allowed` `[rows, queries, keys]` says which keys each query sees. `None` means all.
    """

    @nn.compact
    def __call__(self, x: jax.Array, allowed: jax.Array | None, train: bool) -> jax.Array:
        c = self.config
        query, key, value = self.project(x)
        # Scaled before the product, which could otherwise overflow float16.
        logits = jnp.einsum("bqhd,bkhd->bhqk", query * query.shape[-1] ** -0.5, key)
        if allowed is not None:
            logits = jnp.where(allowed[:, None], logits, MASKED_LOGIT)
        context = jnp.einsum("bhqk,bkhd->bqhd", self.attention_weights(logits, train), value)
        return self.dense(c.hidden, "output")(rearrange(context, "b s h d -> b s (h d)"))

    @nn.nowrap
    def project(self, x: jax.Array) -> list[jax.Array]:
        """Queries, keys and values, each `[rows, length, heads, width]`."""
        c = self.config
        if c.fused_qkv:
            parts = jnp.split(self.dense(3 * c.hidden, "qkv")(x), 3, axis=-1)
        else:
            parts = [self.dense(c.hidden, name)(x) for name in ("query", "key", "value")]
        return [rearrange(part, "b s (h d) -> b s h d", h=c.heads) for part in parts]
