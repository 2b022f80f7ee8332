"""Price the operations that are known only by their sizes: random keys, empty arrays, and the fallback."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ipujax.graph.ir import Node, Value
from ipujax.hardware import System
from ipujax.ops.operation_counts import operation_count
from ipujax.ops.pointwise import float32_slots
from ipujax.ops.registry import register
from ipujax.ops.rule import Group, Rule, Traffic, total_itemsize, worker_slots
from ipujax.ops.tensor import Tensor
from ipujax.timing import Count, Work

_ACCESS_BYTES = 8  # that one slot loads or stores
_FALLBACK_SLOTS = 8  # for each element and each doubling of the size, as in an FFT


@dataclass(frozen=True)
class Generic(Rule):
    """This rule spreads the largest tensor over the tiles, and the others with it."""

    slots_per_element: float = 0.0
    rough: bool = False
    operations: int = 0  # if known: they take what they would at the float32 peak

    coupling: ClassVar[str] = "all_to_all"

    def may_stay(self, operand: int) -> bool:
        return False

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        slots = worker_slots(block[0], system) * self.slots_per_element
        return Work(launches=1, vector_slots=slots, float32_macs=self.operations / 2 / cuts[0])

    def flops(self) -> int:
        return self.operations

    def coupling_traffic(self, block: Sequence[Count], cuts: Sequence[Count]) -> Traffic:
        rounds = np.where(self.rough & (cuts[0] > 1), 1, 0)
        return Traffic(rounds * block[0] * total_itemsize(self.results), rounds)


def generic(node: Node, system: System, partials: str, slots: float | None = None) -> Rule:
    """Return the rule that charges so many slots for each element. Without them, the price is rough."""
    values = (*node.inputs, *node.outputs)
    shape = max(values, key=lambda value: value.size).shape if values else ()
    is_empty = any(not value.size for value in values)
    rough = slots is None and not is_empty
    if rough and (estimate := node.params.get("cost_estimate")):
        slots = _estimated_slots(estimate) / math.prod(shape)
    elif slots is None:
        slots = _FALLBACK_SLOTS * math.log2(2 + math.prod(shape)) if rough else 1
    factors = tuple(range(len(shape))) if math.prod(shape) else ()

    def tensor(value: Value) -> Tensor:
        return Tensor.of(
            value,
            [factor if factor in factors and size > 1 else None for factor, size in enumerate(value.shape)],
        )

    return Generic(
        sizes=shape,
        operands=tuple(map(tensor, node.inputs)),
        results=tuple(map(tensor, node.outputs)),
        groups=(Group(factors),),
        coupled=factors if rough else (),
        slots_per_element=slots,
        rough=rough,
        operations=operation_count(node),
    )


def _estimated_slots(estimate: Any) -> float:
    """Return the slots for a Pallas kernel's memory accesses and its transcendentals, priced as `exp`."""
    return estimate.bytes_accessed / _ACCESS_BYTES + estimate.transcendentals * float32_slots("exp")


class BySize(NamedTuple):
    """This gives the rule of an operation that takes so many slots for each element."""

    slots: float

    def __call__(self, node: Node, system: System, partials: str) -> Rule:
        return generic(node, system, partials, self.slots)


# Keys stand for seeds of the hardware generator, which cost next to nothing.
register("random_fold_in random_seed random_split rng_bit_generator", rule=BySize(1))
register("rng_uniform", rule=BySize(2), is_stateful=True)
register("random_gamma random_poisson", rule=BySize(100))
register("debug_callback debug_print io_callback pure_callback", is_callback=True)
