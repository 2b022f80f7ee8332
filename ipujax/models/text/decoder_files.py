"""Decoders in Hugging Face's layout, in and out: `config.json` and safetensors.

One table for each family serves both directions. A setting that `Decoder` would not follow is refused.
"""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from ipujax.data.hub import model_file, optional_settings
from ipujax.data.tables.records import read_json_object
from ipujax.models.text.decoder import DecoderConfig, RotaryScaling
from ipujax.models.text.settings import Spelling, family_name, read_fields, write_checkpoint, written_fields
from ipujax.models.text.weights import Renames, Weights, renamed, torch_tensors
from ipujax.reading import DataError, PathLike


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Family(Spelling):
    architecture: str  #: its language model's class in `transformers`
    prefix: str  #: begins the names of all tensors but the head's
    renames: Renames

    def tensor_name(self, path: str) -> str:
        endings = [(r"^head", "lm_head"), (r"(kernel|scale)$", "weight"), (r"/", ".")]
        return renamed(path, [(r"^(?!head)", f"{self.prefix}/"), *self.renames, *endings])


_GPT_KEYS = {
    "vocab_size": "vocab_size",
    "layers": "n_layer",
    "hidden": "n_embd",
    "heads": "n_head",
    "intermediate": "n_inner",
    "max_positions": "n_positions",
    "activation": "activation_function",
    "hidden_dropout": "resid_pdrop",
    "attention_dropout": "attn_pdrop",
    "layer_norm_epsilon": "layer_norm_epsilon",
    "tied": "tie_word_embeddings",
}
_GPT_NAMES = [
    (r"embeddings/word", "wte/weight"),
    (r"embeddings/position", "wpe/weight"),
    (r"layer_(\d+)", r"h/\1"),
    (r"attention_norm", "ln_1"),
    (r"feed_forward_norm", "ln_2"),
    (r"final_norm", "ln_f"),
]
_UNTIED = {"tied": False, "hidden_dropout": 0.0, "attention_dropout": 0.0}
_LLAMA = _Family(
    title="Llama",
    architecture="LlamaForCausalLM",
    prefix="model",
    keys={
        "vocab_size": "vocab_size",
        "layers": "num_hidden_layers",
        "hidden": "hidden_size",
        "heads": "num_attention_heads",
        "key_heads": "num_key_value_heads",
        "head_width": "head_dim",
        "intermediate": "intermediate_size",
        "max_positions": "max_position_embeddings",
        "activation": "hidden_act",
        "attention_dropout": "attention_dropout",
        "layer_norm_epsilon": "rms_norm_eps",
        "rotary_base": "rope_theta",
        "tied": "tie_word_embeddings",
    },
    defaults=_UNTIED
    | dict(vocab_size=32000, layers=32, heads=32, intermediate=11008, max_positions=2048)
    | dict(activation="silu", layer_norm_epsilon=1e-6),
    fixed={"attention_bias": False, "mlp_bias": False, "sliding_window": None, "rope_interleaved": False},
    renames=[
        (r"embeddings/word", "embed_tokens/weight"),
        (r"layer_(\d+)", r"layers/\1"),
        (r"attention_norm", "input_layernorm"),
        (r"attention/(q|k|v|o)\w+", r"self_attn/\1_proj"),
        (r"feed_forward_norm", "post_attention_layernorm"),
        (r"gate", "mlp/gate_proj"),
        (r"expand", "mlp/up_proj"),
        (r"contract", "mlp/down_proj"),
        (r"final_norm", "norm"),
    ],
)
#: By `model_type`.
_FAMILIES = {
    "gpt2": _Family(
        title="GPT-2",
        architecture="GPT2LMHeadModel",
        prefix="transformer",
        keys=_GPT_KEYS,
        defaults={},
        fixed={
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "add_cross_attention": False,
        },
        renames=[
            *_GPT_NAMES,
            (r"attention/output", "attn/c_proj"),
            (r"attention/\w+", "attn/c_attn"),
            (r"expand", "mlp/c_fc"),
            (r"contract", "mlp/c_proj"),
        ],
    ),
    "gptj": _Family(
        title="GPT-J",
        architecture="GPTJForCausalLM",
        prefix="transformer",
        keys=_GPT_KEYS | {"rotary_width": "rotary_dim"},
        defaults=_UNTIED | dict(vocab_size=50400, layers=28, heads=16, max_positions=2048, rotary_width=64),
        fixed={"tie_word_embeddings": False, "rope_scaling": None},
        renames=[
            *_GPT_NAMES,
            (r"attention/output", "attn/out_proj"),
            (r"attention/(q|k|v)\w+", r"attn/\1_proj"),
            (r"expand", "mlp/fc_in"),
            (r"contract", "mlp/fc_out"),
        ],
    ),
    "llama": _LLAMA,
    "qwen2": dataclasses.replace(
        _LLAMA,
        title="Qwen2",
        architecture="Qwen2ForCausalLM",
        defaults={**_LLAMA.defaults, "vocab_size": 151936, "intermediate": 22016, "max_positions": 32768},
        fixed={"use_sliding_window": False, "use_mrope": False},
    ),
}
_PROJECTIONS = ("query", "key", "value")
_LLAMA3_KEYS = ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor")


