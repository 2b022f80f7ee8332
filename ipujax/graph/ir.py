"""A graph holds values, and the nodes that compute them.

Calls are inlined, so a graph is flat, except that a loop or a branch holds graphs of its own. Passes
return new graphs and share the values and the nodes, which compare by identity.
"""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray

from ipujax.graph import accelerators
from ipujax.graph.markers import Scope
from ipujax.graph.mesh import Shape, Sharding
from ipujax.graph.printing import graph_text
from ipujax.graph.source import source_line

Placement = tuple[int, ...]  # the IPUs of a replica that hold something: one, except for stacked layers
FIRST_IPU: Placement = (0,)
OFF_CHIP: Placement = ()


class Value:
    """A value is a tensor. Constants have `data`; arguments have a `name`. Tokens and refs are `opaque`.

    One with a `sharding` is a shard: what each IPU of a mesh has of a larger tensor.
    """

    __slots__ = (
        "data", "dtype", "is_literal", "itemsize", "name", "nbytes", "opaque", "shape", "sharding", "size",
    )  # fmt: skip

    def __init__(
        self,
        shape: Shape,
        dtype: Any,
        name: str = "",
        data: Any = None,
        opaque: bool = False,
        sharding: Sharding | None = None,
    ) -> None:
        self.shape, self.dtype, self.name, self.data, self.opaque = shape, dtype, name, data, opaque
        self.sharding = sharding
        self.size = math.prod(shape)
        self.itemsize: int = dtype.itemsize
        self.nbytes = self.size * self.itemsize
        # A scalar constant is part of the code, so every tile has it.
        self.is_literal = data is not None and not shape

    @staticmethod
    def of(aval: Any, data: Any = None) -> "Value":
        """Return a new value of an abstract value's type."""
        if type(aval) is ShapedArray:
            dtype = aval.dtype
            is_float0 = not dtype.itemsize
            return Value(aval.shape, dtype, "", data, is_float0)
        return Value(
            getattr(aval, "shape", ()), getattr(aval, "dtype", np.dtype(bool)), data=data, opaque=True
        )

    def another(self) -> "Value":
        """Return a new value of the same type and name."""
        return Value(self.shape, self.dtype, self.name, opaque=self.opaque, sharding=self.sharding)

    def __repr__(self) -> str:
        return _type_text(self.shape, self.dtype)


@functools.lru_cache(2**12)  # NumPy takes microseconds to name a type, and a report names every tensor's
def _type_text(shape: Shape, dtype: Any) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"


class Builtin(NamedTuple):
    """A builtin stands in for a JAX primitive, in an operation that a pass adds."""

    name: str
    bind: Callable[..., Any]
    multiple_results: bool = False

    def get_bind_params(self, params: Mapping[str, Any]) -> Mapping[str, Any]:
        return params


COPY = Builtin("copy", lambda x: x)
_TOP_LEVEL = Scope()


