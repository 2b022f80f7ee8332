"""Pooling and its gradients. Blocks that a window spans swap halos."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ipujax.graph.ir import Node
from ipujax.hardware import System
from ipujax.ops.rule import Group, Rule, Tensor, lanes, worker_slots
from ipujax.timing import Count, Work, ceil_div

NAMES = (
    "reduce_window", "reduce_window_max", "reduce_window_min", "reduce_window_sum", "select_and_gather_add",
    "select_and_scatter", "select_and_scatter_add",
)  # fmt: skip


@dataclass(frozen=True)
class Window(Rule):
    slots_per_vector: int = 0
    window: int = 1

    kernel: ClassVar[str] = "pooling"

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        (positions, channels), split = block, cuts[0] > 1
        itemsize = self.operands[0].itemsize
        vectors = worker_slots(positions * ceil_div(channels, lanes(itemsize)), system)
        return Work(
            launches=1,
            vector_slots=vectors * self.window * self.slots_per_vector,
            # The halo is at most a window for each position on the edge of a square block.
            exchange_bytes=split * positions**0.5 * self.window * channels * itemsize,
            exchanges=1 * split,
        )

    def flops(self) -> int:
        return math.prod(self.sizes) * self.window


def window(node: Node, system: System, partials: str) -> Rule:
    params = node.params
    scatters = node.name.startswith("select_and_scatter")
    pooled = node.inputs[node.name == "select_and_scatter"] if scatters else node.outputs[0]
    every = range(len(pooled.shape))

    def is_pooled(axis: int) -> bool:
        steps = (
            params[key][axis]
            for key in ("window_dimensions", "window_strides", "base_dilation")
            if key in params
        )
        return any(step != 1 for step in steps) or any(params["padding"][axis])

    coupled = tuple(filter(is_pooled, every))
    return Window(
        pooled.shape,
        tuple(Tensor.of(value, every if value.shape else ()) for value in node.inputs),
        tuple(Tensor.of(value, every) for value in node.outputs),
        (Group(coupled), Group(tuple(axis for axis in every if axis not in coupled))),
        coupled=coupled,
        slots_per_vector=5
        if node.name.startswith("select")
        else 2,  # load and combine; or compare and add too
        window=math.prod(params["window_dimensions"]),
    )
