"""The files of a data set: their formats, the splits in a folder, and what is said of those left out."""

import re
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path

from ipujax.reading import DataError, PathLike

MAX_ARRAY_BYTES = 2**31

PLAIN_SUFFIXES = (".txt", ".text", ".md", ".rst")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
RECORD_SUFFIXES = (*JSON_SUFFIXES, ".parquet")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", *RECORD_SUFFIXES)
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "testa"), "val"),
    **dict.fromkeys(("test", "testing", "testb"), "test"),
}
NOT_DATA = re.compile(r"(?i)readme|licen[cs]e|notice")
_MOST_LISTED = 20


def note(path: PathLike, text: str) -> None:
    """Say what was left out of a file, or how a doubtful part was read."""
    warnings.warn(f"{path}: {text}", stacklevel=1)  # from one place, so that each is shown once


def listed(names: Sequence[str]) -> str:
    """Quote names from a user's file for a message, and shorten a long list."""
    shown = ", ".join(repr(name[:40]) for name in names[:_MOST_LISTED])
    return shown if len(names) <= _MOST_LISTED else f"{shown} and {len(names) - _MOST_LISTED:,} more"


def check_array(path: Path, what: str, size_bytes: int) -> None:
    """Refuse an array that is too large, before it is made."""
    if size_bytes > MAX_ARRAY_BYTES:
        raise DataError(path, f"{what} would take {size_bytes:,} bytes, and the limit is {MAX_ARRAY_BYTES:,}")


def suffix_of(path: Path) -> str:
    """Return the suffix that gives a file's format, such as `.csv` for `train.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def name_words(path: Path) -> list[str]:
    """Return the words of a file's name, in small letters."""
    return re.findall("[a-z]+", path.name.lower())


def list_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """List a folder's files that have those suffixes, without hidden files and Office's lock files."""
    try:
        paths = list(folder.iterdir())
    except OSError as error:
        raise DataError(folder, f"cannot be read ({error.strerror})") from None
    named = [path for path in paths if suffix_of(path) in suffixes and not path.name.startswith((".", "~$"))]
    files = {path for path in named if path.is_file()}
    # `gunzip -k` leaves both copies.
    return sorted(file for file in files if not (file.suffix == ".gz" and file.with_suffix("") in files))


def split_files(
    path: PathLike, suffixes: Collection[str], without: Collection[Path] = ()
) -> dict[str, list[Path]]:
    """Return the files of each split. A lone file is `"train"`, as is a folder that names no split."""
    path = Path(path).expanduser()
    if not path.is_dir():
        return {"train": [path]}
    files = [p for p in list_files(path, suffixes) if not (p in without or NOT_DATA.match(p.name))]
    splits: dict[str, list[Path]] = {}
    for file in files:
        named = {SPLIT_NAMES[word] for word in name_words(file) if word in SPLIT_NAMES}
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
        if len(set(map(suffix_of, members))) > 1:
            listed = ", ".join(file.name for file in members[:5])
            raise DataError(path, f"has {name} files of several formats ({listed}); keep one, or name a file")
    used = {file for members in splits.values() for file in members}
    alike = [file for file in files if suffix_of(file) == suffix_of(splits["train"][0])]
    if left := [file.name for file in alike if file not in used]:
        note(path, f"not read, since they name no split: {', '.join(left[:10])}")
    return splits
