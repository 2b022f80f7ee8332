"""What all families of transformers share: their sizes in a run, and their Hugging Face checkpoints."""

import abc
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import flax.linen as nn
from flax import traverse_util

from ipujax.data.hub import model_file
from ipujax.data.tables.records import read_json_object
from ipujax.models.registry import Family, family_named
from ipujax.models.text import adapters
from ipujax.models.text.spelling import ConfigSpelling, TensorSpelling
from ipujax.models.text.transformer import TransformerConfig
from ipujax.models.weights import Weights, flattened, save_weights
from ipujax.reading import DataError, PathLike

if TYPE_CHECKING:
    from ipujax.train import RunConfig

C = TypeVar("C", bound=TransformerConfig)

TRANSFORMER_KEYS = (
    "layers", "hidden", "heads", "dropout", "attention_dropout", "activation", "float32_norms",
    "recompute_layers", "lora_rank",
)  # fmt: skip
CONFIG_FILE = "config.json"
_SIZES = ("layers", "hidden", "heads", "vocab_size")
_DEFAULT_MODEL = "bert"  # a configuration that names no model leaves it to the pretrained one
_TINY_WIDTH = 128  # BERT-Tiny's
# Older checkpoints have these settings for generation in `config.json`.
_GENERATION_KEYS = (
    "task_specific_params", "do_sample", "temperature", "top_k", "top_p", "typical_p", "max_length",
    "min_length", "num_beams", "early_stopping", "repetition_penalty", "length_penalty",
    "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TransformerFamily(Family, Generic[C]):
    """A family of encoders or decoders. Its presets hold fields of its `config_class`."""

    #: the `model` that stands for a pretrained one of any size
    generic_model: ClassVar[str]

    inputs: str = "text"
    config_class: type[C]
    class_name: str  #: begins the names of its classes in `transformers`
    config_spelling: ConfigSpelling
    tensor_spelling: TensorSpelling

    @abc.abstractmethod
    def module(self, model: C, config: "RunConfig") -> nn.Module:
        """Return the model with the head for the configured task."""

    @abc.abstractmethod
    def head_settings(self, params: Any, classes: Sequence[str]) -> dict[str, Any]:
        """Return what `config.json` says of the head that these parameters have."""

    @abc.abstractmethod
    def has_tied_output(self, params: Any) -> bool:
        """Return whether these parameters' model uses its word embedding as its output matrix."""

    # Runs

    def preset(self, name: str, **fields: Any) -> C:
        """Return the architecture of one of this family's presets, with any fields replaced."""
        return self.config_class(**{"family": self.model_type, **self.presets[name], **fields})

    def architecture(self, config: "RunConfig") -> C:
        """Return the pretrained model's architecture, or else the preset's with the configured sizes."""
        sizes = {key: value for key in _SIZES if (value := getattr(config, key)) is not None}
        activation = {"activation": config.activation} if config.activation else {}
        if config.pretrained is not None:
            return self._pretrained(config, sizes).replace(**activation)
        preset = self.preset(config.model)
        hidden = sizes.get("hidden", preset.hidden)
        scaled = {
            "heads": max(hidden * preset.heads // preset.hidden, 1),
            "intermediate": hidden * preset.intermediate // preset.hidden,
            "max_positions": preset.max_positions + max((config.sequence_length or 0) - preset.max_length, 0),
        }
        return self.resized(preset, scaled | sizes | activation)

    def resized(self, preset: C, fields: Mapping[str, Any]) -> C:
        """Return a preset with other sizes."""
        return preset.replace(**fields)

    def _pretrained(self, config: "RunConfig", sizes: dict[str, int]) -> C:
        """Return the pretrained model's architecture, which the configuration must not contradict."""
        model, named = self.load_config(config.need("pretrained")), family_named(config.model)
        if config.model not in (_DEFAULT_MODEL, self.generic_model):
            if not isinstance(named, TransformerFamily) or named.generic_model != self.generic_model:
                raise ValueError(f"model is {config.model}, but the pretrained model is a {self.name}")
            preset = named.preset(config.model)
            sizes = {"layers": preset.layers, "hidden": preset.hidden} | sizes
        for key, value in sizes.items():
            if getattr(model, key) != value:
                raise ValueError(f"{key} is {value}, but the pretrained model has {getattr(model, key)}")
        if (config.sequence_length or 0) > model.max_length:
            raise ValueError(
                f"sequence_length is {config.sequence_length}, "
                f"but the pretrained model has at most {model.max_length}"
            )
        return model

    def resolve(self, config: "RunConfig") -> "RunConfig":
        model = self.architecture(config)
        if config.model == _DEFAULT_MODEL:
            config = config.replace(model=self.generic_model)
        dropout, attention_dropout = _usual_dropouts(model)
        # 1e-3 suits BERT-Tiny. Scaled so, fine-tuning BERT-Base gets 3e-5, within Devlin et al.'s range.
        scale = _TINY_WIDTH / model.hidden * (2 / model.layers if config.pretrained else 1)
        # Adapters need higher rates. BERT-Base gets 5e-4, as in Hu et al., and Llama 7B gets 9e-5.
        rate = 3e-3 * min(_TINY_WIDTH / model.hidden, 1) if config.lora_rank else 1e-3 * min(scale, 1)
        return config.with_defaults(
            **{key: getattr(model, key) for key in _SIZES},
            dropout=dropout,
            attention_dropout=attention_dropout if config.dropout is None else config.dropout,
            learning_rate=float(f"{rate:.1g}"),
        )

    def build(self, config: "RunConfig") -> nn.Module:
        model = self.architecture(config).with_dropouts(
            config.need("dropout"), config.need("attention_dropout")
        )
        model = model.replace(
            lora_rank=config.lora_rank,
            remat=config.recompute_layers,
            fused_qkv=config.fused_qkv and "fused_qkv" in self.keys,
            float32_norms=config.float32_norms,
            dtype=self.dtype(config),
        )
        return self.module(model, config)

    def max_length(self, config: "RunConfig") -> int:
        return self.architecture(config).max_length

    def vocab_size(self, config: "RunConfig") -> int:
        return self.architecture(config).vocab_size

    def export(
        self,
        folder: PathLike,
        config: "RunConfig",
        params: Any,
        classes: Sequence[str] = (),
        token_ids: Mapping[str, int] | None = None,
    ) -> None:
        model = self.architecture(config).replace(
            float32_norms=config.float32_norms, dtype=self.dtype(config)
        )
        rates = config.need("dropout"), config.need("attention_dropout")
        if rates != _usual_dropouts(model):  # the run chose its own
            model = model.with_dropouts(*rates)
        if token_ids:
            model = model.with_token_ids(token_ids)
        self.save_run(folder, config, model, params, classes)

    def save_run(
        self, folder: PathLike, config: "RunConfig", model: C, params: Any, classes: Sequence[str]
    ) -> None:
        """Do as `save` does, and add what the run's task needs beyond the parameters."""
        self.save(folder, model, params, classes)

    # Checkpoints

    def config_fields(self, path: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields that a `config.json` gives. A family adds what its table cannot spell."""
        return self.config_spelling.fields(path, settings)

    def config_settings(self, model: C) -> dict[str, Any]:
        """Return the settings from which `config_fields` gives this architecture."""
        return self.config_spelling.settings(model)

    def load_config(self, source: PathLike) -> C:
        """Return the architecture of a Hugging Face model or folder of this family."""
        path = model_file(source, CONFIG_FILE)
        settings = self.config_spelling.completed(path, read_json_object(path))
        kept = {k: v for k, v in settings.items() if k.endswith("_token_id") or k in _GENERATION_KEYS}
        fields = {"family": self.model_type, "kept_settings": kept} | self.config_fields(path, settings)
        try:
            return self.config_class(**fields)
        except ValueError as error:
            raise DataError(path, str(error)) from None

    def load_params(self, source: PathLike, params: Any, classes: Sequence[str] = ()) -> dict[str, Any]:
        """Return `params` with a checkpoint's values in all but adapters. Each leaf keeps its dtype."""
        weights, spelling = Weights(source), self.tensor_spelling
        if self.has_tied_output(params):
            spelling.require_tied(weights, "embeddings/word")
        leaves = flattened(params)
        head = self.head_values(source, weights, leaves, classes)
        for path, leaf in leaves.items():
            if path in head:
                leaves[path] = head[path]
            elif not adapters.is_factor(path):
                leaves[path] = weights.like(leaf, spelling.name(path), spelling.read(weights, path))
        return traverse_util.unflatten_dict(leaves, sep="/")

    def head_values(
        self, source: PathLike, weights: Weights, leaves: Mapping[str, Any], classes: Sequence[str]
    ) -> dict[str, Any]:
        """Return, by path, the parameters that are not simply the checkpoint's."""
        return {}

    def save(self, folder: PathLike, model: C, params: Any, classes: Sequence[str] = ()) -> None:
        """Write a folder that `transformers` reads, but for the tokenizer. Adapters are merged in."""
        # An id that is left out would be the family's usual one, which means nothing in another vocabulary.
        no_ids = {key: None for key in self.config_spelling.defaults if key.endswith("_token_id")}
        settings = {"model_type": self.model_type} | self.head_settings(params, classes)
        settings |= no_ids | dict(model.kept_settings) | self.config_settings(model)
        save_weights(Path(folder), self.tensor_spelling.tensors(flattened(adapters.merged(params))))
        write_settings(Path(folder, CONFIG_FILE), settings)


def write_settings(file: Path, settings: Any) -> None:
    """Write one of a checkpoint's JSON files."""
    file.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _usual_dropouts(model: TransformerConfig) -> tuple[float, float]:
    """Return the hidden and attention rates of a run that sets none.

    They are the model's own, unless it is as small as BERT-Tiny, which underfits: dropout only slows it.
    """
    return (model.hidden_dropout, model.attention_dropout) if model.hidden > _TINY_WIDTH else (0.0, 0.0)
