"""The parts of a transformer that do not depend on its family: sizes, attention, norms and feed-forward."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax.typing import DTypeLike

from ipujax.models.registry import FAMILIES
from ipujax.models.text.adapters import ADAPTED, AdaptedDense

Batch = Mapping[str, Any]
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
    """A transformer's family, sizes and number types. The defaults are BERT-Base."""

    family: str = "bert"  #: as Hugging Face's `model_type` names it
    vocab_size: int = 30522
    layers: int = 12
    hidden: int = 768
    heads: int = 12
    intermediate: int = 3072
    max_positions: int = 512  #: rows of the table of positions
    activation: Activation = "gelu"
    hidden_dropout: float = 0.1
    attention_dropout: float = 0.1
    embedding_dropout: float | None = None  #: by default `hidden_dropout`
    layer_norm_epsilon: float = 1e-12
    float32_norms: bool = True  #: take a norm's statistics in float32, whatever `dtype` is
    fused_qkv: bool = False  #: one matrix for queries, keys and values
    lora_rank: int | None = None  #: of an adapter on each dense product of the layers
    remat: bool = False  #: recompute each layer in the backward pass
    dtype: DTypeLike = "float32"
    param_dtype: DTypeLike = "float32"
    #: what a checkpoint's `config.json` says of special tokens and of generation, which an export repeats
    kept_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.family not in (families := self.families()):
            raise ValueError(f"family must be one of {', '.join(families)}, not {self.family!r}")
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if requirement := _unmet_requirement(field, value):
                raise ValueError(f"{field.name} must be {requirement}, not {value!r}")
        if self.hidden % self.heads:
            raise ValueError(f"hidden ({self.hidden}) must be a multiple of heads ({self.heads})")

    @classmethod
    def families(cls) -> dict[str, Any]:
        """Return the families that this class describes, by their `model_type`."""
        return {
            f.model_type: f for f in FAMILIES.values() if f.model_type and vars(f).get("config_class") is cls
        }

    @property
    def max_length(self) -> int:
        """The most tokens in a sequence."""
        return self.max_positions

    @property
    def usable_epsilon(self) -> float:
        """The norms' epsilon. One that rounded to zero would turn a constant row into NaN."""
        least = 0.0 if self.float32_norms else float(jnp.finfo(self.dtype).smallest_normal)
        return max(self.layer_norm_epsilon, least)

    def replace(self, **fields: Any) -> Self:
        """Return a copy with some fields changed."""
        return dataclasses.replace(self, **fields)

    def with_dropouts(self, hidden: float, attention: float) -> Self:
        """Return a copy with these rates. A new hidden rate also replaces the embedding's and the head's."""
        rates = {"hidden_dropout": hidden, "attention_dropout": attention}
        if hidden == self.hidden_dropout:
            return self.replace(**rates)
        usual = {
            field.name: field.default for field in dataclasses.fields(self) if field.name.endswith("_dropout")
        }
        return self.replace(**usual | rates)

    def with_token_ids(self, ids: Mapping[str, int]) -> Self:
        """Return a copy whose export names these special tokens, given by role as in `{"eos": 3}`."""
        named = {f"{role}_token_id": token for role, token in ids.items()}
        return self.replace(kept_settings={**self.kept_settings, **named})


def _unmet_requirement(field: dataclasses.Field[Any], value: Any) -> str | None:
    """Return what a configuration's field must be, going by its type, unless this value is that."""
    if value is None and field.default is None:
        return None
    least = field.metadata.get("least", 1)
    if field.type in (int, int | None) and not (isinstance(value, int) and value >= least):
        return "a positive integer" if least else "an integer from 0"
    if field.type in (float, float | None) and not (isinstance(value, int | float) and 0 <= value < 1):
        return "at least 0 and below 1"
    if field.type is bool and not isinstance(value, bool):
        return "true or false"
    if field.type is Activation and value not in _ACTIVATIONS:
        return f"one of {', '.join(_ACTIVATIONS)}"
    return None


