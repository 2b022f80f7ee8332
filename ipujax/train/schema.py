"""Check a setting against its type annotation, and refuse an unknown key with a suggestion.

YAML, flags and Python all pass through `coerce`, so the three accept the same values and fail alike.
"""

import math
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import msgspec

from ipujax.reading import DataError, parse_yaml, read_text, read_yaml

_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a mapping",
    NoneType: "null",
}
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}  # as YAML 1.1 had them


def choices_of(kind: Any) -> tuple[Any, ...]:
    """Return the alternatives of a union, or else the one type."""
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def describe(kind: Any) -> str:
    """Put a type into the words of an error message."""
    if get_origin(kind) is Literal:
        return ", ".join(get_args(kind))
    if get_origin(kind) is tuple:
        return f"a list, each {describe(get_args(kind)[0])}"
    return _WORDS.get(kind) or " or ".join(describe(k) for k in choices_of(kind) if k is not NoneType)


def coerce(name: str, value: Any, kind: Any) -> Any:
    """Convert `value` to an instance of `kind`. Text, as from a flag, means what it would in a file."""
    if value is None and NoneType in choices_of(kind):
        return None
    for choice in choices_of(kind):
        with suppress(TypeError, ValueError, msgspec.ValidationError):
            if choice is not NoneType:
                return _convert(value, choice)
    words = [word for k in choices_of(kind) if get_origin(k) is Literal for word in get_args(k)]
    raise ValueError(f"{name} must be {describe(kind)}, not {value!r}.{suggest(value, words)}")


def require_choice(name: str, value: str, choices: Collection[str]) -> None:
    """Refuse a value that is not among the names in a registry."""
    if value not in choices:
        raise ValueError(f"{name} must be {', '.join(choices)}, not {value!r}.{suggest(value, choices)}")


def _convert(value: Any, kind: Any) -> Any:
    if hasattr(value, "tolist"):  # a number or an array of NumPy's or JAX's
        value = value.tolist()
    if get_origin(kind) is tuple:
        value = [value] if type(value) is get_args(kind)[0] is int else value
        items = filter(None, map(str.strip, value.split(","))) if isinstance(value, str) else value
        return tuple(_convert(item, get_args(kind)[0]) for item in items)
    if kind is str and (isinstance(value, os.PathLike) or type(value) is int):  # or a column named 2024
        return str(value)
    if isinstance(value, str) and kind in (bool, int, float, dict):
        value = _SWITCHES[value.lower()] if value.lower() in _SWITCHES else parse_yaml(value, "a flag")
    result = msgspec.convert(value, kind, strict=False)
    if isinstance(result, float) and not math.isfinite(result):
        raise ValueError
    return result


def suggest(word: Any, known: Iterable[str]) -> str:
    """Return a sentence that names the closest known word, or nothing if none is close."""
    close = get_close_matches(str(word).lower().replace("-", "_"), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def refuse_unknown(keys: Iterable[Any], known: Collection[str]) -> None:
    """Raise an error, with a suggestion, for the first key that is not known."""
    for key in keys:
        if key not in known:
            hint = suggest(key, known) or " `ipujax train --help` lists the keys."
            raise ValueError(f"unknown key {key!r}.{hint}")


def read_mapping(path: Path, known: Collection[str]) -> dict[str, Any]:
    """Read a YAML mapping whose keys must be known. Errors carry the file and the line."""
    values = read_yaml(path)
    for key in values:
        try:
            refuse_unknown([key], known)
        except ValueError as error:
            lines = enumerate(read_text(path, errors="replace").split("\n"), 1)
            line = next((n for n, text in lines if re.match(rf"""["']?{re.escape(key)}\W""", text)), None)
            raise DataError(path, str(error), line) from None
    return values
