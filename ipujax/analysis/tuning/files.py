"""Options as plain data: for YAML, JSON and the command line."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ipujax.hardware import PRESETS, System, system
from ipujax.train.schema import read_mapping

VERSION = 1
CHOSEN = (
    "system",
    "replicas",
    "micro_batches",
    "stages",
    "schedule",
    "recompute",
    "memory_proportion",
    "offload",
    "shards",
)
_CODE = "weight", "mesh"  # options that only Python can give


def plain(options: Mapping[str, Any]) -> dict[str, Any]:
    def value(given: Any) -> Any:
        if isinstance(given, System):
            return plain_system(given)
        return list(given) if type(given) is tuple else given

    return {name: value(given) for name, given in options.items() if name not in _CODE}


def plain_system(given: System) -> str | dict[str, Any]:
    """A preset's name, or the chip that differs least from it with the fields that differ."""
    if PRESETS.get(given.name) == given:
        return given.name
    fields = dataclasses.asdict(given)
    changes = (
        {"base": name} | {key: value for key, value in fields.items() if getattr(chip, key) != value}
        for name, chip in PRESETS.items()
        if chip.ipus == 1
    )
    return min(changes, key=len)


def flag(name: str, value: Any) -> list[str]:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{'no-' * (not value)}{name}"]
    if isinstance(value, dict):
        return [
            f"--{name}",
            yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=2**16).strip(),
        ]
    text = ",".join(map(str, value)) if isinstance(value, list) else "null" if value is None else str(value)
    return [f"--{name}", text]


def options_yaml(options: Mapping[str, Any], transform: str = "train_step") -> str:
    values = {"version": VERSION, transform: plain(options)}
    header = f"# Options of ipujax.{transform}. ipujax.analysis.tuning.load_options reads them.\n"
    return header + yaml.safe_dump(values, sort_keys=False, default_flow_style=False)


def load_options(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The options of `train_step`, or of `pipeline`, that the tuner saved for a function of your own."""
    values = read_mapping(Path(path), ["version", "train_step", "pipeline"])
    if "train_step" in values and "pipeline" in values:
        raise ValueError(f"{path} has options under both `train_step:` and `pipeline:`; keep one")
    options = values.get("train_step", values.get("pipeline"))
    if values.get("version") != VERSION or not isinstance(options, dict):
        raise ValueError(f"{path}: expected `version: {VERSION}`, and the options under `train_step:`")
    if isinstance(fields := options.get("system"), dict):
        options["system"] = system(fields.pop("base", "bow"), **fields)
    return options
