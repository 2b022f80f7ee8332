"""An outlined function is a graph that several nodes call, so that passes work on it only once."""

from dataclasses import dataclass

from jax.extend import core

from ipujax.graph.ir import Graph, Node

CALL = core.Primitive("outlined")


@dataclass(frozen=True, eq=False)
class OutlinedFunction:
    """An outlined function holds the graph that its calls share."""

    graph: Graph

    def call(self, alike: Graph) -> Node:
        """Return a call that replaces a graph of the same structure, and keeps its `uids` for rounding."""
        uids = {own.uid: other.uid for own, other in zip(self.graph.nodes, alike.nodes, strict=True)}
        last = alike.nodes[-1]
        params = {"outlined": self, "uids": uids}
        return Node(CALL, alike.inputs, alike.outputs, params, last.scope, last.traceback, last.uid)
