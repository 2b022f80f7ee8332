"""Check a setting against its type annotation, and refuse an unknown key with a suggestion.

YAML, flags and Python all pass through `coerce`, so the three accept the same values and fail alike.
"""

import math
import os
import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

MAX_YAML_BYTES = 2**20

_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a mapping",
    NoneType: "null",
}


class _Loader(yaml.SafeLoader):
    """Safe YAML without its surprises: 0100 is 64 to it, 1:30 is 90, and of two equal keys the last wins."""

    def plain_or_text(self, node: yaml.ScalarNode) -> int | float | str:
        if re.fullmatch(r"-?(0|[1-9]\d*)", node.value):
            return int(node.value)
        return float(node.value) if re.fullmatch(r"-?\d*\.\d+([eE][-+]?\d+)?", node.value) else node.value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name!r} is given twice", problem_mark=key.start_mark)
            seen.add(name)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


for _kind in "int", "float", "timestamp":
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.plain_or_text)


def choices_of(kind: Any) -> tuple[Any, ...]:
    """The alternatives of a union, or the one type."""
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return ", ".join(get_args(kind))
    if get_origin(kind) is tuple:
        return f"a list, each {describe(get_args(kind)[0])}"
    return _WORDS.get(kind) or " or ".join(describe(k) for k in choices_of(kind) if k is not NoneType)


def coerce(name: str, value: Any, kind: Any) -> Any:
    """`value` as an instance of `kind`. Text is parsed: flags are text, and so is `1e-3` to YAML."""
    if value is None and NoneType in choices_of(kind):
        return None
    for choice in choices_of(kind):
        try:
            return _convert(value, choice)
        except (TypeError, ValueError, yaml.YAMLError):
            continue
    words = [word for k in choices_of(kind) if get_origin(k) is Literal for word in get_args(k)]
    raise ValueError(f"{name} must be {describe(kind)}, not {value!r}.{suggest(value, words)}")


def _convert(value: Any, kind: Any) -> Any:
    if get_origin(kind) is Literal and value in get_args(kind):
        return value
    if get_origin(kind) is tuple:
        items = (
            [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value
        )
        return tuple(_convert(item, get_args(kind)[0]) for item in items)
    if kind in (int, float) and not isinstance(value, bool) and math.isfinite(number := float(value)):
        if kind is float:
            return number
        if number.is_integer():
            return int(number)
    if kind is dict and isinstance(value, str) and value.startswith("{"):
        return _convert(yaml.load(value, _Loader), dict)
    if kind is str and type(value) is int:  # a column named 2024
        return str(value)
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if kind in (bool, str, dict) and isinstance(value, kind):
        return value
    raise TypeError


def suggest(word: Any, known: Iterable[str]) -> str:
    close = get_close_matches(str(word).lower().replace("-", "_"), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def refuse_unknown(keys: Iterable[Any], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            hint = suggest(key, known) or " `ipujax train --help` lists the keys."
            raise ValueError(f"unknown key {key!r}.{hint}")


def read_mapping(path: Path, known: Collection[str]) -> dict[str, Any]:
    """A YAML mapping whose keys are known and given once; errors carry the file and line."""
    from ipujax.data.files import read_text  # not at the top, where it would slow --help

    if path.stat().st_size > MAX_YAML_BYTES:
        raise ValueError(f"{path}: a configuration is at most {MAX_YAML_BYTES:,} bytes")
    text = read_text(path)
    try:
        root, values = yaml.compose(text, _Loader), yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"{path}:{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise ValueError(f"{path}: not valid YAML: it holds a control character") from None
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path}: expected lines of `key: value`, such as `model: bert-tiny`")
    for key, _ in root.value:
        try:
            refuse_unknown([key.value], known)
        except ValueError as error:
            raise ValueError(f"{path}:{key.start_mark.line + 1}: {error}") from None
    return values
