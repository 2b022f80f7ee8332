"""One causal language model for every family of decoders, with or without a cache of keys and values.

A batch is a dict of integer arrays, of which only `tokens` is always required.

    tokens      `[rows, length]`: vocabulary ids
    positions   `[rows, length]`: a token's place in its own sequence, from 0. Default: 0, 1, 2, ...
    slot        `[rows]`, with a cache: where in it the first of these tokens goes. All rows have the same

A token at position p attends to itself and the p tokens before it. So packed sequences do not see each other,
and padding, which has position 0, is seen by no sequence on either side of it.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange

from ipujax.models.text.layers import Layers, repeated
from ipujax.models.text.transformer import (
    INIT,
    MASKED_LOGIT,
    Activation,
    Batch,
    Block,
    TransformerConfig,
    rotary_rates,
    rotation,
)

if TYPE_CHECKING:
    from ipujax.models.text.decoder_family import DecoderFamily

LayerCache = dict[str, jax.Array]  # `keys` and `values`, each [rows, key heads, slots, head width]
Cache = dict[str, LayerCache]  # by the layer's name

_WIDE_MASKED_LOGIT = -1e30  # a decoder's real logits can pass the one that suits float16


class RotaryScaling(NamedTuple):
    """A scaling slows rotations by `factor` for a longer context: all, or as in Llama 3 only the slow."""

    factor: float
    original_positions: int | None = None  #: Llama 3's first context
    low_turns: float = 1.0  #: a rotation with fewer turns in that context is slowed in full
    high_turns: float = 4.0  #: and one with more is left alone


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig(TransformerConfig):
    """A decoder's family, sizes and number types. The defaults are GPT-2's."""

    family: str = "gpt2"
    vocab_size: int = 50257
    max_positions: int = 1024
    activation: Activation = "gelu_tanh"
    layer_norm_epsilon: float = 1e-5
    key_heads: int | None = None  #: heads of keys and values, each for a group of queries; by default `heads`
    head_width: int | None = None  #: by default `hidden / heads`
    rotary_width: int | None = None  #: how much of a head is rotated; by default all. GPT-2 rotates none
    rotary_base: int | float = 10000.0
    rotary_scaling: RotaryScaling | None = None
    tied: bool = True  #: the output projection is the word embedding, transposed
    end_ids: tuple[int, ...] = ()  #: tokens that end a text
    #: a checkpoint's `generation_config.json`, which an export repeats
    generation: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fused_qkv:
            raise ValueError("a decoder has no fused_qkv: shards cut its three matrices by heads")
        for value in (self.rotary_base, *(self.rotary_scaling or ())):
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise ValueError(f"the rotary base and scaling must be positive numbers, not {value!r}")
        if self.rotary_scaling and self.rotary_scaling.low_turns >= self.rotary_scaling.high_turns:
            raise ValueError("the rotary scaling's low_turns must be below its high_turns")
        if self.heads % self.groups:
            raise ValueError(f"heads ({self.heads}) must be a multiple of key_heads ({self.key_heads})")
        rotated = self.rotary_width or self.width
        if self.traits.is_rotary and (rotated % 2 or rotated > self.width):
            raise ValueError(f"rotary_width ({rotated}) must be even, and at most a head's ({self.width})")

    @classmethod
    def preset(cls, name: str, **fields: Any) -> Self:
        """Return a published model's sizes, such as those of `llama-7b`, with any fields replaced."""
        owners = {preset: family for family in cls.families().values() for preset in family.presets}
        if name not in owners:
            raise ValueError(f"name must be one of {', '.join(owners)}, not {name!r}")
        return owners[name].preset(name, **fields)

    @property
    def traits(self) -> "DecoderFamily":
        """The registered family that `family` names."""
        return self.families()[self.family]

    @property
    def groups(self) -> int:
        """The number of heads of keys and values."""
        return self.key_heads or self.heads

    @property
    def width(self) -> int:
        """The width of a head."""
        return self.head_width or self.hidden // self.heads

    def with_token_ids(self, ids: Mapping[str, int]) -> Self:
        return super().with_token_ids(ids).replace(end_ids=(ids["eos"],) if "eos" in ids else self.end_ids)

    def cache_shapes(self, rows: int, slots: int) -> dict[str, dict[str, jax.ShapeDtypeStruct]]:
        """Return the shapes of a cache with room for `slots` tokens in each row. An empty one is zeros."""
        leaf = jax.ShapeDtypeStruct((rows, self.groups, slots, self.width), self.dtype)
        return {f"layer_{i}": {"keys": leaf, "values": leaf} for i in range(self.layers)}


def _radians_per_position(config: DecoderConfig) -> np.ndarray:
    """Return the rate at which each pair of a head's features turns, with any scaling applied."""
    rates = rotary_rates(config.rotary_base, config.rotary_width or config.width)
    if (scaling := config.rotary_scaling) is None:
        return rates
    if scaling.original_positions is None:
        return rates / scaling.factor
    turns = scaling.original_positions * rates / (2 * np.pi)
    kept = np.clip((turns - scaling.low_turns) / (scaling.high_turns - scaling.low_turns), 0, 1)
    return rates * (kept + (1 - kept) / scaling.factor)


