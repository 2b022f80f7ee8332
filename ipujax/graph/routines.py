"""Routines: graphs that several nodes call, each on its own operands. Passes work on a routine once."""

from dataclasses import dataclass

from jax.extend import core

from ipujax.graph.ir import Graph, Node

CALL = core.Primitive("routine")


@dataclass(frozen=True, eq=False)
class Routine:
    graph: Graph

    def call(self, alike: Graph) -> Node:
        """A node that stands for a graph like the routine's. It keeps that graph's `uids`, for rounding."""
        uids = {own.uid: other.uid for own, other in zip(self.graph.nodes, alike.nodes, strict=True)}
        last = alike.nodes[-1]
        params = {"routine": self, "uids": uids}
        return Node(CALL, alike.inputs, alike.outputs, params, last.scope, last.traceback, last.uid)
