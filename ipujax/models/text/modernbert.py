"""ModernBERT (Warner et al., 2024): rotary positions, gated feed-forwards, and a window in most layers.

The sizes of the presets are those of the two published models.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from ipujax.models.registry import register
from ipujax.models.text.encoder import FIXED, BertConfig, EncoderBlock, EncoderFamily, same_sequence
from ipujax.models.text.layers import Layers, repeated
from ipujax.models.text.pooling import POOLINGS
from ipujax.models.text.spelling import PROJECTIONS, ConfigSpelling, TensorSpelling
from ipujax.models.text.transformer import INIT, Activation, Attention, Batch, rotary_rates, rotation
from ipujax.reading import DataError

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModernBertConfig(BertConfig):
    """A ModernBERT's sizes and options. The defaults are ModernBERT-Base."""

    family: str = "modernbert"
    vocab_size: int = 50368
    layers: int = 22
    intermediate: int = 1152
    max_positions: int = 8192
    pad_id: int = dataclasses.field(default=50283, metadata={"least": 0})
    layer_norm_epsilon: float = 1e-5
    hidden_dropout: float = 0.0  #: inside the feed-forward
    attention_dropout: float = 0.0  #: of the attention's weights, and of its output
    window: int = 128  #: a local layer's token sees half as many to each side
    global_every: int = 3  #: layer 0 has no window, and nor does every such layer after it
    layer_types: tuple[str, ...] | None = None  #: each layer's kind, in place of `global_every`
    global_rotary_base: int | float = 160000.0
    local_rotary_base: int | float = 10000.0
    pooling: Literal["cls", "mean"] = "cls"  #: what the classifier takes of a sequence
    head_activation: Activation = "gelu"
    attention_bias: bool = False
    feed_forward_bias: bool = False
    norm_bias: bool = False
    head_bias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pooling not in ("cls", "mean"):
            raise ValueError(f"the classifier's pooling must be cls or mean, not {self.pooling!r}")
        if len(self.kinds) != self.layers or not all(kind in (_GLOBAL, _LOCAL) for kind in self.kinds):
            raise ValueError(f"layer_types must be {_GLOBAL} or {_LOCAL} for each of {self.layers} layers")
        for base in (self.global_rotary_base, self.local_rotary_base):
            if not (isinstance(base, int | float) and base > 0):
                raise ValueError(f"each rope_theta must be a positive number, not {base!r}")
        if self.hidden // self.heads % 2:
            raise ValueError(f"hidden / heads ({self.hidden // self.heads}) must be even, to be rotated")

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kind of attention in each layer."""
        return self.layer_types or tuple(
            _LOCAL if i % self.global_every else _GLOBAL for i in range(self.layers)
        )


class _ModernPart(EncoderBlock):
    config: ModernBertConfig  # pyright: ignore[reportIncompatibleVariableOverride]


class _ModernEmbeddings(_ModernPart):
    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool) -> jax.Array:
        c = self.config
        x = self.param("word", INIT, (c.vocab_size, c.hidden), c.param_dtype)[tokens]
        return self.dropout(self.norm("norm", bias=c.norm_bias)(x), train, c.embedding_dropout)


class _ModernLayer(_ModernPart):
    kind: str
    is_first: bool

    @repeated
    def __call__(self, x: jax.Array, segments: jax.Array | None, train: bool) -> jax.Array:
        c, length = self.config, x.shape[1]
        # Rotations and windows depend only on distances, so a place in the row serves for a packed position.
        places = jnp.arange(length)[None]
        allowed, base = same_sequence(segments), c.global_rotary_base
        if self.kind == _LOCAL:
            near = abs(places[:, :, None] - places[:, None]) <= c.window // 2
            allowed, base = near if allowed is None else near & allowed, c.local_rotary_base
        rotate = rotation(rotary_rates(base, c.hidden // c.heads), places, length, c.dtype)
        # The first layer's input has just been normalised by the embeddings.
        normed = x if self.is_first else self.norm("attention_norm", bias=c.norm_bias)(x)
        attended = Attention(c, c.attention_bias, name="attention")(normed, allowed, train, rotate=rotate)
        x += self.dropout(attended, train, c.attention_dropout)

        normed = self.norm("feed_forward_norm", bias=c.norm_bias)(x)
        return x + self.feed_forward(normed, gated=True, bias=c.feed_forward_bias, inner_dropout=train)


def _rotary_bases(path: Path, ropes: Any) -> dict[str, Any]:
    """Read `rope_parameters`, where `transformers` 5 keeps what 4 kept in a key for each kind of layer."""
    bases = {}
    for kind, field in ((_GLOBAL, "global_rotary_base"), (_LOCAL, "local_rotary_base")):
        rope = (ropes.get(kind) or {}) if isinstance(ropes, dict) else None
        if (
            not isinstance(rope, dict)
            or rope.get("rope_type", "default") != "default"
            or rope.keys() - {"rope_type", "rope_theta"}
        ):
            raise DataError(path, f"rope_parameters is {ropes!r}, and only each rope_theta can be set")
        if "rope_theta" in rope:
            bases[field] = rope["rope_theta"]
    return bases


class _ModernBertFamily(EncoderFamily):
    def encode(self, block: Any, batch: Batch, train: bool) -> jax.Array:
        c = block.config
        layers = Layers(block, train)
        x = _ModernEmbeddings(c, name="embeddings")(batch["tokens"], train)
        for i, kind in enumerate(c.kinds):
            layer = _ModernLayer(c, kind, is_first=i == 0, parent=None)
            x = layers(f"layer_{i}", layer, x, batch.get("segments"))
        return block.norm("final_norm", bias=c.norm_bias)(x)

    def word_features(self, block: Any, x: jax.Array) -> jax.Array:
        """Return `x` through the layer with which every head begins."""
        c = block.config
        x = block.activate(block.dense(c.hidden, "transform", bias=c.head_bias)(x), c.head_activation)
        return block.norm("transform_norm", bias=c.norm_bias)(x)

    def sequence_features(self, block: Any, x: jax.Array, batch: Batch, train: bool) -> jax.Array:
        return self.word_features(block, POOLINGS[block.config.pooling](x, batch))

    def tag_features(self, block: EncoderBlock, x: jax.Array, train: bool) -> jax.Array:
        return super().tag_features(block, self.word_features(block, x), train)

    def span_features(self, block: EncoderBlock, x: jax.Array, train: bool) -> jax.Array:
        return self.tag_features(block, x, train)

    def config_fields(self, path: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
        fields = super().config_fields(path, settings)
        if isinstance(kinds := settings.get("layer_types"), list):
            fields["layer_types"] = tuple(kinds)
        if isinstance(half := settings.get("sliding_window"), int):
            fields["window"] = 2 * half
        return fields | _rotary_bases(path, settings.get("rope_parameters") or {})

    def config_settings(self, model: Any) -> dict[str, Any]:
        kinds = {"layer_types": model.layer_types} if model.layer_types else {}
        return super().config_settings(model) | kinds


register(
    _ModernBertFamily(
        name="ModernBERT",
        model_type="modernbert",
        class_name="ModernBert",
        config_class=ModernBertConfig,
        presets={
            "modernbert-base": {},
            "modernbert-large": dict(layers=28, hidden=1024, heads=16, intermediate=2624),
        },
        config_spelling=ConfigSpelling(
            keys={
                "vocab_size": "vocab_size",
                "layers": "num_hidden_layers",
                "hidden": "hidden_size",
                "heads": "num_attention_heads",
                "intermediate": "intermediate_size",
                "max_positions": "max_position_embeddings",
                "pad_id": "pad_token_id",
                "activation": "hidden_activation",
                "layer_norm_epsilon": "norm_eps",
                "hidden_dropout": "mlp_dropout",
                "attention_dropout": "attention_dropout",
                "embedding_dropout": "embedding_dropout",
                "classifier_dropout": "classifier_dropout",
                "window": "local_attention",
                "global_every": "global_attn_every_n_layers",
                "global_rotary_base": "global_rope_theta",
                "local_rotary_base": "local_rope_theta",
                "pooling": "classifier_pooling",
                "head_activation": "classifier_activation",
                "attention_bias": "attention_bias",
                "feed_forward_bias": "mlp_bias",
                "norm_bias": "norm_bias",
                "head_bias": "classifier_bias",
            },
            fixed=FIXED | dict(decoder_bias=True, rope_scaling=None, head_dim=None),
            defaults=dict(mlp_dropout=0.0, embedding_dropout=0.0, classifier_dropout=0.0)
            | dict(bos_token_id=50281, cls_token_id=50281, eos_token_id=50282, sep_token_id=50282),
        ),
        tensor_spelling=TensorSpelling(
            prefix="model",
            renames=[
                (r"embeddings/word", "embeddings/tok_embeddings/weight"),
                (r"layer_(\d+)", r"layers/\1"),
                (r"attention_norm", "attn_norm"),
                (r"attention/output", "attn/Wo"),
                (r"attention/\w+", "attn/Wqkv"),
                (r"feed_forward_norm", "mlp_norm"),
                (r"gate|expand", "mlp/Wi"),
                (r"contract", "mlp/Wo"),
                (r"^transform/", "head/dense/"),
                (r"^transform_norm", "head/norm"),
                (r"^vocab_bias", "decoder/bias"),
                (r"^(tagger|span)", "classifier"),
            ],
            tied={"model.embeddings.tok_embeddings.weight": "decoder.weight"},
            joined=[PROJECTIONS, ("gate", "expand")],
        ),
    )
)
