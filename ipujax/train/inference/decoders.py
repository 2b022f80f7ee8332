"""From a configuration to a decoder's step for `ipujax.pipeline`, as shapes. No weights are read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import ipujax
from ipujax.models import Decoder
from ipujax.train.config import RunConfig
from ipujax.train.defaults import resolve
from ipujax.train.tasks.objectives import Task
from ipujax.train.workloads import placement_options

_USUAL_CACHE_LENGTH = 256


class Decoding(NamedTuple):
    """`ipujax.pipeline(fn, has_state=True, **options)` and the shapes that it is called on."""

    module: Decoder
    params: Any
    cache_length: int
    options: dict[str, Any]
    batch_size: int

    @property
    def fn(self) -> Callable[[Any, Any, Any], Any]:
        """`(params, state, piece)` to the next token's logits `[rows, vocab_size]`, and the new state."""
        return lambda params, state, piece: self.module.apply({"params": params}, piece, cache=state)

    def state(self, rows: int) -> Any:
        """The cache of so many sequences."""
        return self.module.config.cache_shapes(rows, self.cache_length)

    def batch(self, rows: int, tokens: int = 1) -> Any:
        """One token of each sequence, or several of its prompt."""
        each = jax.ShapeDtypeStruct((rows, tokens), jnp.int32)
        return {"tokens": each, "positions": each, "slot": jax.ShapeDtypeStruct((rows,), jnp.int32)}

    def arguments(self, tokens: int = 1) -> tuple[Any, Any, Any]:
        """The shapes of `(params, state, batch)`."""
        return self.params, self.state(self.batch_size), self.batch(self.batch_size, tokens)

    def report(self, **options: Any) -> "ipujax.Report":
        """Of one token for every sequence, with any options replaced."""
        return ipujax.pipeline(self.fn, has_state=True, **self.options | options).report(*self.arguments())


def decoding(config: RunConfig, sequences: int = 1) -> Decoding:
    """How `config`'s model would generate. A batch that it leaves open is the least for so many sequences."""
    if config.batch_size is None and config.micro_batch_size is None:
        config = config.with_defaults(micro_batches=1)
        pieces = config.need("micro_batches") * config.replicas
        config = config.with_defaults(micro_batch_size=-(-sequences // pieces))
    elif config.batch_size is None:
        rows = config.need("micro_batch_size") * config.replicas
        config = config.with_defaults(micro_batches=-(-sequences // rows))
    config = resolve(config)
    task = Task(config)
    if not isinstance(task.module, Decoder):
        raise ValueError(f"only a decoder generates text, and {config.pretrained or config.model} is none")
    most = task.module.config.max_length
    length = config.cache_length or min(_USUAL_CACHE_LENGTH, most)
    if length > most:
        raise ValueError(f"cache_length is {length:,}, but the model has at most {most:,} positions")
    options = placement_options(config) | {"schedule": config.schedule, "offload": config.offload}
    return Decoding(task.module, task.param_shapes(), length, options, config.need("batch_size"))
