"""`ipujax.tile_map` runs hand-written BSP code on the tiles."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ipujax.graph import compat
from ipujax.graph.build import build_graph
from ipujax.graph.mesh import Axes
from ipujax.ops.collectives import AXIS
from ipujax.options import Options, Transform
from ipujax.plan.jobs.call import TileJob
from ipujax.plan.jobs.job import Job
from ipujax.runtime import Mode, run_call
from ipujax.transforms.annotations import ShardingJit
from ipujax.transforms.checks import require_callable, require_key
from ipujax.transforms.function import Function, leaf_names
from ipujax.transforms.primitive import Call


def tile_map(fn: Callable[..., Any], **options: Any) -> Function:
    """Run `fn` on each tile: row `i` of every argument and result lives on tile `i`, and `fn` sees one row.

    The collectives of `jax.lax`, and `axis_index`, work over the axis `"tile"`. Each is an exchange.

    >>> mean = ipujax.tile_map(lambda row: jax.lax.pmean(row, "tile"), system="bow")
    """
    require_callable("fn", fn)
    checked = Options.checked(Transform.JIT, options)
    if checked.offload or checked.stages != "auto" or checked.shards > 1:
        raise ValueError("tile_map runs on one IPU's tiles, and takes neither offload nor stages nor shards")

    def traced(*args: Any, rounding_key: jax.Array | None = None) -> Any:
        require_key("rounding_key", rounding_key)
        leaves, tree = jax.tree.flatten(args)
        names = leaf_names(args, "args")
        rows = {name: leaf.shape[0] if leaf.shape else None for name, leaf in zip(names, leaves)}
        tiles = next(iter(rows.values()), None)
        most = checked.system.tiles
        if not tiles or tiles > most or len(set(rows.values())) > 1:
            raise ValueError(
                f"tile_map's arguments need one row for each of 1 to {most} tiles, but have {rows}"
            )
        with jax.disable_jit(False):
            row_types = (jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for leaf in leaves)
            trace = jax.make_jaxpr(
                lambda *row: fn(*tree.unflatten(row)), axis_env=[(AXIS, tiles)], return_shape=True
            )
            per_tile, results = trace(*row_types)
        per_tile, shared = compat.with_constants_as_inputs(
            compat.rewritten(per_tile, functools.partial(_for_vmap, tiles))
        )
        in_axes = (None,) * len(shared) + (0,) * len(leaves)
        on_all_tiles = jax.vmap(compat.as_function(per_tile), in_axes, axis_name=AXIS)
        whole = jax.make_jaxpr(on_all_tiles)(*shared, *leaves)
        call = _TileCall(
            checked, whole, [""] * len(shared) + names, per_tile=per_tile, in_axes=in_axes, tiles=tiles
        )
        return jax.tree.structure(results).unflatten(call.bind([*shared, *leaves], rounding_key))

    return Function(ShardingJit(traced), fn)


def _for_vmap(tiles: int, eqn: JaxprEqn) -> JaxprEqn:
    """Rewrite a collective for `vmap`, which knows neither groups nor a `ppermute` that skips tiles."""
    if eqn.params.get("axis_index_groups") is not None:
        raise ValueError(
            f"tile_map: {eqn.primitive.name} cannot take axis_index_groups; use ppermute or all_gather"
        )
    if eqn.primitive.name != "ppermute" or len(pairs := eqn.params["perm"]) == tiles:
        return eqn
    silent, unreached = (sorted(set(range(tiles)).difference(pair[end] for pair in pairs)) for end in (0, 1))

    def shifted(*rows: jax.Array) -> list[jax.Array]:
        moved = jax.lax.ppermute(rows, AXIS, [*pairs, *zip(silent, unreached)])
        gets_nothing = (jax.lax.axis_index(AXIS) == jnp.array(unreached)).any()
        return [jnp.where(gets_nothing, jnp.zeros_like(row), row) for row in moved]

    types = (compat.abstract(var.aval) for var in eqn.invars)
    (call,) = jax.make_jaxpr(jax.jit(shifted), axis_env=[(AXIS, tiles)])(*types).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)


@dataclass(eq=False, repr=False, kw_only=True)
class _TileCall(Call):
    per_tile: compat.ClosedJaxpr
    in_axes: tuple[int | None, ...]
    tiles: int

    def job(self, mesh: Axes) -> Job:
        return TileJob(build_graph(self.per_tile, self.names), self.options, self.tiles)

    def run(self, operands: Sequence[Any], mode: Mode) -> list[Any]:
        def on_tile(*rows: Any) -> list[Any]:
            return run_call(self.plan, rows, mode.fold(jax.lax.axis_index(AXIS)))

        return jax.vmap(on_tile, self.in_axes, axis_name=AXIS)(*operands)
