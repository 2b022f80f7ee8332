"""Round as the IPU's float16 and float8 do: stochastically, and with overflow that gives no infinity.

Random bits are a hash of the key, the operation, the enclosing trips and an element's index in its
whole tensor, so they never depend on a split. A hash costs about as much as the cast itself.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipujax import ops
from ipujax.graph import accelerators
from ipujax.graph.ir import Node, Shape, Value
from ipujax.graph.scaled import without_saturation
from ipujax.ops.across import shard_index
from ipujax.ops.pointwise import RUNNING_MEAN
from ipujax.ops.rule import NARROW
from ipujax.ops.tensor import Narrow
from ipujax.runtime.watch import Watch

_LARGEST_FLOAT16 = 65504.0


class Rounding(NamedTuple):
    """This narrows results as the options ask, with the random bits of the current point of a run."""

    seed: jax.Array | None = None  # None rounds to nearest
    overflow: str = "inf"
    uids: Mapping[int, int] = {}  # in a call: the node that each of the outlined function's stands for
    micro_batch: jax.Array | None = None  # the number of the one that a pipeline is working on
    watch: Watch | None = None

    @staticmethod
    def of(key: jax.Array | None, overflow: str, watch: Watch | None = None) -> "Rounding":
        seed = None if key is None else jax.random.bits(key, (), jnp.uint32)
        return Rounding(seed, overflow, watch=watch)

    @property
    def is_jax(self) -> bool:
        """Whether JAX's own narrow arithmetic will do."""
        return self.seed is None and not self.finds_overflows

    @property
    def finds_overflows(self) -> bool:
        """Whether an overflow must be told from an infinity that an operand had."""
        return self.overflow != "inf" or self.watch is not None

    def watching(self, change: Callable[[Watch], Watch]) -> "Rounding":
        """Move the watch, if there is one."""
        return self if self.watch is None else self._replace(watch=change(self.watch))

    def fold(self, number: Any) -> "Rounding":
        """Derive independent bits for one operation, trip or micro-batch."""
        if self.seed is None:
            return self
        if isinstance(number, int):  # one addition, since there is one of these for each operation
            return self._replace(seed=self.seed + _mix(np.array([number], np.uint32))[0])
        return self._replace(seed=_mix(_mix(self.seed) + number.astype(jnp.uint32)))

    def of_node(self, node: Node) -> "Rounding":
        return self.fold(self.uids.get(node.uid, node.uid))

    def is_stochastic(self, node: Node) -> bool:
        return self.seed is not None or _is_short_mean(node)

    def applies_to(self, node: Node) -> bool:
        """Return whether a node is narrow arithmetic, which the IPU rounds otherwise than JAX does."""
        if _is_short_mean(node):
            return True
        if self.is_jax or not node.outputs or node.outputs[0].dtype not in NARROW:
            return False
        # A combiner's overflow in float8 is a NaN like any other.
        return ops.traits(node).rounds or (ops.combines(node) and node.outputs[0].dtype == jnp.float16)

    def apply(
        self, node: Node, operands: list[Any], compute: Callable[[Node, Any], list[Any]], starts: Any = 0
    ) -> list[Any]:
        """Run `compute(node, operands)` as the IPU does: in float32, and narrowed once."""
        if not self.applies_to(node):
            return compute(node, operands)
        finite = (jnp.isfinite(x) if ops.is_pointwise(node) else jnp.isfinite(x).all() for x in operands)
        from_finite = self.finds_overflows and functools.reduce(jnp.logical_and, finite)
        result, *others = compute(*widened(node, operands))
        narrowed = self.narrow_result(node, result, from_finite, starts)
        if self.watch and (unsaturated := without_saturation(node)):
            (result,) = compute(*widened(unsaturated, operands))
        self.mark(node, result, narrowed, from_finite)
        return [narrowed, *others]

    def mark(self, node: Node, wide: jax.Array, narrowed: jax.Array, from_finite: Any) -> None:
        """Show a result to the watch, if there is one."""
        if self.watch and narrowed.dtype in NARROW:
            self.watch.result(node, wide, narrowed, from_finite)

    def narrow_result(self, node: Node, x: jax.Array, from_finite: Any = False, starts: Any = 0) -> jax.Array:
        """Narrow a node's result. A shard's elements are counted as in the whole tensor."""
        if self.seed is None and self.micro_batch is not None and _is_short_mean(node):
            # Without a key, the mean's own bits make each step round differently.
            bits = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
            seed = _mix(_mix(bits) + self.micro_batch.astype(jnp.uint32))
            return self._replace(seed=seed).narrow_result(node, x, from_finite, starts)
        value = node.outputs[0]
        shape = whole_shape(value)
        cuts = value.sharding.cuts if value.sharding and self.seed is not None else ()
        for dim, cut in enumerate(cuts):
            if cut:
                step = np.uint32(value.shape[dim] * math.prod(shape[dim + 1 :]) % 2**32)
                starts = starts + shard_index(cut.axes).astype(jnp.uint32) * step
        return self.of_node(node).narrow(x, shape, from_finite, starts, value.dtype)

    def of_partial_sums(self, node: Node, tile: Any = None) -> Narrow:
        """Return the function that rounds the running sums of a whole product, or of one tile's block."""

        def narrow(x: jax.Array, number: Any) -> jax.Array:
            own = self.of_node(node) if tile is None else self.of_node(node).fold(tile)
            narrowed = own.fold(number).narrow(x, node.outputs[0].shape if tile is None else x.shape)
            if self.watch:
                self.watch.partial_sums(node, x, narrowed)
            return narrowed

        return narrow

    def narrow(
        self, x: jax.Array, shape: Shape, from_finite: Any = False, starts: Any = 0, dtype: Any = jnp.float16
    ) -> jax.Array:
        """Round to a narrow type. `x` is a tensor of this shape, or `[tile, *block]`.

        `starts` is then the flat index of each block's first element. An infinite `x` has overflowed only
        where it came `from_finite` operands. Float8 has no infinity, so there any is an overflow.
        """
        is_float8 = jnp.dtype(dtype).itemsize == 1
        if is_float8 and self.overflow == "saturate":
            largest = float(jnp.finfo(dtype).max)
            x = jnp.clip(x, -largest, largest)
        if self.seed is None:
            narrowed = x.astype(dtype)
        else:
            indices = _indices(x.shape[x.ndim - len(shape) :], shape) + starts
            narrowed = _stochastic(
                x.astype(jnp.float32), jnp.broadcast_to(_mix(indices + self.seed), x.shape), dtype
            )
        narrowed = accelerators.rounded(narrowed)
        if self.overflow == "inf" or dtype != jnp.float16:
            return narrowed
        return self.without_infinity(narrowed, jnp.isfinite(x) | from_finite)

    def without_infinity(self, x: jax.Array, from_finite: Any) -> jax.Array:
        instead = jnp.copysign(_LARGEST_FLOAT16, x) if self.overflow == "saturate" else jnp.nan
        return jnp.where(jnp.isinf(x) & from_finite, instead, x)


