"""The fallback, for an operation whose FLOPs are known."""

from collections.abc import Sequence
from dataclasses import dataclass

from ipujax.hardware import System
from ipujax.ops.generic import Generic
from ipujax.timing import Count, Work


@dataclass(frozen=True)
class Counted(Generic):
    """Its FLOPs take what they would at the float32 peak, on top of the time for its data."""

    operations: int = 0

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        return super().work(block, cuts, system).plus(Work(float32_macs=self.operations / 2 / cuts[0]))

    def flops(self) -> int:
        return self.operations
