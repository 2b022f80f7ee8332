"""Encoders in Hugging Face's layout, in and out: `config.json` and safetensors.

One table for each family maps our parameter paths to PyTorch's names, and serves both directions.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from ipujax.data.hub import model_file
from ipujax.data.tables.records import read_json_object
from ipujax.models.text.bert import BertConfig
from ipujax.models.text.families import FAMILIES, TWINS, Family
from ipujax.models.text.heads import ARCHITECTURES, load_head
from ipujax.models.text.settings import family_name, read_fields, write_checkpoint, written_fields
from ipujax.models.text.weights import Weights, torch_tensors
from ipujax.reading import DataError, PathLike

# The parameter that tells each head from the others, and the tasks that it serves.
_HEADS = {
    "vocab_bias": ("mlm",),
    "classifier": ("classification", "regression"),
    "tagger": ("tagging",),
    "span": ("span",),
}
_CLASS_HEADS = ("classifier", "tagger")
_ENCODER_PATHS = ("bert/", "embeddings/", "layer_")


def load_bert_config(name_or_path: PathLike, **fields: Any) -> BertConfig:
    """The configuration of a Hugging Face model or folder, with any `fields` replaced. Fetches no weights."""
    path = model_file(name_or_path, "config.json")
    stored = read_json_object(path)
    name = family_name(path, stored, FAMILIES)
    given = read_fields(path, stored, FAMILIES[name])
    given["family"] = name
    try:
        config = BertConfig(**given)
    except ValueError as error:
        raise DataError(path, str(error)) from None
    return config.replace(**fields)


def load_bert_params(
    name_or_path: PathLike, params: Mapping[str, Any], classes: Sequence[str] = ()
) -> dict[str, Any]:
    """`params` with the values of a Hugging Face model or folder put in. Each leaf keeps its dtype.

    Args:
        params: `model.init(...)["params"]`, or their shapes. The checkpoint must hold the whole encoder. A
            head that it lacks keeps the values given, ready for fine-tuning; given only shapes, that is an
            error.
        classes: the names of a classifier's or a tagger's outputs. Each takes the checkpoint's output of
            the same name, or keeps the values given. Without them, a head of the same size is taken whole.
    """
    config_path = model_file(name_or_path, "config.json")
    family = FAMILIES[family_name(config_path, read_json_object(config_path), FAMILIES)]
    weights, head = Weights(name_or_path, family.spellings), load_head(name_or_path)
    leaves: dict[Any, Any] = traverse_util.flatten_dict(params, sep="/")
    for path, leaf in leaves.items():
        part = path.partition("/")[0]
        value = _stored_leaf(weights, family, path)
        if value is not None and part in _CLASS_HEADS:
            if head.classes and head.task not in _HEADS[part]:
                value = None  # PyTorch calls both heads "classifier"
            elif classes and value.shape[-1] != len(head.classes):
                value = None  # nothing says what its outputs mean
            elif classes:
                value = _by_class(leaf, value, head.outputs_for(classes))
        if value is not None and value.shape == leaf.shape:
            leaves[path] = jnp.asarray(value, leaf.dtype)
        elif path.startswith(_ENCODER_PATHS) or isinstance(leaf, jax.ShapeDtypeStruct):
            found = "is missing" if value is None else f"has shape {value.shape}"
            name = family.tensor_names(path)[0]
            raise DataError(weights.path, f"{name} {found}, and the model needs shape {leaf.shape}")
    return traverse_util.unflatten_dict(leaves, sep="/")


def _stored_leaf(weights: Weights, family: Family, path: str) -> np.ndarray | None:
    names = [name if name in weights else TWINS.get(name, name) for name in family.tensor_names(path)]
    return weights.leaf(path, names) if all(name in weights for name in names) else None


def _by_class(fresh: Any, stored: np.ndarray, outputs: Sequence[int | None]) -> np.ndarray | None:
    if len(outputs) != fresh.shape[-1]:
        raise ValueError(f"classes has {len(outputs)} names, but the head has {fresh.shape[-1]} outputs")
    chosen = stored[..., [output or 0 for output in outputs]]
    if None not in outputs:
        return chosen
    if isinstance(fresh, jax.ShapeDtypeStruct):
        return None
    return np.where([output is None for output in outputs], fresh, chosen.astype(fresh.dtype))


def export_bert(
    folder: PathLike, config: BertConfig, params: Mapping[str, Any], classes: Sequence[str] = ()
) -> None:
    """Write a folder that `transformers` and `load_bert_params` read. `classes` names a head's outputs.

    `Tokenizer.save(folder)` adds the tokenizer.
    """
    family = FAMILIES[config.family]
    stored = {"model_type": config.family} | written_fields(config, family)
    stored |= _head_settings(family, params, classes)
    leaves: dict[Any, Any] = traverse_util.flatten_dict(params, sep="/")
    tensors = {}
    for path, leaf in leaves.items():
        tensors |= torch_tensors(path, leaf, family.tensor_names(path))
    write_checkpoint(folder, stored, tensors)


def _head_settings(family: Family, params: Mapping[str, Any], classes: Sequence[str]) -> dict[str, Any]:
    if "embeddings" in params:
        return {"architectures": [f"{family.class_name}Model"]}
    part = next((part for part in _HEADS if part in params), None)
    if part is None:
        raise ValueError(f"params must be the 'params' of a BERT model, but its keys are {sorted(params)}")
    settings: dict[str, Any] = {"architectures": [family.class_name + ARCHITECTURES[_HEADS[part][0]]]}
    if part in _CLASS_HEADS:
        (count,) = params[part]["bias"].shape
        names = list(classes) or [f"LABEL_{i}" for i in range(count)]
        if len(names) != count:
            raise ValueError(f"classes has {len(names)} names, but the {part} has {count} outputs")
        settings["id2label"] = dict(enumerate(names))
        settings["label2id"] = {name: i for i, name in enumerate(names)}
    return settings
