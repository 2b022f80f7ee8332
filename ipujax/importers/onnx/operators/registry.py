"""The table of operators, and what their functions share.

A function takes a node's inputs by position and its attributes by name, so one that a later opset turned from
an attribute into an input needs no second version. It returns one value or a tuple. A function that computes
with `library(...)` gives NumPy's result for NumPy's operands, which is how shapes stay known while tracing.
"""

import collections
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import onnx

Array = Any  # NumPy's or JAX's
F = TypeVar("F", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Operator:
    """A function, and what it needs of its operands."""

    fn: Callable[..., Any]
    static: tuple[str, ...] = ()  #: parameters that decide a shape. They arrive as NumPy's arrays
    fixed: tuple[str, ...] = ()  #: parameters that are no weights, even where a file stores them as floats
    broadcast: tuple[str, ...] = ()  #: parameters that it broadcasts itself, more cheaply than `Expand`
    values_read: int | None = None  #: how many leading operands it reads more of than their type
    before: float = math.inf  #: the opset that replaced this version
    producer: str | None = None  #: the exporter that means this version, where it departs from ONNX

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """The signature of the function."""
        return inspect.signature(self.fn)

    @functools.cached_property
    def extras(self) -> tuple[str, ...]:
        """What else it asks for: `outputs`, the number of results, or `new_key`, which gives a random key."""
        return tuple(name for name in ("outputs", "new_key") if name in self.signature.parameters)

    def is_static(self, index: int) -> bool:
        """Return whether this operand must be known while tracing."""
        return self._parameter(index) in self.static

    def is_fixed(self, index: int) -> bool:
        """Return whether training must leave this operand alone."""
        return self._parameter(index) in self.fixed

    def is_broadcast(self, index: int) -> bool:
        """Return whether this operand may be given as it was before an `Expand`."""
        return self._parameter(index) in self.broadcast

    def _parameter(self, index: int) -> str | None:
        names = list(self.signature.parameters)
        return names[index] if index < len(names) else None


OPERATORS: dict[str, list[Operator]] = collections.defaultdict(list)


def operator(*names: str, **traits: Any) -> Callable[[F], F]:
    """Register a function under these operators' names, with any fields of `Operator`."""

    def register(fn: F) -> F:
        for name in names:
            OPERATORS[name].append(Operator(fn, **traits))
        return fn

    return register


def find_operator(name: str, opset: int, producer: str) -> Operator | None:
    """Return the version of an operator that an opset has, or None if there is none."""
    versions = (each for each in OPERATORS.get(name, ()) if opset < each.before)
    suitable = (each for each in versions if each.producer in (None, producer))
    return min(suitable, key=lambda each: (each.before, each.producer is None), default=None)


def is_known(value: Any) -> bool:
    """Return whether a value follows from shapes and constants alone."""
    return all(map(is_known, value)) if isinstance(value, list) else not isinstance(value, jax.Array)


def library(*operands: Any) -> Any:
    """Return NumPy if all the operands are known, and otherwise `jax.numpy`."""
    return np if all(map(is_known, operands)) else jnp


def numpy_dtype(code: int) -> np.dtype:
    """Return the type that ONNX numbers so. Strings and packed types are refused."""
    name = onnx.TensorProto.DataType.Name(code)  # pyright: ignore[reportArgumentType]
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code) if code else object)
    if dtype != jnp.bfloat16 and not (dtype.isbuiltin == 1 and dtype.kind in "biuf"):
        raise ValueError(f"the type {name} is not supported")
    return dtype


def cast(x: Array, dtype: Any) -> Array:
    """Convert an array. JAX's has 32 bits in place of 64 unless it is told otherwise."""
    return x.astype(dtype if is_known(x) else jax.dtypes.canonicalize_dtype(dtype))


def widened(x: Array) -> Array:
    """Return an array in at least float32, as sums of many terms need."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def ints(values: Any) -> tuple[int, ...]:
    """Return a static operand, or the attribute that it once was, as a tuple. One left out is empty."""
    return () if values is None else tuple(np.ravel(values).tolist())


def along(vector: Array, axis: int, rank: int) -> Array:
    """Reshape a vector so that it lies along one axis of an array of this rank."""
    return vector.reshape(-1, *(1,) * (rank - axis % rank - 1))


def choose(attribute: str, name: str, table: dict[str, Any]) -> Any:
    """Return a table's entry for an attribute's value."""
    if name not in table:
        raise ValueError(f"{attribute} must be one of {', '.join(table)}, not {name!r}")
    return table[name]
