"""One causal language model for four families, with or without a cache of keys and values.

They are GPT-2 (Radford et al., 2019), GPT-J (Wang and Komatsuzaki, 2021), Llama (Touvron et al., 2023) and
Qwen2 (Yang et al., 2024). A batch is a dict of integer arrays, of which only `tokens` is always required.

    tokens      `[rows, length]`: vocabulary ids
    positions   `[rows, length]`: a token's place in its own sequence, from 0. Default: 0, 1, 2, ...
    slot        `[rows]`, with a cache: where in it the first of these tokens goes. All rows have the same

A token at position p attends to itself and the p tokens before it. So packed sequences do not see each other,
and padding, which has position 0, is seen by no sequence on either side of it.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange

from ipujax.models.text.transformer import INIT, MASKED_LOGIT, Activation, Block, TransformerConfig

Batch = Mapping[str, Any]
LayerCache = dict[str, jax.Array]  # `keys` and `values`, each [rows, key heads, slots, head width]
Cache = dict[str, LayerCache]  # by the layer's name
FamilyName = Literal["gpt2", "gptj", "llama", "qwen2"]

_LLAMAS = ("llama", "qwen2")
_WIDE_MASKED_LOGIT = -1e30  # a decoder's real logits can pass the one that suits float16

_GPT2: dict[str, Any] = dict(family="gpt2")
_GPTJ: dict[str, Any] = dict(
    family="gptj", vocab_size=50400, max_positions=2048, rotary_width=64, tied=False, hidden_dropout=0.0
)
_LLAMA: dict[str, Any] = dict(
    family="llama", vocab_size=32000, max_positions=4096, activation="silu", tied=False, hidden_dropout=0.0
)
_QWEN2 = _LLAMA | dict(
    family="qwen2", vocab_size=152064, max_positions=32768, layer_norm_epsilon=1e-6, rotary_base=1e6
)
# The sizes are those of each model's published `config.json`. The Llamas are Llama 2.
_PRESETS: dict[str, dict[str, Any]] = {
    "gpt2-tiny": _GPT2 | dict(layers=2, hidden=128, heads=2, intermediate=512, hidden_dropout=0.0),
    "gpt2": _GPT2 | dict(layers=12, hidden=768, heads=12, intermediate=3072),
    "gpt2-medium": _GPT2 | dict(layers=24, hidden=1024, heads=16, intermediate=4096),
    "gpt2-large": _GPT2 | dict(layers=36, hidden=1280, heads=20, intermediate=5120),
    "gpt2-xl": _GPT2 | dict(layers=48, hidden=1600, heads=25, intermediate=6400),
    "gptj-6b": _GPTJ | dict(layers=28, hidden=4096, heads=16, intermediate=16384),
    "llama-7b": _LLAMA | dict(layers=32, hidden=4096, heads=32, intermediate=11008),
    "llama-13b": _LLAMA | dict(layers=40, hidden=5120, heads=40, intermediate=13824),
    "llama-70b": _LLAMA | dict(layers=80, hidden=8192, heads=64, key_heads=8, intermediate=28672),
    "qwen2-7b": _QWEN2 | dict(layers=28, hidden=3584, heads=28, key_heads=4, intermediate=18944),
}


class RotaryScaling(NamedTuple):
    """Rotations slowed by `factor`, for a longer context: all of them, or as in Llama 3 only the slow."""

    factor: float
    original_positions: int | None = None  #: Llama 3's first context
    low_turns: float = 1.0  #: a rotation with fewer turns in that context is slowed in full
    high_turns: float = 4.0  #: and one with more is left alone


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig(TransformerConfig):
    """A decoder's family, sizes and number types. The defaults are GPT-2's."""

    family: FamilyName = "gpt2"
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.family not in get_args(FamilyName):
            raise ValueError(f"family must be one of {', '.join(get_args(FamilyName))}, not {self.family!r}")
        if self.fused_qkv:
            raise ValueError("a decoder has no fused_qkv: shards cut its three matrices by heads")
        for name in ("key_heads", "head_width", "rotary_width"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value > 0):
                raise ValueError(f"{name} must be a positive integer, not {value!r}")
        if not isinstance(self.tied, bool):
            raise ValueError(f"tied must be true or false, not {self.tied!r}")
        for value in (self.rotary_base, *(self.rotary_scaling or ())):
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise ValueError(f"the rotary base and scaling must be positive numbers, not {value!r}")
        if self.rotary_scaling and self.rotary_scaling.low_turns >= self.rotary_scaling.high_turns:
            raise ValueError("the rotary scaling's low_turns must be below its high_turns")
        if self.heads % self.groups:
            raise ValueError(f"heads ({self.heads}) must be a multiple of key_heads ({self.key_heads})")
        rotated = self.rotary_width or self.width
        if self.family != "gpt2" and (rotated % 2 or rotated > self.width):
            raise ValueError(f"rotary_width ({rotated}) must be even, and at most a head's ({self.width})")

    @classmethod
    def preset(cls, name: str, **fields: Any) -> Self:
        """A published model's sizes, such as `gpt2-xl`, `gptj-6b` or `llama-7b`, with any fields replaced."""
        if name not in _PRESETS:
            raise ValueError(f"name must be one of {', '.join(_PRESETS)}, not {name!r}")
        sizes = _PRESETS[name]
        return cls(**{"attention_dropout": sizes.get("hidden_dropout", 0.1)} | sizes | fields)

    @property
    def groups(self) -> int:
        """The heads of keys and values."""
        return self.key_heads or self.heads

    @property
    def width(self) -> int:
        """Of a head."""
        return self.head_width or self.hidden // self.heads

    @property
    def max_length(self) -> int:
        """The most tokens in a sequence."""
        return self.max_positions

    def cache_shapes(self, rows: int, slots: int) -> dict[str, dict[str, jax.ShapeDtypeStruct]]:
        """Of a cache with room for `slots` tokens in each row. An empty one is zeros."""
        leaf = jax.ShapeDtypeStruct((rows, self.groups, slots, self.width), self.dtype)
        return {f"layer_{i}": {"keys": leaf, "values": leaf} for i in range(self.layers)}


