"""Rewrite a step so that it touches only the rows of its tables that the batch looks up.

The host lists those rows. The loss takes them from the table, adds offsets that are all zero, and makes its
lookups in the sum. So the offsets get the gradient, and the table needs none. The update runs the optimizer
on the listed rows of the table and of its state, and writes them back in place.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend import core

from ipujax.graph import compat
from ipujax.graph.build import IDENTITIES, build_graph
from ipujax.graph.markers import tag
from ipujax.numerics.walk import Frame, Walk, apply
from ipujax.ops import traits
from ipujax.ops.lookups import as_int32
from ipujax.plan.pipeline.update import Update
from ipujax.plan.stages.assignment import MicroBatchFunction
from ipujax.plan.stages.names import names_module
from ipujax.transforms.function import leaf_names
from ipujax.transforms.tracing import TracedLoss, TracedUpdate


class _Listing(NamedTuple):
    """This is what the host sends with a micro-batch, for one table."""

    rows: Any  # those that it looks up, ascending, and padded with the table's length
    places: Any  # of those rows among the whole step's
    slots: Any  # of each lookup among `rows`


class _Table(NamedTuple):
    """This stands for a table in a walk, until it is looked up."""

    leaf: int
    array: Any
    casts: tuple[Any, ...] = ()  # the types that it has been converted to, in turn


@dataclasses.dataclass
class _Lookups(Walk):
    """This walk has `serve` make each lookup in a table. Work on a value of None gives None."""

    names: Sequence[str]
    serve: Callable[[core.JaxprEqn, _Table, Any], Any]
    has_effects: bool = True

    def enters(self, eqn: core.JaxprEqn, operands: list[Any]) -> bool:
        return eqn.primitive.name == "jit" and any(isinstance(operand, _Table) for operand in operands)

    def operation(self, eqn: core.JaxprEqn, operands: list[Any], frame: Frame) -> Sequence[Any]:
        table = next((operand for operand in operands if isinstance(operand, _Table)), None)
        name = eqn.primitive.name
        if table is None:
            is_unknown = any(operand is None for operand in operands)
            is_skipped = is_unknown or (eqn.effects and not self.has_effects)
            return [None] * len(eqn.outvars) if is_skipped else apply(eqn, operands)
        if traits(eqn.primitive).is_cast:  # a lookup casts only its own rows
            return [table._replace(casts=(*table.casts, eqn.params["new_dtype"]))]
        if name in IDENTITIES and name != "stop_gradient" and len(operands) == 1:  # such as a sharding
            return [table if table.array is None else table._replace(array=apply(eqn, [table.array])[0])]
        if name != "gather" or not _takes_whole_rows(eqn):
            raise ValueError(
                f"row_wise: the loss may only look up whole rows of {self.names[table.leaf]}, by an array of "
                f"indices and outside loops, but it goes into a {name}"
            )
        if operands[1] is None:
            raise ValueError(
                f"row_wise: the host lists the rows of {self.names[table.leaf]} before the step, so their "
                "indices may depend only on the batch and the key"
            )
        return [self.serve(eqn, table, operands[1])]


class RowWise:
    """This holds a step's traces for one signature, rewritten for the tables that `modules` name."""

    def __init__(self, plain: TracedLoss, modules: Sequence[str], micro_batches: int) -> None:
        function = plain.function
        self.jaxprs = plain.jaxprs
        self._plain = plain
        self._micro_batches = micro_batches  # of all the replicas
        self._types: list[Any] = [var.aval for var in compat.opened(function.jaxpr)[0].invars]
        self._leaves = function.kinds.count("trained")
        self._held = function.parameters + function.states  # the inputs that the host does not know
        tables = _named_tables(function.names[: self._leaves], self._types, modules)
        self._tables = {leaf: self._types[leaf] for leaf in tables}
        self._listings, self._used = jax.eval_shape(
            self.listed, [_stacked(x, micro_batches) for x in self._types[self._held :]]
        )
        self.offsets = [
            jax.ShapeDtypeStruct((used.size, table.shape[1]), table.dtype)
            for used, table in zip(self._used, self._tables.values())
        ]
        self._offset_names = [f"{function.names[leaf]} (used rows)" for leaf in tables]
        self.loss = self._rewritten_loss()

    def listed(self, micro_batches: Sequence[jax.Array]) -> tuple[list[_Listing], list[jax.Array]]:
        """Return each table's listings for stacked micro-batches and keys, and the rows of all together."""
        listings, used = [], []
        for table, indices in zip(self._tables.values(), jax.vmap(self._indices)(micro_batches)):
            length = table.shape[0]
            size = min(indices.shape[1], length)
            unique = functools.partial(jnp.unique, fill_value=length)
            rows, slots = jax.vmap(functools.partial(unique, size=size, return_inverse=True))(indices)
            used.append(rows[0] if len(rows) == 1 else unique(rows, size=min(rows.size, length)))
            slots = jnp.where(indices < length, slots, size).astype(jnp.int32)
            listings.append(_Listing(rows, jnp.searchsorted(used[-1], rows).astype(jnp.int32), slots))
        return listings, used

    def _indices(self, micro_batch: Sequence[jax.Array]) -> list[jax.Array]:
        """Return each table's lookups in one array. One that is to be filled in has the table's length."""
        found: dict[int, list[jax.Array]] = {leaf: [] for leaf in self._tables}

        def note(eqn: core.JaxprEqn, table: _Table, indices: Any) -> None:
            length = self._tables[table.leaf].shape[0]
            indices = as_int32(jnp.ravel(indices))
            clipped = indices.clip(0, length - 1)
            is_filled = eqn.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
            found[table.leaf].append(jnp.where(clipped == indices, indices, length) if is_filled else clipped)

        function = self._plain.function
        held = [_Table(leaf, None) if leaf in found else None for leaf in range(self._held)]
        results = _Lookups(function.names, note, has_effects=False).run(function.jaxpr, [*held, *micro_batch])
        for result in results:
            if isinstance(result, _Table):
                raise ValueError(f"row_wise: the loss may not return all of {function.names[result.leaf]}")
        for leaf, lookups in found.items():
            if not lookups:
                raise ValueError(f"row_wise: the loss never looks up {function.names[leaf]}")
        return [jnp.concatenate(lookups) for lookups in found.values()]

    def _rewritten_loss(self) -> TracedLoss:
        """Trace the loss with the offsets after the parameters, and the listings after the micro-batch."""
        function, leaves = self._plain.function, self._leaves

        def loss(params: list[Any], offsets: list[Any], others: list[Any], listings: list[_Listing]) -> Any:
            given = dict(zip(self._tables, zip(offsets, listings)))
            own_rows: dict[int, jax.Array] = {}
            served = dict.fromkeys(given, 0)

            def serve(eqn: core.JaxprEqn, table: _Table, indices: Any) -> Any:
                offset, listing = given[table.leaf]
                if table.leaf not in own_rows:
                    if self._micro_batches > 1:
                        offset = _ordinary_rows(offset, listing.places)
                    own_rows[table.leaf] = _taken(table.array, listing.rows) + offset
                slots = listing.slots[served[table.leaf] :][: indices.size].reshape(indices.shape)
                served[table.leaf] += indices.size
                rows = own_rows[table.leaf]
                for dtype in table.casts:
                    rows = rows.astype(dtype)
                return apply(eqn, [rows, slots])[0]

            params = [_Table(leaf, x) if leaf in given else x for leaf, x in enumerate(params)]
            return _Lookups(function.names, serve).run(function.jaxpr, [*params, *others])

        listings = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self._listings)
        jaxpr = jax.make_jaxpr(loss)(self._types[:leaves], self.offsets, self._types[leaves:], listings)
        names = [*function.names, *leaf_names(listings, "lookups")]
        names[leaves:leaves] = self._offset_names
        kinds = ("trained",) * len(self.offsets) + function.kinds
        return self._plain._replace(function=MicroBatchFunction(jaxpr, tuple(names), kinds, function.states))  # pyright: ignore[reportArgumentType]

    def update(
        self, trace: Callable[[Any, Any], TracedUpdate], init: Callable[[Any], Any], params: Any, state: Any
    ) -> TracedUpdate:
        """Trace the update. `trace` does so for any types of parameters and state, and `init` makes state."""
        if any(map(_accumulates, jax.tree.leaves(state, is_leaf=_accumulates))):
            raise ValueError(
                "row_wise: an optimizer that adds up several steps' gradients would apply only the last "
                "step's rows. Use micro_batches in place of optax.MultiSteps or optax.apply_every"
            )
        leaves, used_rows = self._leaves, dict(zip(self._tables, self.offsets))
        moments = {leaf: self._moments(leaf, init, params, state) for leaf in self._tables}
        # From a position among the parameters and the state to the table whose rows it has.
        owners = {i: leaf for leaf, own in moments.items() for i in (leaf, *(leaves + i for i in own))}
        held, tree = jax.tree.flatten((params, state))
        few = [x.update(shape=used_rows[owners[i]].shape) if i in owners else x for i, x in enumerate(held)]
        inner = trace(*tree.unflatten(few))

        def update(*operands: Any) -> list[Any]:
            params, offsets, gradients, of_offsets, state, used, loss = operands
            rows, of_rows = dict(zip(self._tables, used)), dict(zip(self._tables, of_offsets))
            old = [*params, *state]
            few = [_taken(x, rows[owners[i]]) if i in owners else x for i, x in enumerate(old)]
            gradients = [of_rows.get(leaf, gradient) for leaf, gradient in enumerate(gradients)]
            new = compat.as_function(inner.jaxprs[0])(*few[:leaves], *gradients, *few[leaves:], loss)
            new = [_put(old[i], rows[owners[i]], x) if i in owners else x for i, x in enumerate(new)]
            return [*new[:leaves], *offsets, *new[leaves:]]

        weights = held[:leaves], self.offsets
        jaxpr = jax.make_jaxpr(update)(*weights, *weights, held[leaves:], self._used, self.loss.loss)
        given = [value.name for value in inner.update.graph.inputs[:-1]]  # the last is the loss
        groups = given[:leaves], given[leaves : 2 * leaves], given[2 * leaves :]  # weights, gradients, state
        graph = build_graph(jaxpr, [name for group in groups for name in (*group, *self._offset_names)])
        return inner._replace(
            update=Update(graph, leaves + len(moments), tuple(moments.items())), jaxprs=(jaxpr,)
        )

    def _moments(self, leaf: int, init: Callable[[Any], Any], params: Any, state: Any) -> tuple[int, ...]:
        """Find the leaves of the optimizer's state that grow with a table."""
        leaves, tree = jax.tree.flatten(params)
        rows, width = leaves[leaf].shape
        leaves[leaf] = leaves[leaf].update(shape=(rows + 1, width))
        usual, longer = (jax.tree.leaves(jax.eval_shape(init, x)) for x in (params, tree.unflatten(leaves)))
        if [x.shape for x in usual] != [x.shape for x in jax.tree.leaves(state)]:
            raise TypeError("opt_state is not this optimizer's for these params; use step.init(params)")
        moments = tuple(i for i, (x, y) in enumerate(zip(usual, longer)) if x.shape != y.shape)
        misshapen = [i for i in moments if usual[i].shape != (rows, width)]
        if misshapen:
            name = leaf_names(state, "opt_state")[misshapen[0]]
            raise ValueError(
                f"row_wise: {name} does not have its table's shape, so its rows cannot be updated apart. "
                "Use an optimizer such as Adam, Adagrad or SGD"
            )
        return moments


