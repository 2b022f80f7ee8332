"""From a user's file to text or to YAML values, with one error type. Every package may import this."""

import gzip
import math
import os
import re
import zlib
from pathlib import Path
from typing import Any

import charset_normalizer
from ruamel.yaml import YAML, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

PathLike = str | os.PathLike[str]

MAX_FILE_BYTES = 2**28
MAX_YAML_BYTES = 2**20

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_WIDE_ENCODINGS = ["utf_16_le", "utf_16_be", "utf_32"]  # these fit any bytes, so they need a zero to show
_BINARY_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file; save it as CSV or text",
    b"PAR1\x15": "a Parquet file; give it a name that ends in .parquet",
    b"%PDF-": "a PDF; save it as text",
    b"\x80\x04\x95": "a pickle, which could run code and is never read",
    b"\x80\x05\x95": "a pickle, which could run code and is never read",
}


class DataError(ValueError):
    """A file cannot be used. The message gives its `path`, the `line` if there is one, and the `cause`."""

    def __init__(self, path: PathLike, cause: str, line: int | None = None) -> None:
        super().__init__(path, cause, line)
        self.path, self.cause, self.line = path, cause, line

    def __str__(self) -> str:
        unit = "row" if str(self.path).lower().endswith(".parquet") else "line"
        return f"{self.path}{'' if self.line is None else f', {unit} {self.line}'}: {self.cause}"


def check_file(path: Path, limit_bytes: int = MAX_FILE_BYTES) -> None:
    """Refuse what is missing, is no regular file or is too large, without reading it."""
    if not path.is_file():
        raise DataError(path, "is not a regular file" if path.exists() else "no such file or folder")
    if (size := path.stat().st_size) > limit_bytes:
        raise DataError(path, f"is {size:,} bytes, and the limit is {limit_bytes:,}")


def read_text(path: Path, limit_bytes: int = MAX_FILE_BYTES) -> str:
    """A file's text with `\\n` line ends, from UTF-8, UTF-16, UTF-32 or Windows-1252, and from gzip."""
    raw = _read_bytes(path, limit_bytes)
    for magic, kind in _BINARY_FORMATS.items():
        if raw.startswith(magic):
            raise DataError(path, f"is {kind}")
    # Ctrl-Z ends files that DOS tools wrote; a mark after a line end comes from joining files.
    text = _decode(path, raw).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\n\ufeff", "\n").lstrip("\ufeff").removesuffix("\x1a")
    if (at := text.find("\0")) >= 0:
        raise DataError(path, "holds a NUL byte, so it is not text", text.count("\n", 0, at) + 1)
    return text


def _read_bytes(path: Path, limit_bytes: int) -> bytes:
    check_file(path, limit_bytes)
    try:
        raw = path.read_bytes()
        if raw.startswith(b"\x1f\x8b"):
            with gzip.open(path) as file:
                raw = file.read(limit_bytes + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(path, f"is not a whole gzip file ({error})") from None
    except OSError as error:
        raise DataError(path, f"cannot be read ({error.strerror})") from None
    if len(raw) > limit_bytes:
        raise DataError(path, f"unpacks to more than the limit of {limit_bytes:,} bytes")
    return raw


def _decode(path: Path, raw: bytes) -> str:
    # Text is never refused for looking odd. Valid UTF-8 wins: the library's own ranking takes English with
    # a few Cyrillic letters for Windows-1252.
    encodings = _WIDE_ENCODINGS if 0 in raw[:2] else _ENCODINGS
    matches = charset_normalizer.from_bytes(raw, cp_isolation=encodings, threshold=math.inf)
    best = min(matches, key=lambda match: (not match.bom, match.encoding != "utf_8"), default=None)
    if best is not None and (best.encoding != "cp1252" or _is_western(raw)):
        return str(best)
    try:
        return raw.decode("utf-8")
    except UnicodeDecodeError as error:
        cause = f"byte 0x{raw[error.start]:02x} is not valid UTF-8; save the whole file as UTF-8"
        raise DataError(path, cause, raw.count(b"\n", 0, error.start) + 1) from None


def _is_western(raw: bytes) -> bool:
    """Windows-1252 also fits damaged UTF-8, and other scripts' code pages, whose letters come in runs."""
    return raw.decode("utf-8", "ignore").isascii() and not re.search(rb"[\xc0-\xff]{4}", raw)


class _Constructor(SafeConstructor):
    """No setting is a date, so `2024-01-02` is the name of a file or of a system."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_yaml_str)


def parse_yaml(text: str, source: PathLike) -> Any:
    """YAML 1.2, in which 0100 is a hundred and no key appears twice. Errors name the `source`."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        return yaml.load(text)
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise DataError(source, f"not valid YAML: {error.problem}", line) from None
    except (YAMLError, ValueError, TypeError, AssertionError, RecursionError) as error:
        raise DataError(source, f"not valid YAML: {str(error).splitlines()[0]}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    """A file of settings."""
    values = parse_yaml(read_text(path, MAX_YAML_BYTES), path)
    if not isinstance(values, dict):
        raise DataError(path, "expected lines of `key: value`")
    return {str(key): value for key, value in values.items()}
