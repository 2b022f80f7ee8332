"""The top-level graph holds a pipelined function's outermost equations, ready to be cut into stages.

Unlike a flat graph, a top-level graph keeps `checkpoint` and custom derivatives whole, so it can be
differentiated. That is done once, with each equation tagged by its position. Every node of the gradient
then knows its `origin`, and trying another split is only a new map from origins to stages.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from ipujax.graph import compat
from ipujax.graph.build import Builder, build_graph
from ipujax.graph.control import wiring
from ipujax.graph.ir import Graph, Node, Value
from ipujax.graph.markers import Scope, tag
from ipujax.graph.mesh import Axes
from ipujax.graph.source import is_users

CutPoint = tuple[int, int]  # an equation's uid, and an iteration if it is a scan over layers
# The optimizer ignores the gradient of a frozen parameter. A constant is an array that the loss closes over.
Kind = Literal["trained", "frozen", "constant"]
_MOST_UNROLLED_TRIPS = 64


class Part(NamedTuple):
    """A part is a parameter, or the rows of a stacked one that some layers of a scan use."""

    leaf: int
    kind: Kind
    rows: range | None = None
    axis: int = 0


@dataclass(eq=False)
class TopLevelGraph:
    """A top-level graph has a node for each equation, with checkpoints and custom derivatives still whole."""

    graph: Graph  # its first inputs are the parts
    parts: tuple[Part, ...]
    cut_points: tuple[CutPoint, ...]  # of the nodes, ascending
    checkpoints: Mapping[int, Node]  # by uid: the opened checkpoint that a node came from
    _flat: dict[object, Graph] = field(default_factory=dict)

    def flattened(self, stages: Sequence[int | None], differentiate: bool, mesh: Axes = ()) -> Graph:
        """Return the flat graph, with an opened checkpoint wrapped again around its nodes of each stage.

        With `differentiate`, the first output is a loss. Its cotangent is one more input, and the
        gradients of the parts are further outputs: zeros, for those that are not trained.
        """
        filled = itertools.accumulate(stages, lambda before, stage: before if stage is None else stage)
        keys = [
            (self.checkpoints[node.uid].uid, stage) if node.uid in self.checkpoints else None
            for node, stage in zip(self.graph.nodes, filled)
        ]
        runs = tuple(len(list(run)) for _, run in itertools.groupby(keys))
        if (runs, differentiate, mesh) not in self._flat:
            fn, inputs = functools.partial(self._evaluate, runs), list(self.graph.inputs)
            if differentiate:
                fn = functools.partial(_with_gradients, fn, self.parts)
                inputs.append(Value((), self.graph.outputs[0].dtype, "loss scale"))
            jaxpr = jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in inputs))
            self._flat[runs, differentiate, mesh] = build_graph(jaxpr, [value.name for value in inputs], mesh)
        return self._flat[runs, differentiate, mesh]

    def _evaluate(self, runs: Sequence[int], *arrays: Any) -> list[Any]:
        known = dict(zip(self.graph.inputs, arrays))
        nodes = enumerate(self.graph.nodes)
        shared = _shared_checkpoints(self.graph.nodes)
        for length in runs:
            run = list(itertools.islice(nodes, length))
            evaluate = functools.partial(_evaluate_run, run, known, shared)
            if checkpoint := self.checkpoints.get(run[0][1].uid):
                evaluate = jax.checkpoint(evaluate, policy=checkpoint.params["policy"])  # pyright: ignore[reportPrivateImportUsage]
            known.update(zip((value for _, node in run for value in node.outputs), evaluate()))
        return [
            known[value] if value.data is None else jnp.asarray(value.data) for value in self.graph.outputs
        ]


def _shared_checkpoints(nodes: Sequence[Node]) -> dict[int, Callable[..., list[Any]]]:
    """Give layers that call one checkpoint, by position, one `jit` of it, which JAX differentiates once."""
    positions = collections.defaultdict(list)
    for position, node in enumerate(nodes):
        if node.name == "remat2":
            positions[tuple(node.params.items())].append(position)
    shared = {}
    for alike in positions.values():
        if len(alike) > 1:
            shared.update(dict.fromkeys(alike, _jitted(nodes[alike[0]])))
    return shared


def _jitted(node: Node) -> Callable[..., list[Any]]:
    return jax.jit(lambda *operands: node.apply(*operands))


def _evaluate_run(
    run: Sequence[tuple[int, Node]],
    before: Mapping[Value, Any],
    shared: Mapping[int, Callable[..., list[Any]]],
) -> list[Any]:
    made: dict[Value, Any] = {}
    outer = source_info_util.current_name_stack()
    for origin, node in run:
        operands = (made[v] if v in made else before[v] if v.data is None else v.data for v in node.inputs)
        names = (outer.extend(node.scope.path) if node.scope.path else outer).extend(tag("origin", origin))
        for name in node.scope.cost_tags():
            names = names.extend(name)
        with source_info_util.user_context(node.traceback, name_stack=names):
            made.update(zip(node.outputs, shared.get(origin, node.apply)(*operands)))
    return list(made.values())


def _with_gradients(fn: Callable[..., list[Any]], parts: Sequence[Part], *arrays: Any) -> list[Any]:
    *arrays, scale = arrays  # pyright: ignore[reportAssignmentType]
    trained = (i for i, part in enumerate(parts) if part.kind == "trained")
    floats = {i: arrays[i] for i in trained if jnp.issubdtype(arrays[i].dtype, jnp.inexact)}

    def loss(floats: dict[int, Any]) -> tuple[Any, list[Any]]:
        outputs = fn(*(floats.get(i, x) for i, x in enumerate(arrays)))
        return outputs[0], outputs

    _, pullback, outputs = jax.vjp(loss, floats, has_aux=True)
    with jax.named_scope(tag("backward", 1)):
        (gradients,) = pullback(scale)
    return [
        *outputs,
        *(gradients[i] if i in floats else jnp.zeros_like(x) for i, x in enumerate(arrays[: len(parts)])),
    ]


def top_level(
    jaxpr: compat.ClosedJaxpr, names: Sequence[str], kinds: Sequence[Kind], spans: Callable[[Node], bool]
) -> TopLevelGraph:
    """Open the user's own `jit`s, whatever holds markers, and each checkpoint that `spans` stages."""
    builder = _TopLevelBuilder(spans)
    graph = builder.graph(jaxpr, names)
    cut_points = tuple((node.uid, 0) for node in graph.nodes)
    return TopLevelGraph(
        graph, tuple(itertools.starmap(Part, enumerate(kinds))), cut_points, builder.checkpoints
    )


