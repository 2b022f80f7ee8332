"""The training backend: a `RunConfig` in, a run directory out.

    result = train(RunConfig(model="gcn", data="cora.npz"), "runs/cora")
    predict("runs/cora", "new.npz")

Only `RunConfig` loads at once, since the command line builds its flags from it without importing JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ipujax.train.config import RunConfig

if TYPE_CHECKING:
    from ipujax.train.estimates import estimate
    from ipujax.train.inference.decoders import Decoding, decoding
    from ipujax.train.inference.generation import Generation, generate
    from ipujax.train.inference.prediction import predict
    from ipujax.train.loop.devices import join_processes
    from ipujax.train.loop.runs import Result, check_numerics, train
    from ipujax.train.workloads import Workload, workload

__all__ = [
    "Decoding",
    "Generation",
    "Result",
    "RunConfig",
    "Workload",
    "check_numerics",
    "decoding",
    "estimate",
    "generate",
    "join_processes",
    "predict",
    "train",
    "workload",
]
_HOMES = {
    "inference.decoders": ("Decoding", "decoding"),
    "loop.devices": ("join_processes",),
    "estimates": ("estimate",),
    "inference.generation": ("Generation", "generate"),
    "inference.prediction": ("predict",),
    "loop.runs": ("Result", "check_numerics", "train"),
    "workloads": ("Workload", "workload"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
