"""An ONNX graph as plain records, with each node bound to its operator."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from ipujax.importers.onnx.operators import Operator, find_operator
from ipujax.importers.onnx.operators.registry import numpy_dtype
from ipujax.importers.onnx.operators.shapes import expand, identity

_QUOTED = re.compile(r"'([^']*)'")


class Input(NamedTuple):
    """An input of a graph. An open size is its name, and a shape that the file does not give is None."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str, ...] | None

    def accepts(self, shape: tuple[int, ...]) -> bool:
        """Return whether an array of this shape may be given."""
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape)
        return len(shape) == len(self.shape) and all(isinstance(a, str) or a == b for a, b in pairs)

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.name}: {self.dtype}[{sizes}]"


@dataclasses.dataclass(frozen=True)
class OnnxNode:
    """One use of an operator. An input that is left out has an empty name."""

    label: str  #: what errors call it
    operator: Operator
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    module: str  #: such as `layers/0/attention`
    ipu: int | None
    stage: int | None

    def reads(self) -> Iterator[str]:
        """Yield the name of each value that the node or its subgraphs read."""
        yield from filter(None, self.inputs)
        for body in self.bodies():
            yield from body.reads()

    def bodies(self) -> list["OnnxGraph"]:
        """Return the node's subgraphs."""
        return [value for value in self.attributes.values() if isinstance(value, OnnxGraph)]