def is_decoder(name_or_path: PathLike) -> bool:
    """Whether a Hugging Face model or folder is of a family that `Decoder` computes."""
    return str(read_json_object(model_file(name_or_path, "config.json")).get("model_type")) in _FAMILIES


def load_decoder_config(name_or_path: PathLike, **fields: Any) -> DecoderConfig:
    """The configuration of a Hugging Face model or folder, with any `fields` replaced. Fetches no weights."""
    path = model_file(name_or_path, "config.json")
    stored = read_json_object(path)
    name = family_name(path, stored, _FAMILIES)
    given = read_fields(path, stored, _FAMILIES[name])
    kinds = stored.get("layer_types") or []
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        raise DataError(path, "layer_types may hold only 'full_attention': sliding windows are not supported")
    if name in ("llama", "qwen2"):
        given |= _rotary_fields(path, stored)
    elif isinstance(given["hidden"], int):
        given.setdefault("intermediate", 4 * given["hidden"])
    given |= {"family": name, "end_ids": _end_ids(path, stored)}
    try:
        config = DecoderConfig(**given)
    except ValueError as error:
        raise DataError(path, str(error)) from None
    return config.replace(**fields)


def load_end_ids(name_or_path: PathLike) -> tuple[int, ...]:
    """The tokens at which generation stops. `generation_config.json` may name more than `config.json`."""
    more = _end_ids(name_or_path, optional_settings(name_or_path, "generation_config.json"))
    return tuple(dict.fromkeys(load_decoder_config(name_or_path).end_ids + more))


def _end_ids(path: PathLike, stored: Mapping[str, Any]) -> tuple[int, ...]:
    given = stored.get("eos_token_id")
    ids = given if isinstance(given, list) else [] if given is None else [given]
    if not all(type(token) is int for token in ids):
        raise DataError(path, f"eos_token_id must be a token's number or a list of them, not {given!r}")
    return tuple(ids)


def _rotary_fields(path: Path, stored: Mapping[str, Any]) -> dict[str, Any]:
    """`transformers` 5 keeps in `rope_parameters` what 4 kept in `rope_theta` and `rope_scaling`."""
    key = "rope_scaling" if stored.get("rope_scaling") else "rope_parameters"
    rope = stored.get(key) or {}
    if not isinstance(rope, dict):
        raise DataError(path, f"{key} must be an object, not {rope!r}")
    for source in (stored, rope):
        if (share := source.get("partial_rotary_factor")) not in (None, 1):
            raise DataError(path, f"partial_rotary_factor is {share!r}, and only 1 is supported")
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    needed = {"default": (), "linear": ("factor",), "llama3": _LLAMA3_KEYS}.get(kind)
    if needed is None:
        raise DataError(path, f"{key} is of type {kind!r}, and those that work are default, linear, llama3")
    if missing := [name for name in needed if rope.get(name) is None]:
        raise DataError(path, f"{key} of type {kind!r} lacks {', '.join(missing)}")
    if unknown := sorted(rope.keys() - {"rope_type", "type", "rope_theta", "partial_rotary_factor", *needed}):
        raise DataError(path, f"{key} of type {kind!r} does not take {', '.join(unknown)}")
    fields = {"rotary_base": rope["rope_theta"]} if rope.get("rope_theta") is not None else {}
    return fields | {"rotary_scaling": RotaryScaling(*(rope[name] for name in needed)) if needed else None}


