"""`kernel` defines a user's own operation, which a primitive carries through JAX's transforms.

The primitive holds the Python function and not a jaxpr, since it is traced again for a shard or a block.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from ipujax.graph import accelerators, compat
from ipujax.graph.signature import BATCH, Signature

Function = TypeVar("Function", bound=Callable[..., Any])
Mapped = tuple[tuple[bool, ...], ...]  # for each batch axis, outermost first: the operands that have it


def kernel(
    signature: str, *, cycles: Callable[..., Any], temporary_bytes: Callable[..., Any] | None = None
) -> Callable[[Function], Function]:
    """Make a function one operation, which each tile runs on its own blocks. It also works outside ipujax.

    Args:
        signature: a letter for each axis of the operands and the results, as in `"qd,nd->qn"`. The planner
            may cut an axis that an operand and every result have, and keeps the others whole on a tile.
        cycles: gives a tile's cycles. It takes the block's sizes by name, possibly as NumPy arrays.
        temporary_bytes: likewise gives the bytes that a tile needs beside its operands and results.
    """
    parsed = Signature.parse(signature)
    timing = Formula.of("cycles", cycles, parsed)
    scratch = None if temporary_bytes is None else Formula.of("temporary_bytes", temporary_bytes, parsed)

    def decorate(fn: Function) -> Function:
        definition = KernelDefinition(fn, parsed, timing, scratch)

        @functools.wraps(fn)
        def call(*args: Any, **kwargs: Any) -> Any:
            if kwargs:
                bound = inspect.signature(fn).bind(*args, **kwargs)
                if bound.kwargs:
                    raise TypeError(f'the kernel "{parsed}" takes its operands in order, and no options')
                args = bound.args
            return definition.call(args)

        return cast(Function, call)

    return decorate


@dataclass(frozen=True, eq=False)
class Formula:
    """A formula is a user's function from a block's sizes to its cycles or its bytes."""

    title: str
    fn: Callable[..., Any]
    names: tuple[str, ...]  # of the sizes that it takes

    @staticmethod
    def of(keyword: str, fn: Callable[..., Any], signature: Signature) -> "Formula":
        """Check that a function can take the sizes of a signature's axes by name."""
        title = f'{keyword} of the kernel "{signature}"'
        expected = f"{title} must be a function of the sizes {', '.join(signature.names)}, by name"
        if not callable(fn):
            raise TypeError(f"{expected}, not {fn!r}")
        accepted = inspect.signature(fn)
        takes_any = any(given.kind is given.VAR_KEYWORD for given in accepted.parameters.values())
        names = tuple(name for name in signature.names if takes_any or name in accepted.parameters)
        try:
            accepted.bind(**dict.fromkeys(names))
        except TypeError as error:
            raise TypeError(f"{expected}: {error}") from None
        return Formula(title, fn, names)

    def __call__(self, sizes: Mapping[str, Any]) -> np.ndarray:
        try:
            counts = np.asarray(self.fn(**{name: sizes[name] for name in self.names}), float)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{self.title} failed: {error}. Its sizes may be NumPy arrays, with an entry for each split "
                "that is tried, so use np.where, np.maximum and np.ceil"
            ) from error
        if not np.all(np.isfinite(counts) & (counts >= 0)):
            raise ValueError(f"{self.title} must be finite and not negative for blocks of every size")
        return counts


