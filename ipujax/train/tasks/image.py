"""Classifying images. There is no reader for them, so this task is for estimates and tuning."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from ipujax.train.config import RunConfig
from ipujax.train.tasks.registry import register
from ipujax.train.tasks.task import Task, batch_arrays

_IMAGE_SHAPE = (224, 224, 3)  # ImageNet's usual crop


@register
class ImageClassification(Task):
    """A row is an image of bytes, as the host sends it, and its class."""

    inputs = "image"
    name = "classification"
    keys = ("outputs",)
    defaults: ClassVar[dict[str, Any]] = dict(
        optimizer="sgd", learning_rate=0.1, decay="cosine", warmup=0.05, weight_decay=1e-4
    )
    batch_size = 8

    def batch_shapes(self, config: RunConfig, rows: int) -> Any:
        ints, floats, _ = batch_arrays(rows)
        images = jax.ShapeDtypeStruct((rows, *_IMAGE_SHAPE), jnp.uint8)
        return {"images": images, "labels": ints(), "weights": floats()}

    def logits(self, config: RunConfig, model: Callable[..., Any], batch: Any) -> jax.Array:
        # Batch statistics are computed, but their running means are not kept from step to step.
        return model(batch, mutable=["batch_stats"])[0]
