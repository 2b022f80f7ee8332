"""Convert a jaxpr to a `Graph`, once."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from ipujax.graph import compat
from ipujax.graph.ir import Graph, Node, Value
from ipujax.graph.markers import Scope
from ipujax.graph.rewrites import rewrite
from ipujax.graph.sharding import without_shardings
from ipujax.graph.source import is_users

# They return their operands, and say something only to JAX's transforms or to XLA.
IDENTITIES = frozenset({
    "copy", "device_put", "layout_constraint", "mesh_cast", "name", "optimization_barrier",
    "random_clone", "reshard", "sharding_constraint", "stage", "stop_gradient",
})  # fmt: skip
BODIES = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr")}


def build_graph(jaxpr: compat.ClosedJaxpr, names: Sequence[str] = ()) -> Graph:
    """The graph of a jaxpr whose inputs have these names. Equal equations are never merged."""
    return Flattener().graph(jaxpr, names)


class Builder:
    """Copies a jaxpr's equations into nodes. A subclass's `emit` decides which ones to open."""

    def __init__(self) -> None:
        self._uids = itertools.count()
        self._scopes: dict[tuple[Scope, int], tuple[Scope, Any]] = {}
        self._constants: dict[int, Value] = {}

    def graph(
        self, jaxpr: compat.ClosedJaxpr, names: Sequence[str] = (), caller: Node | None = None
    ) -> Graph:
        inputs = tuple(Value.of(var.aval) for var in compat.opened(jaxpr)[0].invars)
        for value, name in zip(inputs, names):
            value.name = name
        nodes: list[Node] = []
        outputs = self.inline(jaxpr, inputs, nodes, caller)
        return Graph(inputs, tuple(nodes), tuple(outputs)).pruned()

    def inline(
        self, closed: compat.ClosedJaxpr, operands: Sequence[Value], nodes: list[Node], caller: Node | None
    ) -> list[Value]:
        """Append a jaxpr's nodes, and return its results."""
        jaxpr, consts = compat.opened(closed)
        if caller and caller.name == "ipujax_call" and len(operands) > len(jaxpr.invars):
            raise ValueError(
                "rounding_key belongs in the outermost ipujax call, whose numerics apply inside it"
            )
        values = dict(zip(jaxpr.invars, operands, strict=True))
        for var, data in zip(jaxpr.constvars, consts):
            values[var] = self._constants.setdefault(id(data), Value.of(var.aval, data))

        def read(atom: Any) -> Value:
            return Value.of(atom.aval, atom.val) if isinstance(atom, core.Literal) else values[atom]

        outer = caller.scope if caller else Scope()
        borrowed = caller.traceback if caller and not is_users(jaxpr) else None
        for eqn in jaxpr.eqns:
            node = Node(
                eqn.primitive,
                tuple(map(read, eqn.invars)),
                tuple(Value.of(var.aval) for var in eqn.outvars),
                eqn.params,
                self.scope(outer, eqn.source_info.name_stack),
                borrowed or eqn.source_info.traceback,
                next(self._uids),
                has_effects=any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects),
                context=eqn.ctx,
            )
            values.update(zip(eqn.outvars, self.emit(node, eqn, nodes)))
        return list(map(read, jaxpr.outvars))

    def emit(self, node: Node, eqn: core.JaxprEqn, nodes: list[Node]) -> Sequence[Value]:
        nodes.append(node)
        return node.outputs

    def scope(self, outer: Scope, name_stack: Any) -> Scope:
        if not name_stack.stack:
            return outer
        key = outer, id(name_stack)
        if key not in self._scopes:  # the entry keeps the stack alive, and so its id unique
            self._scopes[key] = outer.enter(compat.scope_names(name_stack)), name_stack
        return self._scopes[key][0]


class Flattener(Builder):
    """Opens every call. That drops custom derivative rules, so its graphs are never differentiated."""

    def emit(self, node: Node, eqn: core.JaxprEqn, nodes: list[Node]) -> Sequence[Value]:
        name, params, operands = node.name, node.params, node.inputs
        if name in IDENTITIES or (
            name == "convert_element_type" and operands[0].dtype == params["new_dtype"]
        ):
            return operands
        if name in compat.CALLS and (callee := compat.callee(params)) is not None:
            return self.inline(callee, operands, nodes, node)
        if fn := rewrite(node):
            jaxpr, instead = jax.make_jaxpr(fn)(*(compat.abstract(var.aval) for var in eqn.invars)), []
            results = self.inline(jaxpr, operands, instead, node)
            nodes += (inner._replace(traceback=node.traceback) for inner in instead)
            return results
        if name == "call_hi_primitive":
            return self.inline(compat.expanded(eqn), operands, nodes, node)
        if name == "custom_linear_solve":
            lengths = params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            operands = operands[start : start + lengths.solve] + operands[sum(lengths) :]
            return self.inline(params["jaxprs"].solve, operands, nodes, node)
        if name == "cond" and (branch := compat.platform_branch(eqn.params)) is not None:
            return self.inline(branch, operands[1:], nodes, node)
        if (plain := without_shardings(params)) is not params:
            node = node._replace(params=plain)
        if name == "cond" or name in BODIES:
            bodies = params["branches"] if name == "cond" else [params[key] for key in BODIES[name]]
            node = node._replace(bodies=tuple(self.graph(body, caller=node) for body in bodies))
        return super().emit(node, eqn, nodes)