@dataclasses.dataclass(frozen=True)
class OnnxGraph:
    """Nodes in the order in which they run. The main graph's initializers are kept apart from it."""

    inputs: tuple[str, ...]
    nodes: tuple[OnnxNode, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, np.ndarray]

    def reads(self) -> Iterator[str]:
        """Yield the name of each value that the graph reads."""
        yield from self.outputs
        for node in self.nodes:
            yield from node.reads()

    def walk(self) -> Iterator[OnnxNode]:
        """Yield each node, after those of its subgraphs."""
        for node in self.nodes:
            for body in node.bodies():
                yield from body.walk()
            yield node

    def returning(self, outputs: tuple[str, ...]) -> "OnnxGraph":
        """Return the part of the graph that gives these values. An unread result loses its name."""
        needed, kept = set(outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                names = tuple(name if name in needed else "" for name in node.outputs)
                kept.append(dataclasses.replace(node, outputs=names))
                needed.update(node.reads())
        return dataclasses.replace(self, nodes=tuple(reversed(kept)), outputs=outputs)

    def static_values(self) -> set[str]:
        """Return the values whose contents decide a shape, so that they must be known while tracing."""
        names: set[str] = set()
        for node in reversed(list(self.walk())):
            if names.intersection(node.outputs):
                names.update(node.inputs[: node.operator.values_read])
            names.update(name for index, name in enumerate(node.inputs) if node.operator.is_static(index))
        return names - {""}


def read_graph(model: onnx.ModelProto, stored: Iterable[str]) -> OnnxGraph:
    """Bind a model's nodes, given the names of its stored values. All that is missing is named at once."""
    reader = _Reader({_domain(each.domain): each.version for each in model.opset_import}, model.producer_name)
    graph = reader.graph(model.graph, set(stored), {})
    if reader.missing:
        raise ValueError(f"it uses operators that ipujax lacks: {', '.join(sorted(reader.missing))}")
    return graph


def read_input(value: onnx.ValueInfoProto) -> Input:
    """Describe a graph's input. A size with no name is called after its input and axis, as in `x.1`."""
    if not value.type.HasField("tensor_type"):
        raise ValueError(f"its input {value.name!r} is not a tensor")
    tensor = value.type.tensor_type
    shape = tuple(_size(size, f"{value.name}.{axis}") for axis, size in enumerate(tensor.shape.dim))
    return Input(value.name, numpy_dtype(tensor.elem_type), shape if tensor.HasField("shape") else None)


def _size(size: onnx.TensorShapeProto.Dimension, default_name: str) -> int | str:
    if size.HasField("dim_value") and size.dim_value >= 0:
        return size.dim_value
    return default_name if size.dim_param in ("", "?") else size.dim_param


class _Reader:
    def __init__(self, opsets: Mapping[str, int], producer: str) -> None:
        self._producer = producer
        self._opsets = opsets
        self.missing: set[str] = set()

    def graph(
        self, proto: onnx.GraphProto, outer: set[str], constants: Mapping[str, np.ndarray]
    ) -> OnnxGraph:
        given = {tensor.name for tensor in proto.initializer}
        inputs = tuple(value.name for value in proto.input if value.name not in given)
        known = {"", *outer, *constants, *inputs}
        outputs = tuple(value.name for value in proto.output)
        nodes = []
        for each in proto.node:
            _require_known(each.input, known, f"its node {_label(each)} reads")
            nodes.append(self._node(each, known))
            known.update(each.output)
        _require_known(outputs, known, "it returns")
        return OnnxGraph(inputs, tuple(_unexpanded(filter(None, nodes))), (), constants).returning(outputs)

    def _node(self, proto: onnx.NodeProto, known: set[str]) -> OnnxNode | None:
        domain = _domain(proto.domain)
        name = f"{domain}.{proto.op_type}" if domain else proto.op_type
        given = {each.name: self._attribute(each, known) for each in proto.attribute}
        if (operator := find_operator(name, self._opsets.get(domain, 1), self._producer)) is None:
            self.missing.add(name)
            return None
        # Names that begin with two underscores are a tool's own, such as PopART's.
        attributes = {key: value for key, value in given.items() if not key.startswith("__")}
        if unknown := attributes.keys() - operator.signature.parameters.keys():
            self.missing.add(f"{name} with {' and '.join(sorted(unknown))}")
            return None
        inputs = _without_trailing(proto.input)
        try:
            operator.signature.bind(*inputs, **attributes, **dict.fromkeys(operator.extras))
        except TypeError as error:
            raise ValueError(f"its node {_label(proto)} is malformed: {error}") from None
        return OnnxNode(
            label=_label(proto),
            operator=operator,
            inputs=inputs,
            outputs=_without_trailing(proto.output),
            attributes=attributes,
            module=_module(proto),
            ipu=_place(proto, given, "__ipu_number"),
            stage=_place(proto, given, "__pipeline_stage"),
        )

    def _attribute(self, proto: onnx.AttributeProto, known: set[str]) -> Any:
        match value := onnx.helper.get_attribute_value(proto):
            case onnx.GraphProto():
                return self.graph(value, known, {each.name: _inline(each) for each in value.initializer})
            case onnx.TensorProto():
                return _inline(value)
            case bytes():
                return value.decode()
            case [bytes(), *_]:
                return [each.decode() for each in value]
        return value


def _inline(tensor: onnx.TensorProto) -> np.ndarray:
    assert tensor.data_location != onnx.TensorProto.EXTERNAL
    return onnx.numpy_helper.to_array(tensor)


def _unexpanded(nodes: Iterable[OnnxNode]) -> Iterator[OnnxNode]:
    """Let the operators that gain by it read an operand as it was before an `Expand`."""
    sources: dict[str, str] = {}
    for node in nodes:
        if node.operator.fn is expand or (node.operator.fn is identity and node.inputs[0] in sources):
            sources[node.outputs[0]] = sources.get(node.inputs[0], node.inputs[0])
        inputs = (
            sources.get(x, x) if node.operator.is_broadcast(i) else x for i, x in enumerate(node.inputs)
        )
        yield dataclasses.replace(node, inputs=tuple(inputs)) if node.operator.broadcast else node


def _without_trailing(given: Iterable[str]) -> tuple[str, ...]:
    names = list(given)
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _require_known(names: Iterable[str], known: set[str], who: str) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"{who} {unknown[0]!r}, which no earlier node gives")


def _place(proto: onnx.NodeProto, attributes: Mapping[str, Any], key: str) -> int | None:
    place = attributes.get(key)
    if place is not None and not (isinstance(place, int) and place >= 0):
        raise ValueError(f"{key} of its node {_label(proto)} must be a number from 0 up, not {place!r}")
    return place


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _label(proto: onnx.NodeProto) -> str:
    return f"{proto.op_type} {proto.name or next(iter(proto.output), '')!r}"


def _module(proto: onnx.NodeProto) -> str:
    """Return the node's module, from PyTorch's record of it, or else from a name such as `/a/b.0/MatMul`."""
    records = {each.key: each.value for each in proto.metadata_props}
    if scopes := _QUOTED.findall(records.get("pkg.torch.onnx.name_scopes", "")):
        path = scopes[-2] if len(scopes) > 1 else ""  # the last scope is the node's own name
    else:
        path = proto.name.rpartition("/")[0]
    return path.replace(".", "/").strip("/")
