"""Find remedies for a plan that overflows, ranked by the bytes that each should free on the fullest tile."""

import math
from collections.abc import Callable, Iterator

import jax.numpy as jnp

from ipujax import schedules
from ipujax.graph.control import is_scan
from ipujax.hardware import with_more_ipus
from ipujax.ops import is_product
from ipujax.options import PROPORTIONS, divisors
from ipujax.plan import Plan
from ipujax.plan.ports import Argument, Parameter
from ipujax.plan.tiles.memory import Buffer
from ipujax.report.advice import oversized
from ipujax.report.advice.remedy import Remedy, own_split

_WORTH_NAMING = 0.05  # of what the fullest tile holds
_WEIGHTS = "arguments", "parameters", "gradients"
_RESIDENT = "parameters", "gradients", "optimizer state", "state", "constants", "code"
_HEADROOM = 1.2
_LEAST_ROW_SHARE = 0.02  # of a tile: micro-batches that take less are only slower
_RIGID_SHARE = 0.8  # of a tile: below that without temporaries, tightening them should be enough

Offers = Iterator[tuple[float, Remedy]]  # each with the bytes that it frees


def memory_remedies(plan: Plan) -> list[Remedy]:
    """Rank what would free memory: options first, and more hardware last unless nothing else can do."""
    if plan.excess_bytes.max() <= 0 and not plan.fits:
        return [_more_streaming_memory(plan)]
    tile = _FullestTile(plan)
    offers = [
        *_streaming(tile),
        *_smaller_micro_batches(tile),
        *_tightening(tile),
        *_stashing(tile),
        *_rewriting(tile),
    ]
    offers.sort(key=lambda offer: -offer[0])
    remedies = [remedy for freed_bytes, remedy in offers if freed_bytes > _WORTH_NAMING * tile.total_bytes]
    remedies.sort(key=lambda remedy: not remedy.options)
    if cutting := oversized.remedy(plan, tile.ipu, tile.buffers, tile.weight_shapes):
        return [cutting, *remedies] if tile.row_bytes < plan.system.tile_bytes / 2 else [*remedies, cutting]
    is_streamable = any("offload" in remedy.options for remedy in remedies)
    if tile.model_bytes > max(plan.system.tile_bytes, tile.row_bytes) and not is_streamable:
        return [*_more_ipus(tile), *remedies]
    return [*remedies, *_more_ipus(tile)]


def _more_streaming_memory(plan: Plan) -> Remedy:
    if not plan.system.streaming_bytes:
        return Remedy("use a system with Streaming Memory, such as a Pod")
    return Remedy("use narrower weights, or spread the model over more machines: each has its own memory")


class _FullestTile:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.ipu = int(plan.excess_bytes.argmax())
        self.buffers = plan.memory.at_peak(self.ipu, int(plan.memory.peak_bytes[self.ipu].argmax()))
        self.total_bytes = sum(buffer.tile_bytes for buffer in self.buffers)
        self.nodes = [node for section in plan.sections for node in section.spec.graph.walk()]
        reads = (read for section in plan.sections for read in section.spec.reads.items())
        # Under `jit` nothing says which arguments are weights, so any matrix is taken for one.
        weights = (
            v for v, p in reads if isinstance(p, Parameter) or (isinstance(p, Argument) and len(v.shape) == 2)
        )
        self.weight_shapes = {tuple(sorted(weight.shape)) for weight in weights}

    def bytes_of(self, *categories: str, where: Callable[[Buffer], object] = bool) -> int:
        return sum(b.tile_bytes for b in self.buffers if b.category in categories and where(b))

    @property
    def row_bytes(self) -> int:
        """The bytes that grow with the rows. An activation shaped like a weight is its gradient or copy."""
        return self.bytes_of("activations", "stashes", where=lambda buffer: not self._is_like_weight(buffer))

    @property
    def model_bytes(self) -> int:
        """The bytes that smaller micro-batches do not change."""
        return self.bytes_of(*_RESIDENT) + self.bytes_of("arguments", "results", where=self._is_like_weight)

    def _is_like_weight(self, buffer: Buffer) -> bool:
        return buffer.value is not None and tuple(sorted(buffer.value.shape)) in self.weight_shapes


