"""Finding one file of a pretrained model, in a folder or on the Hugging Face Hub."""

import functools
import re
from pathlib import Path
from typing import Any

from ipujax.data.tables.records import read_json_object
from ipujax.reading import DataError, PathLike


class MissingFile(DataError):
    """The model may well exist, but this file of it is not to be had."""


def model_file(name_or_path: PathLike, filename: str) -> Path:
    """The local path of the file, downloaded and cached if the model is given by name."""
    folder = Path(name_or_path).expanduser()
    if (folder / filename).is_file():
        return folder / filename
    if (folder / "export" / "config.json").is_file():
        raise DataError(folder, f"is a training run, and its model is in {folder / 'export'}")
    if folder.is_dir():
        raise MissingFile(folder, f"has no {filename}")
    if folder.exists():
        raise DataError(folder, "is a file; give the model's folder")
    if not isinstance(name_or_path, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name_or_path):
        raise DataError(name_or_path, "no such folder")
    return _download(name_or_path, filename)


@functools.cache  # A run asks for its configuration many times, and each would be a request.
def _download(name: str, filename: str) -> Path:
    # Slow to import, and most runs never need it.
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(name, filename))
    except Exception as error:  # The client raises its own, its HTTP library's and the system's errors.
        reason = str(error).strip().partition("\n")[0]
        cause = f"is no folder, and its {filename} could not be fetched from Hugging Face ({reason})"
        kind = MissingFile if isinstance(error, EntryNotFoundError) else DataError
        raise kind(name, cause) from None


def optional_file(name_or_path: PathLike, filename: str) -> Path | None:
    """The same, for a file that many models lack."""
    try:
        return model_file(name_or_path, filename)
    except MissingFile:
        return None


def optional_settings(name_or_path: PathLike, filename: str) -> dict[str, Any]:
    """The object in a JSON file that many models lack."""
    file = optional_file(name_or_path, filename)
    return read_json_object(file) if file else {}
