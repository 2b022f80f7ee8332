"""`ipujax.autocast` runs a function that was written for float32 with its products in float16."""

import difflib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ipujax.graph import compat
from ipujax.graph.build import IDENTITIES
from ipujax.graph.source import source_line
from ipujax.numerics.walk import Frame, Walk, apply
from ipujax.ops import Traits, traits

_WIDE = jnp.dtype(jnp.float32)
_HALVES = jnp.dtype(jnp.float16), jnp.dtype(jnp.bfloat16)
_CHOSEN = _WIDE, *_HALVES  # any other type stays as it is


def autocast(
    fn: Callable[..., Any],
    dtype: Any = "float16",
    keep: Collection[str] = (),
    *,
    narrow_params: bool = False,
) -> Callable[..., Any]:
    """Return `fn` with its products and convolutions, and the cheap work between them, in `dtype`.

    >>> step = ipujax.train_step(ipujax.autocast(loss_fn), optax.adam(1e-3), loss_scale="auto")

    Sums, norms' statistics, exponentials and the loss stay in float32, as does an operation with both a
    float32 and a float16 operand. Arguments and results keep their types.

    Args:
        keep: modules that stay in float32, such as `"layer_3/attention"`, or lines, such as `"model.py:40"`.
        narrow_params: the first argument's weights are stored in 16 bits, though `fn` expects float32.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {fn!r}")
    if dtype not in ("float16", "bfloat16", *_HALVES):
        raise ValueError(f"dtype must be 'float16' or 'bfloat16', not {dtype!r}")
    names = (keep,) if isinstance(keep, str) else tuple(keep)
    if not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"keep must be a list of module names, such as ['layer_3'], not {keep!r}")

    @functools.wraps(fn, updated=())
    def converted(*args: Any, **kwargs: Any) -> Any:
        traced, operands, results = _trace(fn, args, kwargs, narrow_params)
        caster = _Caster(jnp.dtype(dtype), names)
        arrays = caster.run(traced, operands)
        caster.require_kept()
        types, tree = jax.tree.flatten(results)
        return tree.unflatten(_cast(x, like.dtype) for x, like in zip(arrays, types))

    return converted


def _trace(fn: Callable[..., Any], args: Any, kwargs: Any, narrow_params: bool) -> tuple[Any, list[Any], Any]:
    """Return a call's jaxpr, its operands and the types of its results.

    Most arguments are closed over, so that flags and sizes stay Python's own. NumPy's arrays cannot be, since
    NumPy would work on them out of the trace's sight.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    stored_narrow = len(jax.tree.leaves(args[:1])) if narrow_params else 0
    types = {}
    for place, x in enumerate(leaves):
        if place < stored_narrow and isinstance(x, np.ndarray | jax.Array) and x.dtype in _HALVES:
            types[place] = jax.typeof(x).update(dtype=_WIDE)
        elif isinstance(x, np.ndarray):
            types[place] = jax.typeof(x)

    def call(*arrays: Any) -> Any:
        given = dict(enumerate(leaves)) | dict(zip(types, arrays))
        own_args, own_kwargs = tree.unflatten(given.values()) if arrays else (args, kwargs)
        return fn(*own_args, **own_kwargs)

    with jax.disable_jit(False):
        traced, results = jax.make_jaxpr(call, return_shape=True)(*types.values())
    return compat.without_refs(traced), [jnp.asarray(leaves[place]) for place in types], results


