"""Labels in a file of their own, a line for each line of text: `train_labels.txt` and `train_text.txt`."""

import re
from pathlib import Path

from ipujax.data.files import PLAIN_SUFFIXES, list_files, name_words
from ipujax.data.tables.table import Table
from ipujax.data.text.conll import looks_like_columns
from ipujax.reading import DataError, PathLike, read_text

_SUFFIXES = (*PLAIN_SUFFIXES, ".label", ".labels")
_LABEL_WORDS = {"label", "labels"}
_OTHER_WORDS = {"text", "texts", "sentences", "txt", "gz"}
_MOST_MEAN_CHARS = 40  # a file about record labels has longer lines


def label_files(path: PathLike) -> list[Path]:
    """Return the files of labels in a folder, or the one that lies beside a file of texts."""
    path = Path(path).expanduser()
    if not path.is_dir():
        beside = list_files(path.parent, (path.suffix.lower(), ".label", ".labels")) if path.is_file() else []
        found = labels_of(path, [other for other in beside if "label" in other.name.lower()])
        return [found] if found else []
    named = [file for file in list_files(path, _SUFFIXES) if _LABEL_WORDS & {*name_words(file)}]
    return [file for file in named if _has_short_lines(read_text(file)) and not looks_like_columns(file)]


def _has_short_lines(text: str) -> bool:
    return len(text) <= _MOST_MEAN_CHARS * (text.strip().count("\n") + 1)


def labels_of(file: Path, candidates: list[Path]) -> Path | None:
    """Return the one of `candidates` whose name differs only by a word such as "labels"."""

    def subject(path: Path) -> list[str]:
        return [w for w in re.findall(r"[^\W_]+", path.name.lower()) if w not in _LABEL_WORDS | _OTHER_WORDS]

    return next((other for other in candidates if other != file and subject(other) == subject(file)), None)


def line_table(file: Path, labels_file: Path | None) -> Table:
    """Return the lines of a file as the column `text`, and those of its labels as `label`."""
    texts = _lines(file)
    lines = list(range(1, len(texts) + 1))
    table = Table(file, {"text": texts}, lines, 1)
    if labels_file is None:
        return table
    table.filled("text")
    labels = _lines(labels_file)
    if len(labels) != len(texts):
        raise DataError(
            labels_file, f"has {len(labels):,} labels for the {len(texts):,} lines of {file.name}"
        )
    return Table(labels_file, {"text": texts, "label": labels}, lines, 1)


def _lines(file: Path) -> list[str]:
    return [line.strip() for line in read_text(file).rstrip().split("\n")]
