"""What `estimate` and `tune` are given: a configuration, a function, an ONNX file or a Hugging Face model."""

import os
from collections.abc import Mapping
from pathlib import Path

from ipujax.models.registry import UnknownFamily, checkpoint_family
from ipujax.train.config import RunConfig
from ipujax.train.targets.configured import Configured
from ipujax.train.targets.functions import UsersFunction, names_function
from ipujax.train.targets.imported import hub_target, onnx_target
from ipujax.train.targets.target import Target

__all__ = ["Target", "TargetLike", "open_target"]

TargetLike = Target | RunConfig | str | os.PathLike[str]


def open_target(given: TargetLike, sizes: Mapping[str, int] | None = None) -> Target:
    """Interpret a command's argument. `sizes` are those that an imported model's inputs leave open."""
    target = given if isinstance(given, Target) else _named(given)
    return target.with_sizes(sizes) if sizes else target


def _named(given: RunConfig | str | os.PathLike[str]) -> Target:
    if isinstance(given, RunConfig):
        return Configured(given.pretrained or given.model, given)
    name = os.fspath(given)
    if Path(name).suffix.lower() == ".onnx" and not Path(name).is_dir():
        return onnx_target(name)
    if names_function(name):
        return UsersFunction.named(name)
    config = RunConfig.named(name)
    if config.pretrained == name and not _has_family(name):
        return hub_target(name)
    return Configured(name, config)


def _has_family(name: str) -> bool:
    try:
        checkpoint_family(name)
    except UnknownFamily:
        return False
    return True
