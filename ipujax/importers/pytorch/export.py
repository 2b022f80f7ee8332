"""Takes a module through `torch.export` and the ONNX exporter, in memory and without copying its weights."""

# pyright: reportMissingImports=false

import contextlib
import dataclasses
import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from ipujax.importers.onnx.graph import Input, OnnxGraph, read_graph, read_input
from ipujax.importers.onnx.model import OnnxProgram
from ipujax.importers.pytorch.training import TRANSLATIONS, mark_stopped_gradients, own_derivatives

_ROOT = "wrapped"  # the module's name inside `FlatModule`
_OPSET = 20
_LEAST_FREE_SIZE = 2  # `torch.export` fixes an axis whose example is shorter


class ExportError(ValueError):
    """PyTorch could not export a module."""


class TorchExport(NamedTuple):
    """A module's program, and what else the export found."""

    program: OnnxProgram
    output_names: tuple[str, ...]
    own_derivatives: frozenset[str]


class FlatModule(torch.nn.Module):
    """A module as a function from tensors to a flat tuple of its results, and then of its new buffers."""

    def __init__(self, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        self.wrapped = module
        leaves, tree = pytree.tree_flatten((tuple(args), dict(kwargs)))
        leaves = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in leaves]
        # Not attributes of a module, which an export would take for its constants or restore afterwards.
        self.facts = _Facts(leaves, tree, {each: each.training for each in module.modules()})

    def examples(self) -> list[torch.Tensor]:
        """Return the tensors among the example's arguments."""
        return [leaf for leaf in self.facts.leaves if isinstance(leaf, torch.Tensor)]

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        facts, given = self.facts, iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in facts.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, facts.tree)
        results = pytree.tree_leaves_with_path(self.wrapped(*args, **kwargs))
        outputs = {_output_name(path): x for path, x in results if isinstance(x, torch.Tensor)}
        facts.output_names = tuple(outputs)
        facts.own_derivatives = frozenset(own_derivatives(outputs.values()))
        return *outputs.values(), *(buffer.clone() for buffer in self.wrapped.buffers())


@dataclasses.dataclass(eq=False)
class _Facts:
    """What a `FlatModule` knows of its example, and what its latest trace found."""

    leaves: list[Any]
    tree: Any
    modes: Mapping[torch.nn.Module, bool]  #: whether each module was training
    output_names: tuple[str, ...] = ()
    own_derivatives: frozenset[str] = frozenset()


def _output_name(path: Sequence[Any]) -> str:
    """Name a result by where it lies among the others, as in `hidden_states.0`."""
    return ".".join(str(key).strip("[].'") for key in path)


def export_with_free_rows(call: FlatModule) -> TorchExport:
    """Export with each input's leading axis free, if the module allows that, or else for the example."""
    examples = tensors = call.examples()
    if all(x.shape[:1] == (1,) for x in examples if x.ndim):
        tensors = [torch.cat([x] * _LEAST_FREE_SIZE) if x.ndim else x for x in examples]
    try:
        return export(call, tensors, is_free=True)
    except ExportError:
        return export(call, examples, is_free=False)


def export(call: FlatModule, tensors: Sequence[torch.Tensor], is_free: bool) -> TorchExport:
    """Export a call on tensors like these. The module's own tensors are left out of the constants."""
    shapes = tuple({0: torch.export.Dim.AUTO} if is_free and x.ndim else None for x in tensors)
    copies = tuple(x.detach().clone() for x in tensors)  # or one tensor given twice would be one input
    try:
        # With a choice of attention kernels, the exporter's two traces may disagree about strides.
        with _quiet(), _in_modes(call.facts.modes), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            traced = torch.export.export(call, copies, dynamic_shapes=(shapes,) if is_free else None)
            mark_stopped_gradients(traced)
            converted: Any = torch.onnx.export(
                traced,
                optimize=False,
                verbose=False,
                opset_version=_OPSET,
                custom_translation_table=TRANSLATIONS,
            )
    except Exception as error:  # The module's own code runs here, and may raise anything.
        cause = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        raise ExportError(f"PyTorch cannot export {type(call.wrapped).__name__}: {reason}") from error
    if not call.facts.output_names:
        raise ValueError(f"{type(call.wrapped).__name__} returns no tensor")
    program = _program(converted.model, call)
    if any(
        limits.lower > _LEAST_FREE_SIZE or limits.upper < 2**31
        for limits in traced.range_constraints.values()
    ):
        # The module branches on a size, so this trace holds only for some.
        inputs = (each._replace(shape=tuple(x.shape)) for each, x in zip(program.inputs, tensors))
        program = program._replace(inputs=tuple(inputs))
    return TorchExport(program, call.facts.output_names, call.facts.own_derivatives)


def _program(model: Any, call: FlatModule) -> OnnxProgram:
    module = call.wrapped
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    first_names = {tensor: name for name, tensor in reversed(named)}
    names = {f"{_ROOT}.{name}": first_names[tensor] for name, tensor in named}
    stored = {name: value.const_value for name, value in model.graph.initializers.items()}
    model.graph.initializers.clear()
    proto = onnx_ir.to_proto(model)
    assert isinstance(proto, onnx.ModelProto)
    try:
        graph = read_graph(proto, stored)
    except ValueError as error:
        raise ValueError(f"{type(module).__name__} cannot be imported: {error}") from None
    count = len(call.facts.output_names)
    sources = {node.output[0]: node.input[0] for node in proto.graph.node if node.op_type == "Identity"}
    updated = {
        name: result
        for (name, _), result in zip(module.named_buffers(), graph.outputs[count:], strict=True)
        if names.get(_origin(result, sources)) != name
    }
    graph = _unwrapped(graph.returning((*graph.outputs[:count], *updated.values())))
    inputs: tuple[Input, ...] = tuple(map(read_input, proto.graph.input))
    constants = {name: as_numpy(tensor) for name, tensor in stored.items() if name not in names}
    return OnnxProgram(graph, inputs, constants, tuple(updated), names)


def _origin(name: str, sources: Mapping[str, str]) -> str:
    while name in sources:
        name = sources[name]
    return name


def _unwrapped(graph: OnnxGraph) -> OnnxGraph:
    """Take the wrapper's name off each node's module."""
    nodes = (dataclasses.replace(node, module=node.module.partition("/")[2]) for node in graph.nodes)
    return dataclasses.replace(graph, nodes=tuple(nodes))


def as_numpy(tensor: Any) -> np.ndarray:
    """Copy a tensor of PyTorch or of its exporter. One on the meta device has no values, and gives ones."""
    raw = getattr(tensor, "raw", tensor)
    if not isinstance(raw, torch.Tensor):
        return tensor.numpy()
    dtype = numpy_type(raw.dtype)
    if raw.is_meta:
        return np.ones(raw.shape, dtype)
    return np.array((raw.float() if raw.dtype == torch.bfloat16 else raw).numpy(force=True), dtype)


def numpy_type(dtype: torch.dtype) -> np.dtype:
    """Return NumPy's type of the same name."""
    return np.dtype(str(dtype).removeprefix("torch."))


@contextlib.contextmanager
def _in_modes(modes: Mapping[torch.nn.Module, bool]) -> Iterator[None]:
    """Put each module in training or evaluation mode for the block."""
    before = {module: module.training for module in modes}
    try:
        for module, is_training in modes.items():
            module.training = is_training
        yield
    finally:
        for module, is_training in before.items():
            module.training = is_training


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's warnings and its listings of graphs, which concern its own workings."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
