"""The top-level graph holds a pipelined function's outermost equations, ready to be cut into stages.

Unlike a flat graph, a top-level graph keeps `checkpoint` and custom derivatives whole, so it can be
differentiated. That is done once, with each equation tagged by its position. Every node of the gradient
then knows its `origin`, and trying another split is only a new map from origins to stages.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from ipujax.graph import compat
from ipujax.graph.build import Builder, build_graph
from ipujax.graph.control import is_checkpoint, wiring
from ipujax.graph.ir import Graph, Node, Value
from ipujax.graph.markers import Scope, tag
from ipujax.graph.mesh import Axes
from ipujax.graph.repeats import Span, spans
from ipujax.graph.source import is_users

CutPoint = tuple[int, int]  # an equation's uid, and an iteration if it is a scan over layers
# The optimizer ignores the gradient of a frozen parameter. A constant is an array that the loss closes over.
Kind = Literal["trained", "frozen", "constant"]
_MOST_UNROLLED_TRIPS = 64
_LEAST_SHARED_NODES = 12  # fewer are differentiated sooner than a call of them is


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
        runs = tuple((len(list(run)), key is not None) for key, run in itertools.groupby(keys))
        if (runs, differentiate, mesh) not in self._flat:
            fn, inputs = functools.partial(self._evaluate, runs), list(self.graph.inputs)
            if differentiate:
                fn = functools.partial(_with_gradients, fn, self.parts)
                inputs.append(Value((), self.graph.outputs[0].dtype, "loss scale"))
            jaxpr = jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in inputs))
            names, paths = [value.name for value in inputs], [node.scope.path for node in self.graph.nodes]
            self._flat[runs, differentiate, mesh] = build_graph(jaxpr, names, mesh, paths)
        return self._flat[runs, differentiate, mesh]

    def _evaluate(self, runs: Sequence[tuple[int, bool]], *arrays: Any) -> list[Any]:
        """Run the nodes. Spans that are alike call one `jit`, which JAX differentiates only once."""
        known = dict(zip(self.graph.inputs, arrays))
        every = list(spans(self.graph, runs))
        keys = list(map(self._key, every))
        counts = collections.Counter(keys)
        shared: dict[Hashable, Callable[..., list[Any]]] = {}
        for span, key in zip(every, keys):
            evaluate = functools.partial(_evaluate_span, span)
            if checkpoint := self.checkpoints.get(span.nodes[0].uid):
                evaluate = jax.checkpoint(evaluate, policy=checkpoint.params["policy"])  # pyright: ignore[reportPrivateImportUsage]
            if counts[key] > 1 and _is_worth_sharing(span):
                evaluate = shared.setdefault(key, jax.jit(evaluate))
            operands = (known.get(value, value.data) for value in span.read)
            with _as_origin(span.nodes[0], tag("span", span.start), tag("origin", 0)):
                known.update(zip(span.returned, evaluate(*operands)))
        return [
            known[value] if value.data is None else jnp.asarray(value.data) for value in self.graph.outputs
        ]

    def _key(self, span: Span) -> Hashable:
        checkpoint = self.checkpoints.get(span.nodes[0].uid)
        return span.key, checkpoint and (checkpoint.params["policy"],)


def _is_worth_sharing(span: Span) -> bool:
    return len(span.nodes) >= _LEAST_SHARED_NODES or any(map(is_checkpoint, span.nodes))


def _evaluate_span(span: Span, *operands: Any) -> list[Any]:
    known = dict(zip(span.read, operands))
    for origin, node in enumerate(span.nodes):
        with _as_origin(node, tag("origin", origin), *node.scope.cost_tags()):
            results = node.apply(*(known.get(value, value.data) for value in node.inputs))
        known.update(zip(node.outputs, results))
    return [known[value] for value in span.returned]


def _as_origin(node: Node, *tags: str) -> AbstractContextManager[Any]:
    """Give what is traced in this context the node's source line, and some tags."""
    names = source_info_util.current_name_stack()
    for name in tags:
        names = names.extend(name)
    return source_info_util.user_context(node.traceback, name_stack=names)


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
    jaxpr: compat.ClosedJaxpr, names: Sequence[str], kinds: Sequence[Kind], is_cut: Callable[[Node], bool]
) -> TopLevelGraph:
    """Open the user's own `jit`s, whatever holds markers, and each checkpoint that `is_cut` into stages."""
    builder = _TopLevelBuilder(is_cut)
    graph = builder.graph(jaxpr, names)
    cut_points = tuple((node.uid, 0) for node in graph.nodes)
    return TopLevelGraph(
        graph, tuple(itertools.starmap(Part, enumerate(kinds))), cut_points, builder.checkpoints
    )


class _TopLevelBuilder(Builder):
    def __init__(self, is_cut: Callable[[Node], bool]) -> None:
        super().__init__()
        self._is_cut = is_cut
        self.checkpoints: dict[int, Node] = {}
        self._marks: dict[int, list[Scope]] = {}

    def emit(self, node: Node, eqn: core.JaxprEqn, nodes: list[Node]) -> Sequence[Value]:
        marks = [mark for jaxpr in core.jaxprs_in_params(eqn.params) for mark in self.marks(jaxpr)]
        if node.name in ("constraint", "convert_element_type", "sharding_constraint"):
            node.outputs[0].name = node.inputs[0].name
        is_call = node.name in ("jit", compat.IPU_CALL)
        if is_call and (marks or is_users(compat.opened(eqn.params["jaxpr"])[0])):
            return self.inline(eqn.params["jaxpr"], node.inputs, nodes, node)
        if is_checkpoint(node) and (marks or self._is_cut(node)):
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
            ipu = node.scope.ipu if marks[0].ipu is None else marks[0].ipu
            stage = node.scope.stage if marks[0].stage is None else marks[0].stage
            node = node.replace(scope=node.scope._replace(ipu=ipu, stage=stage))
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
