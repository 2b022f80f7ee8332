"""Connect the operands and results of `scan`, `while` and `cond` to their bodies, and run them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ipujax.graph import compat
from ipujax.graph.ir import Graph, Node, Placement, Value

RunBody = Callable[[int, jax.Array | None, list[Any], Callable[[], Any]], Sequence[Any]]


class Wiring(NamedTuple):
    """A wiring says which of a loop's or a branch's operands each of its bodies takes, and how."""

    operands: tuple[tuple[int, ...], ...]  # for each body, the operand behind each of its inputs
    carried: range  # operands that the first results replace after each trip
    sliced: range  # operands that a trip takes one row of
    trips: int  # as priced: a `while` loop's are only expected


def is_scan(node: Node) -> bool:
    """Return whether a node is a loop with a fixed number of trips, which may slice and stack rows."""
    return node.name == "scan"


def is_while(node: Node) -> bool:
    """Return whether a node is a loop whose first body says whether to go on."""
    return node.name == "while"


def is_cond(node: Node) -> bool:
    """Return whether a node is a branch, whose first operand chooses one of its bodies."""
    return node.name == "cond"


def is_checkpoint(node: Node) -> bool:
    """Return whether a node is a `jax.checkpoint` that has not been opened."""
    return node.name == "remat2"


def wiring(node: Node) -> Wiring:
    """Return how a loop or a branch meets its bodies."""
    count = len(node.inputs)
    if node.name == "scan":
        consts, carry = compat.scan_arity(dict(node.params))
        rows = range(consts + carry, count)
        return Wiring((tuple(range(count)),), range(consts, consts + carry), rows, node.params["length"])
    if node.name == "while":
        first = node.params["cond_nconsts"]
        carried = range(first + node.params["body_nconsts"], count)
        trips = node.scope.trips[0] if node.scope.trips else 1
        return Wiring(((*range(first), *carried), tuple(range(first, count))), carried, range(0), trips)
    return Wiring((tuple(range(1, count)),) * len(node.bodies), range(0), range(0), 1)


def gives_results(node: Node, body_index: int) -> bool:
    """Return whether a body's outputs are the node's results, as all are but a `while` loop's predicate."""
    return node.name != "while" or body_index == 1


def with_fixed_operands(loop: Node, number: int, body: Graph, operands: Mapping[Value, Value]) -> Node:
    """Return a loop with a new body at this number, which also takes these inputs from these operands."""
    params = dict(loop.params)
    if is_scan(loop):
        fixed, carried = compat.scan_arity(params)
        params |= {"num_consts": fixed + len(operands), "num_carry": carried}
    else:
        params["body_nconsts" if gives_results(loop, number) else "cond_nconsts"] += len(operands)
    start = params["cond_nconsts"] if number else 0
    bodies = list(loop.bodies)
    bodies[number] = body._replace(inputs=(*operands, *body.inputs))
    inputs = (*loop.inputs[:start], *operands.values(), *loop.inputs[start:])
    return loop.replace(inputs=inputs, params=params, bodies=tuple(bodies))


class Carry(NamedTuple):
    """A loop carries one value: as its operand, before and after a trip, and as its result."""

    first: Value
    before: Value
    after: Value
    last: Value


class Scan:
    """This is a scan taken apart, so that operands and results can be added or dropped. `node` rejoins it."""

    def __init__(self, loop: Node) -> None:
        wires, (body,) = wiring(loop), loop.bodies
        start, stop = wires.carried.start, wires.carried.stop
        self._loop = loop
        self.nodes = list(body.nodes)
        self.fixed = dict(zip(body.inputs[:start], loop.inputs))  # operands, by the body's input
        self.sliced = dict(zip(body.inputs[stop:], loop.inputs[stop:]))
        ends = loop.inputs[start:stop], body.inputs[start:stop], body.outputs, loop.outputs
        self.carried = list(map(Carry, *ends))
        carries = len(self.carried)
        self.stacked = dict(zip(loop.outputs[carries:], body.outputs[carries:]))  # rows, by result

    def placement(self, inner: Value) -> Placement:
        """Return where one of the body's inputs lives. One that has been added is with the loop."""
        (body,) = self._loop.bodies
        return body.placement(inner) if inner in body.inputs else self._loop.placement

    def body(self) -> Graph:
        """Return the body, with only the nodes that its results need."""
        (old,) = self._loop.bodies
        inputs = (*self.fixed, *(carry.before for carry in self.carried), *self.sliced)
        outputs = (*(carry.after for carry in self.carried), *self.stacked.values())
        added = dict.fromkeys(set(inputs).difference(old.inputs), self._loop.placement)
        return Graph(inputs, tuple(self.nodes), outputs, {**old.placements, **added}).pruned()

    def node(self) -> Node:
        """Return the scan as it now is. Only `run_control` can run it, since its jaxpr is the old one."""
        return self._loop.replace(
            inputs=(*self.fixed.values(), *(carry.first for carry in self.carried), *self.sliced.values()),
            outputs=(*(carry.last for carry in self.carried), *self.stacked),
            params={**self._loop.params, "num_consts": len(self.fixed), "num_carry": len(self.carried)},
            bodies=(self.body(),),
        )


