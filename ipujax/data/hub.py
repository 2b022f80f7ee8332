"""Finding one file of a pretrained model, in a folder or on the Hugging Face Hub.

All files of a model on the Hub come from one revision: the first that this process saw of it.
"""

import functools
import re
from difflib import get_close_matches
from http import HTTPStatus
from pathlib import Path
from typing import Any

from ipujax.data.tables.records import read_json_object
from ipujax.reading import DataError, PathLike

_OWNED_NAME = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)")
# The first models on the Hub have no owner. Any other single word is a folder.
_OLD_NAME = re.compile(r"(bert|distilbert|(xlm-|distil)?roberta)-(base|large)[a-z0-9-]*|distilgpt2")
_OLD_GPT2_NAME = re.compile(r"gpt2(-medium|-large|-xl)?")  # as a command's target, these are presets
_RUNS = "runs"  # where runs are written by default
_FILE_SUFFIXES = (".yaml", ".yml", ".json", ".safetensors", ".onnx", ".py")

_revisions: dict[str, str | None] = {}


class MissingFile(DataError):
    """The model is known to lack this file. A Hub that gives no answer raises a plain `DataError`."""


def is_hub_name(name: PathLike) -> bool:
    """Return whether this names a model on the Hub, and is neither a local path nor a slip in one."""
    if not isinstance(name, str) or Path(name).exists():
        return False
    if not (match := _OWNED_NAME.fullmatch(name)):
        return bool(_OLD_NAME.fullmatch(name))
    owner, model = match.groups()
    if owner == _RUNS or Path(owner).is_dir() or model.endswith(_FILE_SUFFIXES):
        return name in _revisions
    holders = [path.parent.name for path in Path().glob(f"*/{model}")]
    return not get_close_matches(owner, holders, cutoff=0.75)


def model_file(name_or_path: PathLike, filename: str) -> Path:
    """Return the local path of the file, which is downloaded and cached if the model is given by name."""
    folder = Path(name_or_path).expanduser()
    if (folder / filename).is_file():
        return folder / filename
    if (folder / "export" / "config.json").is_file():
        raise DataError(folder, f"is a training run, and its model is in {folder / 'export'}")
    if folder.is_dir():
        raise MissingFile(folder, f"has no {filename}")
    if folder.exists():
        raise DataError(folder, "is a file; give the model's folder")
    name = str(name_or_path)
    if not (is_hub_name(name_or_path) or _OLD_GPT2_NAME.fullmatch(name)):
        is_like_a_name = isinstance(name_or_path, str) and _OWNED_NAME.fullmatch(name)
        why = "; it looks like a path here, so Hugging Face was not asked" if is_like_a_name else ""
        raise DataError(name_or_path, f"no such folder{why}")
    if (file := _download(name, filename)) is None:
        raise MissingFile(name, f"is no folder, and has no {filename} on Hugging Face")
    return file


@functools.cache  # A run asks for its configuration many times, and each would be a request.
def _download(name: str, filename: str) -> Path | None:
    """Return the file, or None if the Hub says, or once said, that this revision lacks it."""
    # Slow to import, and most runs never need it.
    from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    revision = _revisions.get(name)

    def was_absent() -> bool:
        return try_to_load_from_cache(name, filename, revision=revision) is _CACHED_NO_EXIST

    if revision and was_absent():  # a revision never changes, but the client would ask again
        return None
    try:
        file = Path(hf_hub_download(name, filename, revision=revision))
    except EntryNotFoundError as error:
        # The client raises this for an outage too. Only a 404 says that the file is absent.
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
        response: Any = getattr(cause, "response", None)
        if response is not None and response.status_code == HTTPStatus.NOT_FOUND:
            _revisions[name] = revision or response.headers.get("X-Repo-Commit")
        elif not was_absent():
            raise _not_fetched(name, filename, cause or error) from None
        return None
    except Exception as error:  # The client raises its own, its HTTP library's and the system's errors.
        raise _not_fetched(name, filename, error) from None
    _revisions[name] = file.parents[filename.count("/")].name  # the cache has a folder for each revision
    return file


def _not_fetched(name: str, filename: str, error: BaseException) -> DataError:
    reason = getattr(error, "server_message", None) or str(error).strip().partition("\n")[0]
    return DataError(
        name, f"is no folder, and its {filename} could not be fetched from Hugging Face ({reason})"
    )


def optional_file(name_or_path: PathLike, filename: str) -> Path | None:
    """Return the local path of a file that many models lack, or None if this one does."""
    try:
        return model_file(name_or_path, filename)
    except MissingFile:
        return None


def optional_settings(name_or_path: PathLike, filename: str) -> dict[str, Any]:
    """Return the object in a JSON file that many models lack, or an empty one if this model does."""
    file = optional_file(name_or_path, filename)
    return read_json_object(file) if file else {}
