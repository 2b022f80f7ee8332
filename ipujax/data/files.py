"""From a path to text: the one error type, the size limits, encodings, and the splits in a folder."""

import codecs
import collections
import json
import os
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]

MAX_FILE_BYTES = 2**28
MAX_ARRAY_BYTES = 2**31

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_BINARY_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file; save it as CSV or text",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"PAR1": "a Parquet file; save it as CSV or JSON Lines",
    b"%PDF-": "a PDF; save it as text",
    b"\x80\x04\x95": "a pickle, which could run code and is never read",
    b"\x80\x05\x95": "a pickle, which could run code and is never read",
}
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class DataError(ValueError):
    """A file cannot be used. The message gives its `path`, the `line` if there is one, and the `cause`."""

    def __init__(self, path: PathLike, cause: str, line: int | None = None) -> None:
        super().__init__(path, cause, line)
        self.path, self.cause, self.line = path, cause, line

    def __str__(self) -> str:
        return f"{self.path}{'' if self.line is None else f', line {self.line}'}: {self.cause}"


def check_file(path: Path, limit_bytes: int = MAX_FILE_BYTES) -> None:
    """Refuse what is missing, is no regular file or is too large, without reading it."""
    if not path.is_file():
        raise DataError(path, "is not a regular file" if path.exists() else "no such file or folder")
    if (size := path.stat().st_size) > limit_bytes:
        raise DataError(path, f"is {size:,} bytes, and the limit is {limit_bytes:,}")


def check_array(path: Path, what: str, size_bytes: int) -> None:
    """Refuse an array that is too large, before it is made."""
    if size_bytes > MAX_ARRAY_BYTES:
        raise DataError(path, f"{what} would take {size_bytes:,} bytes, and the limit is {MAX_ARRAY_BYTES:,}")


def read_text(path: Path) -> str:
    """A file's text with `\\n` line ends, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    check_file(path)
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise DataError(path, f"cannot be read ({error.strerror})") from None
    for magic, kind in _BINARY_FORMATS.items():
        if raw.startswith(magic):
            raise DataError(path, f"is {kind}")
    # Ctrl-Z ends files that DOS tools wrote; a mark after a line end comes from joining files.
    text = _decode(path, raw).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\n\ufeff", "\n").lstrip("\ufeff").removesuffix("\x1a")
    if (at := text.find("\0")) >= 0:
        raise DataError(path, "holds a NUL byte, so it is not text", text.count("\n", 0, at) + 1)
    return text


def _decode(path: Path, raw: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), None) or _unmarked_encoding(raw)
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        cause = f"byte 0x{error.object[error.start]:02x} is not valid {error.encoding.upper()}"
    # Windows-1252 reads almost any bytes, so it is believed only if nothing in the file is UTF-8, and its
    # accents stand among ASCII letters. Long runs of them are another script's code page.
    if (
        encoding == "utf-8"
        and raw.decode("utf-8", "ignore").isascii()
        and not re.search(rb"[\xc0-\xff]{4}", raw)
    ):
        try:
            return raw.decode("cp1252")
        except UnicodeDecodeError:
            pass
    raise DataError(path, f"{cause}; save the whole file as UTF-8", line)


def _unmarked_encoding(raw: bytes) -> str:
    """UTF-16 without a mark shows as a zero in every other byte."""
    even, odd = raw[0:4096:2], raw[1:4096:2]
    if odd.count(0) > len(odd) / 2 > 4 * even.count(0):
        return "utf-16-le"
    return "utf-16-be" if even.count(0) > len(even) / 2 > 4 * odd.count(0) else "utf-8"


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, strict=False)
_JSON_GAP = re.compile(r"[\s,]*")


def json_values(path: Path, text: str) -> list[tuple[int, Any]]:
    """Each JSON value in `text` with the line it starts on: one for a JSON file, many for JSON Lines."""
    values, line, counted, end = [], 1, 0, 0
    while (gap := _JSON_GAP.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            begun = f", in the value that starts on line {line}" if error.lineno != line else ""
            raise DataError(
                path, f"invalid JSON at column {error.colno}{begun}: {error.msg}", error.lineno
            ) from None
        except (ValueError, RecursionError) as error:
            raise DataError(path, f"invalid JSON: {error}", line) from None
        values.append((line, value))
    return values


def read_json_object(path: Path) -> dict[str, Any]:
    """A file that holds one JSON object."""
    values = json_values(path, read_text(path))
    if len(values) != 1 or not isinstance(values[0][1], dict):
        raise DataError(path, "must hold one JSON object, {...}")
    return values[0][1]


def list_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """A folder's files with those suffixes, in order, less hidden files and Office's lock files."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise DataError(folder, f"cannot be read ({error.strerror})") from None
    return [
        p
        for p in paths
        if p.suffix.lower() in suffixes and not p.name.startswith((".", "~$")) and p.is_file()
    ]


def split_files(path: PathLike, suffixes: Collection[str]) -> dict[str, list[Path]]:
    """The files of each split. A lone file is `"train"`, as is a folder whose files name no split."""
    path = Path(path).expanduser()
    if not path.is_dir():
        return {"train": [path]}
    files = [p for p in list_files(path, suffixes) if not re.match(r"(?i)readme|licen[cs]e|notice", p.name)]
    splits: dict[str, list[Path]] = {}
    for file in files:
        named = {SPLIT_NAMES[word] for word in re.findall("[a-z]+", file.stem.lower()) if word in SPLIT_NAMES}
        if len(named) > 1:
            raise DataError(file, f"its name says both {' and '.join(sorted(named))}; rename it")
        if named:
            splits.setdefault(named.pop(), []).append(file)
    if not files:
        raise DataError(path, f"holds no {', '.join(sorted(suffixes))} file")
    if splits and "train" not in splits:
        raise DataError(
            path, f"holds {next(iter(splits.values()))[0].name} but no file with 'train' in its name"
        )
    splits = {name: splits[name] for name in ("train", "val", "test") if name in splits} or {"train": files}
    for name, members in splits.items():
        if len({file.suffix.lower() for file in members}) > 1:
            listed = ", ".join(file.name for file in members[:5])
            raise DataError(path, f"has {name} files of several formats ({listed}); keep one, or name a file")
    used = {file for members in splits.values() for file in members}
    if left := [file.name for file in files if file not in used and file.suffix == splits["train"][0].suffix]:
        warnings.warn(f"{path}: not read, since they name no split: {', '.join(left[:10])}", stacklevel=3)
    return splits
