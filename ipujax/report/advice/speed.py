"""Find remedies for a plan that fits, for the kinds of work that take most of its time."""

import collections
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ipujax import schedules
from ipujax.ops.matmul import Matmul
from ipujax.ops.rule import NARROW
from ipujax.options import PROPORTIONS
from ipujax.plan import Plan
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.plan import margin_bytes
from ipujax.plan.tiles.program import Superstep
from ipujax.report import idling, trust
from ipujax.report.advice.remedy import Remedy, own_split
from ipujax.timing import Work, on_chip_cycles

_WORTH_NAMING = 0.15  # of the step's time
_NOTICEABLE = 0.03
_IO_TILES = 32  # the fewest that Graphcore's software takes
_FACTORS = tuple(2**power for power in range(1, 11))


class _LargerBatch(Remedy):
    """This remedy enlarges the batch. Many kinds of time would gain by that, and it is said once."""


def speed_remedies(plan: Plan, seconds: Mapping[str, float]) -> list[Remedy]:
    """List remedies for each large kind of time, the largest first."""
    large = (kind for kind in seconds if seconds[kind] > _WORTH_NAMING * sum(seconds.values()))
    remedies: list[Remedy] = []
    for kind in sorted(large, key=lambda kind: -seconds[kind]):
        for remedy in _BY_KIND[kind](plan):
            is_said = isinstance(remedy, _LargerBatch) and any(isinstance(r, _LargerBatch) for r in remedies)
            if not is_said:
                remedies.append(remedy)
    return remedies


def _compute(plan: Plan) -> Iterator[Remedy]:
    products = list(_products(plan))
    if any(rule.mode == "float32" for _, rule in products):
        code = "use float16, by wrapping the function in ipujax.autocast"
        yield Remedy("its products are twice as fast", code=code, run={"precision": "float16"})
    has_wide_partials = any(
        rule.mode == "mixed" and step.results[0].dtype in NARROW for step, rule in products
    )
    if has_wide_partials and plan.system.float16_macs_per_cycle > plan.system.mixed_macs_per_cycle:
        yield Remedy("doubles the rate of float16 products", {"partials": "float16"})
    if size := _costly_padding(plan):
        yield Remedy(f"pad sizes such as {size} to a multiple of 16: products must first copy what is not")


def _products(plan: Plan) -> Iterator[tuple[Superstep, Matmul]]:
    return ((step, step.rule) for step, _ in plan.walk() if isinstance(step.rule, Matmul))


def _costly_padding(plan: Plan) -> int | None:
    """Return the size whose padding costs most, if padding costs much."""
    seconds = collections.Counter[int]()
    for step, runs in plan.walk():
        if isinstance(step.rule, Matmul) and (sizes := step.rule.ragged_sizes()):
            work = step.work
            copies = Work(
                rearranged_elements=work.rearranged_elements, rearranged_bytes=work.rearranged_bytes
            )
            seconds[max(sizes)] += runs * on_chip_cycles(copies, plan.system) / plan.system.clock_hz
    is_costly = seconds.total() > _NOTICEABLE * plan.step_seconds() * len(set(plan.stage_ipus))
    return seconds.most_common(1)[0][0] if is_costly else None


