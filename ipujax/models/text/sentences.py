"""The files in which sentence-transformers says how an encoder's states become a text's embedding.

`modules.json` lists the modules, each with a folder for its settings and weights. The names in it are only
compared: nothing is imported or run.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ipujax.data.hub import model_file, optional_file, optional_settings
from ipujax.data.tables.records import json_values, read_json_object
from ipujax.models.text.family import write_settings
from ipujax.models.text.pooling import POOLINGS
from ipujax.models.weights import Weights, save_weights
from ipujax.reading import DataError, PathLike, read_text

_MODULES_FILE = "modules.json"
_ENCODER_FILE = "sentence_bert_config.json"
_MODEL_FILE = "config_sentence_transformers.json"
# The older spelling of a pooling has a switch for each way. Their vectors are joined in this order.
_POOLING_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_TANH = "torch.nn.modules.activation.Tanh"
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "torch.nn.modules.linear.Identity": lambda x: x,
    _TANH: jnp.tanh,
    "torch.nn.modules.activation.ReLU": nn.relu,
    "torch.nn.modules.activation.GELU": functools.partial(nn.gelu, approximate=False),
}
# Settings that we do not follow, each with the value that changes nothing.
_FIXED_IN_MODULES = dict(
    module_input_name="sentence_embedding", module_output_name="sentence_embedding", use_residual=False
)
_FIXED_IN_ENCODER = dict(
    transformer_task="feature-extraction",
    modality_config={"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    module_output_name="token_embeddings",
    **dict.fromkeys(("processing_kwargs", "query_length", "document_length", "query_expansion")),
    **dict.fromkeys(("model_args", "tokenizer_args", "config_args", "tokenizer_name_or_path")),
    **dict.fromkeys(("model_kwargs", "processor_kwargs", "config_kwargs")),
)


class Projection(NamedTuple):
    """A dense layer on the pooled vector."""

    folder: str  #: of its weights in the checkpoint
    width: int
    has_bias: bool
    activation: str  #: one of `ACTIVATIONS`


@dataclasses.dataclass(frozen=True, kw_only=True)
class SentenceHead:
    """What surrounds an encoder to embed a text. The defaults serve an encoder that names nothing."""

    poolings: tuple[str, ...] = ("mean",)  #: their vectors are joined
    projections: tuple[Projection, ...] = ()  #: the modules `projection_0`, `projection_1`, ...
    is_normalized: bool = True
    kept_width: int | None = None  #: only so many of the numbers are given
    max_length: int | None = None  #: in tokens
    is_lowercased: bool = False
    prompt: str = ""  #: goes before every text
    #: the prompts and the like, which an export repeats
    kept_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    def prepared(self, text: str) -> str:
        """Return a text as the tokenizer gets it."""
        return (self.prompt + text).lower() if self.is_lowercased else self.prompt + text

    def stored(self, source: PathLike, path: str, leaf: Any) -> jax.Array:
        """Return a checkpoint's value for a parameter such as "projection_0/kernel"."""
        module, _, part = path.partition("/")
        weights = Weights(source, self.projections[int(module.rpartition("_")[2])].folder)
        name = "linear.weight" if part == "kernel" else "linear.bias"
        value = weights.get(name)
        return weights.like(leaf, name, None if value is None else value.T)

    def save(self, folder: Path, params: Mapping[str, Any], hidden: int, max_length: int) -> None:
        """Add the modules to an encoder's folder, in a spelling that old versions of the library read too."""
        pooling: dict[str, Any] = {"word_embedding_dimension": hidden}
        if self.poolings == tuple(name for name in _POOLING_SWITCHES if name in self.poolings):
            pooling |= {key: name in self.poolings for name, key in _POOLING_SWITCHES.items()}
        else:
            pooling["pooling_mode"] = self.poolings
        modules = {"": "Transformer"}

        def add(kind: str, settings: Mapping[str, Any]) -> Path:
            own = folder / f"{len(modules)}_{kind}"
            modules[own.name] = kind
            own.mkdir(parents=True, exist_ok=True)
            write_settings(own / "config.json", settings)
            return own

        add("Pooling", pooling)
        for index, projection in enumerate(self.projections):
            layer = params[f"projection_{index}"]
            inputs, outputs = layer["kernel"].shape
            sizes = {"in_features": inputs, "out_features": outputs, "bias": projection.has_bias}
            tensors = {"linear.weight": np.asarray(layer["kernel"]).T}
            tensors |= {"linear.bias": layer["bias"]} if projection.has_bias else {}
            save_weights(add("Dense", sizes | {"activation_function": projection.activation}), tensors)
        if self.is_normalized:
            add("Normalize", {})
        listed = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules.items())
        ]
        write_settings(folder / _MODULES_FILE, listed)
        write_settings(
            folder / _ENCODER_FILE, {"max_seq_length": max_length, "do_lower_case": self.is_lowercased}
        )
        write_settings(folder / _MODEL_FILE, {**self.kept_settings, "similarity_fn_name": "cosine"})


def is_sentence_model(source: PathLike) -> bool:
    """Return whether a Hugging Face model or folder lists modules of sentence-transformers."""
    return optional_file(source, _MODULES_FILE) is not None


