"""`ipujax.models.ResNet50` as the published runs trained it and served it."""

import bisect
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import path_aware_map

import ipujax
from ipujax.models import ResNet50

IMAGE_SHAPE = 224, 224, 3
BLOCKS = 16


@functools.cache  # so that runs with the same stages can share a trace
def training_loss(stage_ends: tuple[int, ...]) -> tuple[Callable[..., Any], Any]:
    """Return the float16 loss and its variables. Its stages share an IPU, and end after these blocks."""
    model, variables = _model("float16")
    stages = {f"layer_{block}": bisect.bisect_left(stage_ends, block) for block in range(BLOCKS)}
    stages |= {"stem": 0, "head": len(stage_ends)}

    def marked(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, nn.BatchNorm):  # Flax would widen it, but the runs were all float16
            object.__setattr__(context.module, "force_float32_reductions", False)
        if context.module.name not in stages:
            return method(*args, **kwargs)
        with ipujax.virtual_graph(0), ipujax.pipeline_stage(stages[context.module.name]):
            return method(*args, **kwargs)

    def loss(params: Any, state: Any, batch: Any) -> Any:
        variables, images = {"params": params, "batch_stats": state}, batch[0].astype(jnp.float16) / 255
        with nn.intercept_methods(marked):
            logits, changed = model.apply(variables, images, train=True, mutable=["batch_stats"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), batch[1])
        return losses.mean(), changed["batch_stats"]

    return loss, variables


def inference(dtype: str, matrix_dtype: str) -> tuple[Callable[..., Any], Any]:
    """Return the forward pass, with each batch norm folded into a bias, and its parameters.

    The kernels inside the blocks have the `matrix_dtype`.
    """
    model, variables = _model(dtype)

    def folded(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if context.method_name != "__call__" or not isinstance(module, nn.BatchNorm | nn.Conv):
            return method(*args, **kwargs)
        if isinstance(module, nn.BatchNorm):
            return args[0] + module.get_variable("params", "bias")
        kernel = module.get_variable("params", "kernel")
        return jax.lax.conv_general_dilated(
            args[0].astype(kernel.dtype),
            kernel,
            (module.strides,) * 2,  # pyright: ignore[reportArgumentType]
            "SAME",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            preferred_element_type=dtype,
        )

    def predict(params: Any, images: jax.Array) -> Any:
        with nn.intercept_methods(folded):
            return model.apply({"params": params}, images)

    def stored(path: tuple[Any, ...], weight: Any) -> Any:
        if path[-1] == "scale":
            return None
        is_narrow = path[-1] == "kernel" and path[0] not in ("stem", "head")
        return jax.ShapeDtypeStruct(weight.shape, matrix_dtype if is_narrow else dtype)

    return predict, path_aware_map(stored, variables["params"])


@functools.cache
def _model(dtype: str) -> tuple[ResNet50, Any]:
    model = ResNet50(dtype=dtype, param_dtype=dtype)
    return model, jax.eval_shape(
        model.init, jax.random.key(0), jax.ShapeDtypeStruct((1, *IMAGE_SHAPE), dtype)
    )
