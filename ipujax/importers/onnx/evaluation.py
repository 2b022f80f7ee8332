"""Runs a graph. Values that follow from shapes and constants alone stay in NumPy, and the rest are JAX's."""

import contextlib
import dataclasses
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

import ipujax
from ipujax.importers.onnx.graph import OnnxGraph, OnnxNode
from ipujax.importers.onnx.operators.registry import is_known


def evaluate(
    graph: OnnxGraph, values: Mapping[str, Any], key: jax.Array | None, is_half: bool
) -> list[jax.Array]:
    """Return the graph's outputs, given the values of its inputs and initializers.

    With `is_half`, each operator takes its float32 operands as float16.
    """
    converter = _Converter(is_half)
    return [jnp.asarray(converter.for_jax(x)) for x in _run(graph, values, key, converter)]


class _Converter:
    """Gives values the types that JAX computes in. A constant is stored once, and without its repeats."""

    def __init__(self, is_half: bool) -> None:
        self._is_half = is_half
        self._arrays: dict[int, tuple[np.ndarray, Any]] = {}

    def for_jax(self, value: Any) -> Any:
        if isinstance(value, jax.Array) and self._dtype(value) != value.dtype:
            return value.astype(self._dtype(value))
        if not isinstance(value, np.ndarray):
            return value
        if id(value) not in self._arrays:
            self._arrays[id(value)] = value, _compact(value, self._dtype(value))
        compact = self._arrays[id(value)][1]
        return compact if compact.shape == value.shape else jnp.broadcast_to(compact, value.shape)

    def _dtype(self, value: Any) -> Any:
        dtype = jax.dtypes.canonicalize_dtype(value.dtype)
        return np.dtype(np.float16) if self._is_half and dtype == np.float32 else dtype


def _compact(value: np.ndarray, dtype: np.dtype) -> Any:
    """Undo any broadcast, and convert to a type."""
    value = np.asarray(value[tuple(slice(None if stride else 1) for stride in value.strides)])
    if dtype != value.dtype:
        value = _saturated(value, dtype)
    if value.size == 1:  # which JAX takes as a literal
        return np.asarray(value, dtype).reshape(())
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.asarray(value, dtype))


def _saturated(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Move what stands for "no limit" or "masked" to the ends of a narrower type.

    That is each end of the value's own type, and a number such as -1e9. Infinite, zero times it would be NaN.
    """
    if dtype.kind in "iu":
        return value.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    largest = float(jnp.finfo(dtype).max)
    is_mask = np.isfinite(value) & (value < -largest)
    return np.where(is_mask | (value == jnp.finfo(value.dtype).max), np.copysign(largest, value), value)


@dataclasses.dataclass(frozen=True)
class _Body:
    """A subgraph as a function, which also sees the values around it."""

    graph: OnnxGraph
    outer: Mapping[str, Any]
    key: jax.Array | None
    converter: _Converter

    def __call__(self, *inputs: Any, trip: Any = 0) -> list[Any]:
        values = ChainMap(dict(zip(self.graph.inputs, inputs, strict=True)), self.outer)  # pyright: ignore[reportArgumentType]
        key = None if self.key is None else jax.random.fold_in(self.key, trip)
        return _run(self.graph, values, key, self.converter)

    def arrays(self, values: Sequence[Any]) -> tuple[jax.Array, ...]:
        return tuple(self.converter.for_jax(jnp.asarray(value)) for value in values)


def _run(
    graph: OnnxGraph, given: Mapping[str, Any], key: jax.Array | None, converter: _Converter
) -> list[Any]:
    values = ChainMap({"": None, **graph.constants}, given)  # pyright: ignore[reportArgumentType]
    for index, node in enumerate(graph.nodes):
        try:
            with _placed(node), np.errstate(all="ignore"):
                results = _apply(node, values, _Keys(key, index), converter)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            operands = ", ".join(_type(values[name]) for name in node.inputs if name)
            raise ValueError(f"node {node.label}, on ({operands}): {error}") from error
        values.update((name, result) for name, result in zip(node.outputs, results) if name)
    outputs = (values[name] for name in graph.outputs)
    return [x if is_known(x) else converter.for_jax(x) for x in outputs]


@dataclasses.dataclass(frozen=True)
class _Keys:
    """Gives a node its own random key. One is derived only if the node asks."""

    key: jax.Array | None
    index: int

    def optional(self) -> jax.Array | None:
        return None if self.key is None else jax.random.fold_in(self.key, self.index)

    def __call__(self) -> jax.Array:
        if (key := self.optional()) is None:
            raise ValueError(
                "it draws random numbers, so apply needs key=. To turn dropout off, import the model in "
                "evaluation mode, as after module.eval()"
            )
        return key


def _apply(node: OnnxNode, values: Mapping[str, Any], keys: _Keys, converter: _Converter) -> Sequence[Any]:
    operator, operands = node.operator, [values[name] for name in node.inputs]
    is_traced = not all(map(is_known, operands[: operator.values_read]))
    for index, operand in enumerate(operands):
        if operator.is_static(index):
            operands[index] = _static(operand, node.inputs[index])
        elif is_traced:
            operands[index] = converter.for_jax(operand)
    keywords = {
        name: _Body(value, values, keys.optional(), converter) if isinstance(value, OnnxGraph) else value
        for name, value in node.attributes.items()
    }
    extras = {"outputs": len(node.outputs), "new_key": keys}
    results = operator.fn(*operands, **keywords, **{name: extras[name] for name in operator.extras})
    results = results if isinstance(results, tuple) else (results,)
    if any(node.outputs[len(results) :]):
        raise ValueError(f"ipujax gives only the first {len(results)} of its results")
    return [np.asarray(x) if isinstance(x, np.generic) else x for x in results]


def _static(value: Any, name: str) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise ValueError(
            f"{name!r} depends on the data, but it decides a shape, and an IPU's shapes are fixed"
        )
    return None if value is None else np.asarray(value)


@contextlib.contextmanager
def _placed(node: OnnxNode) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if node.ipu is not None:
            stack.enter_context(ipujax.virtual_graph(node.ipu))
        if node.stage is not None:
            stack.enter_context(ipujax.pipeline_stage(node.stage))
        if node.module:
            stack.enter_context(jax.named_scope(node.module))
        yield


def _type(value: Any) -> str:
    return "a sequence" if isinstance(value, list) else f"{value.dtype}{list(value.shape)}"
