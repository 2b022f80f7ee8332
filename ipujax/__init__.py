"""A differentiable Graphcore IPU emulator and training backend in JAX.

Names load on first use, so that the command line can print its help without importing JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ipujax.analysis.roofline import seconds_on as seconds_on
    from ipujax.analysis.sweeps.entry import sweep as sweep
    from ipujax.analysis.tuning import tune as tune
    from ipujax.analysis.tuning import tune_inference as tune_inference
    from ipujax.graph.block_sparse import sparse_matmul as sparse_matmul
    from ipujax.graph.kernels import kernel as kernel
    from ipujax.graph.markers import expected_trips as expected_trips
    from ipujax.graph.markers import pipeline_stage as pipeline_stage
    from ipujax.graph.markers import skewed_indices as skewed_indices
    from ipujax.graph.markers import virtual_graph as virtual_graph
    from ipujax.hardware import System as System
    from ipujax.hardware import system as system
    from ipujax.importers.entry import from_onnx as from_onnx
    from ipujax.importers.entry import from_torch as from_torch
    from ipujax.numerics.autocast import autocast as autocast
    from ipujax.numerics.findings import Numerics as Numerics
    from ipujax.plan import Plan as Plan
    from ipujax.report import OutOfTileMemory as OutOfTileMemory
    from ipujax.report import Remedy as Remedy
    from ipujax.report import Report as Report
    from ipujax.transforms import jit as jit
    from ipujax.transforms import pipeline as pipeline
    from ipujax.transforms import tile_map as tile_map
    from ipujax.transforms import train_step as train_step
    from ipujax.transforms.float8 import quantize as quantize

__version__ = "0.3.0"

_HOMES = {
    "Numerics": "numerics.findings",
    "OutOfTileMemory": "report",
    "Remedy": "report",
    "Plan": "plan",
    "Report": "report",
    "System": "hardware",
    "autocast": "numerics.autocast",
    "expected_trips": "graph.markers",
    "from_onnx": "importers.entry",
    "from_torch": "importers.entry",
    "jit": "transforms",
    "kernel": "graph.kernels",
    "pipeline": "transforms",
    "pipeline_stage": "graph.markers",
    "quantize": "transforms.float8",
    "seconds_on": "analysis.roofline",
    "skewed_indices": "graph.markers",
    "sparse_matmul": "graph.block_sparse",
    "sweep": "analysis.sweeps.entry",
    "system": "hardware",
    "tile_map": "transforms",
    "train_step": "transforms",
    "tune": "analysis.tuning",
    "tune_inference": "analysis.tuning",
    "virtual_graph": "graph.markers",
}
__all__ = sorted(_HOMES)  # pyright: ignore[reportUnsupportedDunderAll]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ipujax' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"ipujax.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
