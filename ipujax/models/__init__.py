"""Flax models: the BERT class, decoders, graph networks and ResNet-50, in Linen and with no IPU markers.

Every model is called as `model.apply(variables, batch, train=False)`, with `rngs={"dropout": key}` when
training. `batch` is what `ipujax.data` makes: a dict of arrays for text, and for a graph network a
`GraphPack` or `Neighbourhoods`.
Repeated blocks are modules named `layer_0`, `layer_1`, ..., the names by which a pipeline is cut.
`dtype` is the type of activations and `param_dtype` that of parameters; both may be float16.
"""

from ipujax.models.graph.gnn import GAT, GCN, GIN, GraphSAGE
from ipujax.models.graph.schnet import SchNet
from ipujax.models.resnet import ResNet50
from ipujax.models.text.bert import (
    Bert,
    BertClassifier,
    BertConfig,
    BertMaskedLM,
    BertSpanPredictor,
    BertTagger,
)
from ipujax.models.text.decoder import Decoder, DecoderConfig
from ipujax.models.text.decoder_files import export_decoder, load_decoder_config, load_decoder_params
from ipujax.models.text.heads import Head, load_head
from ipujax.models.text.huggingface import export_bert, load_bert_config, load_bert_params

__all__ = [
    "GAT",
    "GCN",
    "GIN",
    "Bert",
    "BertClassifier",
    "BertConfig",
    "BertMaskedLM",
    "BertSpanPredictor",
    "BertTagger",
    "Decoder",
    "DecoderConfig",
    "GraphSAGE",
    "Head",
    "ResNet50",
    "SchNet",
    "export_bert",
    "export_decoder",
    "load_bert_config",
    "load_bert_params",
    "load_decoder_config",
    "load_decoder_params",
    "load_head",
]
