"""What to try next, and what a report's reader should know."""

import collections
import math
from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np

from ipujax.graph.ir import Value
from ipujax.ops.matmul import Matmul
from ipujax.ops.ragged import Ragged
from ipujax.plan import Plan
from ipujax.plan.options import PROPORTIONS, larger
from ipujax.plan.partition.overlap import io_tile_bytes
from ipujax.report import oversized
from ipujax.timing import Work, on_chip_cycles

_WORTH_NAMING = 0.15  # of the fullest tile, or of the step's time
_WORTH_PADDING = 0.03  # of the step's time


def room_advice(plan: Plan) -> list[str]:
    """Options that would shrink what fills the fullest tile, the most promising first."""
    system, options, pipeline = plan.system, plan.options, plan.pipeline
    if plan.excess_bytes.max() <= 0 and not plan.fits:
        return ["use a system with Streaming Memory, or more machines of it, such as a larger Pod"]
    ipu = int(plan.excess_bytes.argmax())
    shares = collections.Counter[str]()
    for buffer in plan.memory.at_peak(ipu, int(plan.memory.peak_bytes[ipu].argmax())):
        shares[buffer.category] += buffer.tile_bytes
    training = pipeline is not None and pipeline.batching.training
    is_phased = pipeline is not None and pipeline.schedule.is_phased
    streams = system.streaming_bytes > 0 and not is_phased  # phases stream all that they can already
    weights = ["keep weights in float16"] * any(v.dtype == jnp.float32 for v in _values(plan) if v.name)
    weights += ["offload='auto' keeps what does not fit in Streaming Memory"] * (
        streams and options.offload != "auto"
    )
    smaller = (
        "use smaller pieces: raise micro_batches"
        if pipeline
        else "use a smaller batch, or accumulate with ipujax.train_step"
    )
    remedies = {
        "activations": [smaller, "wrap layers in jax.checkpoint, so that a gradient recomputes them"],
        "stashes": [smaller],
        "state": ["use a smaller batch, or a shorter cache: every row keeps its state"] * (not training),
        "results": ["donate_argnums lets results reuse the room of arguments", "return less"],
        "optimizer state": ["offload='optimizer' keeps its state in Streaming Memory"] * streams,
        "temporaries": [f"lower memory_proportion from {plan.proportions[ipu]}, or leave it None"]
        * (options.memory_proportion is not None and plan.proportions[ipu] > PROPORTIONS[-1]),
        "code": ["use jax.lax.scan for repeated layers, so that they share their code"],
        "arguments": weights,
        "parameters": weights,
        "gradients": weights,
    }
    if training and pipeline:
        remedies["stashes"] += ["recompute=True stashes only each stage's inputs"] * (
            not pipeline.batching.recompute
        )
        remedies["stashes"] += ["schedule='interleaved' halves the stashes"] * (
            pipeline.batching.schedule == "grouped" and pipeline.batching.micro_batches > 2
        )
    large = (category for category, held in shares.most_common() if held > _WORTH_NAMING * shares.total())
    advice = list(dict.fromkeys(remedy for category in large for remedy in remedies.get(category, ())))
    if cutting := oversized.advice(plan, ipu):
        return [cutting, *advice]
    if is_phased:
        return [*advice, oversized.more_shards(plan, 2, 1)]
    held_bytes = plan.memory.without("temporaries").peak_bytes.mean(1).sum()
    ipus = plan.meshing.ipus * max(plan.memory.ipus + 1, math.ceil(1.2 * held_bytes / system.tile_bytes))
    where = f", as on {larger(system, ipus * plan.replicas)}" * (system.ipus < ipus * plan.replicas)
    return [*advice, f"split the model over about {ipus} IPUs{where}"]


def speed_advice(plan: Plan, seconds: Mapping[str, float]) -> list[str]:
    pipeline, total = plan.pipeline, sum(seconds.values())
    rules = (step.rule for section in plan.sections for step, _ in section.program.walk())
    dtypes = {rule.mode for rule in rules if isinstance(rule, Matmul)}
    larger = "use a larger batch in each piece" if pipeline else "use a larger batch"
    remedies = {
        "compute": ["float16 matmuls run twice as fast as float32"] * ("float32" in dtypes)
        + ["partials='float16' doubles the rate of float16 matmuls"] * ("mixed" in dtypes)
        + _padding_advice(plan, total),
        "exchange": [f"{larger}: large operations exchange less for their work"]
        + ["raise memory_proportion, if there is room"] * (min(plan.proportions) < PROPORTIONS[0]),
        "sync": [f"{larger}: the operations are too small to hide their syncs"],
        "links": ["use fewer shards, and more replicas or stages: shards meet in every layer"]
        if plan.meshing.shards > 1
        else ["raise micro_batches for each update, or cut where less crosses the links"],
        "host": _host_advice(plan, seconds["host"]),
        "streaming": _streaming_advice(plan),
        "idle": ["raise micro_batches to shrink the bubble, and balance the stages"]
        if pipeline
        else ["ipujax.pipeline or ipujax.train_step keeps all the IPUs busy"],
    }
    kinds = sorted(
        (kind for kind in seconds if seconds[kind] > _WORTH_NAMING * total), key=lambda kind: -seconds[kind]
    )
    return [remedy for kind in kinds for remedy in remedies[kind]]


