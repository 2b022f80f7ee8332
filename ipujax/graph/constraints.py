"""A `Constraint`, bound by an identity primitive, stands for all of JAX's ways to shard a value."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import ad, mlir
from jax.sharding import NamedSharding, PartitionSpec

from ipujax.graph import compat
from ipujax.graph.mesh import Axes, Axis, ipus_along


class Constraint(NamedTuple):
    """A constraint says which axes of a mesh cut each dimension of a value."""

    dims: tuple[Axes, ...]  # the axes that cut each dimension
    closed: Axes  # the axes that it speaks for. Any other may still cut a dimension that is free

    @staticmethod
    def of(sharding: Any, rank: int) -> "Constraint | None":
        """Return the constraint of a `NamedSharding` over several devices, or None for anything else."""
        if not isinstance(sharding, NamedSharding):
            return None
        mesh = sharding.mesh
        manual = getattr(mesh, "manual_axes", ())
        axes = {name: Axis(str(name), n) for name, n in mesh.shape.items() if n > 1 and name not in manual}
        entries = [*sharding.spec.partitions, *[None] * rank][:rank]
        names = (entry if isinstance(entry, tuple) else (entry,) for entry in entries)
        dims = tuple(tuple(axes[name] for name in some if name in axes) for some in names)
        is_open = any(entry is PartitionSpec.UNCONSTRAINED for entry in entries)
        closed = tuple(axis for axis in axes.values() if not is_open or any(axis in dim for dim in dims))
        return Constraint(dims, closed) if closed else None

    @staticmethod
    def on_rows(axis: Axis, rank: int) -> "Constraint":
        """Return the constraint that cuts only the first dimension, along one axis."""
        return Constraint(((axis,), *[()] * (rank - 1)), (axis,))

    def within(self, mesh: Axes) -> "Constraint":
        """Return the constraint without the axes that a mesh lacks."""

        def kept(axes: Axes) -> Axes:
            return tuple(axis for axis in axes if axis in mesh)

        return Constraint(tuple(map(kept, self.dims)), kept(self.closed))

    def with_new_dim(self, dim: int) -> "Constraint":
        """Return the constraint of a value that has gained an uncut dimension."""
        return self._replace(dims=(*self.dims[:dim], (), *self.dims[dim:]))


def constrained(x: Any, constraint: Constraint | None) -> Any:
    """Return `x`, marked with a constraint if there is one."""
    return x if constraint is None else constraint_p.bind(x, constraint=constraint)


def permuted(rows: Any, axis: Axis, sources: Sequence[int | None]) -> Any:
    """Return `rows[sources[i]]` as row `i`, or zeros for None. Each IPU along the axis has one row."""
    return permute_p.bind(rows, constraint=Constraint.on_rows(axis, rows.ndim), sources=tuple(sources))


def _identity_typed(name: str) -> core.Primitive:
    primitive = core.Primitive(name)

    def batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        (x,), (dim,) = operands, dims
        if dim is not None:
            params["constraint"] = params["constraint"].with_new_dim(dim)
        return primitive.bind(x, **params), dim

    primitive.def_abstract_eval(lambda aval, **_: aval)
    compat.define_batching(primitive, batch)
    return primitive


constraint_p = _identity_typed("constraint")
constraint_p.def_impl(lambda x, constraint: x)
mlir.register_lowering(constraint_p, lambda _, x, constraint: [x])
ad.deflinear2(constraint_p, lambda cotangent, _, constraint: [constrained(cotangent, constraint)])
permute_p = _identity_typed("permute_rows")


def of_operands(eqn: core.JaxprEqn) -> Sequence[Constraint | None]:
    """Return the constraint that an equation puts on each operand, or nothing if it puts none."""
    given = eqn.params["in_shardings"] if eqn.primitive.name == "jit" else ()
    return _paired(given, eqn.invars)


def of_results(eqn: core.JaxprEqn) -> Sequence[Constraint | None]:
    """Return the constraint that an equation puts on each result, or nothing if it puts none."""
    name = eqn.primitive.name
    if eqn.primitive is constraint_p:
        return [eqn.params["constraint"]]
    if name in _SHARDING_PARAMS:
        given = eqn.params[_SHARDING_PARAMS[name]]
        return _paired(given if isinstance(given, tuple | list) else [given], eqn.outvars)
    if name == "reshard" or eqn.params.get("out_sharding") is not None:
        return [of_type(var.aval) for var in eqn.outvars]
    return ()


_SHARDING_PARAMS = {"device_put": "devices", "jit": "out_shardings", "sharding_constraint": "sharding"}


def _paired(shardings: Sequence[Any], variables: Sequence[Any]) -> list[Constraint | None]:
    if not any(isinstance(sharding, NamedSharding) for sharding in shardings):
        return []
    return [Constraint.of(sharding, var.aval.ndim) for sharding, var in zip(shardings, variables)]


def of_type(aval: Any) -> Constraint | None:
    """Return the constraint in a type, which speaks only for explicit axes."""
    sharding = getattr(aval, "sharding", None)
    constraint = Constraint.of(sharding, len(getattr(aval, "shape", ())))
    if sharding is None or constraint is None:
        return None
    explicit = set(map(str, sharding.mesh.explicit_axes))
    constraint = constraint.within(tuple(axis for axis in constraint.closed if axis.name in explicit))
    return constraint if constraint.closed else None


def named_meshes(jaxpr: compat.ClosedJaxpr) -> list[Axes]:
    """Return the meshes that a function is annotated for, largest first, without axes that cut nothing."""
    found = dict.fromkeys(_constraints_in(compat.opened(jaxpr)[0], set()))
    cutting = {axis for constraint in found for dim in constraint.dims for axis in dim}
    meshes = dict.fromkeys(tuple(axis for axis in each.closed if axis in cutting) for each in found)
    whole = (mesh for mesh in meshes if mesh and not any(set(mesh) < set(other) for other in meshes))
    return sorted(whole, key=lambda mesh: -ipus_along(mesh))


def _constraints_in(jaxpr: core.Jaxpr, seen: set[int]) -> Iterator[Constraint]:
    for eqn in jaxpr.eqns:
        if not eqn.params:
            continue
        yield from filter(None, (*of_operands(eqn), *of_results(eqn)))
        if eqn.primitive.name == "shard_map":
            sizes = eqn.params["mesh"].shape
            mesh = tuple(Axis(str(name), size) for name, size in sizes.items() if size > 1)
            manual = set(map(str, eqn.params["newly_manual_axes"]))
            yield Constraint((tuple(axis for axis in mesh if axis.name in manual),), mesh)
        for inner in core.jaxprs_in_params(eqn.params):
            if id(inner) not in seen:
                seen.add(id(inner))
                yield from _constraints_in(inner, seen)


def taken_rows(rows: Any, *, constraint: Constraint, sources: Sequence[int | None]) -> Any:
    """Compute `permuted` on one IPU, which has all the rows."""
    dim = next(dim for dim, axes in enumerate(constraint.dims) if axes)
    parts = [jax.lax.slice_in_dim(rows, row or 0, (row or 0) + 1, axis=dim) for row in sources]
    parts = [jax.lax.full_like(part, 0) if row is None else part for part, row in zip(parts, sources)]
    return jax.lax.concatenate(parts, dim)