def load_sentence_head(source: PathLike | None) -> SentenceHead:
    """Return a checkpoint's own head, or else the usual one. One that we would not follow is refused."""
    if source is None or not is_sentence_model(source):
        return SentenceHead()
    file = model_file(source, _MODULES_FILE)
    modules = _modules(file)
    kinds = [kind for kind, _ in modules]
    is_normalized = kinds[-1:] == ["Normalize"]
    dense = [folder for kind, folder in modules if kind == "Dense"]
    before_normalizing = kinds[:-1] if is_normalized else kinds
    if before_normalizing != ["Transformer", "Pooling", *["Dense"] * len(dense)]:
        raise DataError(
            file,
            f"lists {', '.join(kinds)[:200] or 'no module'}, and the modules that work are a Transformer, a "
            "Pooling, any Dense and a Normalize, in that order",
        )
    if modules[0][1]:
        raise DataError(file, f"keeps its encoder in {modules[0][1]!r}; move those files beside this one")
    encoder_path, model_path = file.with_name(_ENCODER_FILE), file.with_name(_MODEL_FILE)  # for errors
    encoder = _settings(optional_file(source, _ENCODER_FILE), _FIXED_IN_ENCODER)
    model = optional_settings(source, _MODEL_FILE)
    pooling_path = model_file(source, f"{modules[1][1]}/config.json")
    prompt = _default_prompt(model_path, model)
    pooling = _settings(pooling_path, {"include_prompt": True} if any(_prompts(model).values()) else {})
    kept_width, longest = model.get("truncate_dim"), encoder.get("max_seq_length")
    if longest is None:
        longest = optional_settings(source, "tokenizer_config.json").get("model_max_length")
    return SentenceHead(
        poolings=_poolings(pooling_path, pooling),
        projections=tuple(_projection(source, folder) for folder in dense),
        is_normalized=is_normalized,
        kept_width=None if kept_width is None else _count(model_path, "truncate_dim", kept_width),
        max_length=None if longest is None else _count(encoder_path, "max_seq_length", longest),
        is_lowercased=bool(encoder.get("do_lower_case")),
        prompt=prompt,
        kept_settings={
            key: model[key] for key in ("prompts", "default_prompt_name", "truncate_dim") if key in model
        },
    )


def _modules(file: Path) -> list[tuple[str, str]]:
    """Return each module's class and folder. A class of another package keeps its whole name."""
    refusal = DataError(file, "must be a list of modules, each with a type and a folder beside it")
    values = [value for _, value in json_values(file, read_text(file))]
    if len(values) != 1 or not isinstance(values[0], list):
        raise refusal
    modules = []
    for module in values[0]:
        match module:
            case {"type": str(kind), "path": str(folder)} if Path(folder).name == folder != "..":
                is_theirs = kind.startswith("sentence_transformers.")
                modules.append((kind.rpartition(".")[2] if is_theirs else kind, folder))
            case _:
                raise refusal
    return modules


def _settings(file: Path | None, fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Read settings, which must leave those that are `fixed` as they are."""
    if file is None:
        return {}
    settings = read_json_object(file)
    for key, usual in fixed.items():
        if settings.get(key, usual) not in (usual, None, {}):
            raise DataError(file, f"{key} is {settings[key]!r}, and only {usual!r} is supported")
    return settings


def _count(file: Path, key: str, value: Any) -> int:
    if not (isinstance(value, int | float) and 1 <= value < np.inf):
        raise DataError(file, f"{key} must be a positive integer, not {value!r}")
    return int(value)


def _prompts(settings: Mapping[str, Any]) -> dict[str, Any]:
    return prompts if isinstance(prompts := settings.get("prompts"), dict) else {}


def _default_prompt(file: Path, settings: Mapping[str, Any]) -> str:
    if (name := settings.get("default_prompt_name")) is None:
        return ""
    if not isinstance(prompt := _prompts(settings).get(str(name)), str):
        raise DataError(file, f"default_prompt_name is {name!r}, which is not among its prompts")
    return prompt


def _poolings(file: Path, settings: Mapping[str, Any]) -> tuple[str, ...]:
    switched = [name for name, key in _POOLING_SWITCHES.items() if settings.get(key)]
    named = settings.get("pooling_mode") or switched or "mean"
    names = tuple(map(str, named if isinstance(named, list) else [named]))
    if not POOLINGS.keys() >= set(names):
        raise DataError(file, f"pooling_mode is {named!r}, and those that work are {', '.join(POOLINGS)}")
    return names


def _projection(source: PathLike, folder: str) -> Projection:
    file = model_file(source, f"{folder}/config.json")
    settings = _settings(file, _FIXED_IN_MODULES)
    if (activation := str(settings.get("activation_function", _TANH))) not in ACTIVATIONS:
        known = ", ".join(name.rpartition(".")[2] for name in ACTIVATIONS)
        raise DataError(file, f"activation_function is {activation!r}, and those that work are {known}")
    width = _count(file, "out_features", settings.get("out_features"))
    return Projection(folder, width, bool(settings.get("bias", True)), activation)
