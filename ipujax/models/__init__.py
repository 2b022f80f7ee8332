"""Flax models: encoders, decoders, graph networks and ResNet-50, in Linen and with no IPU markers.

Every model is called as `model.apply(variables, batch, train=False)`, with `rngs={"dropout": key}` when
training. `batch` is what `ipujax.data` makes: a dict of arrays for text, and for a graph network a
`GraphPack` or `Neighbourhoods`.
Repeated blocks are modules named `layer_0`, `layer_1`, ..., the names by which a pipeline is cut.
`dtype` is the type of activations and `param_dtype` that of parameters; both may be float16.
"""

import importlib
import pkgutil

from ipujax.models.graph.gnn import GAT, GCN, GIN, GraphSAGE
from ipujax.models.graph.knowledge import ComplEx, RotatE, TransE
from ipujax.models.graph.schnet import SchNet
from ipujax.models.graph.tgn import TGN
from ipujax.models.registry import Family, family_named, family_of, model_names, register
from ipujax.models.resnet import ResNet50
from ipujax.models.text.checkpoints import (
    export_bert,
    export_decoder,
    load_bert_config,
    load_bert_params,
    load_decoder_config,
    load_decoder_params,
    load_end_ids,
)
from ipujax.models.text.decoder import Decoder, DecoderConfig
from ipujax.models.text.encoder import (
    Bert,
    BertClassifier,
    BertConfig,
    BertEmbedder,
    BertMaskedLM,
    BertSpanPredictor,
    BertTagger,
)
from ipujax.models.text.heads import Head, load_head
from ipujax.models.text.sentences import load_sentence_head

__all__ = [
    "GAT",
    "GCN",
    "GIN",
    "TGN",
    "Bert",
    "BertClassifier",
    "BertConfig",
    "BertEmbedder",
    "BertMaskedLM",
    "BertSpanPredictor",
    "BertTagger",
    "ComplEx",
    "Decoder",
    "DecoderConfig",
    "Family",
    "GraphSAGE",
    "Head",
    "ResNet50",
    "RotatE",
    "SchNet",
    "TransE",
    "export_bert",
    "export_decoder",
    "family_named",
    "family_of",
    "load_bert_config",
    "load_bert_params",
    "load_decoder_config",
    "load_decoder_params",
    "load_end_ids",
    "load_head",
    "load_sentence_head",
    "model_names",
    "register",
]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):  # each file registers its own families
    importlib.import_module(_module.name)
