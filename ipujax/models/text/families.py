"""How Hugging Face spells each family of encoder: the keys of `config.json`, and the names of the tensors."""

import dataclasses

from ipujax.models.text.settings import Spelling
from ipujax.models.text.weights import Renames, renamed


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family(Spelling):
    class_name: str  #: begins the names of its classes in `transformers`
    prefix: str  #: begins the names of the encoder's tensors
    renames: Renames  #: from a path such as "layer_0/expand/kernel"

    def tensor_names(self, path: str) -> list[str]:
        """The tensors of one of our parameters: three for a fused projection, and otherwise one."""
        if "/qkv/" in path:
            paths = [path.replace("qkv", part) for part in ("query", "key", "value")]
        else:
            paths = [path]
        renames = [
            (r"^(bert/)?(embeddings|layer_\d+)/", rf"{self.prefix}/\2/"),
            (r"embeddings/(word|position)$", r"embeddings/\1_embeddings/weight"),
            (r"embeddings/type$", "embeddings/token_type_embeddings/weight"),
            (r"embeddings/norm", "embeddings/LayerNorm"),
            *self.renames,
            (r"^tagger", "classifier"),
            (r"^span", "qa_outputs"),
            (r"(kernel|scale)$", "weight"),
            (r"/", "."),
        ]
        return [renamed(path, renames) for path in paths]

    @property
    def spellings(self) -> Renames:
        """From the other names under which published checkpoints hold the same tensors."""
        return [
            (r"^(embeddings|encoder|transformer|pooler)\.", rf"{self.prefix}.\1."),  # a bare encoder
            (r"LayerNorm\.gamma$", "LayerNorm.weight"),
            (r"LayerNorm\.beta$", "LayerNorm.bias"),
        ]


# Of two tied tensors, a checkpoint may keep either.
TWINS = {
    "bert.embeddings.word_embeddings.weight": "cls.predictions.decoder.weight",
    "cls.predictions.bias": "cls.predictions.decoder.bias",
    "roberta.embeddings.word_embeddings.weight": "lm_head.decoder.weight",
    "lm_head.bias": "lm_head.decoder.bias",
    "distilbert.embeddings.word_embeddings.weight": "vocab_projector.weight",
}

_FIXED = {"position_embedding_type": "absolute", "is_decoder": False, "tie_word_embeddings": True}
_BERT_LAYER = [
    (r"layer_(\d+)", r"encoder/layer/\1"),
    (r"attention/(query|key|value)", r"attention/self/\1"),
    (r"attention/output", "attention/output/dense"),
    (r"attention_norm", "attention/output/LayerNorm"),
    (r"expand", "intermediate/dense"),
    (r"contract", "output/dense"),
    (r"output_norm", "output/LayerNorm"),
]
_BERT = Family(
    title="BERT",
    class_name="Bert",
    prefix="bert",
    keys={
        "vocab_size": "vocab_size",
        "layers": "num_hidden_layers",
        "hidden": "hidden_size",
        "heads": "num_attention_heads",
        "intermediate": "intermediate_size",
        "max_positions": "max_position_embeddings",
        "type_vocab_size": "type_vocab_size",
        "activation": "hidden_act",
        "hidden_dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
        "layer_norm_epsilon": "layer_norm_eps",
        "pad_id": "pad_token_id",
    },
    defaults={},
    fixed=_FIXED,
    renames=[
        *_BERT_LAYER,
        (r"^pooler", "bert/pooler/dense"),
        (r"^transform/", "cls/predictions/transform/dense/"),
        (r"^transform_norm", "cls/predictions/transform/LayerNorm"),
        (r"^vocab_bias", "cls/predictions/bias"),
    ],
)
_ROBERTA = Family(
    title="RoBERTa",
    class_name="Roberta",
    prefix="roberta",
    keys=_BERT.keys,
    defaults={"vocab_size": 50265, "pad_id": 1},
    fixed=_FIXED,
    renames=[
        *_BERT_LAYER,
        (r"^classifier", "classifier/out_proj"),
        (r"^pooler", "classifier/dense"),
        (r"^transform/", "lm_head/dense/"),
        (r"^transform_norm", "lm_head/layer_norm"),
        (r"^vocab_bias", "lm_head/bias"),
    ],
)
_DISTILBERT = Family(
    title="DistilBERT",
    class_name="DistilBert",
    prefix="distilbert",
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
        "pad_id": "pad_token_id",
    },
    defaults={"layers": 6},
    fixed=_FIXED,
    renames=[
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
)

#: By `model_type`.
FAMILIES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": dataclasses.replace(
        _ROBERTA, title="XLM-RoBERTa", class_name="XLMRoberta", defaults={"pad_id": 1}
    ),
    "distilbert": _DISTILBERT,
}
