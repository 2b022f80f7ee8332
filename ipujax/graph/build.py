"""Convert a jaxpr to a `Graph`, once."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.core import Literal

from ipujax.graph import compat, constraints
from ipujax.graph.bodies import called, held_jaxprs, sealed, sealed_export
from ipujax.graph.control import is_checkpoint
from ipujax.graph.ir import Graph, Node, Value
from ipujax.graph.mapped import Repeats, run_whole
from ipujax.graph.markers import Scope
from ipujax.graph.mesh import Axes
from ipujax.graph.rewrites import rewrite
from ipujax.graph.scaled import as_plain
from ipujax.graph.sharding import unsharded_type, without_shardings
from ipujax.graph.source import is_users

# They return their operands, and say something only to JAX's transforms or to XLA.
IDENTITIES = frozenset({
    "constraint", "copy", "device_put", "layout_constraint", "mesh_cast", "name", "optimization_barrier",
    "random_clone", "reshard", "sharding_constraint", "stage", "stop_gradient",
})  # fmt: skip
# Most of any function, and nothing that a builder opens or rewrites.
_PLAIN = frozenset({
    "add", "add_any", "convert_element_type", "div", "dot_general", "eq", "exp", "integer_pow", "le", "lt",
    "max", "mul", "neg", "or", "pow", "reduce_max", "reduce_sum", "reshape", "rsqrt", "select_n", "sqrt",
    "square", "squeeze", "sub", "tanh", "transpose",
})  # fmt: skip
BODIES = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr")}


def build_graph(
    jaxpr: compat.ClosedJaxpr, names: Sequence[str] = (), mesh: Axes = (), origin_paths: Sequence[str] = ()
) -> Graph:
    """Return the graph of a jaxpr whose inputs have these names. Equal equations stay apart.

    What the function says of its shardings over `mesh` stays, as `constraint` nodes.
    """
    return (_MeshFlattener if mesh else Flattener)(mesh, origin_paths).graph(jaxpr, names)


def is_identity(node: Node) -> bool:
    """Return whether a node only hands on its operands."""
    return node.name in IDENTITIES


class Builder:
    """A builder copies a jaxpr's equations into nodes. A subclass's `emit` decides which ones to open."""

    def __init__(self, origin_paths: Sequence[str] = ()) -> None:
        self._uids = itertools.count()
        # JAX makes equal name stacks anew.
        self._entered = functools.cache(functools.partial(Scope.enter, origin_paths=origin_paths))
        self._names: dict[int, tuple[tuple[str, ...], Any]] = {}
        self._constants: dict[int, Value] = {}

    def graph(
        self, jaxpr: compat.ClosedJaxpr, names: Sequence[str] = (), caller: Node | None = None
    ) -> Graph:
        """Return the graph of a jaxpr, in the scope of the node that holds it."""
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
        if caller and caller.name == compat.IPU_CALL and len(operands) > len(jaxpr.invars):
            raise ValueError(
                "rounding_key belongs in the outermost ipujax call, whose numerics apply inside it"
            )
        values = dict(zip(jaxpr.invars, operands, strict=True))
        for var, data in zip(jaxpr.constvars, consts):
            values[var] = self._constants.setdefault(id(data), Value.of(var.aval, data))
        outer = caller.scope if caller else Scope()
        in_checkpoint = caller is not None and is_checkpoint(caller)
        borrowed = caller.traceback if caller and not is_users(jaxpr) else None
        for eqn in jaxpr.eqns:
            source = eqn.source_info
            is_named = source.name_stack.stack
            node = Node(
                eqn.primitive,
                _operands(eqn.invars, values),
                _new_results(eqn.outvars, values),
                eqn.params,
                self.scope(outer, compat.name_stack(eqn, in_checkpoint)) if is_named else outer,
                borrowed or source.traceback,
                next(self._uids),
                has_effects=_has_effects(eqn) if eqn.effects else False,
                context=eqn.ctx,
            )
            results = self.emit(node, eqn, nodes)
            if results is not node.outputs:
                values.update(zip(eqn.outvars, results))
        return list(_operands(jaxpr.outvars, values))

    def emit(self, node: Node, eqn: core.JaxprEqn, nodes: list[Node]) -> Sequence[Value]:
        """Append the nodes for one equation, and return its results."""
        nodes.append(node)
        return node.outputs

    def scope(self, outer: Scope, name_stack: Any) -> Scope:
        """Return the scope of an equation with this name stack inside an outer scope."""
        if id(name_stack) not in self._names:  # the entry keeps the stack alive, and so its id unique
            self._names[id(name_stack)] = compat.scope_names(name_stack), name_stack
        return self._entered(outer, self._names[id(name_stack)][0])


class _CallOpener(Builder):
    """This builder opens every call. That drops custom derivatives, so no graph of it is differentiated."""

    def emit(self, node: Node, eqn: core.JaxprEqn, nodes: list[Node]) -> Sequence[Value]:
        name, params, operands = node.name, node.params, node.inputs
        if name in IDENTITIES or (
            name == "convert_element_type" and operands[0].dtype == params["new_dtype"]
        ):
            return operands
        if name in _PLAIN or (name == "broadcast_in_dim" and not rewrite(node)):
            nodes.append(_unsharded(node))
            return node.outputs
        if name in compat.CALLS and (callee := compat.callee(params)) is not None:
            return self.inline(callee, operands, nodes, node)
        if name == "call_hi_primitive" or _maps_opaque_equations(node):
            return self.inline(compat.expanded(eqn), operands, nodes, node)
        if name == "custom_linear_solve":
            lengths = params["const_lengths"]
            start = lengths.matvec + lengths.vecmat
            operands = operands[start : start + lengths.solve] + operands[sum(lengths) :]
            return self.inline(params["jaxprs"].solve, operands, nodes, node)
        if name == "cond" and (branch := compat.platform_branch(eqn.params)) is not None:
            return self.inline(branch, operands[1:], nodes, node)
        if not _own_bodies(node) and (callee := called(node, held_jaxprs(node))) is not None:
            return self.inline(callee, operands, nodes, node)
        return self.emit_operation(_unsharded(node), eqn, nodes)

    def emit_operation(self, node: Node, eqn: core.JaxprEqn, nodes: list[Node]) -> Sequence[Value]:
        """Append the nodes for an equation that is not a call, and return its results."""
        nodes.append(self.with_bodies(node))
        return node.outputs

    def with_bodies(self, node: Node) -> Node:
        """Return a loop, a branch or a map with the graphs of its bodies, or any other node as it is."""
        jaxprs = _own_bodies(node)
        if not jaxprs:
            return node
        caller = node
        if node.name == "while":  # it takes the first of the expected trips
            caller = node.replace(scope=node.scope._replace(trips=node.scope.trips[1:]))
        return node.replace(bodies=tuple(self.graph(body, caller=caller) for body in jaxprs))


class _Retraceable(_CallOpener):
    """This builder's bodies will be traced again, so their scopes start from the node that holds them."""

    def with_bodies(self, node: Node) -> Node:
        return super().with_bodies(node.replace(scope=Scope())).replace(scope=node.scope)


