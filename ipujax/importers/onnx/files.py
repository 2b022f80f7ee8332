"""Reads an ONNX file, and tells its weights from its constants."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, load_external_data_for_tensor, uses_external_data

from ipujax.importers.onnx.graph import OnnxGraph, read_graph, read_input
from ipujax.importers.onnx.model import ImportedModel, OnnxProgram
from ipujax.importers.onnx.operators.registry import numpy_dtype
from ipujax.reading import DataError, PathLike, check_file

_MOST_BYTES = 2**31  # of one protocol buffer; larger models keep their weights in other files
_OLDEST_OPSET = 7  # before it, operators had their own rules for broadcasting
_TORCH_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_LFS_POINTER = b"version https://git-lfs"
_ONNX_ERRORS = (
    OSError,
    RuntimeError,
    ValueError,
    onnx.checker.ValidationError,
    onnx.version_converter.ConvertError,
)


def read_model(path: PathLike, *, shapes_only: bool = False) -> ImportedModel:
    """Import a file. With `shapes_only`, its params are shapes, and no file of weights is opened for them."""
    path = Path(path).expanduser()
    check_file(path, _MOST_BYTES)
    try:
        return _imported(_parse(path), path.parent, shapes_only)
    except _ONNX_ERRORS as error:
        raise DataError(path, str(error)) from error


def _parse(path: Path) -> onnx.ModelProto:
    raw = path.read_bytes()
    if raw.startswith(_LFS_POINTER):
        raise ValueError("is a Git LFS pointer; fetch the model with `git lfs pull`")
    if raw.startswith(b"PK\x03\x04"):
        raise ValueError("is a zip archive, such as a PyTorch checkpoint, and not an ONNX model")
    try:
        model = onnx.load_model_from_string(raw)
    except DecodeError:
        raise ValueError("is cut short or damaged, or is not an ONNX model") from None
    if not model.graph.output or not model.opset_import:
        raise ValueError("has no graph with outputs and an opset, so it is cut short or is not an ONNX model")
    if model.graph.sparse_initializer:
        raise ValueError("has sparse initializers, which ipujax does not read")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model, convert_version=True)
    for opset in [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]:
        if opset > (newest := onnx.defs.onnx_opset_version()):
            raise ValueError(f"has opset {opset}, and the installed onnx knows those up to {newest}")
        if opset < _OLDEST_OPSET:
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    return model


def _imported(model: onnx.ModelProto, folder: Path, shapes_only: bool) -> ImportedModel:
    _load_constants(model.graph, folder)
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    graph = read_graph(model, tensors)
    inputs = tuple(read_input(value) for value in model.graph.input if value.name not in tensors)
    static = graph.static_values()
    fixed = static | _fixed_values(model.graph, graph)
    params, constants = {}, {}
    for name, tensor in tensors.items():
        _require_inside(tensor, folder)
        shape, dtype = tuple(tensor.dims), numpy_dtype(tensor.data_type)
        if name not in fixed and jnp.issubdtype(dtype, jnp.floating):
            like = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))
            params[name] = like if shapes_only else jnp.asarray(_read(tensor, folder))
        elif shapes_only and uses_external_data(tensor) and name not in static:
            constants[name] = np.zeros(shape, dtype)
        else:
            constants[name] = _read(tensor, folder)
    return ImportedModel(OnnxProgram(graph, inputs, constants), params, {})


def _fixed_values(proto: onnx.GraphProto, graph: OnnxGraph) -> set[str]:
    """Return what training must leave alone: statistics, scales, scalars, and PyTorch's buffers."""
    kinds = {
        value.name: entry.value
        for value in (*proto.value_info, *proto.input)
        for entry in value.metadata_props
        if entry.key == _TORCH_KIND
    }
    names = {name for name, kind in kinds.items() if kind != "PARAMETER"}
    names.update(tensor.name for tensor in proto.initializer if not tensor.dims and tensor.name not in kinds)
    for node in graph.walk():
        names.update(name for index, name in enumerate(node.inputs) if node.operator.is_fixed(index))
    return names


def _load_constants(graph: onnx.GraphProto, folder: Path) -> None:
    """Bring in the tensors that nodes and subgraphs keep in other files."""
    for node in graph.node:
        for attribute in node.attribute:
            for tensor in filter(uses_external_data, (attribute.t, *attribute.g.initializer)):
                _require_inside(tensor, folder)
                load_external_data_for_tensor(tensor, os.fspath(folder))
            _load_constants(attribute.g, folder)


def _require_inside(tensor: onnx.TensorProto, folder: Path) -> None:
    if uses_external_data(tensor):
        location = ExternalDataInfo(tensor).location
        if not (folder / location).resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"keeps {tensor.name!r} in {location}, which is outside the model's folder")


def _read(tensor: onnx.TensorProto, folder: Path) -> np.ndarray:
    try:
        return onnx.numpy_helper.to_array(tensor, os.fspath(folder))
    except _ONNX_ERRORS as error:
        raise ValueError(f"its tensor {tensor.name!r} cannot be read ({error})") from error
