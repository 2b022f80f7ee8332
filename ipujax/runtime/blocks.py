"""A tensor as its tiles hold it, and the exchange that cuts it another way."""

from collections.abc import Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.ir import Shape
from ipujax.plan.tiles.layout import block_shape


class Blocks(NamedTuple):
    """Equal blocks, one for each tile, laid side by side in a `mosaic`.

    That is `[blocks, block]` along each axis with the two merged, which XLA runs far better than an
    array with a leading tile axis. Padding lies at the end of each axis, and may hold anything.
    """

    mosaic: Any
    shape: Shape
    counts: Shape

    @staticmethod
    def cut(array: Any, shape: Shape, counts: Shape) -> "Blocks":
        """From an array that is padded, along each axis, either fully or not at all."""
        return Blocks(padded(array, mosaic_shape(shape, counts), 0), shape, counts)

    def exchanged(self, counts: Shape, fill: Any = None, is_costly: bool = False) -> "Blocks":
        """The blocks of another layout. With a `fill`, that is what their padding holds.

        XLA fuses a value's making into a pad, and then cannot vectorise along a padded last axis. So a
        value that `is_costly` to make is padded there with a copy of its own first columns.
        """
        wanted = mosaic_shape(self.shape, counts)
        if wanted == self.shape:
            return Blocks(self.whole(), self.shape, counts)
        now = self.mosaic.shape
        array = self.unpadded(
            [axis for axis, size in enumerate(now) if size != wanted[axis] or fill is not None]
        )
        if is_costly and array.shape[-1] < wanted[-1] <= 2 * array.shape[-1]:
            array = jnp.concatenate([array, array[..., : wanted[-1] - array.shape[-1]]], -1)
            if fill is not None:
                array = jnp.where(
                    np.arange(wanted[-1]) < self.shape[-1], array, np.asarray(fill, array.dtype)
                )
        return Blocks(padded(array, wanted, 0 if fill is None else fill), self.shape, counts)

    def unpadded(self, axes: Container[int]) -> Any:
        now = getattr(self.mosaic, "shape", self.shape)
        limits = tuple(self.shape[axis] if axis in axes else size for axis, size in enumerate(now))
        return self.mosaic if limits == now else jax.lax.slice(self.mosaic, (0,) * len(limits), limits)

    def whole(self) -> Any:
        return self.unpadded(range(len(self.shape)))


def mosaic_shape(shape: Shape, counts: Shape) -> Shape:
    return tuple(size * count for size, count in zip(block_shape(shape, counts), counts))


def padded(array: Any, shape: Shape, fill: Any) -> Any:
    if getattr(array, "shape", shape) == shape:
        return array
    widths = [(0, size - now, 0) for size, now in zip(shape, array.shape)]
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(array)
        data = jax.lax.pad(data, np.zeros((), data.dtype), [*widths, (0, 0, 0)])
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return jax.lax.pad(array, np.asarray(fill, array.dtype), widths)
