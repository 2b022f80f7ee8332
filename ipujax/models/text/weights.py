"""A checkpoint's tensors by name, from one safetensors file or from several, and their way into Flax.

Only safetensors are read: a `pytorch_model.bin` is a pickle, which can run code.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ipujax.data.hub import MissingFile, model_file, optional_file
from ipujax.data.tables.records import read_json_object
from ipujax.reading import DataError, PathLike

Renames = Iterable[tuple[str, str]]  # patterns and their replacements, applied in order

WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"


def renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


class Weights:
    """Tensors are read one at a time. `renames` bring their stored names to one spelling."""

    def __init__(self, name_or_path: PathLike, renames: Renames = ()) -> None:
        self.path, files = _files(name_or_path)
        self._places: dict[str, tuple[Any, str]] = {}
        for file in files:
            try:
                tensors = safe_open(file, framework="numpy")
            except SafetensorError as error:
                raise DataError(file, f"is not a whole safetensors file ({error})") from None
            names = tensors.keys()
            self._places |= {renamed(name, renames): (tensors, name) for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def leaf(self, path: str, names: Sequence[str]) -> np.ndarray:
        """The Flax parameter at `path`, from one tensor or from several side by side."""
        parts = [tensors.get_tensor(stored) for tensors, stored in map(self._places.__getitem__, names)]
        for name, part in zip(names, parts):
            if part.dtype.kind in "iub":
                raise DataError(self.path, f"{name} is {part.dtype}; quantised checkpoints are not supported")
        value = np.concatenate(parts) if len(parts) > 1 else parts[0]
        return value.T if path.endswith("kernel") else value


def torch_tensors(path: str, leaf: Any, names: Sequence[str]) -> dict[str, np.ndarray]:
    """The inverse of `Weights.leaf`."""
    value = np.asarray(leaf).T if path.endswith("kernel") else np.asarray(leaf)
    return {name: np.ascontiguousarray(part) for name, part in zip(names, np.split(value, len(names)))}


def _files(name_or_path: PathLike) -> tuple[Path, list[Path]]:
    """The file to name in errors, and those that hold the tensors."""
    try:
        whole = model_file(name_or_path, WEIGHTS_FILE)
    except MissingFile as error:
        if (index := optional_file(name_or_path, _INDEX_FILE)) is None:
            advice = "only safetensors are read, since a pytorch_model.bin is a pickle and could run code"
            raise DataError(error.path, f"{error.cause}; {advice}") from None
    else:
        return whole, [whole]
    places = read_json_object(index).get("weight_map")
    if not isinstance(places, Mapping) or not all(map(_is_file_name, places.values())):
        raise DataError(index, "its weight_map must give each tensor's shard, a file in the same folder")
    return index, [model_file(name_or_path, shard) for shard in sorted(set(places.values()))]


def _is_file_name(name: Any) -> bool:
    return isinstance(name, str) and Path(name).name == name
