"""BERT checkpoints in Hugging Face's layout: `config.json` and `model.safetensors`, in and out.

One table maps each of our parameter paths to its PyTorch name, and serves both directions. Only safetensors
are read: a `pytorch_model.bin` is a pickle, which can run code.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ipujax.data.files import DataError, read_json_object
from ipujax.data.hub import model_file
from ipujax.models.bert import BertConfig

_CONFIG_KEYS = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "intermediate": "intermediate_size",
    "max_positions": "max_position_embeddings",
    "type_vocab_size": "type_vocab_size",
    "hidden_dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "layer_norm_epsilon": "layer_norm_eps",
}
# What `Bert` computes. A checkpoint that asks for anything else would load and then give wrong outputs.
_FIXED = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "tie_word_embeddings": True,
}
# Applied in order to a path such as "bert/layer_0/expand/kernel".
_RENAMES = [
    (r"^(embeddings|layer_\d+)/", r"bert/\1/"),
    (r"embeddings/(word|position)$", r"embeddings/\1_embeddings/weight"),
    (r"embeddings/type$", "embeddings/token_type_embeddings/weight"),
    (r"/norm/", "/LayerNorm/"),
    (r"layer_(\d+)", r"encoder/layer/\1"),
    (r"attention/(query|key|value)", r"attention/self/\1"),
    (r"attention/output", "attention/output/dense"),
    (r"attention_norm", "attention/output/LayerNorm"),
    (r"expand", "intermediate/dense"),
    (r"contract", "output/dense"),
    (r"output_norm", "output/LayerNorm"),
    (r"^pooler", "bert/pooler/dense"),
    (r"^transform/", "cls/predictions/transform/dense/"),
    (r"^transform_norm", "cls/predictions/transform/LayerNorm"),
    (r"^vocab_bias", "cls/predictions/bias"),
    (r"^span", "qa_outputs"),
    (r"(kernel|scale)$", "weight"),
    (r"/", "."),
]
_ARCHITECTURES = {
    "vocab_bias": "BertForMaskedLM",
    "classifier": "BertForSequenceClassification",
    "span": "BertForQuestionAnswering",
    "embeddings": "BertModel",
}


def _torch_name(path: str) -> str:
    for pattern, replacement in _RENAMES:
        path = re.sub(pattern, replacement, path)
    return path


def _current_name(stored: str) -> str:
    """Old checkpoints say gamma and beta, and those of a bare encoder leave out "bert."."""
    name = re.sub(r"^(embeddings|encoder|pooler)\.", r"bert.\1.", stored)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def load_bert_config(name_or_path: str | os.PathLike[str], **fields: Any) -> BertConfig:
    """The configuration of a Hugging Face model or folder, with any `fields` replaced. Fetches no weights."""
    path = model_file(name_or_path, "config.json")
    stored = read_json_object(path)
    for key, supported in _FIXED.items():
        if stored.get(key, supported) != supported:
            raise DataError(path, f"{key} is {stored[key]!r}, and only {supported!r} is supported")
    if "hidden_size" not in stored:
        raise DataError(path, "has no hidden_size, so it is not the configuration of a BERT")
    try:
        config = BertConfig(**{ours: stored[key] for ours, key in _CONFIG_KEYS.items() if key in stored})
    except ValueError as error:
        raise DataError(path, str(error)) from None
    return config.replace(**fields)


def load_bert_params(name_or_path: str | os.PathLike[str], params: Mapping[str, Any]) -> dict[str, Any]:
    """`params` (`model.init(...)["params"]`) with the values of a Hugging Face model or folder put in.

    Each leaf keeps its dtype. The checkpoint must hold the whole encoder; a head that it lacks, or has for
    another number of classes, keeps the values given, ready for fine-tuning.
    """
    file = model_file(name_or_path, "model.safetensors")
    leaves: dict[Any, Any] = traverse_util.flatten_dict(params, sep="/")
    try:
        with safe_open(file, framework="numpy") as tensors:
            names = {_current_name(name): name for name in tensors.keys()}  # noqa: SIM118 (not a dict)
            for path, leaf in leaves.items():
                name = _torch_name(path)
                value = tensors.get_tensor(names[name]) if name in names else None
                if value is not None and path.endswith("kernel"):
                    value = value.T
                if value is not None and value.shape == leaf.shape:
                    leaves[path] = jnp.asarray(value, leaf.dtype)
                elif name.startswith(("bert.embeddings", "bert.encoder")):
                    found = "is missing" if value is None else f"has shape {value.shape}"
                    raise DataError(file, f"{name} {found}, and the model needs shape {leaf.shape}")
    except SafetensorError as error:
        raise DataError(file, f"is not a whole safetensors file ({error})") from None
    return traverse_util.unflatten_dict(leaves, sep="/")


def export_bert(
    folder: str | os.PathLike[str], config: BertConfig, params: Mapping[str, Any], classes: Sequence[str] = ()
) -> None:
    """Write a folder that `transformers` and `load_bert_params` read. `classes` names a classifier's outputs.

    `WordPiece.save(folder)` adds the tokenizer.
    """
    architecture = next((name for key, name in _ARCHITECTURES.items() if key in params), None)
    if architecture is None:
        raise ValueError(f"params must be the 'params' of a BERT model, but its keys are {sorted(params)}")
    stored = _FIXED | {key: getattr(config, ours) for ours, key in _CONFIG_KEYS.items()}
    stored["architectures"] = [architecture]
    if "classifier" in params:
        (count,) = params["classifier"]["bias"].shape
        names = list(classes) or [f"LABEL_{i}" for i in range(count)]
        if len(names) != count:
            raise ValueError(f"classes has {len(names)} names, but the classifier has {count} outputs")
        stored |= {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}
    leaves: dict[Any, Any] = traverse_util.flatten_dict(params, sep="/")
    tensors = {
        _torch_name(path): np.ascontiguousarray(leaf.T if path.endswith("kernel") else leaf)
        for path, leaf in leaves.items()
    }
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")
