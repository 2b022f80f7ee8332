"""A report from shapes alone, for any target."""

from collections.abc import Mapping
from typing import Any

import ipujax
from ipujax.train.targets import TargetLike, open_target


def estimate(
    target: TargetLike,
    *,
    inference: bool = False,
    sizes: Mapping[str, int] | None = None,
    options: Mapping[str, Any] | None = None,
    **changes: Any,
) -> "ipujax.Report":
    """Return the report for a training step of `target`, with `changes` to its configuration.

    A string is a YAML file, a run directory, a model such as `bert-large`, a Hugging Face model, an ONNX
    file, or `module:function`. That function takes no arguments, and returns `(fn, args)` for one call of
    `fn`, or `(loss_fn, optimizer, params, batch)` for a training step, and then a key if the loss takes one.
    Arrays may be `jax.ShapeDtypeStruct`s. A `precision` puts the function under `ipujax.autocast`, with
    float16 parameters unless that is `mixed`.

    Args:
        inference: estimate the forward pass alone. For a decoder that is one token, as with a `cache_length`.
        sizes: the sizes that an imported model's inputs leave open.
        options: those that the tuner saved for a function or an imported model.
    """
    return open_target(target, sizes).replace(**changes).report(inference, options)
