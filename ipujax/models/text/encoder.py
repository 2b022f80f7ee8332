"""Encoders of the BERT class, with heads for masked LM, classification, tagging, spans and embeddings.

The modules serve every family of encoders. `EncoderFamily` computes BERT's parts, and a family overrides
those in which it differs.

A batch is a dict of integer arrays `[rows, length]`. Only `tokens` is required.

    tokens      vocabulary ids
    segments    which sequence of a packed row a token belongs to, from 1; 0 is padding. Default: all 1
    positions   a token's place in its own sequence. Default: 0, 1, 2, ...
    types       0 for the first text of a pair, 1 for the second. Default: all 0

A token attends only to its own segment, so packing and padding change no output (Krell et al., 2021).
Other keys are ignored, which lets labels travel in the same dict.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from ipujax.models.text import heads
from ipujax.models.text.family import TRANSFORMER_KEYS, TransformerFamily
from ipujax.models.text.layers import Layers, repeated
from ipujax.models.text.pooling import POOLINGS, first_tokens, select, unit_length
from ipujax.models.text.sentences import ACTIVATIONS, SentenceHead, load_sentence_head
from ipujax.models.text.transformer import INIT, MASKED_LOGIT, Attention, Batch, Block, TransformerConfig
from ipujax.models.weights import Weights
from ipujax.reading import PathLike

if TYPE_CHECKING:
    from ipujax.train import RunConfig

#: The keys of `config.json` that `transformers` follows in any encoder, and the values that ours computes.
FIXED = {"is_causal": False, "tie_word_embeddings": True}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertConfig(TransformerConfig):
    """An encoder's family, sizes and number types. The defaults are BERT-Base."""

    type_vocab_size: int = 2  #: a family without types ignores this
    pad_id: int = dataclasses.field(default=0, metadata={"least": 0})  #: RoBERTa's positions start after it
    classifier_dropout: float | None = None  #: by default `hidden_dropout`
    span_dropout: float = 0.0

    @classmethod
    def preset(cls, size: str, **fields: Any) -> Self:
        """Return `tiny`, `mini`, `small`, `medium`, `base` or `large`, with any fields replaced."""
        family = cls.families()[cls.family]
        sizes = [name.partition("-")[2] for name in family.presets if "-" in name]
        if size not in sizes:
            raise ValueError(f"size must be one of {', '.join(sizes)}, not {size!r}")
        return family.preset(f"{cls.family}-{size}", **fields)

    @property
    def traits(self) -> "EncoderFamily":
        """The registered family that `family` names."""
        return self.families()[self.family]

    @property
    def max_length(self) -> int:
        """The most tokens in a sequence. RoBERTa leaves the first rows of its table of positions unused."""
        pad_id = self.traits.position_pad_id(self)
        return self.max_positions if pad_id is None else self.max_positions - pad_id - 1

    def with_token_ids(self, ids: Mapping[str, int]) -> Self:
        return super().with_token_ids(ids).replace(pad_id=ids.get("pad", self.pad_id))


class EncoderBlock(Block):
    """A part of an encoder."""

    config: BertConfig  # pyright: ignore[reportIncompatibleVariableOverride]


def same_sequence(segments: jax.Array | None) -> jax.Array | None:
    """Return which tokens of a row may see each other, `[rows, queries, keys]`, or None if all may.

    Each layer makes its own mask, so that only the segments cross a pipeline's stages.
    """
    return None if segments is None else segments[:, :, None] == segments[:, None, :]


def _positions_after(pad_id: int, batch: Batch) -> jax.Array:
    """Return positions that count a sequence's tokens from `pad_id + 1`, leaving out any that is `pad_id`."""
    is_pad = batch["tokens"] == pad_id
    places = jnp.arange(is_pad.shape[1])[None]
    pads_before = jnp.cumsum(is_pad, 1) - is_pad
    if "positions" in batch:
        pads_before -= select(pads_before, places - batch["positions"])
    return jnp.where(is_pad, pad_id, pad_id + 1 + batch.get("positions", places) - pads_before)


