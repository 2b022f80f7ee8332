"""Load and export the Hugging Face checkpoints of any family of encoders or decoders."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ipujax.models.registry import checkpoint_family
from ipujax.models.text.decoder import DecoderConfig
from ipujax.models.text.decoder_family import DecoderFamily
from ipujax.models.text.encoder import BertConfig, EncoderFamily
from ipujax.models.weights import flattened
from ipujax.reading import PathLike


def load_bert_config(name_or_path: PathLike, **fields: Any) -> BertConfig:
    """Return a published encoder's configuration, with any `fields` replaced. No weights are fetched."""
    return checkpoint_family(name_or_path, EncoderFamily).load_config(name_or_path).replace(**fields)


def load_bert_params(
    name_or_path: PathLike, params: Mapping[str, Any], classes: Sequence[str] = ()
) -> dict[str, Any]:
    """Return `params` with the values of a Hugging Face model or folder put in. Each leaf keeps its dtype.

    Args:
        params: `model.init(...)["params"]`, or their shapes. The checkpoint must hold the whole encoder. A
            head that it lacks keeps the values given, with a warning; given only shapes, that is an error.
        classes: the names of a classifier's or a tagger's outputs. Each takes the checkpoint's output of
            the same name, or keeps the values given. Without them, a head of the same size is taken whole.
    """
    loaded = checkpoint_family(name_or_path, EncoderFamily).load_params(name_or_path, params, classes)
    given = flattened(params)
    fresh = {path.partition("/")[0] for path, leaf in flattened(loaded).items() if leaf is given[path]}
    if fresh:
        warnings.warn(
            f"{name_or_path} has no values for the head's {', '.join(sorted(fresh))}. Train it before use.",
            stacklevel=2,
        )
    return loaded


def export_bert(
    folder: PathLike, config: BertConfig, params: Mapping[str, Any], classes: Sequence[str] = ()
) -> None:
    """Write a folder that `transformers` and `load_bert_params` read. `classes` names a head's outputs.

    `Tokenizer.save(folder)` adds the tokenizer.
    """
    config.traits.save(folder, config, params, classes)


def load_decoder_config(name_or_path: PathLike, **fields: Any) -> DecoderConfig:
    """Return a published decoder's configuration, with any `fields` replaced. No weights are fetched."""
    return checkpoint_family(name_or_path, DecoderFamily).load_config(name_or_path).replace(**fields)


def load_end_ids(name_or_path: PathLike) -> tuple[int, ...]:
    """Return the tokens at which a decoder's generation stops."""
    return load_decoder_config(name_or_path).end_ids


def load_decoder_params(name_or_path: PathLike, params: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's values, with the shapes and dtypes of `params`, which may be shapes alone."""
    return load_decoder_config(name_or_path).traits.load_params(name_or_path, params)


def export_decoder(folder: PathLike, config: DecoderConfig, params: Mapping[str, Any]) -> None:
    """Write a folder that `transformers` and `load_decoder_params` read. `Tokenizer.save` adds the rest."""
    config.traits.save(folder, config, params)
