"""The rule of a user's own kernel has its batch axes as factors, then the letters of its signature."""

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.core
import numpy as np

from ipujax.graph.build import build_graph
from ipujax.graph.ir import Graph, Node, Shape, Value, total_bytes
from ipujax.graph.kernels import KernelDefinition, Mapped, unbatched
from ipujax.graph.signature import letters
from ipujax.hardware import System
from ipujax.ops.dimensions import dimensions, from_rule
from ipujax.ops.indexing import is_indexed
from ipujax.ops.registry import register
from ipujax.ops.rule import Group, Rule
from ipujax.ops.tensor import Tensor, Tile
from ipujax.ops.views import regroups_axes
from ipujax.timing import Count, Work


@dataclass(frozen=True, kw_only=True)
class UserKernel(Rule):
    """This rule's groups are the batch axes together, then each letter that may be cut."""

    definition: KernelDefinition
    cut: tuple[str, ...]  # the letter of each group after the first
    constant_bytes: int  # of the arrays that the function closes over, which every tile has

    kernel: ClassVar[str] = "user"

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        return Work(launches=1, stated_cycles=block[0] * self.definition.cycles(self._named(block)))

    def scratch_bytes(self, block: Sequence[Count]) -> Count:
        formula = self.definition.temporary_bytes
        return 0 if formula is None else np.ceil(formula(self._named(block))).astype(int)

    def table_bytes(self, counts: Shape, serial_splits: Shape) -> int:
        return self.constant_bytes

    def runs_on_tiles(self, node: Node) -> bool:
        return not node.has_effects  # which would also happen for the padding

    def on_tile(self, node: Node, blocks: Sequence[Any], tile: Tile) -> list[Any]:
        return node.apply(*blocks)

    def finish(self, node: Node, partial: Any) -> jax.Array:
        return partial

    def _named(self, block: Sequence[Count]) -> dict[str, Count]:
        names = self.definition.signature.names
        whole = self.sizes[len(self.sizes) - len(names) :]
        return dict(zip(names, whole)) | dict(zip(self.cut, block[1:]))


class _KernelBody(NamedTuple):
    cut: tuple[str, ...]
    constant_bytes: int


def user_kernel(node: Node, system: System, partials: str) -> Rule:
    """Return the rule of a kernel, which may cut its batch axes and the letters that `_inspected` allows."""
    definition: KernelDefinition = node.params["kernel"]
    mapped: Mapped = node.params["mapped"]
    signature = definition.signature
    types = unbatched([jax.core.ShapedArray(value.shape, value.dtype) for value in node.inputs], mapped)
    body = _inspected(definition, tuple(types), node.params["weak"], system)
    batch = tuple(range(len(mapped)))
    factors = {name: len(batch) + number for number, name in enumerate(signature.names)}
    cuttable = {*batch, *(factors[name] for name in body.cut)}
    sizes = {}

    def tensor(value: Value, leading: Sequence[int], axes: str) -> Tensor:
        own = [*leading, *(factors[name] for name in letters(axes))]
        sizes.update(zip(own, value.shape))
        return Tensor.of(value, [factor if factor in cuttable else None for factor in own])

    operands = tuple(
        tensor(value, [factor for factor in batch if mapped[factor][position]], axes)
        for position, (value, axes) in enumerate(zip(node.inputs, signature.operands))
    )
    results = tuple(tensor(value, batch, axes) for value, axes in zip(node.outputs, signature.results))
    # With a group that cannot be cut, the search tries each split of even one letter.
    letter_groups = [Group((factors[name],), serial=True) for name in body.cut] or [Group(())]
    return UserKernel(
        sizes=tuple(sizes[factor] for factor in range(len(sizes))),
        operands=operands,
        results=results,
        groups=(Group(batch, serial=True), *letter_groups),
        definition=definition,
        cut=body.cut,
        constant_bytes=body.constant_bytes,
    )


@functools.lru_cache(2**8)
def _inspected(
    definition: KernelDefinition, types: tuple[Any, ...], weak: tuple[bool, ...], system: System
) -> _KernelBody:
    """Return the letters that may be cut, and the bytes of the function's constants.

    Those are the letters of an operand and of every result, unless the function is seen to need all of one.
    """
    signature = definition.signature
    graph = build_graph(definition.traced(types, weak)[0])
    cut = []
    for name in signature.names:
        if all(name in axes for axes in signature.results):
            given = zip(graph.inputs, map(letters, signature.operands))
            along = {value: axes.index(name) for value, axes in given if name in axes}
            if along and not _needs_whole_axis(graph, along, system):
                cut.append(name)
    return _KernelBody(tuple(cut), total_bytes(graph.given()[len(graph.inputs) :]))


def _needs_whole_axis(graph: Graph, along: dict[Value, int], system: System) -> bool:
    """Return whether a function sums, sorts, slices or shifts along an axis.

    The axis is followed from the inputs that have it, but not into loops, or through lookups.
    """
    for node in graph.nodes:
        if along.keys().isdisjoint(node.inputs) or node.bodies or is_indexed(node):
            continue
        found = dimensions(node, system)
        if found is None:
            continue
        read = zip(node.inputs, found.operands)
        factors = {
            own[along[value]] for value, own in read if value in along and value.shape[along[value]] > 1
        }
        if None in factors and regroups_axes(node):
            continue
        if None in factors or not factors.isdisjoint(found.reduced):
            return True
        for value, own in zip(node.outputs, found.results):
            along.update((value, dim) for dim, factor in enumerate(own) if factor in factors)
    return False


register("kernel", rule=user_kernel, dimensions=from_rule, weight_operands=range(sys.maxsize))
