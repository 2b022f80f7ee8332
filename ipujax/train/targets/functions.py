"""A model that a function of the user's builds, named as `module:function` or `file.py:function`."""

import dataclasses
import functools
import importlib
import os
import runpy
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Self

import jax

import ipujax
from ipujax.advice_style import ADVICE_STYLE, AdviceStyle, rule_out
from ipujax.options import Transform
from ipujax.train.config import KEYS
from ipujax.train.resizing import resized
from ipujax.train.targets.target import Target, in_precision
from ipujax.train.workloads import STEP_KEYS, Inference, Workload, option_keys

_OTHER_KEYS = "batch_size", "precision"  # that apply, besides a transform's options


@dataclasses.dataclass(frozen=True, kw_only=True)
class UsersFunction(Target):
    """The function returns `(fn, args)`, or `(loss_fn, optimizer, params, batch)` and perhaps a key."""

    build: Callable[[], Any]

    is_users_code = True

    @classmethod
    def named(cls, name: str) -> Self:
        """Make the target. The user's code runs once, when it is first needed."""
        return cls(name, build=functools.cache(functools.partial(_call, name)))

    def training(self) -> Workload:
        options = self._options(Transform.TRAIN_STEP, *_OTHER_KEYS)
        match self.build():
            case (loss_fn, optimizer, params, batch, *key) if callable(loss_fn) and len(key) < 2:
                loss_fn, params = in_precision(loss_fn, params, self.config.precision)
                batches = functools.partial(resized, batch)
                return Workload(loss_fn, optimizer, params, batches, options, self.config.batch_size, *key)
        raise ValueError(f"to be trained, {self.name} must return (loss_fn, optimizer, params, batch[, key])")

    def inference(self) -> Inference:
        """Return the pipeline of `(fn, (params, [state,] batch))`, or that of a training step's loss."""
        options = self._options(Transform.PIPELINE, *_OTHER_KEYS)
        match self.build():
            case (fn, (params, *state, batch)) if callable(fn) and len(state) < 2:
                pass
            case (loss_fn, _, params, batch, *key) if callable(loss_fn) and len(key) < 2:
                fn, state = _with_some_key(loss_fn) if key else loss_fn, []
            case _:
                raise ValueError(f"for inference, {self.name} must return (fn, (params, [state,] batch))")
        fn, params = in_precision(fn, params, self.config.precision)
        states = functools.partial(resized, *state) if state else None
        return Inference(
            fn, params, states, functools.partial(resized, batch), options, self.config.batch_size
        )

    def report(self, inference: bool = False, saved: Mapping[str, Any] | None = None) -> "ipujax.Report":
        """Plan what the function returns. A call is one `jit`, unless it is given a pipeline's options."""
        self.refuse_unused_flags()
        of_one_call = {*option_keys(Transform.JIT), "precision"}
        match self.build():
            case (fn, (*args,)) if callable(getattr(fn, "report", None)):
                if saved or (inference and hasattr(fn, "init")):
                    raise ValueError(f"{self.name} returns a transformed function, which has its own options")
                self._refuse_all_but(())
                ADVICE_STYLE.set(AdviceStyle())  # so advice gives them as arguments
                return fn.report(*args)
            case (fn, (*args,)) if callable(fn):
                if saved or (inference and not of_one_call.issuperset(self.changed)):
                    rule_out(set(STEP_KEYS).difference(option_keys(Transform.PIPELINE)))
                    return super().report(True, saved)
                rule_out(set(STEP_KEYS) - of_one_call)
                fn, first = in_precision(fn, args[:1], self.config.precision)
                return ipujax.jit(fn, **self._options(Transform.JIT, "precision")).report(*first, *args[1:])
            case (loss_fn, _, _, _, *key) if callable(loss_fn) and len(key) < 2:
                return super().report(inference, saved)
        raise ValueError(f"{self.name} must return (fn, args) or (loss_fn, optimizer, params, batch[, key])")

    def unused_keys(self) -> Collection[str]:
        # The tuner can hold a micro-batch's size fixed.
        return set(KEYS).difference(STEP_KEYS, _OTHER_KEYS, ["micro_batch_size"])

    def _subject(self) -> str:
        return f"what {self.name} returns; set it in that code"


def _with_some_key(loss_fn: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    return lambda params, batch: loss_fn(params, batch, jax.random.key(0))


def names_function(target: str) -> bool:
    """Return whether a command's argument is `module:function` or `file.py:function`."""
    if target.endswith(".py"):
        raise ValueError(f"name the function that builds the model too, as in {target}:build")
    return ":" in target and target.rpartition(":")[2].isidentifier() and not os.path.exists(target)


def _call(target: str) -> Any:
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
