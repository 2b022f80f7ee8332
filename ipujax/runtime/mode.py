"""A mode says how a plan is run."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ipujax.graph.ir import Node
from ipujax.options import Options
from ipujax.runtime.rounding import Rounding
from ipujax.runtime.watch import Watch


class Mode(NamedTuple):
    """A mode holds the kind of execution, and the rounding at the current point of a run."""

    execution: str = "tiles"
    rounding: Rounding = Rounding()

    @staticmethod
    def of(options: Options, rounding_key: Any, watch: Watch | None = None) -> "Mode":
        return Mode(options.execution, Rounding.of(rounding_key, options.overflow, watch))

    def watching(self, change: Callable[[Watch], Watch]) -> "Mode":
        """Move the watch, if there is one."""
        return self._replace(rounding=self.rounding.watching(change))

    def fold(self, number: Any) -> "Mode":
        """Give a trip random bits of its own. None, as in a branch, changes nothing."""
        return self if number is None else self._replace(rounding=self.rounding.fold(number))

    def in_body(self, node: Node, trip: Any, is_taken: Callable[[], Any]) -> "Mode":
        """Enter one trip of a loop, or a branch."""
        return self.fold(trip).watching(lambda watch: watch.inside(node).where(is_taken()))

    def for_micro_batch(self, number: Any) -> "Mode":
        return self._replace(rounding=self.rounding.fold(number)._replace(micro_batch=number))

    def inside(self, call: Node) -> "Mode":
        """Enter a call, whose nodes round by the bits of those that they were outlined from."""
        mode = self._replace(rounding=self.rounding._replace(uids=call.params["uids"]))
        return mode.watching(lambda watch: watch.inside(call, call.params["outlined"].graph.outputs))


def transfer(node: Node, operands: list[Any], mode: Mode) -> list[Any]:
    """Run a node that crosses the chip's edge. A collective's sum is rounded like any other."""
    return mode.rounding.apply(node, operands, lambda wide, arrays: wide.apply(*arrays))