class _DecoderPart(Block):
    config: DecoderConfig  # pyright: ignore[reportIncompatibleVariableOverride]

    @nn.nowrap
    def normalise(self, x: jax.Array, name: str) -> jax.Array:
        c = self.config
        if not c.traits.has_rms_norms:
            return self.norm(name)(x)
        return nn.RMSNorm(
            c.usable_epsilon,
            dtype=c.dtype,
            param_dtype=c.param_dtype,
            force_float32_reductions=c.float32_norms,
            name=name,
        )(x)


class _Attention(_DecoderPart):
    @nn.compact
    def __call__(
        self, x: jax.Array, positions: jax.Array, slot: Any, cache: LayerCache | None, train: bool
    ) -> tuple[jax.Array, LayerCache | None]:
        c = self.config
        query, key, value = (
            rearrange(
                self.dense(heads * c.width, name, bias=name in c.traits.biased)(x),
                "b s (h d) -> b s h d",
                h=heads,
            )
            for name, heads in (("query", c.heads), ("key", c.groups), ("value", c.groups))
        )
        if c.traits.is_rotary:
            length = x.shape[1] if cache is None else cache["keys"].shape[2]
            rates = _radians_per_position(c)
            rotate = rotation(rates, positions, length, c.dtype, interleaved=c.traits.is_interleaved)
            query, key = rotate(query), rotate(key)
        seen = {"keys": key.swapaxes(1, 2), "values": value.swapaxes(1, 2)}
        if cache is not None:
            seen = cache = {
                name: jax.lax.dynamic_update_slice_in_dim(cache[name], new, slot, 2)
                for name, new in seen.items()
            }
        # Each layer makes its own mask and rotations, so that only the positions cross a pipeline's stages.
        behind = slot + jnp.arange(x.shape[1])[None, :, None] - jnp.arange(seen["keys"].shape[2])[None, None]
        allowed = (behind >= 0) & (behind <= positions[:, :, None])
        # Scaled before the product, which could otherwise overflow float16.
        query = rearrange(query * c.width**-0.5, "b q (g r) d -> b q g r d", g=c.groups)
        logits = jnp.einsum("bqgrd,bgkd->bgrqk", query, seen["keys"])
        masked = MASKED_LOGIT if logits.dtype == jnp.float16 else _WIDE_MASKED_LOGIT
        weights = self.attention_weights(jnp.where(allowed[:, None, None], logits, masked), train)
        context = jnp.einsum("bgrqk,bgkd->bqgrd", weights, seen["values"])
        joined = rearrange(context, "b q g r d -> b q (g r d)")
        return self.dense(c.hidden, "output", bias="output" in c.traits.biased)(joined), cache


class _DecoderLayer(_DecoderPart):
    @repeated
    def __call__(
        self, x: jax.Array, positions: jax.Array, slot: Any, cache: LayerCache | None, train: bool
    ) -> tuple[jax.Array, LayerCache | None]:
        c = self.config
        normed = self.normalise(x, "attention_norm")
        attended, cache = _Attention(c, name="attention")(normed, positions, slot, cache, train)
        x += self.dropout(attended, train)
        if not c.traits.is_parallel:
            normed = self.normalise(x, "feed_forward_norm")
        fed = self.feed_forward(normed, gated=c.traits.is_gated, bias=not c.traits.is_gated)
        return x + self.dropout(fed, train), cache


class _DecoderEmbeddings(_DecoderPart):
    @nn.compact
    def __call__(self, tokens: jax.Array, positions: jax.Array, train: bool) -> jax.Array:
        c = self.config
        x = self.param("word", INIT, (c.vocab_size, c.hidden), c.param_dtype)[tokens]
        if not c.traits.is_rotary:
            x += self.param("position", INIT, (c.max_positions, c.hidden), c.param_dtype)[positions]
        return self.dropout(x.astype(c.dtype), train, c.embedding_dropout)


class Decoder(_DecoderPart):
    """A decoder gives logits `[rows, length, vocab_size]` for the token after each one.

    With a `cache`, it gives the last token's logits `[rows, vocab_size]`, and the cache with these tokens in
    it. `slot + length` must be within the cache, which nothing here can check.
    """

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False, cache: Cache | None = None) -> Any:
        c, tokens = self.config, batch["tokens"]
        length = tokens.shape[1] if cache is None else cache["layer_0"]["keys"].shape[2]
        if length > c.max_length:
            raise ValueError(f"rows of {length} tokens are longer than max_positions allows ({c.max_length})")
        slot = 0 if cache is None else batch["slot"][0]
        if "positions" in batch:
            positions = batch["positions"]
        else:
            positions = jnp.broadcast_to(slot + jnp.arange(tokens.shape[1]), tokens.shape)

        layers, layer = Layers(self, train), _DecoderLayer(c, parent=None)
        embeddings = _DecoderEmbeddings(c, name="embeddings")
        x = embeddings(tokens, positions, train)
        updated = {}
        for i in range(c.layers):
            name = f"layer_{i}"
            x, updated[name] = layers(name, layer, x, positions, slot, cache[name] if cache else None)
        x = self.normalise(x if cache is None else x[:, -1], "final_norm")
        if c.tied:
            words = embeddings.variables["params"]["word"]
            logits = jnp.einsum("...h,vh->...v", x, words.astype(c.dtype))
        else:
            logits = self.dense(c.vocab_size, "head", bias="head" in c.traits.biased)(x)
        return logits if cache is None else (logits, updated)