def _is_short_mean(node: Node) -> bool:
    """Return whether a node adds to a 16-bit mean of gradients, which rounding to nearest would stall."""
    return node.primitive is RUNNING_MEAN and node.outputs[0].itemsize == 2


def whole_shape(value: Value) -> Shape:
    """Return the shape of the tensor that a value is a shard of, or else its own."""
    return value.sharding.shape if value.sharding else value.shape


def widened(node: Node, operands: Sequence[Any]) -> tuple[Node, Sequence[Any]]:
    """Convert a narrow node and its operands to float32. A combiner of the user's keeps its types."""
    if not ops.traits(node).rounds:
        return node, operands
    wide = jnp.dtype(jnp.float32)
    narrow = NARROW | {node.outputs[0].dtype}
    operands = [jnp.asarray(x, wide) if v.dtype in narrow else x for x, v in zip(operands, node.inputs)]
    params = {key: wide if isinstance(given, np.dtype) else given for key, given in node.params.items()}
    return node.replace(params=params, outputs=(Value(node.outputs[0].shape, wide),)), operands


def _stochastic(x: jax.Array, bits: jax.Array, dtype: Any) -> jax.Array:
    """Add random bits below the last place, and truncate.

    Subnormals are first lifted to the lowest normal numbers, which have the same spacing.
    """
    smallest_normal = np.float32(jnp.finfo(dtype).smallest_normal)
    dropped_bits = jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant
    magnitude = jax.lax.abs(x)
    lift = jnp.where(magnitude < smallest_normal, smallest_normal, np.float32(0))
    raw = jax.lax.bitcast_convert_type(magnitude + lift, jnp.uint32) + (bits >> (32 - dropped_bits))
    rounded = jax.lax.bitcast_convert_type(raw & np.uint32(2**32 - 2**dropped_bits), jnp.float32) - lift
    return jnp.where(magnitude > 0, jnp.where(x < 0, -rounded, rounded), x).astype(dtype)


def _indices(padded: Shape, shape: Shape) -> Any:
    strides = (np.uint32(math.prod(shape[axis + 1 :]) % 2**32) for axis in range(len(shape)))
    return sum(jax.lax.broadcasted_iota(jnp.uint32, padded, axis) * step for axis, step in enumerate(strides))


def _mix(x: Any) -> Any:
    """Hash one to one, so that high bits depend on every input bit. The constants are MurmurHash3's."""
    x = x * np.uint32(0x85EBCA6B)
    return (x ^ (x >> 15)) * np.uint32(0xC2B2AE35)
