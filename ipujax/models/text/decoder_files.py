"""What the training backend still asks of decoders outside the registry."""

from ipujax.models.registry import checkpoint_family
from ipujax.models.text.checkpoints import load_end_ids as load_end_ids
from ipujax.reading import PathLike


def is_decoder(name_or_path: PathLike) -> bool:
    """Return whether a Hugging Face model or folder is of a family of decoders."""
    return "clm" in checkpoint_family(name_or_path).tasks
