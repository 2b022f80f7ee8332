"""The BERT class as one encoder, with heads for masked LM, classification, tagging and span prediction.

Its families are BERT (Devlin et al., 2019), RoBERTa (Liu et al., 2019), XLM-RoBERTa (Conneau et al., 2020)
and DistilBERT (Sanh et al., 2019). They have the same layers, and differ in embeddings and classifier.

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
from typing import Any, Literal, Self, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp

from ipujax.models.text.transformer import INIT, MASKED_LOGIT, Attention, Block, TransformerConfig

Batch = Mapping[str, Any]
FamilyName = Literal["bert", "roberta", "xlm-roberta", "distilbert"]

_ROBERTAS = ("roberta", "xlm-roberta")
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
class BertConfig(TransformerConfig):
    """An encoder's family, sizes and number types. The defaults are BERT-Base."""

    family: FamilyName = "bert"
    type_vocab_size: int = 2  #: DistilBERT has no types, and ignores this
    pad_id: int = dataclasses.field(default=0, metadata={"least": 0})  #: RoBERTa's positions start after it

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.family not in get_args(FamilyName):
            raise ValueError(f"family must be one of {', '.join(get_args(FamilyName))}, not {self.family!r}")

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

    @property
    def max_length(self) -> int:
        """The most tokens in a row. RoBERTa leaves the first rows of its table of positions unused."""
        return self.max_positions - (self.pad_id + 1 if self.family in _ROBERTAS else 0)


class _Part(Block):
    config: BertConfig  # pyright: ignore[reportIncompatibleVariableOverride]


class _Embeddings(_Part):
    @nn.compact
    def __call__(self, batch: Batch, train: bool) -> jax.Array:
        c, tokens = self.config, batch["tokens"]
        length = tokens.shape[-1]
        if length > c.max_length:
            raise ValueError(f"rows of {length} tokens are longer than max_positions allows ({c.max_length})")

        def table(rows: int, name: str) -> jax.Array:
            return self.param(name, INIT, (rows, c.hidden), c.param_dtype)

        x = table(c.vocab_size, "word")[tokens]
        position = table(c.max_positions, "position")[-c.max_length :]
        x += position[batch["positions"]] if "positions" in batch else position[None, :length]
        if c.family != "distilbert":
            kind = table(c.type_vocab_size, "type")
            has_types = "types" in batch and c.type_vocab_size > 1
            x += kind[batch["types"]] if has_types else kind[None, :1]
        return self.dropout(self.norm("norm")(x), train)


class _Layer(_Part):
    @nn.compact
    def __call__(self, x: jax.Array, segments: jax.Array | None, train: bool) -> jax.Array:
        # Each layer makes its own mask, so that only the segments cross a pipeline's stages.
        allowed = None if segments is None else segments[:, :, None] == segments[:, None, :]
        attended = Attention(self.config, name="attention")(x, allowed, train)
        x = self.norm("attention_norm")(x + self.dropout(attended, train))
        return self.norm("output_norm")(x + self.dropout(self.feed_forward(x), train))


class Bert(_Part):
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


class BertMaskedLM(_Part):
    """Logits `[rows, n, vocab_size]` at `batch["masked_positions"]` `[rows, n]`, or at every position.

    The output projection is the word embedding, transposed.
    """

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> jax.Array:
        c, bert = self.config, Bert(self.config, name="bert")
        x = bert(batch, train)
        if "masked_positions" in batch:
            x = _select(x, batch["masked_positions"])
        x = self.dense(c.hidden, "transform")(x)
        # RoBERTa's head has the exact GELU, whatever its layers have.
        x = nn.gelu(x, approximate=False) if c.family in _ROBERTAS else self.activate(x)
        x = self.norm("transform_norm")(x)
        words = bert.variables["params"]["embeddings"]["word"]
        bias = self.param("vocab_bias", nn.initializers.zeros, (c.vocab_size,), c.param_dtype)
        return jnp.einsum("bnh,vh->bnv", x, words.astype(c.dtype)) + bias.astype(c.dtype)[None, None]


class BertClassifier(_Part):
    """Logits `[rows, classes]` from each row's first token. With one class, it is a score for regression.

    For packed rows, `batch["starts"]` `[rows, n]` says where sequences begin, and gives `[rows, n, classes]`.
    """

    classes: int

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> jax.Array:
        c = self.config
        x = Bert(c, name="bert")(batch, train)
        x = _select(x, batch["starts"]) if "starts" in batch else x[:, 0]
        if c.family in _ROBERTAS:
            x = self.dropout(x, train)
        x = self.dense(c.hidden, "pooler")(x)
        pooled = nn.relu(x) if c.family == "distilbert" else jnp.tanh(x)
        return self.dense(self.classes, "classifier")(self.dropout(pooled, train))


class BertTagger(_Part):
    """Logits `[rows, length, classes]`: a class for each token."""

    classes: int

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> jax.Array:
        x = Bert(self.config, name="bert")(batch, train)
        return self.dense(self.classes, "tagger")(self.dropout(x, train))


class BertSpanPredictor(_Part):
    """Logits `[rows, length]` for the start of an answer, and the same for its end. Padding is masked."""

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> tuple[jax.Array, jax.Array]:
        logits = self.dense(2, "span")(Bert(self.config, name="bert")(batch, train))
        if "segments" in batch:
            logits = jnp.where(batch["segments"][..., None] > 0, logits, MASKED_LOGIT)
        return logits[..., 0], logits[..., 1]
