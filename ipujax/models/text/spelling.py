"""How Hugging Face spells a family's checkpoints. One table serves both reading and writing."""

import collections
import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ipujax.models.text.transformer import TransformerConfig
from ipujax.models.weights import Weights
from ipujax.reading import DataError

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
# Keys that change any model in `transformers`, and that no family follows.
_UNSUPPORTED = ("quantization_config", "per_layer_config", "pruned_heads", "transformers_weights")
# Fields for which null means the default. Any other null is refused, unless the field takes None.
_NULLABLE = ("pad_id", "intermediate", "attention_dropout", "rotary_base")
# Rates that are None where they equal `hidden_dropout`, so that they change along with it.
_FURTHER_DROPOUTS = ("embedding_dropout", "classifier_dropout")
PROJECTIONS = ("query", "key", "value")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConfigSpelling:
    """The keys of a family's `config.json`."""

    keys: Mapping[str, str]  #: our fields, and their keys
    #: keys that we do not follow, each with the one value that our model computes. Any other is refused
    fixed: Mapping[str, Any]
    #: what `transformers` assumes for absent keys, where our configuration's class assumes otherwise
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    #: other names for keys. In `transformers` they win over the keys themselves
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def completed(self, path: Path, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings as `transformers` sees them. One that we would not follow is refused."""
        for key in _UNSUPPORTED:
            if stored.get(key):
                raise DataError(path, f"has a {key}, which is not supported")
        for key, supported in self.fixed.items():
            if (value := stored.get(key, supported)) != supported and (value or supported):
                raise DataError(path, f"{key} is {value!r}, and only {supported!r} is supported")
        aliased = {key: stored[alias] for alias, key in self.aliases.items() if alias in stored}
        settings = {**self.defaults, **stored, **aliased}
        if settings.get(self.keys["hidden"]) is None:
            raise DataError(path, f"has no {self.keys['hidden']}, the width of the model")
        return settings

    def fields(self, path: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields of our configuration that these settings give."""
        fields = {ours: settings[key] for ours, key in self.keys.items() if key in settings}
        for ours, value in list(fields.items()):
            if value is None and ours in _NULLABLE:
                del fields[ours]
            elif ours in _FURTHER_DROPOUTS and value == fields.get("hidden_dropout"):
                fields[ours] = None
            elif ours.endswith("activation"):
                if str(value) not in _ACTIVATIONS:
                    known = ", ".join(_ACTIVATIONS)
                    raise DataError(path, f"{self.keys[ours]} is {value!r}, and those that work are {known}")
                fields[ours] = _ACTIVATIONS[str(value)]
        return fields

    def settings(self, config: TransformerConfig) -> dict[str, Any]:
        """Return the settings from which `fields` gives this configuration."""
        config = config.replace(layer_norm_epsilon=config.usable_epsilon)
        settings = {}
        for ours, key in self.keys.items():
            value = getattr(config, ours)
            if value is None and ours in _FURTHER_DROPOUTS:
                value = config.hidden_dropout
            elif ours.endswith("activation"):
                value = next(theirs for theirs, name in _ACTIVATIONS.items() if name == value)
            settings[key] = value
        return settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class TensorSpelling:
    """The names and layouts of a family's tensors."""

    prefix: str  #: begins the names of the body's tensors, but for a checkpoint that has no head
    #: patterns and their replacements, applied in order to a path such as "layer_0/expand/kernel"
    renames: Sequence[tuple[str, str]]
    #: for a tensor that `transformers` ties to another, the other's name. A checkpoint may keep either
    tied: Mapping[str, str]
    joined: Sequence[Sequence[str]] = ()  #: modules of ours whose parameters lie side by side in one tensor
    has_flax_matrices: bool = False  #: its layers store a matrix as [inputs, outputs], unlike PyTorch's

    def name(self, path: str) -> str:
        """Return the name of the tensor that holds a parameter, or the first of a fused projection's."""
        name = re.sub(r"^(bert/)?(embeddings|layer_\d+|final_norm)/", rf"{self.prefix}/\2/", path)
        name = name.replace("/qkv/", "/query/")
        for pattern, replacement in (*self.renames, (r"(kernel|scale)$", "weight"), ("/", ".")):
            name = re.sub(pattern, replacement, name)
        return name

    def read(self, weights: Weights, path: str) -> np.ndarray | None:
        """Return the value of a parameter, or None if the checkpoint lacks it."""
        if "/qkv/" in path:
            parts = [self.read(weights, path.replace("qkv", part)) for part in PROJECTIONS]
            found = [part for part in parts if part is not None]
            return np.concatenate(found, -1) if len(found) == len(parts) else None
        name = self.name(path)
        names = [*self._spellings(name), self.tied.get(name, name)]
        # Where two tied biases differ, `transformers` computes with the output layer's.
        value = weights.get(*reversed(names) if name in self.tied and name.endswith("bias") else names)
        if value is None:
            return None
        index, count = self._share(path)
        return np.array_split(self._transposed(path, value), count, -1)[index]

    def require_tied(self, weights: Weights, path: str) -> None:
        """Refuse a checkpoint whose output matrix is not this embedding: `transformers` would untie them."""
        name = self.name(path)
        if (output := weights.get(self.tied[name])) is None:
            return
        embedding = weights.get(*self._spellings(name))
        if embedding is not None and not np.array_equal(embedding, output):
            raise DataError(
                weights.path, f"tie_word_embeddings is true, but {self.tied[name]} differs from {name}"
            )

    def tensors(self, leaves: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the tensors from which `read` gives these parameters."""
        separate = {}
        for path, leaf in leaves.items():
            paths = [path.replace("qkv", part) for part in PROJECTIONS] if "/qkv/" in path else [path]
            separate |= zip(paths, np.split(np.asarray(leaf), len(paths), -1))
        holders = collections.defaultdict(list)
        for path in sorted(separate, key=self._share):
            holders[self.name(path)].append(path)

        def tensor(first: str, *others: str) -> np.ndarray:
            parts = [separate[path] for path in (first, *others)]
            return self._transposed(first, np.concatenate(parts, -1) if others else parts[0])

        return {name: tensor(*paths) for name, paths in holders.items()}

    def _spellings(self, name: str) -> list[str]:
        """Return the names under which published checkpoints hold a tensor."""
        old = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        return [name, old, name.removeprefix(f"{self.prefix}."), old.removeprefix(f"{self.prefix}.")]

    def _share(self, path: str) -> tuple[int, int]:
        """Return which part of its tensor a parameter is, and of how many."""
        for modules in self.joined:
            for index, module in enumerate(modules):
                if f"/{module}/" in path:
                    return index, len(modules)
        return 0, 1

    def _transposed(self, path: str, value: np.ndarray) -> np.ndarray:
        is_as_in_flax = self.has_flax_matrices and "layer_" in path
        return value.T if path.endswith("kernel") and not is_as_in_flax else value