class Embeddings(EncoderBlock):
    """The normalised sum of the embeddings of each token, its position and its type."""

    @nn.compact
    def __call__(self, batch: Batch, train: bool) -> jax.Array:
        c, tokens = self.config, batch["tokens"]

        def table(rows: int, name: str) -> jax.Array:
            return jnp.asarray(self.param(name, INIT, (rows, c.hidden), c.param_dtype))

        x = table(c.vocab_size, "word")[tokens]
        position = table(c.max_positions, "position")
        if (pad_id := c.traits.position_pad_id(c)) is not None:
            x += position[_positions_after(pad_id, batch)]
        else:
            x += position[batch["positions"]] if "positions" in batch else position[None, : tokens.shape[-1]]
        if "type_vocab_size" in c.traits.config_spelling.keys:
            kind = table(c.type_vocab_size, "type")
            has_types = "types" in batch and c.type_vocab_size > 1
            x += kind[batch["types"]] if has_types else kind[None, :1]
        return self.dropout(self.norm("norm")(x), train, c.embedding_dropout)


class _Layer(EncoderBlock):
    @repeated
    def __call__(
        self, x: jax.Array, segments: jax.Array | None, offsets: jax.Array | None, train: bool
    ) -> jax.Array:
        attended = Attention(self.config, name="attention")(x, same_sequence(segments), train, offsets)
        x = self.norm("attention_norm")(x + self.dropout(attended, train))
        return self.norm("output_norm")(x + self.dropout(self.feed_forward(x), train))


class Bert(EncoderBlock):
    """The encoder maps a batch to hidden states `[rows, length, hidden]`."""

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> jax.Array:
        c, length = self.config, batch["tokens"].shape[-1]
        if length > c.max_length:
            raise ValueError(f"rows of {length} tokens are longer than max_positions allows ({c.max_length})")
        return c.traits.encode(self, batch, train)


class BertMaskedLM(EncoderBlock):
    """This head gives logits `[rows, n, vocab_size]` at `batch["masked_positions"]` `[rows, n]`.

    Without that key it scores every position. The output projection is the word embedding, transposed.
    """

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> jax.Array:
        c, bert = self.config, Bert(self.config, name="bert")
        x = bert(batch, train)
        if "masked_positions" in batch:
            x = select(x, batch["masked_positions"])
        x = c.traits.word_features(self, x)
        words = bert.variables["params"]["embeddings"]["word"]
        bias = self.param("vocab_bias", nn.initializers.zeros, (c.vocab_size,), c.param_dtype)
        return jnp.einsum("bnh,vh->bnv", x, words.astype(c.dtype)) + bias.astype(c.dtype)[None, None]


class BertClassifier(EncoderBlock):
    """This head gives logits `[rows, classes]` for each row. With one class, it is a score for regression.

    For packed rows, `batch["starts"]` `[rows, n]` says where sequences begin, and gives `[rows, n, classes]`.
    """

    classes: int

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> jax.Array:
        c = self.config
        x = c.traits.sequence_features(self, Bert(c, name="bert")(batch, train), batch, train)
        return self.dense(self.classes, "classifier")(self.dropout(x, train, c.classifier_dropout))


class BertTagger(EncoderBlock):
    """This head gives logits `[rows, length, classes]`: a class for each token."""

    classes: int

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> jax.Array:
        x = Bert(self.config, name="bert")(batch, train)
        return self.dense(self.classes, "tagger")(self.config.traits.tag_features(self, x, train))


class BertSpanPredictor(EncoderBlock):
    """This head gives logits `[rows, length]` for an answer's start, and for its end. Padding is masked."""

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> tuple[jax.Array, jax.Array]:
        x = Bert(self.config, name="bert")(batch, train)
        logits = self.dense(2, "span")(self.config.traits.span_features(self, x, train))
        if "segments" in batch:
            logits = jnp.where(batch["segments"][..., None] > 0, logits, MASKED_LOGIT)
        return logits[..., 0], logits[..., 1]