def _named_tables(names: Sequence[str], types: Sequence[Any], modules: Sequence[str]) -> list[int]:
    """Return the leaves in these modules, which must all be matrices of floats."""
    tables = set()
    for module in modules:
        leaves = [leaf for leaf, name in enumerate(names) if names_module(name, module)]
        if not leaves:
            raise ValueError(f"row_wise: no parameter has {module!r} in its path, such as {names[0]}")
        for leaf in leaves:
            if types[leaf].ndim != 2 or not jnp.issubdtype(types[leaf].dtype, jnp.floating):
                raise ValueError(f"row_wise: {names[leaf]} must be a matrix of floats, not {types[leaf]}")
        tables.update(leaves)
    return sorted(tables)


def _accumulates(state: Any) -> bool:
    return isinstance(state, optax.MultiStepsState | optax.ApplyEvery)


def _takes_whole_rows(gather: core.JaxprEqn) -> bool:
    numbers, width = gather.params["dimension_numbers"], gather.invars[0].aval.shape[1]  # pyright: ignore[reportAttributeAccessIssue]
    is_by_rows = tuple(numbers.start_index_map) == (0,) and not numbers.operand_batching_dims
    return is_by_rows and tuple(gather.params["slice_sizes"]) == (1, width)


def _stacked(aval: Any, count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count, *aval.shape), aval.dtype)


def _ordinary_rows(table: jax.Array, rows: jax.Array) -> jax.Array:
    return table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _taken(table: jax.Array, rows: jax.Array) -> jax.Array:
    with jax.named_scope(tag("stationary", 1)):
        return _ordinary_rows(table, rows)


def _put(table: jax.Array, rows: jax.Array, new: jax.Array) -> jax.Array:
    with jax.named_scope(tag("stationary", 1)):
        return table.at[rows].set(new, mode="drop", wrap_negative_indices=False)