class Flattener(_CallOpener):
    """This builder leaves only what a plan can hold: operations, loops, branches and sealed kernels."""

    def __init__(self, mesh: Axes = (), origin_paths: Sequence[str] = ()) -> None:
        super().__init__(origin_paths)
        self._mesh = mesh
        self._repeats = Repeats()

    def emit_operation(self, node: Node, eqn: core.JaxprEqn, nodes: list[Node]) -> Sequence[Value]:
        fn = rewrite(node)
        if node.primitive is constraints.permute_p and node.params["constraint"].closed[0] not in self._mesh:
            fn = functools.partial(constraints.taken_rows, **node.params)
        if fn:
            instead: list[Node] = []
            results = self.inline(_traced(fn, eqn), node.inputs, instead, node)
            nodes += (inner.replace(traceback=node.traceback) for inner in instead)
            return results
        if node.name == "shard_map":
            node = _Retraceable().with_bodies(node)
            if self._mesh:  # each IPU keeps its own copy of what is repeated
                return self._inline_whole(node, eqn, nodes)
            node = self._repeats.marked(node)
            results = self._inline_whole(node, eqn, nodes)
            self._repeats.remember(node, results)
            return results
        if _is_mapped_loop(eqn):
            return self._inline_whole(_Retraceable().with_bodies(node), eqn, nodes)
        if node.name == "call_exported":
            nodes.append(sealed_export(node))
            return node.outputs
        if not _own_bodies(node) and (jaxprs := held_jaxprs(node)):
            nodes.append(sealed(node, [_Retraceable().graph(jaxpr, caller=node) for jaxpr in jaxprs]))
            return node.outputs
        return super().emit_operation(as_plain(node), eqn, nodes)

    def _inline_whole(self, node: Node, eqn: core.JaxprEqn, nodes: list[Node]) -> list[Value]:
        return self.inline(_traced(functools.partial(run_whole, node), eqn), node.inputs, nodes, node)


