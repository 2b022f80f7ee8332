"""What PyTorch's exporter, which is made for inference, would lose of a training step.

Left alone, it turns batch statistics into running ones, drops attention's dropout, and lets gradients through
`detach`, `no_grad` and an embedding's padding row. The translations here keep all that.
"""

# pyright: reportMissingImports=false

import operator
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import onnx_ir
import torch
from onnxscript import opset18

from ipujax.importers.onnx.operators import registry
from ipujax.importers.onnx.operators.attention import attend, scaled_scores
from ipujax.importers.onnx.operators.elementwise import dropout
from ipujax.importers.onnx.operators.registry import Array

op: Any = opset18
_aten: Any = torch.ops.aten


@registry.operator("ipujax.StopGradient")
def stop_gradient(x: Array) -> Array:
    return x if registry.is_known(x) else jax.lax.stop_gradient(x)


@registry.operator("ipujax.Attention")
def attention(
    q: Array, k: Array, v: Array, *masks: Array, new_key: Any, is_causal: int, ratio: float, scale: Any = None
) -> Array:
    """Compute PyTorch's `scaled_dot_product_attention`."""

    def softmax(x: Array) -> Array:
        return dropout(jax.nn.softmax(x), ratio, training=True, new_key=new_key)[0]

    if is_causal:
        masks = *masks, jax.numpy.tri(q.shape[-2], k.shape[-2], dtype=np.bool_)
    return attend(scaled_scores(q, k, scale), masks, v, softmax)[0]


def _ours(name: str, *inputs: Any, **attributes: Any) -> Any:
    """Emit one of our operators. The exporter records only those that it knows, so one of them is renamed."""
    result: Any = op.Sum(*inputs)
    node = result.producer()
    node.domain, node.op_type = "ipujax", name
    node.attributes.update((each.name, each) for each in onnx_ir.convenience.convert_attributes(attributes))
    return result


def _stop_gradient(x: Any) -> Any:
    return _ours("StopGradient", x)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    masks = () if attn_mask is None else (attn_mask,)
    attributes = {"is_causal": int(is_causal), "ratio": float(dropout_p), "scale": scale}
    return _ours("Attention", query, key, value, *masks, **attributes)


def _embedding(
    weight: Any, indices: Any, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Any:
    if scale_grad_by_freq:
        raise ValueError("an embedding with scale_grad_by_freq cannot be imported")
    rows = op.Gather(weight, indices)
    if padding_idx < 0:
        return rows
    is_padding = op.Equal(indices, op.CastLike(op.Constant(value_int=padding_idx), indices))
    return op.Where(op.Unsqueeze(is_padding, [-1]), _stop_gradient(rows), rows)


def _training_batch_norm(
    x: Any, weight: Any, bias: Any, old_mean: Any, old_var: Any, training: bool, momentum: float, eps: float
) -> tuple[Any, ...]:
    """Normalise by the batch's statistics. The running variance takes the unbiased one, as in PyTorch."""
    assert training

    def number(value: float) -> Any:
        return op.CastLike(op.Constant(value_float=value), old_mean)

    weight = op.Expand(number(1.0), op.Shape(old_mean)) if weight is None else weight
    bias = op.Expand(number(0.0), op.Shape(old_mean)) if bias is None else bias
    # With no momentum, ONNX's running statistics are the batch's own.
    attributes = {"epsilon": eps, "momentum": 0.0, "training_mode": 1}
    y, mean, var = op.BatchNormalization(x, weight, bias, old_mean, old_var, **attributes)
    count = op.CastLike(op.Div(op.Size(x), op.Size(old_mean)), old_mean)
    unbiased = op.Mul(var, op.Div(count, op.Sub(count, number(1.0))))
    running = (
        op.Add(op.Mul(old, number(1 - momentum)), op.Mul(_stop_gradient(new), number(momentum)))
        for old, new in ((old_mean, mean), (old_var, unbiased))
    )
    return y, mean, var, *running


@torch.library.custom_op("ipujax::stop_gradient", mutates_args=())
def _marker(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


torch.library.register_fake(_marker, torch.empty_like)
_MARKER = torch.ops.ipujax.stop_gradient.default  # pyright: ignore[reportAttributeAccessIssue]

TRANSLATIONS = {
    _MARKER: _stop_gradient,
    _aten.scaled_dot_product_attention.default: _attention,
    _aten.embedding.default: _embedding,
    _aten._native_batch_norm_legit_functional.default: _training_batch_norm,
}


def mark_stopped_gradients(program: torch.export.ExportedProgram) -> None:
    """Put a marker after each `detach` and each result of a `no_grad` block, which the exporter drops."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in list(filter(_stops_gradient, module.graph.nodes)):
                with module.graph.inserting_after(node):
                    marker = module.graph.call_function(_MARKER, (node,))
                marker.meta.update(node.meta)
                node.replace_all_uses_with(marker, lambda user, marker=marker: user is not marker)
            module.recompile()


def _stops_gradient(node: torch.fx.Node) -> bool:
    value = node.meta.get("val")
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return False
    if node.target is operator.getitem:
        block: Any = node.args[0]
        return block.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not block.args[0]
    return node.target is _aten.detach.default


def own_derivatives(outputs: Iterable[torch.Tensor]) -> set[str]:
    """Name the `torch.autograd.Function`s behind some results. An export holds only their forward passes."""
    seen, waiting = set(), [each.grad_fn for each in outputs]
    while waiting:
        if (step := waiting.pop()) is not None and step not in seen:
            seen.add(step)
            waiting += (earlier for earlier, _ in step.next_functions)
    own = (step for step in seen if isinstance(step, torch.autograd.function.BackwardCFunction))
    return {type(step).__name__.removesuffix("Backward") for step in own}
