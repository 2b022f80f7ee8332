"""Turn options into plain data, for YAML, JSON and the command line."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ipujax.hardware import PRESETS, System
from ipujax.reading import dump_yaml

_CODE = "weight", "mesh", "like"  # options that only Python can give


def plain(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return options as JSON's types, without those that only Python can give."""

    def value(given: Any) -> Any:
        if isinstance(given, System):
            return plain_system(given)
        return list(given) if type(given) is tuple else given

    return {name: value(given) for name, given in options.items() if name not in _CODE}


def plain_system(given: System) -> str | dict[str, Any]:
    """Return a preset's name, or the chip that differs least from it with the fields that differ."""
    if PRESETS.get(given.name) == given:
        return given.name
    fields = dataclasses.asdict(given)
    changes = (
        {"base": name} | {key: value for key, value in fields.items() if getattr(chip, key) != value}
        for name, chip in PRESETS.items()
        if chip.ipus == 1
    )
    return min(changes, key=len)


def flags(options: Mapping[str, Any]) -> list[str]:
    """Return options as the words of a command line."""
    return [word for name, value in plain(options).items() for word in _flag(name, value)]


def _flag(name: str, value: Any) -> list[str]:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, dict):
        return [f"--{name}", dump_yaml(value, one_line=True)]
    if isinstance(value, list):
        return [f"--{name}", ",".join(map(str, value))]
    return [f"--{name}", "null" if value is None else str(value)]
