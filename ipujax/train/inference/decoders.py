"""From a configuration to a decoder's step for `ipujax.pipeline`, as shapes. No weights are read."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import ipujax
from ipujax.models import family_of
from ipujax.train.config import RunConfig
from ipujax.train.objective import Objective
from ipujax.train.tasks.registry import resolve, task_of
from ipujax.train.workloads import placement_options

_USUAL_CACHE_LENGTH = 256


class Decoding(NamedTuple):
    """A decoder's `ipujax.pipeline(fn, has_state=True, **options)`, and the shapes that it is called on."""

    module: Any  #: takes `cache=`, and its `config.cache_shapes` gives the shapes of one
    params: Any
    cache_length: int
    options: dict[str, Any]
    batch_size: int

    @property
    def fn(self) -> Callable[[Any, Any, Any], Any]:
        """The function from `(params, state, batch)` to logits `[rows, vocab_size]` and the new state."""
        return lambda params, state, batch: self.module.apply({"params": params}, batch, cache=state)

    def state(self, rows: int) -> Any:
        """Return the shapes of the cache of so many sequences."""
        return self.module.config.cache_shapes(rows, self.cache_length)

    def batch(self, rows: int, tokens: int = 1) -> Any:
        """Return the shapes of one token of each sequence, or of several of its prompt."""
        each = jax.ShapeDtypeStruct((rows, tokens), jnp.int32)
        return {"tokens": each, "positions": each, "slot": jax.ShapeDtypeStruct((rows,), jnp.int32)}

    def arguments(self, tokens: int = 1) -> tuple[Any, Any, Any]:
        """Return the shapes of `(params, state, batch)`."""
        return self.params, self.state(self.batch_size), self.batch(self.batch_size, tokens)

    def report(self, **options: Any) -> "ipujax.Report":
        """Return the report of one token for every sequence, with any options replaced."""
        return ipujax.pipeline(self.fn, has_state=True, **self.options | options).report(*self.arguments())


def decoding(config: RunConfig, sequences: int = 1) -> Decoding:
    """Describe how `config`'s model generates. A batch left open is the least for so many sequences."""
    if config.batch_size is None and config.micro_batch_size is None:
        config = config.with_defaults(micro_batches=1)
        parts = config.need("micro_batches") * config.replicas
        config = config.with_defaults(micro_batch_size=math.ceil(sequences / parts))
    elif config.batch_size is None:
        rows = config.need("micro_batch_size") * config.replicas
        config = config.with_defaults(micro_batches=math.ceil(sequences / rows))
    config = resolve(config.replace(lora_rank=None))  # an export has its adapters merged in
    if not task_of(config).generates:
        raise ValueError(f"only a decoder generates text, and {config.pretrained or config.model} is none")
    objective, most = Objective(config), family_of(config).max_length(config)
    length = config.cache_length or min(_USUAL_CACHE_LENGTH, most)
    if length > most:
        raise ValueError(f"cache_length is {length:,}, but the model has at most {most:,} positions")
    options = placement_options(config) | {"schedule": config.schedule, "offload": config.offload}
    return Decoding(objective.module, objective.param_shapes(), length, options, config.need("batch_size"))


def load_params(config: RunConfig, work: Decoding) -> Any:
    """Load the pretrained weights in the shapes and types that `work` takes."""
    return family_of(config).load_params(config.need("pretrained"), work.params)
