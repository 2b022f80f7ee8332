"""Writes a file whole or not at all, whatever a kill or a full disk does. Any package may use it."""

import os
import uuid
from pathlib import Path

from ipujax.reading import PathLike


def write_users_file(path: PathLike, text: str) -> None:
    """Write a file that the user named. A `~` is their home, and a link stays a link."""
    try:
        write_text(Path(os.path.realpath(os.path.expanduser(path))), text)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def write_text(path: Path, text: str) -> None:
    """Replace a file's contents in one step, by way of a draft beside it."""
    draft = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
        sync(draft)
        if path.is_file():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    except OSError as error:  # name the file, and not its draft
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if draft.exists():
            draft.unlink()


def sync(file: Path) -> None:
    """Wait for the disk, so that a power cut cannot leave the file's name without its contents."""
    with file.open("r+b") as opened:
        os.fsync(opened.fileno())
