"""Pooling and its gradients. Blocks that a window spans swap halos."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ipujax.graph.ir import Node, Value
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
    overlap: float = 1.0  # windows that an element lies in

    kernel: ClassVar[str] = "pooling"

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        (positions, channels), split = block, cuts[0] > 1
        itemsize = self.operands[0].itemsize
        vectors = worker_slots(positions * ceil_div(channels, lanes(itemsize)), system)
        return Work(
            launches=1,
            vector_slots=vectors * self.overlap * self.slots_per_vector,
            # The halo runs along the edge of a square block.
            exchange_bytes=split * positions**0.5 * self.overlap * channels * itemsize,
            exchanges=1 * split,
        )

    def flops(self) -> int:
        return round(math.prod(self.sizes) * self.overlap)


def window(node: Node, system: System, partials: str) -> Rule:
    params = node.params
    pooled = node.inputs[node.name == "select_and_scatter_add"]
    windows = node.inputs[node.name == "select_and_scatter"] if "scatter" in node.name else node.outputs[0]
    every = range(len(pooled.shape))

    def is_pooled(axis: int) -> bool:
        steps = (
            params[key][axis]
            for key in ("window_dimensions", "window_strides", "base_dilation")
            if key in params
        )
        return any(step != 1 for step in steps) or any(params["padding"][axis])

    def tensor(value: Value) -> Tensor:
        return Tensor.of(value, [axis if size > 1 else None for axis, size in enumerate(value.shape)])

    coupled = tuple(filter(is_pooled, every))
    return Window(
        pooled.shape,
        tuple(map(tensor, node.inputs)),
        tuple(map(tensor, node.outputs)),
        (Group(coupled), Group(tuple(axis for axis in every if axis not in coupled))),
        coupled=coupled,
        slots_per_vector=5
        if node.name.startswith("select")
        else 2,  # load and combine; or compare and add too
        overlap=math.prod(params["window_dimensions"]) * windows.size / pooled.size,
    )
