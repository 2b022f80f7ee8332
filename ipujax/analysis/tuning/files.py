"""The file of options that the tuner saves for a function of the user's."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ipujax.hardware import system
from ipujax.reading import dump_yaml
from ipujax.report.settings import plain
from ipujax.train import RunConfig
from ipujax.train.schema import read_mapping

VERSION = 1
_TUNED_FOR = "batch_size", "precision"


class Saved(NamedTuple):
    options: dict[str, Any]
    tuned_for: dict[str, Any]  # the batch size and the precision, where the file has them
    is_for_serving: bool


def options_yaml(options: Mapping[str, Any], batch_size: int, precision: str, transform: str) -> str:
    narrow = {} if precision == "float32" else {"precision": precision}
    values = {"version": VERSION, "batch_size": batch_size, **narrow, transform: plain(options)}
    header = f"# Options of ipujax.{transform}. ipujax.analysis.tuning.load_options reads them.\n"
    return header + dump_yaml(values)


def load_options(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read the options of `train_step` or `pipeline` that the tuner saved for a function of your own."""
    return read_saved(path).options


def read_saved(path: str | os.PathLike[str]) -> Saved:
    values = read_mapping(Path(path), ["version", *_TUNED_FOR, "train_step", "pipeline"])
    if "train_step" in values and "pipeline" in values:
        raise ValueError(f"{path} has options under both `train_step:` and `pipeline:`; keep one")
    options = values.get("train_step", values.get("pipeline"))
    if values.get("version") != VERSION or not isinstance(options, dict):
        raise ValueError(f"{path}: expected `version: {VERSION}`, and the options under `train_step:`")
    if isinstance(fields := options.get("system"), dict):
        options["system"] = system(fields.pop("base", "bow"), **fields)
    given = {key: values[key] for key in _TUNED_FOR if values.get(key) is not None}
    try:
        return Saved(options, {key: getattr(RunConfig(**given), key) for key in given}, "pipeline" in values)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
