"""Mark each float16 and float8 result in the trace of a run, so that `ipujax.numerics` can count it.

A mark is a primitive without results. It passes through the runtime's loops and maps like any other, and
is replaced by arithmetic before anything is compiled. A run that is not watched has none.
"""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching

from ipujax.graph import compat
from ipujax.graph.ir import Node, Value
from ipujax.graph.mesh import Axes, Shape, Sharding
from ipujax.ops.across import shard_index

Phase = Literal["forward", "backward", "update"]


@dataclass(frozen=True, eq=False)
class Site:
    """A site is a place in the program that narrows a result."""

    number: int  # in program order
    module: str
    source: str
    operation: str
    phase: Phase
    dtype: Any
    is_partial_sum: bool
    within: tuple[Hashable, ...]  # the loops, branches and calls around it, from the outermost
    task: int | None  # the first of a pipeline that runs it; any later one only recomputes it


@dataclass(frozen=True)
class Watch:
    """A watch knows where a run has got to. All the copies that a run makes share its `sites`."""

    mesh: Axes
    sites: dict[Hashable, Site] = field(default_factory=dict)
    within: tuple[tuple[Value, ...], ...] = ()  # the results of the enclosing loops, branches and calls
    task: int | None = None
    updated: Mapping[Value, str] | None = None  # in the update: the array that each result replaces
    blocks: Shape | None = None  # in strict execution: how many there are along each dimension
    counts: Any = True  # false for padding, and for work whose result is thrown away

    def where(self, counts: Any) -> Self:
        """Count only the elements for which this is true."""
        return dataclasses.replace(self, counts=counts if self.counts is True else self.counts & counts)

    def in_task(self, task: int) -> Self:
        return dataclasses.replace(self, task=task)

    def in_blocks(self, blocks: Shape) -> Self:
        """Expect results as `[block, *its shape]`, with the blocks in row-major order."""
        return dataclasses.replace(self, blocks=blocks)

    def in_update(self, updated: Mapping[Value, str]) -> Self:
        return dataclasses.replace(self, updated=updated)

    def inside(self, node: Node, results: Sequence[Value] = ()) -> Self:
        """Enter a body, which other nodes may share. A call also gives its body's `results`."""
        updated = self.updated and {own: self.updated.get(v, "") for own, v in zip(results, node.outputs)}
        return dataclasses.replace(self, within=(*self.within, node.outputs), updated=updated)

    def result(self, node: Node, wide: Any, narrowed: Any, from_finite: Any) -> None:
        own = self.where(_is_real(node.outputs[0], wide.shape, self.blocks, self.mesh))
        own._mark(node, False, wide, narrowed, from_finite)

    def partial_sums(self, node: Node, wide: Any, narrowed: Any) -> None:
        self._mark(node, True, wide, narrowed, False)

    def _mark(self, node: Node, is_partial_sum: bool, wide: Any, narrowed: Any, from_finite: Any) -> None:
        key = self.within, node.outputs[0], is_partial_sum
        if key not in self.sites:
            self.sites[key] = Site(
                number=len(self.sites),
                module=(self.updated or {}).get(node.outputs[0]) or node.scope.path,
                source=node.source,
                operation=node.name,
                phase=self._phase(node),
                dtype=narrowed.dtype,
                is_partial_sum=is_partial_sum,
                within=self.within,
                task=self.task,
            )
        if self.sites[key].task == self.task and wide.size:
            operands = jnp.asarray(wide, jnp.float32), narrowed, from_finite, self.counts
            mark_p.bind(*(jnp.broadcast_to(x, wide.shape) for x in operands), site=self.sites[key])

    def _phase(self, node: Node) -> Phase:
        if self.updated is not None:
            return "update"
        return "backward" if node.scope.transposed and not node.scope.recomputed else "forward"


def _is_real(value: Value, shape: Shape, blocks: Shape | None, mesh: Axes) -> Any:
    """Tell a tensor's own elements from the padding of blocks and shards, and from other IPUs' copies."""
    sharding = value.sharding or Sharding.whole(value.shape)
    copies = tuple(axis for axis in mesh if axis not in (*sharding.axes, *sharding.partial))
    is_real = shard_index(copies) == 0 if copies else True
    for dim, cut in enumerate(sharding.cuts):
        axis = len(shape) - len(value.shape) + dim
        index = jax.lax.broadcasted_iota(jnp.int32, shape, axis)
        if blocks:
            block = jax.lax.broadcasted_iota(jnp.int32, shape, 0)
            index += block // math.prod(blocks[dim + 1 :]) % blocks[dim] * shape[axis]
            is_real &= index < value.shape[dim]
        if cut and cut.is_padded:
            is_real &= index + shard_index(cut.axes) * value.shape[dim] < sharding.shape[dim]
    return is_real


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, site: Site) -> Any:
    stacked = (batching.bdim_at_front(x, dim, axis.size) for x, dim in zip(operands, dims))
    return mark_p.bind(*stacked, site=site), []


# Its operands have one shape: the result before and after narrowing, whether it came from finite operands,
# and whether it counts.
mark_p = Primitive("ipujax_mark")
mark_p.multiple_results = True
mark_p.def_abstract_eval(lambda *_, site: [])
compat.define_batching(mark_p, _batch)
