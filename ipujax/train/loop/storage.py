"""Changes to files that a kill or a full disk leaves either done or not done."""

import json
import os
import shutil
from pathlib import Path
from typing import Any


def write_text(path: Path, text: str) -> None:
    """Replace a file's contents in one step, by way of a draft beside it."""
    draft = _draft_of(path)
    try:
        draft.write_text(text, encoding="utf-8")
        sync(draft)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None  # a failed write names no file
    draft.replace(path)


def write_json(path: Path, value: Any) -> None:
    """Replace a file's contents by a value as JSON, in one step."""
    write_text(path, json.dumps(value) + "\n")


def sync(file: Path) -> None:
    """Wait for the disk, so that a power cut cannot leave the file's name without its contents."""
    with file.open("r+b") as opened:
        os.fsync(opened.fileno())


def remove(path: Path) -> None:
    """Remove a file or folder if it exists. A folder is renamed first, so half is never taken for all."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
    elif path.suffix == ".tmp":
        shutil.rmtree(path)
    else:
        remove(_draft_of(path))
        shutil.rmtree(path.rename(_draft_of(path)))


def _draft_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.tmp")