class _MeshFlattener(Flattener):
    """This flattener also keeps what each equation says of its shardings."""

    def emit(self, node: Node, eqn: core.JaxprEqn, nodes: list[Node]) -> Sequence[Value]:
        operands = self._constrained(node.inputs, constraints.of_operands(eqn), node, nodes)
        results = super().emit(node.reading(operands), eqn, nodes)
        return self._constrained(results, constraints.of_results(eqn), node, nodes)

    def _constrained(
        self,
        values: Sequence[Value],
        given: Sequence[constraints.Constraint | None],
        node: Node,
        nodes: list[Node],
    ) -> tuple[Value, ...]:
        results = list(values)
        for position, constraint in enumerate(given):
            if constraint and values[position].size > 1:
                results[position] = values[position].another()
                params = {"constraint": constraint.within(self._mesh)}
                operands = (values[position],)
                marked = node.beside(constraints.constraint_p, operands, results[position], params=params)
                nodes.append(marked)
        return tuple(results)


def _operands(atoms: Sequence[Any], values: Mapping[Any, Value]) -> tuple[Value, ...]:
    operands = []
    for atom in atoms:
        operands.append(Value.of(atom.aval, atom.val) if type(atom) is Literal else values[atom])
    return tuple(operands)


def _new_results(variables: Sequence[Any], values: dict[Any, Value]) -> tuple[Value, ...]:
    results = []
    for var in variables:
        values[var] = Value.of(var.aval)
        results.append(values[var])
    return tuple(results)


def _unsharded(node: Node) -> Node:
    params = node.params and without_shardings(node.params)
    return node if params is node.params else node.replace(params=params)


def _own_bodies(node: Node) -> Sequence[compat.ClosedJaxpr]:
    """Return the jaxprs that become a node's `bodies`."""
    if node.name == "cond":
        return node.params["branches"]
    if node.name == "shard_map":
        return [node.params["jaxpr"]]
    return [node.params[key] for key in BODIES.get(node.name, ())]


def _maps_opaque_equations(node: Node) -> bool:
    """Return whether a `shard_map` holds opaque equations, whose collectives need it to bind their axes."""
    if node.name != "shard_map":
        return False
    mesh = node.params["mesh"].abstract_mesh
    return node.params["jaxpr"].is_high and not mesh.explicit_axes and not mesh.manual_axes


def _is_mapped_loop(eqn: core.JaxprEqn) -> bool:
    """Return whether this is a `while` under `vmap` with no collectives, whose axes are not bound here."""
    if eqn.primitive.name != "while" or any(map(_is_axis_use, eqn.effects)):
        return False
    return bool(eqn.params["cond_jaxpr"].out_avals[0].shape)


def _has_effects(eqn: core.JaxprEqn) -> bool:
    return not all(map(_is_axis_use, eqn.effects))


def _is_axis_use(effect: Any) -> bool:
    return type(effect).__name__ == "NamedAxisEffect"


def _traced(fn: Callable[..., Any], eqn: core.JaxprEqn) -> compat.ClosedJaxpr:
    return jax.make_jaxpr(fn)(*(unsharded_type(var.aval) for var in eqn.invars))
