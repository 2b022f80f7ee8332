"""Fourier transforms. PopLibs has none, so these are Cooley and Tukey's passes on the vector unit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ipujax.graph.ir import Node
from ipujax.hardware import System
from ipujax.ops.dimensions import from_rule
from ipujax.ops.operation_counts import operation_count
from ipujax.ops.registry import register
from ipujax.ops.rule import Group, Rule, Traffic, worker_slots
from ipujax.ops.tensor import Tensor
from ipujax.timing import Count, Work

# [derived] A complex multiply-add is two vector instructions, and its loads and stores take as long again.
_COMPLEX_MAC_SLOTS = 2
_MOVING_SLOTS = 2


@dataclass(frozen=True)
class Fourier(Rule):
    """Groups: the transformed axes, and the others. Cutting the first takes transpositions across tiles."""

    radices: tuple[float, ...] = ()  # how many elements each result of a pass combines
    operations: int = 0

    kernel: ClassVar[str] = "fourier"
    coupling: ClassVar[str] = "all_to_all"

    def may_stay(self, operand: int) -> bool:
        """A real signal may lie in more blocks than its spectrum has elements."""
        return self.operands[operand].shape == self.sizes

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        slots = sum((radix - 1) * _COMPLEX_MAC_SLOTS + _MOVING_SLOTS for radix in self.radices)
        steps = (self.results[0].itemsize / 8) ** 2 if self.results[0].itemsize > 8 else 1
        elements = worker_slots(block[0] * block[1], system)
        return Work(launches=max(len(self.radices), 1), vector_slots=elements * slots * steps)

    def coupling_traffic(self, block: Sequence[Count], cuts: Sequence[Count]) -> Traffic:
        rounds = np.where(cuts[0] > 1, len(self.coupled) + 1, 0)
        itemsize = max(self.operands[0].itemsize, self.results[0].itemsize)
        return Traffic(rounds * block[0] * block[1] * itemsize, rounds)

    def flops(self) -> int:
        return self.operations


def _radices(length: int) -> list[int]:
    """Return a pass for each prime factor, or those of Bluestein's three longer transforms if fewer."""
    primes, rest = [], length
    for divisor in range(2, math.isqrt(length) + 1):
        while rest % divisor == 0:
            primes.append(divisor)
            rest //= divisor
    if rest > 1:
        primes.append(rest)
    doublings = math.ceil(math.log2(2 * length))
    padded = [2] * round(3 * doublings * 2**doublings / length)
    return min(primes, padded, key=sum)


def fft(node: Node, system: System, partials: str) -> Rule:
    """Return the rule whose factors are the axes of the side with fewer elements, which is complex."""
    (signal,), (result,), lengths = node.inputs, node.outputs, node.params["fft_lengths"]
    sizes = min(signal.shape, result.shape, key=math.prod)
    every = tuple(range(len(sizes)))
    others, transformed = every[: len(sizes) - len(lengths)], every[len(sizes) - len(lengths) :]
    return Fourier(
        sizes=sizes,
        operands=(Tensor.of(signal, every),),
        results=(Tensor.of(result, every),),
        groups=(Group(transformed), Group(others)),
        coupled=transformed,
        radices=tuple(radix for length in lengths for radix in _radices(length)),
        operations=operation_count(node),
    )


register("fft", rule=fft, dimensions=from_rule)