class BertEmbedder(EncoderBlock):
    """This head gives float32 embeddings `[rows, width]`, or `[rows, n, width]` with `batch["starts"]`."""

    head: SentenceHead = SentenceHead()

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> jax.Array:
        states = Bert(self.config, name="bert")(batch, train)
        x = jnp.concatenate([POOLINGS[name](states, batch) for name in self.head.poolings], -1)
        for index, projection in enumerate(self.head.projections):
            x = self.dense(projection.width, f"projection_{index}", bias=projection.has_bias)(x)
            x = ACTIVATIONS[projection.activation](x)
        x = unit_length(x) if self.head.is_normalized else x.astype(jnp.float32)
        return x[..., : self.head.kept_width]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class EncoderFamily(TransformerFamily[BertConfig]):
    """A family of encoders. A method that is given a `block` adds its layers to that module."""

    generic_model: ClassVar[str] = "bert"

    tasks: tuple[str, ...] = (
        "mlm",
        "classification",
        "multilabel",
        "regression",
        "tagging",
        "span",
        "embedding",
    )
    keys: tuple[str, ...] = (*TRANSFORMER_KEYS, "fused_qkv")
    searched_keys: tuple[str, ...] = ("recompute_layers",)
    regression_head: str | None = "classifier"
    config_class: type[BertConfig] = BertConfig

    def position_pad_id(self, config: BertConfig) -> int | None:
        """Return the token after whose id positions start, or None if they start from 0."""
        return None

    def attention_offsets(self, block: EncoderBlock, length: int) -> jax.Array | None:
        """Return what every layer adds to its attention logits, `[heads, length, length]`, if anything."""
        return None

    def encode(self, block: EncoderBlock, batch: Batch, train: bool) -> jax.Array:
        """Return the hidden states of a batch."""
        c = block.config
        layers, layer = Layers(block, train), _Layer(c, parent=None)
        x = Embeddings(c, name="embeddings")(batch, train)
        offsets = self.attention_offsets(block, x.shape[1])
        for i in range(c.layers):
            x = layers(f"layer_{i}", layer, x, batch.get("segments"), offsets)
        return x

    def word_features(self, block: EncoderBlock, x: jax.Array) -> jax.Array:
        """Return what masked LM compares with the word embeddings."""
        return block.norm("transform_norm")(block.activate(block.dense(x.shape[-1], "transform")(x)))

    def sequence_features(self, block: EncoderBlock, x: jax.Array, batch: Batch, train: bool) -> jax.Array:
        """Return what the classifier sees of each sequence."""
        return jnp.tanh(block.dense(x.shape[-1], "pooler")(first_tokens(x, batch)))

    def tag_features(self, block: EncoderBlock, x: jax.Array, train: bool) -> jax.Array:
        """Return what the tagger sees of each token."""
        return block.dropout(x, train, block.config.classifier_dropout)

    def span_features(self, block: EncoderBlock, x: jax.Array, train: bool) -> jax.Array:
        """Return what the span predictor sees of each token."""
        return block.dropout(x, train, block.config.span_dropout)

    def module(self, model: BertConfig, config: "RunConfig") -> nn.Module:
        match config.task:
            case "mlm":
                return BertMaskedLM(model)
            case "span":
                return BertSpanPredictor(model)
            case "tagging":
                return BertTagger(model, config.need("outputs"))
            case "embedding":
                return BertEmbedder(model, load_sentence_head(config.pretrained))
            case _:
                return BertClassifier(model, config.need("outputs"))

    def max_length(self, config: "RunConfig") -> int:
        """Return the encoder's limit, or the lower one of its embeddings unless longer rows are asked for."""
        limit = super().max_length(config)
        if config.task == "embedding" and (own := load_sentence_head(config.pretrained).max_length):
            return min(limit, max(own, config.sequence_length or 0))
        return limit

    def save_run(
        self, folder: PathLike, config: "RunConfig", model: BertConfig, params: Any, classes: Sequence[str]
    ) -> None:
        if config.task == "multilabel":
            model = model.replace(
                kept_settings={**model.kept_settings, "problem_type": heads.MULTILABEL_PROBLEM}
            )
        if config.task == "embedding":
            load_sentence_head(config.pretrained).save(
                Path(folder), params, model.hidden, self.max_length(config)
            )
            params = params["bert"]
        self.save(folder, model, params, classes)

    def head_settings(self, params: Any, classes: Sequence[str]) -> dict[str, Any]:
        return heads.head_settings(self.class_name, params, classes)

    def head_modules(self, params: Any) -> set[str]:
        return set(params) - {"bert"} if "bert" in params else set()

    def has_tied_output(self, params: Any) -> bool:
        return "vocab_bias" in params

    def head_values(
        self, source: PathLike, weights: Weights, leaves: Mapping[str, Any], classes: Sequence[str]
    ) -> dict[str, Any]:
        if any(path.startswith("embeddings/") for path in leaves):  # the encoder alone
            return {}
        head, values = heads.load_head(source), {}
        for path, leaf in leaves.items():
            if path.startswith("projection_"):
                values[path] = load_sentence_head(source).stored(source, path, leaf)
            elif not path.startswith("bert/"):
                value = head.usable(path, self.tensor_spelling.read(weights, path), leaf, classes)
                if value is None and not isinstance(leaf, jax.ShapeDtypeStruct):
                    values[path] = leaf  # as it was initialised
                else:
                    values[path] = weights.like(leaf, self.tensor_spelling.name(path), value)
        return values
