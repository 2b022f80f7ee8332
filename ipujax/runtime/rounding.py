"""The IPU's float16: stochastic rounding, and overflow without infinity.

Random bits are a hash of the key, the operation, the enclosing trips and an element's index in its
whole tensor, so they never depend on a split. A hash costs about as much as the cast itself.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.ir import Shape

_LARGEST = 65504.0
_EXPONENTS = 113, 142  # float32's biased exponents of float16's normal numbers
_MANTISSA_BITS = 10


class Rounding(NamedTuple):
    seed: jax.Array | None = None  # None rounds to nearest
    overflow: str = "inf"

    @staticmethod
    def of(key: jax.Array | None, overflow: str) -> "Rounding":
        return Rounding(None if key is None else jax.random.bits(key, (), jnp.uint32), overflow)

    @property
    def is_jax(self) -> bool:
        return self.seed is None and self.overflow == "inf"

    def fold(self, number: Any) -> "Rounding":
        """Independent bits for one operation, trip or piece."""
        if self.seed is None:
            return self
        number = np.uint32(number) if isinstance(number, int) else number.astype(jnp.uint32)
        return self._replace(seed=_mix(self.seed + _mix(jnp.asarray(number) + np.uint32(0x9E3779B9))))

    def narrow(self, x: jax.Array, shape: Shape, from_finite: Any = False) -> jax.Array:
        """Round to float16. `x` is a tensor of this shape, or its mosaic.

        An infinite `x` has overflowed only where it came `from_finite` operands.
        """
        if self.seed is None:
            narrowed = x.astype(jnp.float16)
        else:
            narrowed = _stochastic(x.astype(jnp.float32), _mix(_mix(_indices(x.shape, shape)) ^ self.seed))
        if self.overflow == "inf":
            return narrowed
        instead = jnp.copysign(_LARGEST, narrowed) if self.overflow == "saturate" else jnp.nan
        return jnp.where(jnp.isinf(narrowed) & (jnp.isfinite(x) | from_finite), instead, narrowed)


def _stochastic(x: jax.Array, bits: jax.Array) -> jax.Array:
    """Adding random bits and truncating is biased on subnormals, so count in units of the last place."""
    magnitude = jnp.abs(x)
    exponent = jnp.clip(jax.lax.bitcast_convert_type(magnitude, jnp.int32) >> 23, *_EXPONENTS)
    ulp = jax.lax.bitcast_convert_type((exponent - _MANTISSA_BITS) << 23, jnp.float32)
    per_ulp = jax.lax.bitcast_convert_type((254 + _MANTISSA_BITS - exponent) << 23, jnp.float32)
    units = magnitude * per_ulp
    below = jnp.floor(units)
    uniform = (bits >> 8).astype(jnp.int32).astype(jnp.float32) * np.float32(2.0**-24)
    return jnp.copysign(jnp.where(uniform < units - below, below + 1, below) * ulp, x).astype(jnp.float16)


def _indices(padded: Shape, shape: Shape) -> jax.Array:
    index = jnp.zeros(padded, jnp.uint32)
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        index += jax.lax.broadcasted_iota(jnp.uint32, padded, axis) * stride
    return index


def _mix(x: jax.Array) -> jax.Array:
    """A bijection in which each bit of the input flips half the output, with MurmurHash3's constants."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
