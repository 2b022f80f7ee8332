"""A model's tensors by name, in one safetensors file or in several.

Only safetensors are read: a `pytorch_model.bin` is a pickle, which can run code.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ipujax.data.hub import MissingFile, model_file, optional_file
from ipujax.data.tables.records import read_json_object
from ipujax.reading import DataError, PathLike

WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"


class Weights:
    """The tensors of a Hugging Face model or a folder, read one at a time."""

    def __init__(self, name_or_path: PathLike, subfolder: str = "") -> None:
        self.path, files = _files(name_or_path, subfolder and f"{subfolder}/")
        self._shards: dict[str, Any] = {}
        for file in files:
            try:
                shard = safe_open(file, framework="numpy")
            except SafetensorError as error:
                raise DataError(file, f"is not a whole safetensors file ({error})") from None
            self._shards |= dict.fromkeys(shard.keys(), shard)

    def get(self, *names: str) -> np.ndarray | None:
        """Return the tensor under the first of these names that is there, or None."""
        name = next((name for name in names if name in self._shards), None)
        if name is None:
            return None
        tensor = self._shards[name].get_tensor(name)
        if tensor.dtype.kind in "iub":
            raise DataError(self.path, f"{name} is {tensor.dtype}; quantised checkpoints are not supported")
        return tensor

    def like(self, leaf: Any, name: str, value: np.ndarray | None) -> jax.Array:
        """Return the value of tensor `name` in the dtype of `leaf`, whose shape it must have."""
        if value is None or value.shape != leaf.shape:
            found = "is missing" if value is None else f"has shape {value.shape}"
            raise DataError(self.path, f"{name} {found}, and the model needs shape {leaf.shape}")
        return jnp.asarray(value, leaf.dtype)


def flattened(params: Any, separator: str = "/") -> dict[str, Any]:
    """Return each parameter by its path, such as "layer_0/expand/kernel"."""
    return traverse_util.flatten_dict(params, sep=separator)  # pyright: ignore[reportReturnType]


def save_weights(folder: Path, tensors: Mapping[str, Any]) -> None:
    """Write the tensors into a folder, with the permissions of any other new file."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / WEIGHTS_FILE
    file.touch()
    mode = file.stat().st_mode  # safetensors makes a file that only its owner can read
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    save_file(arrays, file, metadata={"format": "pt"})
    file.chmod(mode)


def _files(name_or_path: PathLike, prefix: str) -> tuple[Path, list[Path]]:
    """Return the file to name in errors, and those that hold the tensors."""
    try:
        whole = model_file(name_or_path, prefix + WEIGHTS_FILE)
    except MissingFile as error:
        if (index := optional_file(name_or_path, prefix + _INDEX_FILE)) is None:
            advice = "only safetensors are read, since a pytorch_model.bin is a pickle and could run code"
            raise DataError(error.path, f"{error.cause}; {advice}") from None
    else:
        return whole, [whole]
    places = read_json_object(index).get("weight_map")
    if not isinstance(places, Mapping) or not all(map(_is_file_name, places.values())):
        raise DataError(index, "its weight_map must give each tensor's shard, a file in the same folder")
    return index, [model_file(name_or_path, prefix + shard) for shard in sorted(set(places.values()))]


def _is_file_name(name: Any) -> bool:
    return isinstance(name, str) and Path(name).name == name
