"""Reads users' files as text or as YAML, within limits and with one error type. Any package may use it."""

import codecs
import contextlib
import contextvars
import functools
import gzip
import io
import itertools
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, SafeConstructor, SafeRepresenter, ScalarNode
from ruamel.yaml.error import MarkedYAMLError, YAMLError

PathLike = str | os.PathLike[str]

MAX_FILE_BYTES = 2**28
MAX_ROWS = 20_000_000  # A short row takes far more memory and time than its bytes suggest.
MAX_YAML_BYTES = 2**20
_MAX_ALIASED_CHARS = 2**16
_SAMPLE_CHARS = 2**16

_ENCODING = contextvars.ContextVar[str | None]("encoding", default=None)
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
        return f"{place(self.path, self.line)}: {self.cause}"


def place(path: PathLike, line: int | None) -> str:
    """Return a file and a line in it, for a message."""
    unit = "row" if str(path).lower().endswith(".parquet") else "line"
    return str(path) if line is None else f"{path}, {unit} {line}"


def check_file(path: Path, limit_bytes: int = MAX_FILE_BYTES) -> None:
    """Refuse a path that is missing, is no regular file or is too large, without reading it."""
    if not path.is_file():
        raise DataError(path, "is not a regular file" if path.exists() else "no such file or folder")
    if (size := path.stat().st_size) > limit_bytes:
        raise DataError(path, f"is {size:,} bytes, and the limit is {limit_bytes:,}")


def check_rows(path: Path, count: int, unit: str) -> None:
    """Refuse a file that has too many rows, lines or records, before any of them is parsed."""
    if count > MAX_ROWS:
        raise DataError(path, f"has {count:,} {unit}, and the limit is {MAX_ROWS:,}")


@contextlib.contextmanager
def decoding(encoding: str | None) -> Iterator[None]:
    """Read files in this encoding inside the block, unless they start as UTF-16, UTF-32 or with a BOM."""
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise ValueError(f"encoding must name a text encoding, such as cp1252, not {encoding!r}") from None
    token = _ENCODING.set(encoding)
    try:
        yield
    finally:
        _ENCODING.reset(token)


def read_text(path: Path, limit_bytes: int = MAX_FILE_BYTES, *, errors: str = "strict") -> str:
    """Return the text of a file, which may be gzipped, with `\\n` line ends. See also `decoding`."""
    return "".join(read_blocks(path, limit_bytes, limit_bytes, errors=errors))


def read_sample(path: Path) -> str:
    """Return enough of the beginning of a file's text to tell its format by."""
    return next(read_blocks(path, 4 * _SAMPLE_CHARS))[:_SAMPLE_CHARS]


def read_blocks(
    path: Path, block_bytes: int, limit_bytes: int = MAX_FILE_BYTES, *, errors: str = "strict"
) -> Iterator[str]:
    """Yield a file's text in parts, which may end anywhere. One emoji makes a string four times as large."""
    raw = _read_bytes(path, limit_bytes)
    check_rows(path, max(raw.count(b"\n"), raw.count(b"\r")), "lines")
    for magic, kind in _BINARY_FORMATS.items():
        if raw.startswith(magic):
            raise DataError(path, f"is {kind}")
    # Only the forms of Unicode show in the first bytes. A code page never does, so none is guessed.
    shown = json.detect_encoding(raw)
    encoding = (_ENCODING.get() or shown) if shown == "utf-8" else shown
    decoder, line, waiting = codecs.getincrementaldecoder(encoding)(errors), 1, ""
    for start in range(0, len(raw) or 1, block_bytes):
        is_last = start + block_bytes >= len(raw)
        try:
            text = waiting + decoder.decode(raw[start : start + block_bytes], is_last)
        except UnicodeDecodeError as error:
            raise _undecodable(path, encoding, error, line + waiting.count("\n")) from None
        if not is_last:  # The next block may go on with this line end.
            end = len(text.rstrip("\r\n"))
            text, waiting = text[:end], text[end:]
        # Ctrl-Z ends files that DOS tools wrote; a mark after a line end comes from joining files.
        text = (
            text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")
        )
        if (at := text.find("\0")) >= 0:
            raise DataError(path, "holds a NUL byte, so it is not text", line + text.count("\n", 0, at))
        line += text.count("\n")
        text = text if start else text.lstrip("\ufeff")
        yield text.removesuffix("\x1a") if is_last else text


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


def _undecodable(path: Path, encoding: str, error: UnicodeDecodeError, first_line: int) -> DataError:
    cause = (
        f"byte 0x{error.object[error.start]:02x} is not valid {encoding.upper()}, and a file does not "
        "say which code page it is in. Save the whole file as UTF-8, or set encoding: cp1252 for "
        "Western Europe, cp1250 for Central Europe, cp1251 for Cyrillic, and so on"
    )
    return DataError(path, cause, first_line + error.object.count(b"\n", 0, error.start))


class _Constructor(SafeConstructor):
    """Reads `2024-01-02` as text. No setting is a date, so it is the name of a file or of a system."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_yaml_str)


class _Representer(SafeRepresenter):
    """Writes each value out in full, where YAML's default is an alias for a repeated one."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def parse_yaml(text: str, source: PathLike) -> Any:
    """Parse YAML 1.2, in which 0100 is a hundred and no key appears twice. Errors name the `source`."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        if (root := yaml.compose(text)) is None:
            return None
        _check_nodes(root, len(text) + _MAX_ALIASED_CHARS, source)
        return yaml.constructor.construct_document(root)
    except DataError:
        raise
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise DataError(source, f"not valid YAML: {error.problem}", line) from None
    except (YAMLError, ValueError, TypeError, AssertionError, RecursionError) as error:
        raise DataError(source, f"not valid YAML: {str(error).splitlines()[0]}") from None


def _check_nodes(root: Node, limit_chars: int, source: PathLike) -> None:
    """Refuse undecodable values, and aliases that multiply, which would take for ever to check or print."""

    @functools.cache
    def expanded_chars(node: Node) -> int:
        line = node.start_mark.line + 1
        if isinstance(node, ScalarNode):
            if "\N{REPLACEMENT CHARACTER}" in node.value:
                raise DataError(source, f"{node.value[:40]!r} is not UTF-8; save the file as UTF-8", line)
            return len(node.value)
        children = itertools.chain(*node.value) if isinstance(node, MappingNode) else node.value
        if (chars := 1 + sum(max(expanded_chars(child), 1) for child in children)) > limit_chars:
            raise DataError(source, f"its aliases expand to over {limit_chars:,} characters", line)
        return chars

    expanded_chars(root)


def dump_yaml(value: Any, *, one_line: bool = False) -> str:
    """Return plain values as YAML that `parse_yaml` reads back, with the keys in their own order."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = one_line
    yaml.sort_base_mapping_type_on_output = False  # pyright: ignore[reportAttributeAccessIssue]
    yaml.width = MAX_YAML_BYTES
    text = io.StringIO()
    yaml.dump(value, text)
    return text.getvalue().strip() if one_line else text.getvalue()


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a file of settings. Its comments may be in any code page, since they mean nothing."""
    values = parse_yaml(read_text(path, MAX_YAML_BYTES, errors="replace"), path)
    if not isinstance(values, dict):
        raise DataError(path, "expected lines of `key: value`")
    return {str(key): value for key, value in values.items()}
