"""Llama (Touvron et al., 2023) and Qwen2 (Yang et al., 2024).

The sizes of the presets are those of each model's published `config.json`. The Llamas are Llama 2.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ipujax.models.registry import register
from ipujax.models.text.decoder import DecoderConfig, RotaryScaling
from ipujax.models.text.decoder_family import FIXED, DecoderFamily
from ipujax.models.text.spelling import PROJECTIONS, ConfigSpelling, TensorSpelling
from ipujax.reading import DataError

_ORIGINAL_POSITIONS = "original_max_position_embeddings"
# The keys of each type of rotary scaling, in the order of `RotaryScaling`.
_SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", _ORIGINAL_POSITIONS, "low_freq_factor", "high_freq_factor"),
}
_KEYS = {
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
}
_DEFAULTS = dict(
    num_hidden_layers=32,
    num_attention_heads=32,
    hidden_act="silu",
    rms_norm_eps=1e-6,
    tie_word_embeddings=False,
)
_NO_DROPOUT = dict(hidden_dropout=0.0, attention_dropout=0.0)
_LLAMA_2 = dict(vocab_size=32000, max_positions=4096, activation="silu", tied=False) | _NO_DROPOUT


class _LlamaFamily(DecoderFamily):
    def config_fields(self, path: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
        return _NO_DROPOUT | super().config_fields(path, settings) | _rotary_fields(path, settings)

    def config_settings(self, model: DecoderConfig) -> dict[str, Any]:
        settings = super().config_settings(model)
        if scaling := model.rotary_scaling:
            kind = "llama3" if scaling.original_positions else "linear"
            settings["rope_scaling"] = {"rope_type": kind} | dict(zip(_SCALINGS[kind], scaling))
        return settings


def _rotary_fields(path: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Read `rope_parameters`, where `transformers` 5 keeps what 4 kept in `rope_theta` and `rope_scaling`."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.get(key) or {}
    if not isinstance(rope, dict):
        raise DataError(path, f"{key} must be an object, not {rope!r}")
    for source in (settings, rope):
        if (share := source.get("partial_rotary_factor")) not in (None, 1):
            raise DataError(path, f"partial_rotary_factor is {share!r}, and only 1 is supported")
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    if (needed := _SCALINGS.get(kind)) is None:
        raise DataError(path, f"{key} is of type {kind!r}, and those that work are {', '.join(_SCALINGS)}")
    if _ORIGINAL_POSITIONS in needed and _ORIGINAL_POSITIONS in settings:  # the outer one wins
        rope = rope | {_ORIGINAL_POSITIONS: settings[_ORIGINAL_POSITIONS]}
    if missing := [name for name in needed if rope.get(name) is None]:
        raise DataError(path, f"{key} of type {kind!r} lacks {', '.join(missing)}")
    if unknown := sorted(rope.keys() - {"rope_type", "type", "rope_theta", "partial_rotary_factor", *needed}):
        raise DataError(path, f"{key} of type {kind!r} does not take {', '.join(unknown)}")
    fields = {"rotary_base": rope["rope_theta"]} if rope.get("rope_theta") is not None else {}
    return fields | {"rotary_scaling": RotaryScaling(*(rope[name] for name in needed)) if needed else None}


_LLAMA = register(
    _LlamaFamily(
        name="Llama",
        model_type="llama",
        class_name="Llama",
        presets={
            "llama-7b": _LLAMA_2 | dict(layers=32, hidden=4096, heads=32, intermediate=11008),
            "llama-13b": _LLAMA_2 | dict(layers=40, hidden=5120, heads=40, intermediate=13824),
            "llama-70b": _LLAMA_2 | dict(layers=80, hidden=8192, heads=64, key_heads=8, intermediate=28672),
        },
        is_gated=True,
        has_rms_norms=True,
        config_spelling=ConfigSpelling(
            keys=_KEYS,
            fixed=FIXED
            | dict(attention_bias=False, mlp_bias=False, sliding_window=None, rope_interleaved=False),
            defaults=_DEFAULTS
            | dict(vocab_size=32000, intermediate_size=11008, max_position_embeddings=2048)
            | dict(bos_token_id=1, eos_token_id=2),
        ),
        tensor_spelling=TensorSpelling(
            prefix="model",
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
                (r"^head", "lm_head"),
            ],
            tied={"model.embed_tokens.weight": "lm_head.weight"},
        ),
    )
)
register(
    dataclasses.replace(
        _LLAMA,
        name="Qwen2",
        model_type="qwen2",
        class_name="Qwen2",
        presets={
            "qwen2-7b": _LLAMA_2
            | dict(layers=28, hidden=3584, heads=28, key_heads=4, intermediate=18944, vocab_size=152064)
            | dict(max_positions=32768, layer_norm_epsilon=1e-6, rotary_base=1e6)
        },
        biased=PROJECTIONS,
        config_spelling=ConfigSpelling(
            keys=_KEYS,
            fixed=FIXED | dict(use_sliding_window=False, use_mrope=False),
            defaults=_DEFAULTS
            | dict(vocab_size=151936, intermediate_size=22016, max_position_embeddings=32768)
            | dict(num_key_value_heads=32),
        ),
    )
)