class Block(nn.Module):
    """A part of a transformer. Its methods make layers with the configured sizes and types."""

    config: TransformerConfig

    @nn.nowrap
    def dense(self, features: int, name: str, *, bias: bool = True) -> nn.Dense:
        c = self.config
        layer = nn.Dense
        if c.lora_rank and name in ADAPTED:
            layer = functools.partial(AdaptedDense, rank=c.lora_rank)
        return layer(features, bias, kernel_init=INIT, dtype=c.dtype, param_dtype=c.param_dtype, name=name)

    @nn.nowrap
    def norm(self, name: str, *, bias: bool = True) -> nn.LayerNorm:
        c = self.config
        return nn.LayerNorm(
            c.usable_epsilon,
            dtype=c.dtype,
            param_dtype=c.param_dtype,
            use_bias=bias,
            force_float32_reductions=c.float32_norms,
            use_fast_variance=c.float32_norms,  # the mean square less the squared mean cancels in float16
            name=name,
        )

    @nn.nowrap
    def dropout(self, x: jax.Array, train: bool, rate: float | None = None) -> jax.Array:
        return nn.Dropout(self.config.hidden_dropout if rate is None else rate, deterministic=not train)(x)

    @nn.nowrap
    def attention_weights(self, logits: jax.Array, train: bool) -> jax.Array:
        return nn.Dropout(self.config.attention_dropout, deterministic=not train)(nn.softmax(logits))

    @nn.nowrap
    def activate(self, x: jax.Array, activation: Activation | None = None) -> jax.Array:
        return _ACTIVATIONS[activation or self.config.activation](x)

    @nn.nowrap
    def feed_forward(
        self, x: jax.Array, *, gated: bool = False, bias: bool = True, inner_dropout: bool = False
    ) -> jax.Array:
        """Apply the feed-forward network. Its scope gives it a row in a profile, and renames no parameter."""
        c = self.config
        with jax.named_scope("feed_forward"):
            wide = self.activate(self.dense(c.intermediate, "gate" if gated else "expand", bias=bias)(x))
            if gated:
                wide *= self.dense(c.intermediate, "expand", bias=bias)(x)
            if inner_dropout:
                wide = self.dropout(wide, train=True)
            return self.dense(c.hidden, "contract", bias=bias)(wide)


class Attention(Block):
    """Self-attention over `[rows, length, hidden]`.

    `allowed` `[rows, queries, keys]` says which keys each query sees, and `None` means all. `offsets`
    `[heads, queries, keys]` are added to the logits. `rotate` is applied to the queries and the keys.
    """

    bias: bool = True

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        allowed: jax.Array | None,
        train: bool,
        offsets: jax.Array | None = None,
        rotate: Callable[[jax.Array], jax.Array] | None = None,
    ) -> jax.Array:
        c = self.config
        query, key, value = self.project(x)
        if rotate is not None:
            query, key = rotate(query), rotate(key)
        # Scaled before the product, which could otherwise overflow float16.
        logits = jnp.einsum("bqhd,bkhd->bhqk", query * query.shape[-1] ** -0.5, key)
        if offsets is not None:
            logits += offsets[None]
        if allowed is not None:
            logits = jnp.where(allowed[:, None], logits, MASKED_LOGIT)
        context = jnp.einsum("bhqk,bkhd->bqhd", self.attention_weights(logits, train), value)
        return self.dense(c.hidden, "output", bias=self.bias)(rearrange(context, "b s h d -> b s (h d)"))

    @nn.nowrap
    def project(self, x: jax.Array) -> list[jax.Array]:
        """Return the queries, keys and values, each `[rows, length, heads, width]`."""
        c = self.config
        if c.fused_qkv:
            parts = jnp.split(self.dense(3 * c.hidden, "qkv", bias=self.bias)(x), 3, axis=-1)
        else:
            parts = [self.dense(c.hidden, name, bias=self.bias)(x) for name in ("query", "key", "value")]
        return [rearrange(part, "b s (h d) -> b s h d", h=c.heads) for part in parts]


def rotary_rates(base: float, width: int) -> np.ndarray:
    """Return the radians by which each pair of a head's features turns per position (Su et al., 2021)."""
    return float(base) ** (-np.arange(0, width, 2) / width)


def rotation(
    rates: np.ndarray, positions: jax.Array, length: int, dtype: DTypeLike, *, interleaved: bool = False
) -> Callable[[jax.Array], jax.Array]:
    """Return the function that turns `[rows, length, heads, width]` by `positions`, which are below `length`.

    It pairs the two halves of the features that have a rate, or neighbours if they are `interleaved`.
    """
    angles = np.arange(length)[:, None] * rates
    table = jnp.asarray(np.stack([np.cos(angles), np.sin(angles)], 1), dtype)  # an IPU's sine is very slow
    cos, sin = rearrange(table[positions], "b s two f -> two b s 1 f")
    width = 2 * len(rates)
    pairs = "(f two)" if interleaved else "(two f)"

    def rotate(x: jax.Array) -> jax.Array:
        first, second = rearrange(x[..., :width], f"b s h {pairs} -> two b s h f", two=2)
        turned = jnp.stack([first * cos - second * sin, second * cos + first * sin])
        turned = rearrange(turned, f"two b s h f -> b s h {pairs}")
        return turned if width == x.shape[-1] else jnp.concatenate([turned, x[..., width:]], -1)

    return rotate