class _Caster(Walk):
    def __init__(self, dtype: Any, keep: Sequence[str]) -> None:
        self._dtype = dtype
        self._keep = keep
        self._places: set[tuple[str, str]] = set()  # the module and the line of each operation
        self._constants: dict[int, tuple[Any, float]] = {}  # by id: an array, and the number that fills it

    def require_kept(self) -> None:
        """Raise if a name in `keep` meant nothing."""
        for name in self._keep:
            if not any(_names(name, *place) for place in self._places):
                modules = sorted({part for module, _ in self._places for part in module.split("/") if part})
                close = difflib.get_close_matches(name, modules, 1, cutoff=0)
                hint = f"did you mean {close[0]!r}?" if close else "name one with jax.named_scope"
                raise ValueError(f"keep has {name!r}, but the function has no such module or line; {hint}")

    def settled(self, value: Any, aval: Any) -> Any:
        """What is kept in float32 may be too large for a loop that was written to carry float16."""
        dtype = getattr(aval, "dtype", None)
        return _cast(value, _WIDE if self._keep and dtype in _HALVES else dtype)

    def operation(self, eqn: core.JaxprEqn, operands: list[Any], frame: Frame) -> Sequence[Any]:
        operation = traits(eqn.primitive)
        is_kept = self._is_kept(frame)
        dtype = self._type_of(eqn, operation, operands)
        if dtype is None:
            traced = (getattr(atom.aval, "dtype", None) for atom in eqn.invars)
            results = apply(eqn, list(map(_cast, operands, traced)))
        else:
            dtype = _WIDE if is_kept else dtype
            arrays = [self._shared_cast(x, dtype, frame) if _is_chosen(x) else x for x in operands]
            results = arrays if operation.is_cast else apply(eqn, arrays, **self._params(eqn, dtype, frame))
        number = self._number(operands[0]) if operation.is_cast or operation.is_broadcast else None
        if number is not None:
            self._constants[id(results[0])] = results[0], number
        return results

    def _is_kept(self, frame: Frame) -> bool:
        if not self._keep:
            return False
        place = frame.scope.path, source_line(frame.traceback)
        self._places.add(place)
        return any(_names(name, *place) for name in self._keep)

    def _type_of(self, eqn: core.JaxprEqn, operation: Traits, operands: list[Any]) -> Any:
        """Choose the type of an operation's floats, or return None if it must run as it was traced."""
        floats = list(filter(_is_chosen, operands))
        traced = [getattr(v.aval, "dtype", bool) for v in (*eqn.invars, *eqn.outvars)]
        if not floats or any(jnp.issubdtype(each, jnp.inexact) and each not in _CHOSEN for each in traced):
            return None
        if operation.is_cast:
            old, new = traced
            if new not in _CHOSEN:
                return None
            is_widening = new == _WIDE and old != _WIDE
            return _WIDE if is_widening else jax.typeof(floats[0]).dtype
        if operation.is_product:
            is_sum = compat.abstract(eqn.outvars[0].aval).size == 1  # such as a norm
            return _WIDE if is_sum else self._dtype
        is_square = len(eqn.invars) == 2 and eqn.invars[0] is eqn.invars[1]
        if (operation.stays_narrow and not is_square) or _only_moves(eqn, operation):
            varying = [x for x in floats if not self._is_small_constant(x)] or floats
            return self._dtype if all(jax.typeof(x).dtype == self._dtype for x in varying) else _WIDE
        return _WIDE if operation.rounds else None

    def _params(self, eqn: core.JaxprEqn, dtype: Any, frame: Frame) -> dict[str, Any]:
        """Return those of an equation's parameters that depend on its type."""
        params = {}
        if "preferred_element_type" in eqn.params:
            params["preferred_element_type"] = dtype
        if eqn.params.get("precision") is not None and dtype != _WIDE:
            params["precision"] = None
        if (combiner := eqn.params.get("update_jaxpr")) and _is_chosen(eqn.outvars[0].aval):  # of a scatter

            def combine(*pair: Any) -> list[Any]:
                return [_cast(x, dtype) for x in self.run(combiner, pair, frame)]

            scalar = jax.ShapeDtypeStruct((), dtype)
            params["update_jaxpr"] = compat.opened(jax.make_jaxpr(combine)(scalar, scalar))[0]
        return params

    def _shared_cast(self, x: Any, dtype: Any, frame: Frame) -> Any:
        """Products of one input, such as queries, keys and values, share its cast."""
        if jax.typeof(x).dtype == dtype:
            return x
        key = id(x), dtype, frame.scope._replace(path="")
        if key not in frame.memo:
            frame.memo[key] = x, _cast(x, dtype)
        return frame.memo[key][1]

    def _number(self, x: Any) -> float | None:
        """Return the number that fills an array, if the program's text gives it."""
        if not isinstance(x, jax.Array | jax.core.Tracer) and not np.ndim(x) and np.isrealobj(x):
            return float(x)
        return self._constants.get(id(x), (None, None))[1]

    def _is_small_constant(self, x: Any) -> bool:
        """A constant takes the other operand's type, unless it needs float32, as an epsilon or a mask may."""
        number, limits = self._number(x), jnp.finfo(self._dtype)
        if number is None:
            return False
        is_too_small = 0 < abs(number) < float(limits.smallest_normal)
        is_too_large = float(limits.max) < abs(number) < np.inf
        return not (is_too_small or is_too_large)


def _names(name: str, module: str, line: str) -> bool:
    """Return whether a name in `keep` is this line, or some whole steps of this path. Dots part steps too."""
    return name == line or f"/{name.strip('/')}/".replace(".", "/") in f"/{module}/".replace(".", "/")


def _only_moves(eqn: core.JaxprEqn, operation: Traits) -> bool:
    """Return whether an operation only rearranges elements. A bitcast, which is also a view, reads them."""
    is_view = operation.is_view and not operation.slots
    moves = is_view or operation.selects or (operation.is_update and not operation.rounds)
    return moves or eqn.primitive.name in IDENTITIES


def _is_chosen(x: Any) -> bool:
    aval = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
    return hasattr(aval, "dtype") and aval.dtype in _CHOSEN


def _cast(x: Any, dtype: Any) -> Any:
    if dtype is None or not _is_chosen(x) or jax.typeof(x).dtype == dtype:
        return x
    return jax.lax.convert_element_type(x, dtype)
