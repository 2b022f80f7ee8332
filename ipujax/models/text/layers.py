"""Trace a transformer's layer once, however many times the model repeats it."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from jax.extend import source_info_util

from ipujax.models.text.transformer import Block


def repeated(call: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a layer's `__call__`, in place of `nn.compact`. It leaves naming the layer to `Layers`."""
    return nn.compact(source_info_util.reset_name_stack()(call))


class Layers:
    """This calls a module's layers in turn. Equal layers share one trace, and each has its own parameters.

    A layer is a module with `parent=None`, whose last argument is `train`. With `remat`, it is recomputed.
    """

    def __init__(self, owner: Block, train: bool) -> None:
        mutable = ["params"] if owner.is_mutable_collection("params") else []

        def apply(layer: Block, params: Any, keys: dict[str, jax.Array], *operands: Any) -> Any:
            return layer.apply({"params": params}, *operands, train, rngs=keys, mutable=mutable)

        traced_once = jax.checkpoint if owner.config.remat else jax.jit  # pyright: ignore[reportPrivateImportUsage]
        self._apply: Callable[..., Any] = traced_once(apply, static_argnums=0)
        self._owner = owner

    def __call__(self, name: str, layer: Block, *operands: Any) -> Any:
        owner = self._owner
        with jax.named_scope(name):
            keys = {use: owner.make_rng(use) for use in ("params", "dropout") if owner.has_rng(use)}
            result, made = self._apply(layer, owner.get_variable("params", name, {}), keys, *operands)
        if made:
            owner.put_variable("params", name, made["params"])
        return result