@dataclasses.dataclass(slots=True, eq=False)
class Node:
    """A node is one operation, and never changes. It has slots, since every pass reads its fields."""

    primitive: Any
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    scope: Scope = _TOP_LEVEL
    traceback: Any = None
    uid: int = 0  # the same under every split, so that stochastic rounding is too
    placement: Placement = FIRST_IPU
    channel: str | None = None  # the `Level` that carries its data, if that goes on or off the chip
    bodies: tuple["Graph", ...] = ()
    has_effects: bool = False
    context: Any = None  # JAX's settings when it was traced
    name: str = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.name = self.primitive.name

    @property
    def source(self) -> str:
        """Return the user's line that made this node, as `file.py:line`."""
        return source_line(self.traceback)

    def apply(self, *operands: Any, **changed_params: Any) -> list[Any]:
        """Run the operation itself, and return its results as a list."""
        params = self.primitive.get_bind_params({**self.params, **changed_params})
        mesh = jax.sharding.get_abstract_mesh()
        with contextlib.nullcontext() if self.context is None else self.context.manager:
            # It runs where the plan does, as under shard_map.
            is_moved = jax.sharding.get_abstract_mesh() != mesh
            with jax.sharding.use_abstract_mesh(mesh) if is_moved else contextlib.nullcontext():
                results = self._bind(operands, params)
        return list(results) if self.primitive.multiple_results else [results]

    def _bind(self, operands: Sequence[Any], params: Mapping[str, Any]) -> Any:
        if "precision" in params and "preferred_element_type" in params:
            return accelerators.exact_product(self.primitive.bind, operands, params)
        results = self.primitive.bind(*operands, **params)
        return accelerators.rounded(results) if self.name == "convert_element_type" else results

    def beside(self, primitive: Any, inputs: tuple[Value, ...], output: Value, **fields: Any) -> "Node":
        """Return a new node that is reported under this one's source line."""
        inherited = {
            "scope": self.scope,
            "traceback": self.traceback,
            "uid": self.uid,
            "placement": self.placement,
        }
        return Node(primitive, inputs, (output,), **inherited | fields)

    def replace(self, **changes: Any) -> "Node":
        """Return a copy with these fields changed."""
        return dataclasses.replace(self, **changes)

    def reading(self, inputs: tuple[Value, ...]) -> "Node":
        """Return this node with other inputs."""
        return self if inputs == self.inputs else self._moved(inputs, self.placement)

    def substituted(self, replacements: Mapping[Value, Value]) -> "Node":
        """Return this node, reading each replacement in place of its key."""
        if replacements.keys().isdisjoint(self.inputs):
            return self
        return self._moved(tuple([replacements.get(value, value) for value in self.inputs]), self.placement)

    def on(self, placement: Placement) -> "Node":
        """Return this node on another placement."""
        return self if placement == self.placement else self._moved(self.inputs, placement)

    def _moved(self, inputs: tuple[Value, ...], placement: Placement) -> "Node":
        """Copy the node by hand, since nearly every node is moved and `replace` takes five times as long."""
        return Node(
            self.primitive, inputs, self.outputs, self.params, self.scope, self.traceback, self.uid,
            placement, self.channel, self.bodies, self.has_effects, self.context,
        )  # fmt: skip


class Graph(NamedTuple):
    """A graph lists nodes in an order in which they can run. Values without a placement are on IPU 0."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    placements: Mapping[Value, Placement] = {}

    def __str__(self) -> str:
        return graph_text(self)

    def placement(self, value: Value) -> Placement:
        """Return the IPUs where a value lives."""
        return self.placements.get(value, FIRST_IPU)

    def given(self) -> list[Value]:
        """Return the inputs, then the arrays that the function closes over, in order of use."""
        read = (value for node in self.nodes for value in node.inputs)
        return [*self.inputs, *dict.fromkeys(v for v in read if v.data is not None and v.shape)]

    def reads(self) -> collections.Counter[Value]:
        """Count how often each value is read, by a node or as an output."""
        return collections.Counter([*self.outputs, *(value for node in self.nodes for value in node.inputs)])

    def is_local(self, node: Node) -> bool:
        """Return whether a node stays on the chip, and none of its values is placed away from it."""
        placements = (self.placements.get(value, node.placement) for value in (*node.inputs, *node.outputs))
        return not node.channel and all(placement == node.placement for placement in placements)

    def walk(self) -> Iterator[Node]:
        """Yield every node, those of loops and branches included."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def substituted(self, replacements: Mapping[Value, Value]) -> "Graph":
        """Return the graph whose nodes read each replacement in place of its key. Its outputs stay."""
        if not replacements:
            return self
        return self._replace(nodes=tuple([node.substituted(replacements) for node in self.nodes]))

    def pruned(self) -> "Graph":
        """Return the graph without the nodes that neither an output nor an effect needs."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.has_effects or not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return self._replace(nodes=tuple(reversed(kept)))


@dataclasses.dataclass(frozen=True, eq=False)
class Folded:
    """This is the data of a constant that some nodes compute. Only running a plan works it out."""

    nodes: tuple[Node, ...]
    result: Value

    def evaluate(self) -> Any:
        """Return the constant's array."""
        arrays: dict[Value, Any] = {}
        for node in Graph((), self.nodes, (self.result,)).pruned().nodes:
            operands = (arrays[value] if value.data is None else constant(value) for value in node.inputs)
            arrays.update(zip(node.outputs, node.apply(*operands)))
        return arrays[self.result]


def constant(value: Value) -> Any:
    """Return the array of a value that has `data`."""
    if isinstance(value.data, Folded):
        return value.data.evaluate()
    is_scalar = isinstance(value.data, bool | int | float | complex)
    return np.asarray(value.data, value.dtype) if is_scalar else value.data


def producers(nodes: Iterable[Node]) -> dict[Value, Node]:
    """Return the node that makes each value."""
    return {value: node for node in nodes for value in node.outputs}


def total_bytes(values: Iterable[Value]) -> int:
    """Return the bytes that these values take together."""
    total = 0
    for value in values:
        total += value.nbytes
    return total