def _radians_per_position(config: DecoderConfig) -> np.ndarray:
    """For each pair of a head's features (Su et al., 2021)."""
    width = config.rotary_width or config.width
    rates = float(config.rotary_base) ** (-np.arange(0, width, 2) / width)
    if (scaling := config.rotary_scaling) is None:
        return rates
    if scaling.original_positions is None:
        return rates / scaling.factor
    turns = scaling.original_positions * rates / (2 * np.pi)
    kept = np.clip((turns - scaling.low_turns) / (scaling.high_turns - scaling.low_turns), 0, 1)
    return rates * (kept + (1 - kept) / scaling.factor)


class _Part(Block):
    config: DecoderConfig  # pyright: ignore[reportIncompatibleVariableOverride]

    @nn.nowrap
    def normalise(self, x: jax.Array, name: str) -> jax.Array:
        c = self.config
        if c.family not in _LLAMAS:
            return self.norm(name)(x)
        return nn.RMSNorm(
            c.usable_epsilon,
            dtype=c.dtype,
            param_dtype=c.param_dtype,
            force_float32_reductions=c.float32_norms,
            name=name,
        )(x)


class _Attention(_Part):
    @nn.compact
    def __call__(
        self, x: jax.Array, positions: jax.Array, slot: Any, cache: LayerCache | None, train: bool
    ) -> tuple[jax.Array, LayerCache | None]:
        c = self.config
        query, key, value = (
            rearrange(
                self.dense(heads * c.width, name, bias=c.family in ("gpt2", "qwen2"))(x),
                "b s (h d) -> b s h d",
                h=heads,
            )
            for name, heads in (("query", c.heads), ("key", c.groups), ("value", c.groups))
        )
        if c.family != "gpt2":
            slots = x.shape[1] if cache is None else cache["keys"].shape[2]
            query, key = self.rotated([query, key], positions, slots)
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
        return self.dense(c.hidden, "output", bias=c.family == "gpt2")(joined), cache

    @nn.nowrap
    def rotated(self, parts: list[jax.Array], positions: jax.Array, slots: int) -> list[jax.Array]:
        """Each is `[rows, length, heads, width]`. GPT-J pairs neighbours, and Llama the two halves."""
        c = self.config
        # A table, since an IPU computes a sine very slowly.
        angles = np.arange(slots)[:, None] * _radians_per_position(c)
        table = jnp.asarray(np.stack([np.cos(angles), np.sin(angles)], 1), c.dtype)
        cos, sin = rearrange(table[positions], "b s two f -> two b s 1 f")
        width = 2 * angles.shape[1]
        pairs = "(f two)" if c.family == "gptj" else "(two f)"

        def rotate(x: jax.Array) -> jax.Array:
            first, second = rearrange(x[..., :width], f"b s h {pairs} -> two b s h f", two=2)
            turned = jnp.stack([first * cos - second * sin, second * cos + first * sin])
            turned = rearrange(turned, f"two b s h f -> b s h {pairs}")
            return turned if width == c.width else jnp.concatenate([turned, x[..., width:]], -1)

        return list(map(rotate, parts))