class _TopLevelBuilder(Builder):
    def __init__(self, spans: Callable[[Node], bool]) -> None:
        super().__init__()
        self.spans = spans
        self.checkpoints: dict[int, Node] = {}
        self._marks: dict[int, list[Scope]] = {}

    def emit(self, node: Node, eqn: core.JaxprEqn, nodes: list[Node]) -> Sequence[Value]:
        marks = [mark for jaxpr in core.jaxprs_in_params(eqn.params) for mark in self.marks(jaxpr)]
        if node.name in ("constraint", "convert_element_type", "sharding_constraint"):
            node.outputs[0].name = node.inputs[0].name
        if node.name in ("jit", "ipujax_call") and (marks or is_users(compat.opened(eqn.params["jaxpr"])[0])):
            return self.inline(eqn.params["jaxpr"], node.inputs, nodes, node)
        if node.name == "remat2" and (marks or self.spans(node)):
            start = len(nodes)
            outputs = self.inline(eqn.params["jaxpr"], node.inputs, nodes, node)
            self.checkpoints.update((inner.uid, node) for inner in nodes[start:])
            return outputs
        if len(set(marks)) > 1:
            if node.name != "scan" or node.params["length"] > _MOST_UNROLLED_TRIPS:
                raise ValueError(
                    f"the {node.name} at {node.source} holds several stages, but a pipeline can be cut only "
                    f"inside a jit, a checkpoint, or a scan of at most {_MOST_UNROLLED_TRIPS} trips"
                )
            unrolled = jax.make_jaxpr(functools.partial(_unrolled, node))
            return self.inline(
                unrolled(*(compat.abstract(v.aval) for v in eqn.invars)), node.inputs, nodes, node
            )
        if marks:
            inner = {key: value for key, value in marks[0]._asdict().items() if key in ("ipu", "stage")}
            node = node.replace(
                scope=node.scope._replace(**{k: v for k, v in inner.items() if v is not None})
            )
        return super().emit(node, eqn, nodes)

    def marks(self, jaxpr: core.Jaxpr) -> list[Scope]:
        """Return the distinct markers anywhere inside a jaxpr."""
        if id(jaxpr) not in self._marks:
            self._marks[id(jaxpr)] = list(dict.fromkeys(self._find_marks(jaxpr)))
        return self._marks[id(jaxpr)]

    def _find_marks(self, jaxpr: core.Jaxpr) -> Iterator[Scope]:
        for eqn in jaxpr.eqns:
            if (scope := self.scope(Scope(), eqn.source_info.name_stack)).is_marked:
                yield Scope(ipu=scope.ipu, stage=scope.stage)
            for inner in core.jaxprs_in_params(eqn.params):
                yield from self.marks(inner)


def _unrolled(node: Node, *operands: Any) -> list[Any]:
    wires, body = wiring(node), compat.as_function(node.params["jaxpr"])
    fixed, carry = operands[: wires.carried.start], operands[wires.carried.start : wires.carried.stop]
    rows = {}
    for trip in range(wires.trips)[:: -1 if node.params["reverse"] else 1]:
        results = body(*fixed, *carry, *(x[trip] for x in operands[wires.sliced.start :]))
        carry, rows[trip] = results[: len(carry)], results[len(carry) :]
    return [*carry, *map(jnp.stack, zip(*(rows[trip] for trip in sorted(rows))))]
