"""`ipujax.pipeline`: pipelined inference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import jax

from ipujax.graph import compat
from ipujax.graph.mesh import Axes
from ipujax.graph.sharding import replicated
from ipujax.plan.partition.job import Job
from ipujax.plan.partition.pipeline import PipelineJob
from ipujax.plan.partition.schedule import Batching
from ipujax.plan.partition.stages import PieceFunction
from ipujax.runtime import Mode, shards
from ipujax.runtime.pipeline import run_pipeline
from ipujax.transforms import annotations, nnx
from ipujax.transforms.function import CLOSED_OVER, Function, leaf_names
from ipujax.transforms.pieces import cut, feed_of, piece_types, rows_per_piece, types_of
from ipujax.transforms.primitive import Call
from ipujax.transforms.settings import (
    Keywords,
    one_of,
    positive_count,
    require_callable,
    require_key,
    settings_from,
)


def pipeline(
    fn: Callable[[Any, Any], Any],
    *,
    micro_batches: int,
    replicas: int = 1,
    schedule: str = "grouped",
    **options: Unpack[Keywords],
) -> Function:
    """Run `fn(params, piece)` on the pieces of a batch, pipelined over IPUs, and join the outputs.

    >>> predict = ipujax.pipeline(model.apply, system="bow-pod4", micro_batches=16)
    >>> logits = predict(params, batch)

    The leading axis of every leaf of the batch is cut into `replicas * micro_batches` pieces. Outputs
    are joined along their leading axis; scalars are stacked.
    """
    require_callable("fn", fn)
    settings = settings_from(options)
    counts = positive_count("replicas", replicas), positive_count("micro_batches", micro_batches)
    one_of("schedule", schedule, ("grouped", "phased"))
    if settings.options.offload == "optimizer":
        raise ValueError("offload='optimizer' needs ipujax.train_step; a pipeline takes offload='auto'")

    def traced(params: Any, batch: Any, *, rounding_key: jax.Array | None = None) -> Any:
        require_key("rounding_key", rounding_key)
        annotated = annotations.annotated(fn, annotations.of_piece(params, None, batch, replicas))
        with replicated((params, batch)) as (params, batch):
            return piped(annotated, params, batch, rounding_key)

    def piped(fn: Callable[[Any, Any], Any], params: Any, batch: Any, rounding_key: jax.Array | None) -> Any:
        batching = Batching(rows_per_piece(batch, *counts), micro_batches, replicas, False, schedule)
        pieces = replicas * micro_batches
        with jax.disable_jit(False):
            jaxpr, closed_over, results = compat.closure_converted(
                nnx.unchanging(fn, "Call model.eval() first"), types_of(params), piece_types(batch, pieces)
            )
        weights = [*closed_over, *jax.tree.leaves(params)]
        stacked = jax.tree.leaves(cut(batch, pieces))
        names = (CLOSED_OVER,) * len(closed_over) + (
            *leaf_names(params, "params"),
            *leaf_names(batch, "batch"),
        )

        def one_by_one(weights: list[Any], stacked: list[Any]) -> list[Any]:
            return jax.lax.map(lambda piece: compat.as_function(jaxpr)(*weights, *piece), stacked)

        # A transform from outside sees the plain loop, and so runs one IPU at a time.
        loop = jax.make_jaxpr(one_by_one)(weights, stacked)
        call = _PipelineCall(
            settings,
            loop,
            names,
            piece=PieceFunction(jaxpr, names, ("frozen",) * len(weights), 0),
            batching=batching,
        )
        outputs = call.bind([*weights, *stacked], rounding_key)
        return results.unflatten(
            x.reshape(pieces * x.shape[1], *x.shape[2:]) if x.ndim > 1 else x for x in outputs
        )

    return Function(annotations.ShardingJit(traced), fn)


@dataclass(eq=False, repr=False, kw_only=True)
class _PipelineCall(Call):
    piece: PieceFunction
    batching: Batching

    def job(self, mesh: Axes) -> Job:
        return PipelineJob(self.piece, None, self.settings.options, self.batching, mesh)

    @property
    def keeps_stage_names(self) -> bool:
        return False  # its modules are inside the loop over pieces

    def run(self, operands: Sequence[Any], mode: Mode) -> list[Any]:
        weights = operands[: self.piece.parameters]
        stacked = operands[self.piece.parameters :]
        feed = feed_of(stacked, self.batching.replicas)
        meshing = self.plan.meshing

        def on_one_ipu() -> list[Any]:
            return run_pipeline(
                self.plan, shards.shards(weights, meshing.inputs), (), feed, None, mode
            ).results

        return [x.reshape(len(stacked[0]), *x.shape[2:]) for x in shards.apart(meshing.mesh, on_one_ipu)]