class _Layer(_Part):
    @nn.compact
    def __call__(
        self, x: jax.Array, positions: jax.Array, slot: Any, cache: LayerCache | None, train: bool
    ) -> tuple[jax.Array, LayerCache | None]:
        c = self.config
        normed = self.normalise(x, "attention_norm")
        attended, cache = _Attention(c, name="attention")(normed, positions, slot, cache, train)
        x += self.dropout(attended, train)
        if c.family != "gptj":  # whose two halves read one norm
            normed = self.normalise(x, "feed_forward_norm")
        fed = self.gated(normed) if c.family in _LLAMAS else self.feed_forward(normed)
        return x + self.dropout(fed, train), cache

    @nn.nowrap
    def gated(self, x: jax.Array) -> jax.Array:
        c = self.config
        gate = self.activate(self.dense(c.intermediate, "gate", bias=False)(x))
        wide = gate * self.dense(c.intermediate, "expand", bias=False)(x)
        return self.dense(c.hidden, "contract", bias=False)(wide)


class _Embeddings(_Part):
    @nn.compact
    def __call__(self, tokens: jax.Array, positions: jax.Array, train: bool) -> jax.Array:
        c = self.config
        x = self.param("word", INIT, (c.vocab_size, c.hidden), c.param_dtype)[tokens]
        if c.family == "gpt2":
            x += self.param("position", INIT, (c.max_positions, c.hidden), c.param_dtype)[positions]
        return self.dropout(x.astype(c.dtype), train)


class Decoder(_Part):
    """Logits `[rows, length, vocab_size]` for the token after each one.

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

        layer = nn.remat(_Layer, static_argnums=(5,)) if c.remat else _Layer
        embeddings = _Embeddings(c, name="embeddings")
        x = embeddings(tokens, positions, train)
        updated = {}
        for name in (f"layer_{i}" for i in range(c.layers)):
            x, updated[name] = layer(c, name=name)(x, positions, slot, cache[name] if cache else None, train)
        x = self.normalise(x if cache is None else x[:, -1], "final_norm")
        if c.tied:
            words = embeddings.variables["params"]["word"]
            logits = jnp.einsum("...h,vh->...v", x, words.astype(c.dtype))
        else:
            logits = self.dense(c.vocab_size, "head", bias=c.family == "gptj")(x)
        return logits if cache is None else (logits, updated)
