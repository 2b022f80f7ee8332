"""The optional packages that some readers and importers need."""

from importlib.util import find_spec

_PACKAGES = {
    "ase": ("ase",),
    "onnx": ("onnx",),
    "rdkit": ("rdkit",),
    "torch": ("onnx", "onnxscript", "torch"),
    "transformers": ("onnx", "onnxscript", "torch", "transformers"),
}


class MissingExtra(ImportError, ValueError):
    """A package of one of ipujax's extras is not installed."""


def require_extra(extra: str, purpose: str) -> None:
    """Raise an error that says what to install, unless the extra's packages are all there."""
    if missing := [name for name in _PACKAGES[extra] if find_spec(name) is None]:
        raise MissingExtra(f"{purpose} needs {', '.join(missing)}: pip install 'ipujax[{extra}]'")
