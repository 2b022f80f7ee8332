"""Changes to files that a kill or a full disk leaves either done or not done."""

import json
import shutil
from pathlib import Path
from typing import Any

from ipujax.writing import write_text


def write_json(path: Path, value: Any) -> None:
    """Replace a file's contents by a value as JSON, in one step."""
    write_text(path, json.dumps(value) + "\n")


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
