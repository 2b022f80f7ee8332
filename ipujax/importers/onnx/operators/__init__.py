"""ONNX's operators, as a table of small functions. Importing a family's module registers it."""

from ipujax.importers.onnx.operators import (  # noqa: F401
    attention,
    control,
    elementwise,
    indexing,
    norms,
    products,
    recurrent,
    reductions,
    resizing,
    shapes,
    windows,
)
from ipujax.importers.onnx.operators.registry import Operator, find_operator

__all__ = ["Operator", "find_operator"]
