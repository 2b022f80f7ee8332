"""Finding one file of a pretrained model, in a folder or on the Hugging Face Hub."""

import re
from pathlib import Path

from ipujax.data.files import DataError, PathLike


def model_file(name_or_path: PathLike, filename: str) -> Path:
    """The local path of the file, downloaded and cached if the model is given by name."""
    folder = Path(name_or_path).expanduser()
    if (folder / filename).is_file():
        return folder / filename
    pickles = "; only safetensors are read, since a pytorch_model.bin is a pickle and could run code"
    advice = pickles if filename.endswith(".safetensors") else ""
    if (folder / "export" / filename).is_file():
        raise DataError(folder, f"is a training run, and its model is in {folder / 'export'}")
    if folder.exists():
        cause = f"has no {filename}{advice}" if folder.is_dir() else "is a file; give the model's folder"
        raise DataError(folder, cause)
    if not isinstance(name_or_path, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name_or_path):
        raise DataError(name_or_path, "no such folder")

    from huggingface_hub import hf_hub_download  # Slow to import, and most runs never need it.

    try:
        return Path(hf_hub_download(name_or_path, filename))
    except Exception as error:  # The client raises its own, its HTTP library's and the system's errors.
        reason = str(error).strip().partition("\n")[0]
        cause = f"is no folder, and its {filename} could not be fetched from Hugging Face ({reason}){advice}"
        raise DataError(name_or_path, cause) from None
