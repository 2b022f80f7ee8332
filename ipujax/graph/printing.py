"""Print a graph as text, one node a line. Equal graphs give equal texts."""

import enum
import itertools
import numbers
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax.core
import numpy as np

if TYPE_CHECKING:
    from ipujax.graph.ir import Graph, Node, Placement, Value

# The types of a line's operands and results already say these, or they mean nothing to a plan.
_SILENT_PARAMS = frozenset({
    "dtype", "ft_in", "ft_out", "linear", "new_dtype", "new_sizes", "num_carry", "num_consts",
    "body_nconsts", "cond_nconsts", "preferred_element_type", "shape", "unroll", "weak_type",
})  # fmt: skip
_BODY_TITLES = {"scan": ("body",), "while": ("condition", "body")}


def graph_text(graph: "Graph") -> str:
    """Return a graph as text, with a line for each node."""
    return "\n".join(_Printer().lines(graph, "graph", ""))


class _Printer:
    """A printer numbers values as it meets them, through all the bodies."""

    def __init__(self) -> None:
        self._numbers: dict[Value, int] = {}
        self._next_number = itertools.count()

    def lines(self, graph: "Graph", title: str, indent: str) -> Iterator[str]:
        yield f"{indent}{title}:"
        indent += "  "
        for value in graph.inputs:
            yield f"{indent}{self._defined(graph, [value])} = input"
        for node in graph.nodes:
            yield from self._constants(graph, node.inputs, indent)
            yield indent + self._node(graph, node)
            for index, body in enumerate(node.bodies):
                title = _BODY_TITLES[node.name][index] if node.name in _BODY_TITLES else f"branch {index}"
                yield from self.lines(body, title, indent + "  ")
            for body in node.params.get("sealed", ()):
                yield from self.lines(body, "sealed body", indent + "  ")
        yield from self._constants(graph, graph.outputs, indent)
        yield f"{indent}return {self._used(graph.outputs)}".rstrip()

    def _constants(self, graph: "Graph", values: Sequence["Value"], indent: str) -> Iterator[str]:
        for value in values:
            if value.data is not None and not _is_number(value) and value not in self._numbers:
                yield f"{indent}{self._defined(graph, [value])} = constant"

    def _node(self, graph: "Graph", node: "Node") -> str:
        words = [node.name, self._used(node.inputs)]
        if node.outputs:
            words.insert(0, self._defined(graph, node.outputs, node.placement) + " =")
        params = sorted((key, param) for key, param in node.params.items() if _is_telling(key, param))
        words += (f"{key}={_param(param)}" for key, param in params)
        if node.placement != (0,):
            words.append(_placement(node.placement))
        if node.channel:
            words.append(f"via {node.channel}")
        return " ".join(filter(None, words))

    def _defined(self, graph: "Graph", values: Sequence["Value"], usual_placement: "Placement" = (0,)) -> str:
        texts = []
        for value in values:
            self._numbers[value] = next(self._next_number)
            text = f"%{self._numbers[value]}: {value!r}"
            if value.sharding:
                text += f" of {value.sharding}"
            if value.name:
                text += f" {value.name!r}"
            if (placement := graph.placements.get(value, usual_placement)) != usual_placement:
                text += f" {_placement(placement)}"
            texts.append(text)
        return ", ".join(texts)

    def _used(self, values: Sequence["Value"]) -> str:
        """List the values that a line reads. One that nothing defines, in a faulty graph, is `%?`."""
        return ", ".join(
            str(np.asarray(value.data, value.dtype)[()])
            if _is_number(value)
            else f"%{self._numbers.get(value, '?')}"
            for value in values
        )


def _is_number(value: "Value") -> bool:
    """Return whether a value has a number to show, which keys, folded constants and tracers have not."""
    is_plain_literal = value.is_literal and isinstance(value.dtype, np.dtype)
    if not is_plain_literal or isinstance(value.data, jax.core.Tracer):
        return False
    return isinstance(value.data, numbers.Number) or hasattr(value.data, "__array__")


def _is_telling(key: str, param: Any) -> bool:
    is_unset = param is None or param is False or (isinstance(param, tuple) and not param)
    return key not in _SILENT_PARAMS and not is_unset and _is_plain(param)


def _is_plain(param: Any) -> bool:
    """Return whether a parameter prints briefly, which functions, jaxprs and other objects do not."""
    if isinstance(param, tuple | list):
        return all(map(_is_plain, param))
    return param is None or isinstance(param, int | float | str | enum.Enum | np.number | np.dtype)


def _param(param: Any) -> str:
    if isinstance(param, tuple | list):
        return f"({','.join(map(_param, param))})"
    if isinstance(param, enum.Enum):
        return param.name.lower()
    return repr(param) if isinstance(param, str) else str(param)


def _placement(placement: "Placement") -> str:
    if not placement:
        return "off chip"
    return f"on IPU {','.join(map(str, placement))}"