@dataclass(frozen=True, eq=False, repr=False)
class KernelDefinition:
    """A definition holds a function with all that its user has said of it."""

    fn: Callable[..., Any]
    signature: Signature
    cycles: Formula
    temporary_bytes: Formula | None

    def __repr__(self) -> str:
        return f"{getattr(self.fn, '__name__', 'kernel')}[{self.signature}]"

    def call(self, args: Sequence[Any]) -> Any:
        """Bind the primitive, and return its results as the function arranges them."""
        signature = self.signature
        if len(args) != len(signature.operands):
            raise TypeError(
                f'the kernel "{signature}" takes {len(signature.operands)} arrays, not {len(args)}'
            )
        operands = list(map(jnp.asarray, args))
        has_batch = tuple(BATCH in axes for axes in signature.operands)
        mapped = (has_batch,) * signature.batch_rank([x.shape for x in operands])
        weak = tuple(jax.typeof(x).weak_type for x in operands)
        _, tree = self.traced(unbatched(list(map(jax.typeof, operands)), mapped), weak)
        return tree.unflatten(kernel_p.bind(*operands, kernel=self, mapped=mapped, weak=weak))

    def traced(self, types: Sequence[Any], weak: Sequence[bool]) -> tuple[compat.ClosedJaxpr, Any]:
        """Return the function's jaxpr for operands of these types, and the tree of its results."""
        shapes = [aval.shape for aval in types]
        self.signature.check(shapes)
        types = [aval.update(weak_type=is_weak) for aval, is_weak in zip(types, weak)]
        with accelerators.full_precision():
            jaxpr, results = jax.make_jaxpr(self.fn, return_shape=True)(*types)
        if any(isinstance(const, jax.core.Tracer) for const in compat.opened(jaxpr)[1]):
            raise TypeError(
                f'the kernel "{self.signature}" closes over a traced array. Make that an operand, so that '
                "the planner can send it to the tiles"
            )
        self.signature.check(shapes, [result.shape for result in jax.tree.leaves(results)])
        return jaxpr, jax.tree.structure(results)


def unbatched(types: Sequence[Any], mapped: Mapped) -> list[Any]:
    """Return the types of a kernel's operands as its function sees them."""
    for has_axis in mapped:
        types = [_row_type(aval) if is_mapped else aval for aval, is_mapped in zip(types, has_axis)]
    return list(types)


def _row_type(aval: Any) -> Any:
    sharding = aval.sharding.update(spec=jax.P(*aval.sharding.spec[1:]))
    return aval.update(shape=aval.shape[1:], sharding=sharding)


def _run(*operands: Any, kernel: KernelDefinition, mapped: Mapped, weak: Sequence[bool]) -> list[Any]:
    def run(*arrays: Any) -> list[Any]:
        jaxpr, _ = kernel.traced(list(map(jax.typeof, arrays)), weak)
        return compat.as_function(jaxpr)(*arrays)

    for has_axis in reversed(mapped):
        run = jax.vmap(run, tuple(0 if is_mapped else None for is_mapped in has_axis))
    return run(*operands)


def _abstract_eval(*types: Any, **params: Any) -> Any:
    jaxpr = jax.make_jaxpr(functools.partial(_run, **params))(*types)
    return jaxpr.out_avals, jaxpr.effects


def _of_some(operands: Sequence[Any], positions: Sequence[int], params: Mapping[str, Any]) -> Any:
    """Return the kernel's body as a function of the operands at these positions alone."""

    def body(*chosen: Any) -> list[Any]:
        given = dict(zip(positions, chosen))
        return _run(*(given.get(position, x) for position, x in enumerate(operands)), **params)

    return body


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    """Differentiate a kernel's body. The forward pass stays the kernel, and keeps only its operands."""
    positions = [position for position, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    body = jax.checkpoint(_of_some(primals, positions, params))  # pyright: ignore[reportPrivateImportUsage]
    _, changes = jax.jvp(body, [primals[i] for i in positions], [tangents[i] for i in positions])
    return kernel_p.bind(*primals, **params), changes


def _transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    """Transpose a linear kernel, as is needed when a `custom_jvp` applies it to tangents."""
    positions = [position for position, x in enumerate(operands) if ad.is_undefined_primal(x)]
    types = (compat.abstract(operands[position].aval) for position in positions)
    transposed = jax.linear_transpose(_of_some(operands, positions, params), *types)
    found = dict(zip(positions, transposed(list(map(ad.instantiate_zeros, cotangents)))))
    return [found.get(position) for position in range(len(operands))]


def _batch(_: Any, operands: Sequence[Any], dims: Sequence[Any], *, mapped: Mapped, **params: Any) -> Any:
    """Make a mapped axis one more leading axis that the planner may cut."""
    has_axis = tuple(dim is not None for dim in dims)
    if any(has_axis):
        operands = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims)]
        mapped = has_axis, *mapped
    results = kernel_p.bind(*operands, mapped=mapped, **params)
    return results, [0 if any(has_axis) else None] * len(results)


kernel_p = Primitive("kernel")
kernel_p.multiple_results = True
kernel_p.def_impl(_run)
kernel_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(kernel_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[kernel_p] = _jvp
ad.primitive_transposes[kernel_p] = _transpose
compat.define_batching(kernel_p, _batch)