def _streaming_advice(plan: Plan) -> list[str]:
    advice = ["use more IPUs, so that less is offloaded, or do more work for each copy"]
    if plan.pipeline is None:
        return advice
    batching = plan.pipeline.batching
    if batching.schedule == "phased":
        parks_residuals = batching.training and not batching.recompute and not _is_checkpointed(plan)
        return [
            "recompute=True keeps only each layer's inputs in Streaming Memory"
        ] * parks_residuals + advice
    piece = Work._make(np.sum([slot.counts.sum(0) for slot in plan.slots], 0))
    reloads = piece.streaming_bytes > 0 and batching.micro_batches > 1
    return ["schedule='phased' loads each weight once for all micro-batches"] * bool(reloads) + advice


def _is_checkpointed(plan: Plan) -> bool:
    return any(node.scope.recomputed for slot in plan.slots for node in slot.blueprint.graph.nodes)


def _host_advice(plan: Plan, host_seconds: float) -> list[str]:
    if plan.pipeline and plan.system.host_call_seconds > host_seconds / 2:
        return ["do more in each call: raise micro_batches, or on real IPUs the device iterations"]
    hiding = ["ipujax.system(..., io_tiles=32) overlaps the host's copies with compute"]
    can_hide = plan.pipeline and not plan.system.io_tiles
    return ["send less: narrower types, or on a Pod more hosts", *(hiding if can_hide else [])]


def _padding_advice(plan: Plan, total_seconds: float) -> list[str]:
    """Name the size whose padding costs most, if padding costs much."""
    seconds = collections.Counter[int]()
    for section in plan.sections:
        for step, trips in section.program.walk():
            if isinstance(step.rule, Matmul) and (sizes := step.rule.ragged_sizes()):
                copies = Work(
                    rearranged_elements=step.work.rearranged_elements,
                    rearranged_bytes=step.work.rearranged_bytes,
                )
                seconds[max(sizes)] += (
                    section.runs * trips * on_chip_cycles(copies, plan.system) / plan.system.clock_hz
                )
    if sum(seconds.values()) <= _WORTH_PADDING * total_seconds * len(set(plan.stage_ipus)):
        return []
    ((size, _),) = seconds.most_common(1)
    return [f"pad sizes such as {size} to a multiple of 16: products must first copy operands that are not"]


def notes(plan: Plan) -> list[str]:
    """Assumptions made, and what real IPUs would refuse."""
    found = list(plan.notes)
    for section in plan.sections:
        for step, _ in section.program.walk():
            if step.bodies and step.name == "while":
                expected = step.nodes[0].scope.trips
                trips = (
                    "1 trip; ipujax.expected_trips says more" if expected is None else f"{expected:,} trips"
                )
                found.append(f"The while loop at {step.nodes[0].source} is priced for {trips}.")
            elif step.bodies and step.name == "cond":
                found.append(
                    f"The cond at {step.nodes[0].source} is priced for its slowest branch, "
                    f"{step.trips.index(1)}."
                )
            elif isinstance(step.rule, Ragged):
                found.append(
                    f"The ragged product at {step.nodes[0].source} is priced for groups of equal size. Tiles "
                    "are sent their part of every group, since an IPU's exchanges are fixed in advance."
                )
    dtypes = {str(dtype) for dtype in {value.dtype for value in _values(plan)}}
    if "bfloat16" in dtypes:
        found.append("IPUs have no bfloat16. It is priced as float16.")
    if wide := sorted(dtypes & {"float64", "int64", "uint64"}):
        found.append(f"An IPU would narrow {', '.join(wide)} to 32 bits. They are computed and priced in 64.")
    if any(dtype.startswith("complex") for dtype in dtypes):
        found.append("IPUs have no complex types. They are priced as pairs of floats.")
    if any(dtype.startswith("float8") for dtype in dtypes):
        widening = "" if plan.system.has_float8 else " Here its products are priced as float16, after a cast."
        found.append(f"Only the C600 has float8, as float8_e4m3fnuz and float8_e5m2fnuz.{widening}")
    found += _io_tile_notes(plan)
    if plan.pipeline and plan.pipeline.batching.overlaps_stages:
        batching, stages = plan.pipeline.batching, plan.pipeline.schedule.stages
        least = 2 * stages - 1 if batching.training and batching.schedule == "grouped" else stages
        if batching.schedule == "continuous":
            found.append("The time is that of one among many calls, between which the pipeline never drains.")
        if batching.micro_batches < least:
            found.append(
                f"Graphcore's software needs at least {least} micro-batches for {stages} stages, "
                f"and would refuse micro_batches={batching.micro_batches}."
            )
    return list(dict.fromkeys(found))


def _io_tile_notes(plan: Plan) -> Iterator[str]:
    io_tiles = plan.system.io_tiles
    if not io_tiles:
        return
    if io_tiles % 2 or not 32 <= io_tiles <= 192:
        yield f"Graphcore's software takes an even number of I/O tiles from 32 to 192, not {io_tiles}."
    if not plan.pipeline:
        yield "I/O tiles hide nothing in a single call. They overlap the pieces of a pipeline or train_step."
        return
    piece = Work._make(np.sum([slot.counts for slot in plan.slots], 0).T)
    if piece.io_tile_bytes.max() > io_tile_bytes(plan.system):
        yield f"A piece does not fit on {io_tiles} I/O tiles, so its copies are not overlapped."


def _values(plan: Plan) -> list[Value]:
    steps = (step for section in plan.sections for step, _ in section.program.walk())
    made = [value for step in steps for node in step.nodes for value in node.outputs]
    return made + [value for section in plan.sections for value in section.program.graph.inputs]
