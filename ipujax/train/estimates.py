"""A report from shapes alone, for a configuration, a Hugging Face model or a function of the user's."""

import importlib
import os
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import ipujax
from ipujax.advice_style import ADVICE_STYLE, AdviceStyle, rule_out
from ipujax.options import Transform
from ipujax.train.config import RunConfig
from ipujax.train.inference.decoders import decoding
from ipujax.train.resizing import resized
from ipujax.train.tasks.registry import resolve, task_of
from ipujax.train.workloads import option_keys, step_options, with_config, workload


def estimate(
    target: RunConfig | str, *, options: Mapping[str, Any] | None = None, **changes: Any
) -> "ipujax.Report":
    """Return the report for `target`, with `changes` to its configuration.

    A string is a YAML file, a run directory, a model such as `bert-large`, a Hugging Face model, or
    `module:function`. That function takes no arguments, and returns `(fn, args)` for one call of `fn`, or
    `(loss_fn, optimizer, params, batch)` for a training step, and then a key if the loss takes one.
    Arrays may be `jax.ShapeDtypeStruct`s. `options` are those that the tuner saved for such a function.
    A `precision` puts it under `ipujax.autocast`, with float16 parameters unless that is `mixed`.

    A decoder with a `cache_length` is estimated as it generates one token, and without as it trains.
    """
    if options is not None and not (isinstance(target, str) and names_function(target)):
        raise ValueError(
            "saved options go with MODULE:FUNCTION; for a configuration, estimate the saved file"
        )
    if isinstance(target, RunConfig):
        config = target.replace(**changes)
        is_generating = config.cache_length and task_of(config).generates
        work = decoding(config) if is_generating else workload(config)
        return with_config(work.report(), resolve(config.with_defaults(batch_size=work.batch_size)))
    if names_function(target):
        return _estimate_function(target, options or {}, changes)
    return estimate(RunConfig.named(target), **changes)


def _estimate_function(target: str, saved: Mapping[str, Any], changes: dict[str, Any]) -> "ipujax.Report":
    config = RunConfig().replace(**changes)
    options = step_options(config)

    def refuse_all_but(*keys: str) -> None:
        if unused := [key for key in changes if key not in keys]:
            raise ValueError(
                f"{', '.join(unused)} cannot apply to what {target} returns; set it in that code"
            )

    def only(*keys: str) -> dict[str, Any]:
        refuse_all_but(*keys, "precision")
        rule_out(options.keys() - keys)
        given = {key: value for key, value in options.items() if key in keys}
        return given | {key: value for key, value in saved.items() if key not in changes}

    match in_precision(call_function(target), config.precision):
        case (fn, (*args,)) if callable(getattr(fn, "report", None)):
            if saved:
                raise ValueError(f"{target} returns a transformed function, which has its own options")
            refuse_all_but()
            ADVICE_STYLE.set(AdviceStyle())  # so advice gives them as arguments
            return fn.report(*args)
        case (fn, (params, *rows)) if callable(fn) and saved:
            step = ipujax.pipeline(fn, **only(*option_keys(Transform.PIPELINE), "batch_size"))
            return step.report(params, *(resized(each, config.batch_size) for each in rows))
        case (fn, (*args,)) if callable(fn):
            return ipujax.jit(fn, **only(*option_keys(Transform.JIT))).report(*args)
        case (loss_fn, optimizer, params, batch, *key) if callable(loss_fn) and len(key) < 2:
            step = ipujax.train_step(
                loss_fn, optimizer, **only(*option_keys(Transform.TRAIN_STEP), "batch_size")
            )
            opt_state = jax.eval_shape(step.init, params)
            return step.report(params, opt_state, resized(batch, config.batch_size), *key)
    raise ValueError(f"{target} must return (fn, args) or (loss_fn, optimizer, params, batch[, key])")


def in_precision(built: Any, precision: str) -> Any:
    """Convert what a user's builder returned. Its function is autocast, and its weights may be narrowed."""

    def converted(fn: Any, params: Any) -> tuple[Any, Any]:
        narrows = precision != "mixed" and any(map(is_wide, jax.tree.leaves(params)))
        if narrows:
            params = jax.tree.map(lambda x: narrowed(x) if is_wide(x) else x, params)
        return ipujax.autocast(fn, narrow_params=narrows), params

    def is_wide(x: Any) -> bool:
        return getattr(x, "dtype", None) == jnp.float32

    def narrowed(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, jnp.float16, sharding=getattr(x, "sharding", None))

    if precision == "float32":
        return built
    match built:
        case (fn, (params, *others)) if callable(fn) and not hasattr(fn, "report"):
            fn, params = converted(fn, params)
            return fn, (params, *others)
        case (loss_fn, optimizer, params, *others) if callable(loss_fn):
            loss_fn, params = converted(loss_fn, params)
            return loss_fn, optimizer, params, *others
    return built


def names_function(target: str) -> bool:
    """Return whether a command's argument is `module:function` or `file.py:function`."""
    if target.endswith(".py"):
        raise ValueError(f"name the function that builds the model too, as in {target}:build")
    return ":" in target and target.rpartition(":")[2].isidentifier() and not os.path.exists(target)


def call_function(target: str) -> Any:
    """Import the function that `module:function` or `file.py:function` names, and return its result."""
    module, _, name = target.rpartition(":")
    # As `python -m` and `python FILE` do, so that the user's module finds its neighbours.
    sys.path.insert(0, str(Path(module).parent.resolve() if module.endswith(".py") else Path.cwd()))
    if module.endswith(".py"):
        names = runpy.run_path(module)
    elif not all(part.replace("-", "_").isidentifier() for part in module.split(".")):
        raise ValueError(f"{module!r} is neither a module's name nor a file that ends in .py")
    else:
        try:
            names = vars(importlib.import_module(module))
        except ModuleNotFoundError as error:
            raise ValueError(f"cannot import {module}: {error}") from None
    if not callable(names.get(name)):
        raise ValueError(f"{module} has no function {name!r}")
    return names[name]()
