"""What the families of decoders share: their traits, and what their checkpoints say of generation."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import flax.linen as nn

from ipujax.data.hub import optional_settings
from ipujax.models.text.decoder import Decoder, DecoderConfig
from ipujax.models.text.family import TRANSFORMER_KEYS, TransformerFamily, write_settings
from ipujax.reading import DataError, PathLike

if TYPE_CHECKING:
    from ipujax.train import RunConfig

#: The keys of `config.json` that `transformers` follows in any decoder, and the values that ours computes.
FIXED = {"is_causal": True, "attention_chunk_size": None}
_GENERATION_FILE = "generation_config.json"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class DecoderFamily(TransformerFamily[DecoderConfig]):
    """A family of decoders, and what sets its layers apart."""

    generic_model: ClassVar[str] = "decoder"

    tasks: tuple[str, ...] = ("clm", "chat")
    keys: tuple[str, ...] = (*TRANSFORMER_KEYS, "cache_length")
    config_class: type[DecoderConfig] = DecoderConfig
    biased: tuple[str, ...] = ()  #: which of query, key, value, output and head have a bias
    is_rotary: bool = True  #: positions turn the queries and keys, and have no learned table
    is_interleaved: bool = False  #: a rotation pairs neighbouring features, not the two halves of a head
    is_parallel: bool = False  #: attention and feed-forward read one norm, side by side
    is_gated: bool = False  #: the feed-forward has a gate and no biases
    has_rms_norms: bool = False

    def module(self, model: DecoderConfig, config: "RunConfig") -> nn.Module:
        return Decoder(model)

    def resized(self, preset: DecoderConfig, fields: Mapping[str, Any]) -> DecoderConfig:
        """Keep as many of the preset's key heads as the new heads can share."""
        key_heads = preset.key_heads and math.gcd(preset.key_heads, fields["heads"])
        return preset.replace(**fields, key_heads=key_heads)

    def head_settings(self, params: Any, classes: Sequence[str]) -> dict[str, Any]:
        return {"architectures": [f"{self.class_name}ForCausalLM"]}

    def has_tied_output(self, params: Any) -> bool:
        return "head" not in params

    def config_fields(self, path: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
        kinds = settings.get("layer_types") or []
        if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
            raise DataError(
                path, "layer_types may hold only 'full_attention': sliding windows are not supported"
            )
        return super().config_fields(path, settings) | {"end_ids": _end_ids(path, settings)}

    def load_config(self, source: PathLike) -> DecoderConfig:
        """Return the architecture, with the further end tokens that `generation_config.json` may name."""
        model, generation = super().load_config(source), optional_settings(source, _GENERATION_FILE)
        end_ids = tuple(dict.fromkeys(model.end_ids + _end_ids(source, generation)))
        return model.replace(generation=generation, end_ids=end_ids)

    def config_settings(self, model: DecoderConfig) -> dict[str, Any]:
        usual = {
            "key_heads": model.heads,
            "head_width": model.hidden // model.heads,
            "rotary_width": model.width,
        }
        model = model.replace(**{key: getattr(model, key) or value for key, value in usual.items()})
        if "rotary_base" not in self.config_spelling.keys:
            usual |= {"rotary_base": DecoderConfig.rotary_base, "rotary_scaling": None}
        for key, value in usual.items():
            if key not in self.config_spelling.keys and getattr(model, key) != value:
                raise ValueError(
                    f"{key} is {getattr(model, key)}, which a checkpoint of {self.name} cannot say"
                )
        settings = super().config_settings(model)
        kept = {*_end_ids("", model.kept_settings), *_end_ids("", model.generation)}
        return settings if kept == set(model.end_ids) else settings | _end_setting(model)

    def save(self, folder: PathLike, model: DecoderConfig, params: Any, classes: Sequence[str] = ()) -> None:
        super().save(folder, model, params, classes)
        generation = dict(model.generation)
        if not generation:  # `transformers` then takes its settings from `config.json`
            Path(folder, _GENERATION_FILE).unlink(missing_ok=True)
            return
        if set(_end_ids(folder, generation)) != set(model.end_ids):
            generation |= _end_setting(model)
        write_settings(Path(folder, _GENERATION_FILE), generation)


def _end_ids(path: PathLike, settings: Mapping[str, Any]) -> tuple[int, ...]:
    given = settings.get("eos_token_id")
    if given is None:
        return ()
    ids = tuple(given) if isinstance(given, list) else (given,)
    if not all(type(token) is int for token in ids):
        raise DataError(path, f"eos_token_id must be a token's number or a list of them, not {given!r}")
    return ids


def _end_setting(model: DecoderConfig) -> dict[str, Any]:
    return {"eos_token_id": model.end_ids[0] if len(model.end_ids) == 1 else list(model.end_ids) or None}