def forwarded(graph: Graph) -> list[Value]:
    """Return a graph's outputs, with each that scans only pass along replaced by the value that went in."""
    sources: dict[Value, Value] = {}
    for node in graph.nodes:
        if node.name == "scan":
            operands = dict(zip(node.bodies[0].inputs, node.inputs))
            for result, inner in zip(node.outputs, forwarded(node.bodies[0])):
                if inner in operands and operands[inner].shape == result.shape:
                    sources[result] = sources.get(operands[inner], operands[inner])
    return [sources.get(value, value) for value in graph.outputs]


def run_control(node: Node, operands: Sequence[Any], run_body: RunBody) -> list[Any]:
    """Run a loop or a branch, whose bodies run as `run_body(body_index, trip, inputs, is_taken)`.

    `trip` counts from zero as a uint32, and is None in a `cond`. A value may be any tree of arrays, but
    the index of a `cond`, a predicate, and what a scan slices or stacks are plain arrays. Under `vmap` a
    body also runs for elements that do not take it, and `is_taken()` is false for those.
    """
    if node.name == "cond":

        def branch(index: int, inputs: list[Any]) -> Sequence[Any]:
            return run_body(index, None, inputs, lambda: operands[0] == index)

        branches = [functools.partial(branch, index) for index in range(len(node.bodies))]
        return list(jax.lax.switch(operands[0], branches, list(operands[1:])))
    wires = wiring(node)

    def run_trip(
        body_index: int, trip: jax.Array, changing: Sequence[Any], is_taken: Any = True
    ) -> list[Any]:
        fixed = [operands[i] for i in wires.operands[body_index] if i < wires.carried.start]
        return list(run_body(body_index, trip, [*fixed, *changing], lambda: is_taken))

    carried = [operands[i] for i in wires.carried]
    if node.name == "while":
        return _run_while(carried, run_trip)
    sliced = [operands[i] for i in wires.sliced]
    return _run_scan(node, carried, sliced, run_trip)


def _run_scan(node: Node, carried: list[Any], sliced: list[Any], run_trip: Callable[..., Any]) -> list[Any]:
    def step(state: Any, rows: list[Any]) -> Any:
        trip, before = state
        results = run_trip(0, trip, [*before, *rows])
        return (trip + 1, results[: len(carried)]), results[len(carried) :]

    start = jnp.uint32(0), carried
    (_, last), stacked = jax.lax.scan(step, start, sliced, node.params["length"], node.params["reverse"])
    return [*last, *stacked]


def _run_while(carried: list[Any], run_trip: Callable[..., Any]) -> list[Any]:
    """Run a `while` loop. Under `vmap` the elements that have finished keep their values.

    That needs plain arrays, so `build.py` traces such a loop once through here, which makes it a plain one.
    """

    def tested(trip: jax.Array, values: list[Any], was_going: Any = True) -> Any:
        (is_going,) = run_trip(0, trip, values, was_going)
        return trip, values, jnp.asarray(is_going)

    def step(state: Any) -> Any:
        trip, before, is_going = state
        after = run_trip(1, trip, before, is_going)
        if is_going.ndim:
            after = [where_going(is_going, new, old) for new, old in zip(after, before)]
        return tested(trip + 1, after, is_going)

    _, last, _ = jax.lax.while_loop(lambda state: state[2].any(), step, tested(jnp.uint32(0), carried))
    return last


def where_going(is_going: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """Return the new value for the elements of a mapped loop that go on, and the old for the others."""
    mask = jax.lax.broadcast_in_dim(is_going, old.shape, tuple(range(is_going.ndim)))
    return jax.lax.select(mask, new, old)
