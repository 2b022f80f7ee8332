"""Keep traces for exactly as long as `jax.jit` would keep its own.

A trace depends on whatever its function closes over, which nothing can watch. So each step has a
cache of its own, and several share one only inside `shared_traces`, whose caller vouches for them.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import jax
import jax.core

from ipujax.graph import compat

_MOST_ENTRIES = 32


class Traced(Protocol):
    """Whatever the cache holds says which jaxprs it has."""

    @property
    def jaxprs(self) -> Sequence[compat.ClosedJaxpr]: ...


T = TypeVar("T", bound=Traced)


class TraceCache:
    """This cache forgets the least recently used entry, and never keeps one that holds tracers."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Any] = {}

    def get(self, key: Hashable, trace: Callable[[], T]) -> T:
        key = key, _trace_context()
        traced = self._entries.pop(key) if key in self._entries else trace()
        constants = (constant for jaxpr in traced.jaxprs for constant in compat.opened(jaxpr)[1])
        if not any(isinstance(constant, jax.core.Tracer) for constant in constants):
            self._entries[key] = traced
        if len(self._entries) > _MOST_ENTRIES:
            del self._entries[next(iter(self._entries))]
        return traced

    def clear(self) -> None:
        self._entries.clear()


_shared = contextvars.ContextVar[TraceCache | None]("shared traces", default=None)


@contextlib.contextmanager
def shared_traces(cache: TraceCache | None = None) -> Iterator[None]:
    """Let the steps that are made inside share their traces. Their functions must not change meanwhile.

    Several blocks share their traces if they are given one `cache`.
    """
    token = _shared.set(cache or cache_for_new_step())
    try:
        yield
    finally:
        _shared.reset(token)


def cache_for_new_step() -> TraceCache:
    """Return the shared cache inside `shared_traces`, and otherwise a new one."""
    return _shared.get() or TraceCache()


_numbers = itertools.count()


@jax.jit
def _next_number() -> int:
    return next(_numbers)


def _trace_context() -> int:
    """Return a number that changes whenever JAX would trace again: under other flags, or after clearing."""
    with jax.disable_jit(False):
        (literal,) = compat.opened(_next_number.trace().jaxpr)[0].outvars
    return int(literal.val)  # pyright: ignore[reportAttributeAccessIssue]
