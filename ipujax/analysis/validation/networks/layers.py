"""What the rebuilt networks share: a norm, and the base class of the families in `open_models.csv`."""

import bisect
import contextlib
from collections.abc import Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from ipujax import virtual_graph
from ipujax.analysis.validation.cells import Row

IMAGE_CLASSES = 1000
Shapes = tuple[jax.ShapeDtypeStruct, ...]


def standardised(x: jax.Array, axes: int | Sequence[int] = -1) -> jax.Array:
    """Return `x` with mean 0 and variance 1 along some axes. As in the runs, nothing is widened."""
    centred = x - x.mean(axes, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + 1e-3)


class Network(nn.Module):
    """A family's network, which takes the arrays of a micro-batch and returns its loss.

    A subclass reads its sizes from the `row`, whose settings are columns of their own.
    """

    row: Row
    dtype: str

    title: ClassVar[str]
    optimizer: ClassVar[optax.GradientTransformation]
    optimizer_dtype: ClassVar[str] = "float32"
    has_metrics: ClassVar[bool] = False  # which it returns beside the loss

    @nn.nowrap
    def batch(self, samples: int) -> Shapes:
        """Return the shapes of the network's arguments."""
        raise NotImplementedError

    @nn.nowrap
    def on_ipu_of(self, block: int) -> contextlib.AbstractContextManager[Any]:
        """Mark the IPU of a block. Blocks are counted from 0 through the whole network."""
        if not self.row.has("stage_starts"):
            return contextlib.nullcontext()
        return virtual_graph(bisect.bisect(self.row.counts("stage_starts"), block))

    @nn.nowrap
    def weights(self, *shape: int) -> jax.Array:
        return _Weights(shape, self.dtype)()

    @nn.nowrap
    def dense(self, x: jax.Array, features: int, bias: bool = True) -> jax.Array:
        return nn.Dense(features, bias, **self._types)(x)

    @nn.nowrap
    def conv(self, x: jax.Array, features: int, side: int = 1, stride: int = 1, **options: Any) -> jax.Array:
        return nn.Conv(features, (side, side), stride, **self._types, **options)(x)

    @nn.nowrap
    def up_conv(self, x: jax.Array, features: int) -> jax.Array:
        return nn.ConvTranspose(features, (2, 2), (2, 2), **self._types)(x)

    @nn.nowrap
    def layer_norm(self, x: jax.Array) -> jax.Array:
        return standardised(x) * self.weights(x.shape[-1]) + self.weights(x.shape[-1])

    @nn.nowrap
    def group_norm(self, images: jax.Array, groups: int) -> jax.Array:
        *others, channels = images.shape
        x = standardised(images.reshape(*others, groups, -1), (1, 2, 4)).reshape(images.shape)
        return x * self.weights(channels) + self.weights(channels)

    @nn.nowrap
    def dropout(self, x: jax.Array, rate: float) -> jax.Array:
        return nn.Dropout(rate, deterministic=False)(x)

    @nn.nowrap
    def drop_path(self, x: jax.Array, rate: float) -> jax.Array:
        """Drop whole samples of a residual branch."""
        return nn.Dropout(rate, range(1, x.ndim), deterministic=False)(x)

    @property
    def _types(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "param_dtype": self.dtype, "kernel_init": nn.initializers.zeros}


class _Weights(nn.Module):
    shape: tuple[int, ...]
    dtype: str

    @nn.compact
    def __call__(self) -> jax.Array:
        return self.param("values", nn.initializers.zeros, self.shape, jnp.dtype(self.dtype))