def _streaming(tile: _FullestTile) -> Offers:
    plan = tile.plan
    if not plan.system.streaming_bytes or plan.options.offload == "auto" or plan.options.scheduler.is_phased:
        return
    state_bytes = tile.bytes_of("optimizer state")
    weight_bytes = tile.bytes_of(*_WEIGHTS, "results")
    is_enough = state_bytes >= max(plan.excess_bytes[tile.ipu], 1)
    if plan.options.offload is None:
        reason = "keeps the optimizer's state in Streaming Memory"
        rank_bytes = state_bytes + weight_bytes if is_enough else state_bytes  # ahead of streaming all
        yield rank_bytes, Remedy(reason, {"offload": "optimizer"})
    in_use_bytes = max((b.tile_bytes for b in tile.buffers if b.category in _WEIGHTS), default=0)
    if state_bytes + weight_bytes - in_use_bytes >= plan.excess_bytes[tile.ipu] > 0:
        reason = "keeps what does not fit in Streaming Memory, and is slow"
        options: dict[str, object] = {"offload": "auto"}
        if max(plan.proportions) > PROPORTIONS[0]:  # temporaries would fill the memory that was won
            options["memory_proportion"] = None
        yield state_bytes + weight_bytes / 2, Remedy(reason, options)


def _smaller_micro_batches(tile: _FullestTile) -> Offers:
    plan = tile.plan
    if plan.pipeline is None:
        accumulating = ", or accumulate with ipujax.train_step" if _is_differentiated(tile) else ""
        code = f"use a smaller batch{accumulating}"
        yield tile.row_bytes / 2, Remedy("activations grow with it", code=code)
        return
    rows = plan.pipeline.rows
    if not plan.pipeline.is_training:
        reason = "use a smaller batch, or a shorter cache: every row keeps its state"
        yield tile.bytes_of("state") / 2, Remedy(reason)
    if rows == 1:
        reason = "make each row smaller, as with shorter sequences: a micro-batch has only one"
        yield tile.row_bytes / 2, Remedy(reason)
        return
    budget_bytes = max(
        tile.row_bytes - plan.excess_bytes[tile.ipu], _LEAST_ROW_SHARE * plan.system.tile_bytes
    )
    least = max(2, _HEADROOM * tile.row_bytes / budget_bytes)
    factor = next((count for count in divisors(rows) if count >= least), rows)
    options = {"micro_batches": factor * plan.options.micro_batches}
    run = options | {"micro_batch_size": rows // factor}
    remedy = Remedy("smaller micro-batches of the same batch", options, run=run)
    yield tile.row_bytes * (1 - 1 / factor), remedy


def _tightening(tile: _FullestTile) -> Offers:
    plan = tile.plan
    tile_bytes = plan.system.tile_bytes
    product_bytes = tile.bytes_of("temporaries", where=lambda b: b.node and is_product(b.node))
    if plan.fits:  # left to itself, the planner stops as soon as a plan fits
        if tighter := next((each for each in PROPORTIONS if each * tile_bytes < product_bytes), None):
            remedy = Remedy("shrinks the temporaries", {"memory_proportion": tighter})
            yield product_bytes - tighter * tile_bytes, remedy
    elif plan.options.memory_proportion is not None:
        rigid_bytes = plan.memory.without("temporaries").peak_bytes.max()
        if rigid_bytes < _RIGID_SHARE * tile_bytes:
            reason = "lets the planner shrink temporaries until the plan fits"
            yield product_bytes - PROPORTIONS[-1] * tile_bytes, Remedy(reason, {"memory_proportion": None})


def _stashing(tile: _FullestTile) -> Offers:
    plan = tile.plan
    if plan.pipeline is None or not plan.pipeline.is_training:
        return
    options, timetable = plan.options, plan.pipeline.timetable
    stashed_bytes = tile.bytes_of("stashes")
    input_bytes = tile.bytes_of("stashes", where=lambda buffer: buffer.node and buffer.node.channel)
    if options.scheduler.overlaps_stages and options.micro_batches > 2 and not options.recompute:
        remedy = Remedy("stashes only each stage's inputs", {"recompute": True})
        yield stashed_bytes / 2 - input_bytes, remedy
    leaner = schedules.interleaved.timetable(timetable.stages, options.micro_batches, is_training=True)
    if options.scheduler.overlaps_stages and _deepest_stash(leaner) < _deepest_stash(timetable):
        remedy = Remedy("stashes about half as much", {"schedule": schedules.interleaved.name})
        yield stashed_bytes / 3, remedy


def _deepest_stash(timetable: schedules.Timetable) -> int:
    return timetable.depth(0, timetable.backward_task(0))


def _rewriting(tile: _FullestTile) -> Offers:
    wide_bytes = tile.bytes_of(*_WEIGHTS, where=lambda b: b.value and b.value.dtype == jnp.float32)
    code = "use float16 weights, with the function in ipujax.autocast(fn, narrow_params=True)"
    yield wide_bytes / 2, Remedy("halves the weights", code=code, run={"precision": "float16"})
    if _is_differentiated(tile) and not any(node.scope.recomputed for node in tile.nodes):
        reason = "the gradient then recomputes each layer's activations"
        run = {"recompute_layers": True}
        yield tile.row_bytes / 2, Remedy(reason, code="wrap layers in jax.checkpoint", run=run)
    kept = {(b.value.shape, b.value.dtype) for b in tile.buffers if b.value and b.category == "arguments"}
    replaced_bytes = tile.bytes_of(
        "results", where=lambda b: b.value and (b.value.shape, b.value.dtype) in kept
    )
    yield replaced_bytes, Remedy("results then reuse the memory of arguments", code="give donate_argnums")
    code_bytes = tile.bytes_of("code")
    if not any(map(is_scan, tile.nodes)) and code_bytes > tile.total_bytes / 6:
        yield code_bytes / 2, Remedy("they then share their code", code="scan over repeated layers")


def _more_ipus(tile: _FullestTile) -> list[Remedy]:
    plan = tile.plan
    system = plan.system
    if plan.options.scheduler.is_phased:
        return [oversized.more_shards(plan, 2, 1, "cuts each layer over more IPUs")]
    if _staged_bytes(tile) / 2 <= _WORTH_NAMING * tile.total_bytes:
        return []
    held_bytes = plan.memory.without("temporaries").peak_bytes.mean(1).sum()
    meshes = max(plan.memory.ipus + 1, math.ceil(_HEADROOM * held_bytes / system.tile_bytes))
    ipus = meshes * plan.meshing.ipus * plan.replicas
    reason = f"a split over about {meshes * plan.meshing.ipus} IPUs has more memory"
    if plan.is_marked:
        return [Remedy(reason, code="mark more IPUs, or leave the split to the planner")]
    options = own_split(plan)
    if not options and (ipus <= system.ipus or 2 * plan.ipus <= system.ipus):
        return []  # the planner had more IPUs, and no use for them
    if ipus > system.ipus:
        options["system"] = with_more_ipus(system, ipus)
    return [Remedy(reason, options)]


def _staged_bytes(tile: _FullestTile) -> int:
    """Count what stages would share out: a gradient's activations too, unless micro-batches overlap."""
    pipeline = tile.plan.pipeline
    has_overlap = (
        pipeline and pipeline.options.scheduler.overlaps_stages and pipeline.options.micro_batches > 1
    )
    saved_bytes = tile.row_bytes if _is_differentiated(tile) and not has_overlap else 0
    return tile.bytes_of(*_RESIDENT, "arguments", "results") + saved_bytes


def _is_differentiated(tile: _FullestTile) -> bool:
    return any(node.scope.transposed for node in tile.nodes)