def load_decoder_params(name_or_path: PathLike, params: Mapping[str, Any]) -> dict[str, Any]:
    """A Hugging Face model's values, with the shapes and dtypes of `params`, which may be shapes alone."""
    name = load_decoder_config(name_or_path).family
    family = _FAMILIES[name]
    weights = Weights(name_or_path, [(rf"^(?!{family.prefix}\.|lm_head\.)", f"{family.prefix}.")])
    leaves: dict[Any, Any] = traverse_util.flatten_dict(params, sep="/")
    for path, leaf in leaves.items():
        tensor = family.tensor_name(path)
        if path == "embeddings/word" and tensor not in weights and "head" not in params:
            tensor = "lm_head.weight"  # of two tied tensors, a checkpoint may keep either
        value = weights.leaf(path, [tensor]) if tensor in weights else None
        if value is not None and name == "gpt2":
            value = _from_gpt2(path, value)
        if value is None or value.shape != leaf.shape:
            found = "is missing" if value is None else f"gives shape {value.shape}"
            raise DataError(weights.path, f"{tensor} {found}, and the model needs shape {leaf.shape}")
        leaves[path] = jnp.asarray(value, leaf.dtype)
    return traverse_util.unflatten_dict(leaves, sep="/")


def _from_gpt2(path: str, value: np.ndarray) -> np.ndarray:
    """Its layers store matrices as Flax does, with queries, keys and values side by side."""
    if re.fullmatch(r"layer_.*kernel", path):
        value = value.T
    part = path.split("/")[-2]
    return np.array_split(value, 3, -1)[_PROJECTIONS.index(part)] if part in _PROJECTIONS else value


def export_decoder(folder: PathLike, config: DecoderConfig, params: Mapping[str, Any]) -> None:
    """Write a folder that `transformers` and `load_decoder_params` read. `Tokenizer.save` adds the rest."""
    family = _FAMILIES[config.family]
    stored = {"model_type": config.family, "architectures": [family.architecture]}
    stored |= written_fields(config.replace(key_heads=config.groups, head_width=config.width), family)
    stored |= {"eos_token_id": config.end_ids[0] if len(config.end_ids) == 1 else config.end_ids or None}
    if "n_embd" in stored:
        stored["embd_pdrop"] = config.hidden_dropout
    if config.family == "gptj":
        stored["rotary_dim"] = config.rotary_width or config.width
    if (scaling := config.rotary_scaling) and scaling.original_positions:
        stored["rope_scaling"] = {"rope_type": "llama3"} | dict(zip(_LLAMA3_KEYS, scaling))
    elif scaling:
        stored["rope_scaling"] = {"rope_type": "linear", "factor": scaling.factor}

    leaves: dict[Any, Any] = traverse_util.flatten_dict(params, sep="/")
    tensors = {}
    for path, leaf in leaves.items():
        if config.family == "gpt2" and path.startswith("layer_"):
            if (part := path.split("/")[-2]) in _PROJECTIONS:
                leaf = np.concatenate([leaves[path.replace(part, other)] for other in _PROJECTIONS], -1)
            leaf = np.asarray(leaf).T
        tensors |= torch_tensors(path, leaf, [family.tensor_name(path)])
    write_checkpoint(folder, stored, tensors)
