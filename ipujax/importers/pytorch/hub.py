"""Any architecture that `transformers` has, built from its configuration with no weights."""

# pyright: reportMissingImports=false

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch
import transformers

from ipujax.data.hub import model_file
from ipujax.data.tables.records import read_json_object
from ipujax.importers.pytorch.model import TorchModel
from ipujax.importers.sizes import Sized
from ipujax.reading import DataError

_ROWS = 2
_USUAL_TOKENS = 128
_USUAL_IMAGE_SIZE = 224
_USUAL_SAMPLES = 16_000  # a second of speech
_SENT_AS = {"pixel_values": "uint8"}  # as to our own ResNet; the IPU converts them

Size = Callable[[str, int], int]  # from a size's name and its default to its value


def architecture(name: str, sizes: Mapping[str, int], is_training: bool) -> Sized:
    """Import a Hugging Face model or folder as shapes, with usual values for the sizes not given.

    Only `config.json` is read. Code that a repository brings is never run.
    """
    module = _built(name)
    used: dict[str, int] = {}
    inputs = _inputs(module, lambda key, default: used.setdefault(key, sizes.get(key, default)))
    if unknown := sizes.keys() - used.keys():
        raise ValueError(f"{name} has no size {min(unknown)!r}; it has {', '.join(used)}")
    module.train(is_training)
    for part in module.modules():
        # These skip layers or mask audio at random, in Python. A plan must hold every layer.
        if any(hasattr(part, name) for name in ("layerdrop", "masked_spec_embed", "pos_conv_embed")):
            part.training = False
    model = TorchModel(module, (), inputs)
    sample = {
        key: jax.ShapeDtypeStruct(
            tuple(x.shape[1:]), _SENT_AS.get(key, jax.dtypes.canonicalize_dtype(each.dtype))
        )
        for (key, x), each in zip(inputs.items(), model.inputs)
    }
    return Sized(model, sample)


def _built(name: str) -> Any:
    path = model_file(name, "config.json")
    settings = read_json_object(path)
    if (kind := str(settings.get("model_type", ""))) not in transformers.CONFIG_MAPPING:
        raise DataError(
            name,
            f"its model_type is {kind!r}, which transformers {transformers.__version__} cannot build. A "
            "repository's own code is never run; if you trust it, build the module and use ipujax.from_torch",
        )
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(settings)
        for each in _with_parts(config):
            if hasattr(each, "use_cache"):
                each.use_cache = False
        with torch.device("meta"):
            return _model_class(config)(config).float()
    except Exception as error:  # A configuration's values reach any code of transformers.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise DataError(name, f"transformers cannot build it ({reason})") from error


def _with_parts(config: Any) -> list[Any]:
    """Return a configuration and those of its parts, such as a text and an image encoder."""
    return [config, *(getattr(config, name, None) for name in config.sub_configs)]


def _model_class(config: Any) -> Any:
    """Return the class that the configuration names, which has the model's head, or else the bare model's."""
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    return lambda config: transformers.AutoModel.from_config(config, trust_remote_code=False)


def _inputs(module: Any, size: Size) -> dict[str, torch.Tensor]:
    """Make an example of each input that the model cannot do without."""
    config, accepted = module.config, inspect.signature(module.forward).parameters
    main = module.main_input_name
    names = [main] if isinstance(main, str) else list(main)
    if "input_ids" in names:  # a model of both text and images calls only the first its main input
        names += [name for name in ("attention_mask", "pixel_values") if name in accepted]
        names = [name for name in names if name != "pixel_values" or not module.can_generate()]
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        names.append("decoder_input_ids")
    if unknown := [name for name in names if name not in _INPUTS]:
        raise ValueError(
            f"{type(module).__name__} takes {unknown[0]}, whose shape ipujax does not know; "
            "give ipujax.from_torch an example of it"
        )
    return {name: _INPUTS[name](config, size) for name in names}


def _setting(config: Any, key: str, default: Any) -> Any:
    """Return a setting of the model or of one of its parts."""
    return next(filter(None, (getattr(part, key, None) for part in _with_parts(config))), default)


def _example(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(_ROWS, *shape, dtype=dtype, device="meta")


def _tokens(name: str, limit_key: str) -> Callable[[Any, Size], torch.Tensor]:
    def make(config: Any, size: Size) -> torch.Tensor:
        limit = _setting(config, limit_key, 0)
        return _example(
            size(name, min(limit, _USUAL_TOKENS) if limit > 0 else _USUAL_TOKENS), dtype=torch.int64
        )

    return make


def _pixels(config: Any, size: Size) -> torch.Tensor:
    usual = _setting(config, "image_size", _USUAL_IMAGE_SIZE)
    height, width = (usual, usual) if isinstance(usual, int) else usual
    frames = [size("frames", count)] if (count := _setting(config, "num_frames", 0)) else []
    return _example(
        *frames, _setting(config, "num_channels", 3), size("height", height), size("width", width)
    )


def _spectrogram(config: Any, size: Size) -> torch.Tensor:
    frames = size("frames", 2 * _setting(config, "max_source_positions", 1500))
    return _example(_setting(config, "num_mel_bins", 80), frames)


_INPUTS: dict[str, Callable[[Any, Size], torch.Tensor]] = {
    "input_ids": _tokens("sequence_length", "max_position_embeddings"),
    "attention_mask": _tokens("sequence_length", "max_position_embeddings"),
    "decoder_input_ids": _tokens("decoder_length", "max_target_positions"),
    "pixel_values": _pixels,
    "input_features": _spectrogram,
    "input_values": lambda _, size: _example(size("samples", _USUAL_SAMPLES)),
}
