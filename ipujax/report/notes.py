"""Note the assumptions that a plan makes, and what real IPUs would refuse."""

from collections.abc import Iterator

import numpy as np

from ipujax.graph.control import is_cond, is_while
from ipujax.graph.ir import Value
from ipujax.ops.matmul import Matmul
from ipujax.ops.ragged import Ragged
from ipujax.plan import Plan
from ipujax.plan.pipeline.copies import io_tile_bytes
from ipujax.timing import Work


def notes(plan: Plan) -> list[str]:
    """List each note on a plan once."""
    found = (
        *plan.notes,
        *_operation_notes(plan),
        *_type_notes(plan),
        *_io_tile_notes(plan),
        *_schedule_notes(plan),
    )
    return list(dict.fromkeys(found))


def _operation_notes(plan: Plan) -> Iterator[str]:
    for step, _ in plan.walk():
        if not step.nodes:
            continue
        node = step.nodes[0]
        if step.bodies and is_while(node):
            expected = node.scope.trips
            trips = f"{expected[0]:,} trips" if expected else "1 trip; ipujax.expected_trips says more"
            yield f"The while loop at {node.source} is priced for {trips}."
        elif step.bodies and is_cond(node):
            yield f"The cond at {node.source} is priced for its slowest branch, {step.trips.index(1)}."
        elif isinstance(step.rule, Matmul) and step.rule.mode == "scalar":
            yield (
                f"The {node.inputs[0].dtype} product at {node.source} misses the "
                "matrix unit, which takes only floats, and is many times slower for it."
            )
        elif isinstance(step.rule, Ragged):
            yield (
                f"The ragged product at {node.source} is priced for groups of equal size. Tiles "
                "are sent their part of every group, since an IPU's exchanges are fixed in advance."
            )


def _type_notes(plan: Plan) -> Iterator[str]:
    dtypes = {str(dtype) for dtype in {value.dtype for value in _values(plan)}}
    if "bfloat16" in dtypes:
        yield "IPUs have no bfloat16. It is priced as float16."
    if wide := sorted(dtypes & {"float64", "int64", "uint64"}):
        yield f"An IPU would narrow {', '.join(wide)} to 32 bits. They are computed and priced in 64."
    if any(dtype.startswith("complex") for dtype in dtypes):
        yield "IPUs have no complex types. They are priced as pairs of floats."
    if any(dtype.startswith("float8") for dtype in dtypes):
        widening = "" if plan.system.has_float8 else " Here its products are priced as float16, after a cast."
        yield f"Only the C600 has float8, as float8_e4m3fnuz and float8_e5m2fnuz.{widening}"


def _schedule_notes(plan: Plan) -> Iterator[str]:
    schedule = plan.options.scheduler
    if not plan.pipeline or not schedule.overlaps_stages:
        return
    timetable, is_training = plan.pipeline.timetable, plan.pipeline.is_training
    if timetable.is_cyclic:
        yield "The time is that of one among many calls, between which the pipeline never drains."
    if not schedule.fills(timetable.stages, timetable.micro_batches, is_training):
        least = schedule.least_micro_batches(timetable.stages, is_training)
        yield (
            f"Graphcore's software needs at least {least} micro-batches for {timetable.stages} stages, "
            f"and would refuse micro_batches={timetable.micro_batches}."
        )


def _io_tile_notes(plan: Plan) -> Iterator[str]:
    io_tiles = plan.system.io_tiles
    if not io_tiles:
        return
    if io_tiles % 2 or not 32 <= io_tiles <= 192:
        yield f"Graphcore's software takes an even number of I/O tiles from 32 to 192, not {io_tiles}."
    if not plan.pipeline:
        yield "I/O tiles hide nothing in a single call. They overlap the copies of a pipeline or train_step."
        return
    micro_batch = Work._make(np.sum([task.counts for task in plan.tasks], 0).T)
    if micro_batch.io_tile_bytes.max() > io_tile_bytes(plan.system):
        yield f"A micro-batch does not fit on {io_tiles} I/O tiles, so its copies are not overlapped."


def _values(plan: Plan) -> list[Value]:
    made = [value for step, _ in plan.walk() for node in step.nodes for value in node.outputs]
    return made + [value for section in plan.sections for value in section.program.graph.inputs]
