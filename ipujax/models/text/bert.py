"""BERT and the families that have its layers, and differ in their embeddings and heads.

They are BERT (Devlin et al., 2019), RoBERTa (Liu et al., 2019), XLM-RoBERTa (Conneau et al., 2020) and
DistilBERT (Sanh et al., 2019).
"""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp

from ipujax.models.registry import register
from ipujax.models.text.encoder import FIXED, BertConfig, EncoderBlock, EncoderFamily
from ipujax.models.text.pooling import first_tokens
from ipujax.models.text.spelling import ConfigSpelling, TensorSpelling
from ipujax.models.text.transformer import Batch

# (layers, hidden) from Turc et al., 2019, and Devlin et al., 2019. A head is 64 wide in all of them.
_SIZES = {
    "bert": (2, 128),
    "bert-tiny": (2, 128),
    "bert-mini": (4, 256),
    "bert-small": (4, 512),
    "bert-medium": (8, 512),
    "bert-base": (12, 768),
    "bert-large": (24, 1024),
}
#: The keys of `config.json` that most encoders take from BERT.
BERT_KEYS = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "intermediate": "intermediate_size",
    "max_positions": "max_position_embeddings",
    "activation": "hidden_act",
    "hidden_dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "layer_norm_epsilon": "layer_norm_eps",
    "pad_id": "pad_token_id",
}
_CONFIG = ConfigSpelling(
    keys=BERT_KEYS | {"type_vocab_size": "type_vocab_size", "classifier_dropout": "classifier_dropout"},
    fixed=FIXED | {"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False},
)
_EMBEDDINGS_AND_HEADS = [
    (r"embeddings/(word|position)$", r"embeddings/\1_embeddings/weight"),
    (r"embeddings/type$", "embeddings/token_type_embeddings/weight"),
    (r"embeddings/norm", "embeddings/LayerNorm"),
    (r"^tagger", "classifier"),
    (r"^span", "qa_outputs"),
]
_BERT_NAMES = [
    *_EMBEDDINGS_AND_HEADS,
    (r"layer_(\d+)", r"encoder/layer/\1"),
    (r"attention/(query|key|value)", r"attention/self/\1"),
    (r"attention/output", "attention/output/dense"),
    (r"attention_norm", "attention/output/LayerNorm"),
    (r"expand", "intermediate/dense"),
    (r"contract", "output/dense"),
    (r"output_norm", "output/LayerNorm"),
]

register(
    EncoderFamily(
        name="BERT",
        model_type="bert",
        class_name="Bert",
        presets={
            name: dict(layers=layers, hidden=hidden, heads=hidden // 64, intermediate=4 * hidden)
            for name, (layers, hidden) in _SIZES.items()
        },
        config_spelling=_CONFIG,
        tensor_spelling=TensorSpelling(
            prefix="bert",
            renames=[
                *_BERT_NAMES,
                (r"^pooler", "bert/pooler/dense"),
                (r"^transform/", "cls/predictions/transform/dense/"),
                (r"^transform_norm", "cls/predictions/transform/LayerNorm"),
                (r"^vocab_bias", "cls/predictions/bias"),
            ],
            tied={
                "bert.embeddings.word_embeddings.weight": "cls.predictions.decoder.weight",
                "cls.predictions.bias": "cls.predictions.decoder.bias",
            },
        ),
    )
)


class RobertaFamily(EncoderFamily):
    """RoBERTa counts positions from after its padding token, and has heads of its own."""

    def position_pad_id(self, config: BertConfig) -> int | None:
        return config.pad_id

    def word_features(self, block: EncoderBlock, x: jax.Array) -> jax.Array:
        x = block.activate(block.dense(x.shape[-1], "transform")(x), "gelu")  # whatever its layers have
        return block.norm("transform_norm")(x)

    def sequence_features(self, block: EncoderBlock, x: jax.Array, batch: Batch, train: bool) -> jax.Array:
        x = block.dropout(first_tokens(x, batch), train, block.config.classifier_dropout)
        return jnp.tanh(block.dense(x.shape[-1], "pooler")(x))


def roberta_tensors(prefix: str, *renames: tuple[str, str]) -> TensorSpelling:
    """Return RoBERTa's names for tensors under another prefix, with `renames` applied first."""
    return TensorSpelling(
        prefix=prefix,
        renames=[
            *renames,
            (r"^classifier", "classifier/out_proj"),
            (r"^pooler", "classifier/dense"),
            (r"^transform/", "lm_head/dense/"),
            (r"^transform_norm", "lm_head/layer_norm"),
            (r"^vocab_bias", "lm_head/bias"),
            *_BERT_NAMES,
        ],
        tied={
            f"{prefix}.embeddings.word_embeddings.weight": "lm_head.decoder.weight",
            "lm_head.bias": "lm_head.decoder.bias",
        },
    )


ROBERTA_TOKENS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_XLM_ROBERTA = register(
    RobertaFamily(
        name="XLM-RoBERTa",
        model_type="xlm-roberta",
        class_name="XLMRoberta",
        presets={},
        config_spelling=dataclasses.replace(_CONFIG, defaults=ROBERTA_TOKENS),
        tensor_spelling=roberta_tensors("roberta"),
    )
)
register(
    dataclasses.replace(
        _XLM_ROBERTA,
        name="RoBERTa",
        model_type="roberta",
        class_name="Roberta",
        config_spelling=dataclasses.replace(_CONFIG, defaults=ROBERTA_TOKENS | {"vocab_size": 50265}),
    )
)


class _DistilBertFamily(EncoderFamily):
    def sequence_features(self, block: EncoderBlock, x: jax.Array, batch: Batch, train: bool) -> jax.Array:
        return nn.relu(block.dense(x.shape[-1], "pooler")(first_tokens(x, batch)))

    def tag_features(self, block: EncoderBlock, x: jax.Array, train: bool) -> jax.Array:
        return block.dropout(x, train)


register(
    _DistilBertFamily(
        name="DistilBERT",
        model_type="distilbert",
        class_name="DistilBert",
        presets={},
        config_spelling=ConfigSpelling(
            keys={
                "vocab_size": "vocab_size",
                "layers": "n_layers",
                "hidden": "dim",
                "heads": "n_heads",
                "intermediate": "hidden_dim",
                "max_positions": "max_position_embeddings",
                "activation": "activation",
                "hidden_dropout": "dropout",
                "attention_dropout": "attention_dropout",
                "classifier_dropout": "seq_classif_dropout",
                "span_dropout": "qa_dropout",
                "pad_id": "pad_token_id",
            },
            fixed=FIXED,
            defaults={"n_layers": 6, "seq_classif_dropout": 0.2, "qa_dropout": 0.1},
            aliases={"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"},
        ),
        tensor_spelling=TensorSpelling(
            prefix="distilbert",
            renames=[
                *_EMBEDDINGS_AND_HEADS,
                (r"layer_(\d+)", r"transformer/layer/\1"),
                (r"attention/(q|k|v)\w+", r"attention/\1_lin"),
                (r"attention/output", "attention/out_lin"),
                (r"attention_norm", "sa_layer_norm"),
                (r"expand", "ffn/lin1"),
                (r"contract", "ffn/lin2"),
                (r"output_norm", "output_layer_norm"),
                (r"^pooler", "pre_classifier"),
                (r"^transform/", "vocab_transform/"),
                (r"^transform_norm", "vocab_layer_norm"),
                (r"^vocab_bias", "vocab_projector/bias"),
            ],
            tied={"distilbert.embeddings.word_embeddings.weight": "vocab_projector.weight"},
        ),
    )
)