def _larger_micro_batches(plan: Plan) -> Iterator[Remedy]:
    """Advise larger micro-batches, if those should fit and products may grow."""
    reason = "large operations exchange and sync less for their work"
    if plan.memory.peak_bytes.max() > plan.system.tile_bytes / 2 or _is_held_back(plan):
        return
    if plan.pipeline and _can_halve_micro_batches(plan, plan.pipeline):
        options = {"micro_batches": plan.options.micro_batches // 2}
        yield Remedy(reason, options, run=options | {"micro_batch_size": 2 * plan.pipeline.rows})
    else:
        yield _LargerBatch(f"use a larger batch: {reason}")


def _can_halve_micro_batches(plan: Plan, pipeline: Pipeline) -> bool:
    """Return whether the schedule allows half the micro-batches, which doubles any bubble."""
    schedule = plan.options.scheduler
    half, odd = divmod(plan.options.micro_batches, 2)
    if odd or not schedule.fills(len(plan.stage_ipus), half, pipeline.is_training):
        return False
    return not schedule.overlaps_stages or idling.of(plan).bubble_seconds < _NOTICEABLE * plan.step_seconds()


def _is_held_back(plan: Plan) -> bool:
    """Return whether any product is at or near the bound on its temporaries."""
    bound_bytes = min(plan.proportions) * plan.system.tile_bytes
    return any(step.split.serial > 1 or 2 * step.temporary_bytes > bound_bytes for step, _ in _products(plan))


def _exchange(plan: Plan) -> Iterator[Remedy]:
    yield from _larger_micro_batches(plan)
    if plan.options.memory_proportion is None or not _is_held_back(plan):
        return
    # The largest proportion that leaves the fit beyond doubt.
    system = plan.system
    free_bytes = system.tile_bytes - plan.memory.without("temporaries").peak_bytes.max()
    for looser in PROPORTIONS:
        temporary_bytes = looser * system.tile_bytes
        needed_bytes = temporary_bytes + margin_bytes(trust.DOUBTFUL_MARGIN, system, temporary_bytes)
        if looser > max(plan.proportions) and needed_bytes <= free_bytes:
            yield Remedy("lets temporaries take the memory that is free", {"memory_proportion": looser})
            return


def _links(plan: Plan) -> Iterator[Remedy]:
    if plan.meshing.shards > 1:
        yield Remedy("use fewer shards, if the model fits: they meet in every layer")
    elif plan.replicas > 1 and plan.update:
        yield _LargerBatch("use a larger batch: replicas meet once for each update")
    else:
        yield Remedy("cut the stages where less crosses the links")


def _host(plan: Plan) -> Iterator[Remedy]:
    system = plan.system
    sending_less = Remedy("send less to and from the host: narrower types, or on a Pod more hosts")
    seconds = idling.host_seconds(plan)
    if seconds["waiting"]:  # then nothing else counts
        yield sending_less
        return
    if plan.pipeline and seconds["call"] > seconds["copies"]:
        yield _more_device_iterations(plan, seconds["call"])
        yield _LargerBatch("use a larger batch: each call has a fixed cost")
        return
    yield sending_less
    if (
        plan.pipeline
        and plan.options.micro_batches > 1
        and not system.io_tiles
        and system.tiles > 8 * _IO_TILES
    ):
        yield Remedy(
            "overlaps the host's copies with compute", {"system": system.replace(io_tiles=_IO_TILES)}
        )


def _more_device_iterations(plan: Plan, call_seconds: float) -> Remedy:
    """Advise the fewest doublings of the steps in a call that make its cost hard to notice."""
    bearable_seconds = _NOTICEABLE * (plan.step_seconds() - call_seconds)
    factor = next((each for each in _FACTORS if call_seconds / each <= bearable_seconds), _FACTORS[-1])
    reason = "on real IPUs, that many steps share the fixed cost of one call"
    return Remedy(reason, {"device_iterations": factor * plan.options.device_iterations})


def _streaming(plan: Plan) -> Iterator[Remedy]:
    is_training = plan.update is not None
    if plan.options.scheduler.is_phased:
        is_checkpointed = any(node.scope.recomputed for s in plan.tasks for node in s.spec.graph.nodes)
        if is_training and not plan.options.recompute and not is_checkpointed:
            yield Remedy("keeps only each layer's inputs in Streaming Memory", {"recompute": True})
    elif plan.options.micro_batches > 1:
        micro_batch = Work._make(np.sum([task.counts.sum(0) for task in plan.tasks], 0))
        if micro_batch.streaming_bytes:
            options = {"schedule": schedules.phased.name} | ({"recompute": True} if is_training else {})
            yield Remedy("loads each weight once for all micro-batches", options)
    yield Remedy("use more IPUs, so that less is streamed, or a larger batch for each copy")


def _idle(plan: Plan) -> Iterator[Remedy]:
    if plan.pipeline is None:
        yield Remedy("they keep all the IPUs busy", code="use ipujax.pipeline or ipujax.train_step")
        return
    if not (plan.options.scheduler.overlaps_stages or plan.options.scheduler.is_phased):
        yield _overlapping(plan.pipeline)
        return
    bubble_seconds, imbalance_seconds = idling.of(plan)
    if max(bubble_seconds, imbalance_seconds) < _NOTICEABLE * plan.step_seconds():
        return  # the IPUs wait in the update
    if imbalance_seconds > bubble_seconds:
        yield from _balancing(plan)
    else:
        yield _LargerBatch("use a larger batch, in more micro-batches: the pipeline is seldom full")


def _overlapping(pipeline: Pipeline) -> Remedy:
    least = schedules.grouped.least_micro_batches(pipeline.timetable.stages, pipeline.is_training)
    if pipeline.options.micro_batches < max(2, least):
        return _LargerBatch(
            "use a larger batch, in more micro-batches: the stages could then run at the same time"
        )
    return Remedy(
        "runs the stages at the same time, if their stashes fit", {"schedule": schedules.grouped.name}
    )


def _balancing(plan: Plan) -> Iterator[Remedy]:
    if plan.is_marked:
        yield Remedy("balances the stages", code="move the markers, or leave the split to the planner")
    elif plan.options.stages != "auto":
        yield Remedy("lets the planner balance the stages", own_split(plan))


_BY_KIND: dict[str, Callable[[Plan], Iterator[Remedy]]] = {
    "compute": _compute,
    "exchange": _exchange,
    "sync": _larger_micro_batches,
    "links": _links,
    "host": _host,
    "streaming": _streaming,
    "idle": _idle,
}
