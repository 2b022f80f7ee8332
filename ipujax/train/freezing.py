"""Which parameters a run leaves as they are: those that `freeze` names, and the base under adapters."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np
import optax
from flax import traverse_util

from ipujax.models import family_of
from ipujax.models.text.adapters import is_factor
from ipujax.models.weights import flattened
from ipujax.train.config import RunConfig
from ipujax.train.schema import suggest

_LISTED_MODULES = 8


class Freezing:
    """The frozen parameters of a configuration's model, whose parameters have these `shapes`."""

    def __init__(self, config: RunConfig, shapes: Any) -> None:
        paths, head = set(flattened(shapes)), family_of(config).head_modules(shapes)
        factors = set(filter(is_factor, paths))
        body = {path for path in paths - factors if path.partition("/")[0] not in head}
        self._loaded = body if config.pretrained else set()
        self._frozen = {path for name in config.freeze or () for path in _of_module(name, paths)}
        if factors:
            self._frozen |= body
        if self._frozen == paths:
            raise ValueError(f"freeze is {','.join(config.need('freeze'))}, which leaves nothing to train")
        # Random weights are always stored, since another host might round them otherwise.
        self._base = self._frozen & self._loaded

    def optimizer(self, inner: optax.GradientTransformation) -> optax.GradientTransformation:
        """Return an optimizer that has no state for frozen parameters, and never reads their gradients."""
        if not self._frozen:
            return inner

        def trained(tree: Any) -> Any:
            return _without(tree, self._frozen)

        def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
            steps, state = inner.update(trained(updates), state, trained(params))
            # A zero that is not traced tells `train_step` to leave the parameter out of its update.
            return overlaid(jax.tree.map(lambda _: np.float32(0), params), steps), state

        return optax.GradientTransformation(lambda params: inner.init(trained(params)), update)

    def drawn(self, params: Any) -> Any:
        """Return the parameters that may start at random: all, or what a pretrained model may lack."""
        return _without(params, self._loaded)

    def base(self, params: Any) -> dict[str, Any]:
        """Return, by path, the parameters that stay those of the pretrained model."""
        return {path: leaf for path, leaf in flattened(params).items() if path in self._base}

    def stored(self, params: Any) -> Any:
        """Return all the other parameters, which a checkpoint must hold."""
        return _without(params, self._base)

    @property
    def has_base(self) -> bool:
        """Whether a checkpoint is whole only together with the pretrained model."""
        return bool(self._base)


def overlaid(params: Any, some: Any) -> Any:
    """Return the parameters with some of them replaced."""
    return traverse_util.unflatten_dict(flattened(params) | flattened(some), sep="/")


def _without(params: Any, paths: Collection[str]) -> Any:
    if not paths:
        return params
    kept = {path: leaf for path, leaf in flattened(params).items() if path not in paths}
    return traverse_util.unflatten_dict(kept, sep="/")


def _of_module(name: str, paths: Collection[str]) -> list[str]:
    """Return the paths that hold a module's name as whole components, which dots or slashes separate."""
    wanted = f"/{name.replace('.', '/').strip('/')}/"
    if found := [path for path in paths if wanted in f"/{path}/"]:
        return found
    depth = wanted.count("/") - 1
    parts = sorted(path.split("/") for path in paths)
    known = {"/".join(each[i : i + depth]) for each in parts for i in range(len(each) - depth + 1)}
    outermost = dict.fromkeys(each[level] for level in (0, 1) for each in parts if level < len(each) - 1)
    raise ValueError(
        f"freeze names {name!r}, which is no module of this model.{suggest(name, sorted(known))} "
        f"Its modules include {', '.join(list(outermost)[:_LISTED_MODULES])}."
    )
