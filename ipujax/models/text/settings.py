"""A checkpoint's `config.json`, in and out, for encoders and decoders alike."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from ipujax.models.text.transformer import TransformerConfig
from ipujax.models.text.weights import WEIGHTS_FILE
from ipujax.reading import DataError, PathLike

# Their names and ours. An export uses the first of theirs.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spelling:
    """How one family writes its configuration."""

    title: str  #: as people write it
    keys: Mapping[str, str]  #: our fields, and their keys in `config.json`
    defaults: Mapping[str, Any]  #: our fields, where `transformers` assumes other values than our class
    #: what our model computes. A checkpoint that asks for anything else would load and give wrong outputs
    fixed: Mapping[str, Any]


def family_name(path: Path, stored: Mapping[str, Any], families: Mapping[str, Spelling]) -> str:
    name = stored.get("model_type", "bert")  # the first BERTs give none
    if not isinstance(name, str) or name not in families:
        supported = ", ".join(f"{family.title} ({key!r})" for key, family in families.items())
        raise DataError(path, f"model_type is {name!r}, and the models that work are {supported}")
    return name


def read_fields(path: Path, stored: Mapping[str, Any], family: Spelling) -> dict[str, Any]:
    """The fields of our configuration."""
    if stored.get("quantization_config"):
        raise DataError(path, "has a quantization_config; quantised checkpoints are not supported")
    for key, supported in family.fixed.items():
        if stored.get(key, supported) != supported:
            raise DataError(path, f"{key} is {stored[key]!r}, and only {supported!r} is supported")
    if stored.get(width_key := family.keys["hidden"]) is None:
        raise DataError(path, f"has no {width_key}, so it is not the configuration of a {family.title}")
    given = {ours: stored[key] for ours, key in family.keys.items() if stored.get(key) is not None}
    if "activation" in given:
        if (activation := str(given["activation"])) not in _ACTIVATIONS:
            cause = f"{family.keys['activation']} is {activation!r}"
            raise DataError(path, f"{cause}, and those that work are {', '.join(_ACTIVATIONS)}")
        given["activation"] = _ACTIVATIONS[activation]
    return {**family.defaults, **given}


def written_fields(config: TransformerConfig, family: Spelling) -> dict[str, Any]:
    """The inverse of `read_fields`."""
    config = config.replace(layer_norm_epsilon=config.usable_epsilon)
    stored = {**family.fixed} | {key: getattr(config, ours) for ours, key in family.keys.items()}
    their_activations = [theirs for theirs, ours in _ACTIVATIONS.items() if ours == config.activation]
    return stored | {family.keys["activation"]: their_activations[0]}


def write_checkpoint(folder: PathLike, stored: Mapping[str, Any], tensors: dict[str, np.ndarray]) -> None:
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")
