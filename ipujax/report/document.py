"""Turn a report into plain data, which is the one source of its text, its JSON, its page and its trace."""

import collections
import dataclasses
import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from ipujax.plan import Plan
from ipujax.plan.tiles.memory import FOREVER
from ipujax.report import advice, idling, trust
from ipujax.report.schema import (
    FORMAT,
    VERSION,
    Document,
    SavedBuffers,
    SavedPipeline,
    SavedSection,
    SavedSupersteps,
)
from ipujax.timing import KINDS, seconds_by_kind

if TYPE_CHECKING:
    from ipujax.report.report import Report


def describe(report: "Report") -> Document:
    """Return a report as the data that is saved."""
    plan = report.plan
    system = dataclasses.asdict(plan.system)
    strings: dict[str, int] = collections.defaultdict(itertools.count().__next__)
    supersteps, sections = _supersteps(plan, strings)
    return {
        "format": FORMAT,
        "version": VERSION,
        "times": "modeled",
        "system": {name: np.asarray(value).item() for name, value in system.items()},
        "options": plan.options.reported(plan.transform),
        "config": dict(report.config or {}),
        "memory_proportions": list(plan.proportions),
        "fits": report.fits,
        "verdict": report.verdict,
        "step_seconds": report.step_seconds,
        "step_seconds_range": list(report.step_seconds_range),
        "seconds": report.seconds,
        "host_seconds": idling.host_seconds(plan),
        "samples_per_second": report.samples_per_second,
        "latency_seconds": report.latency_seconds,
        "flops": int(report.flops),
        "stage_ipus": list(plan.stage_ipus),
        "replicas": plan.replicas,
        "mesh": [
            {"name": axis.name, "size": axis.size, "cuts_only_the_batch": axis in plan.meshing.data_axes}
            for axis in plan.meshing.mesh
        ],
        "pipeline": _pipeline(plan),
        "sensitivity": report.sensitivity,
        "rough_ops": list(report.rough_ops),
        "notes": list(report.notes),
        "advice": _advice(report),
        "streaming_bytes": plan.machine_streaming_bytes,
        "replica_peak_bytes": plan.memory.peak_bytes.tolist(),
        "replica_peak_steps": plan.memory.peak_steps.tolist(),
        "margin_bytes": trust.doubt_bytes(plan),
        "sections": sections,
        "supersteps": supersteps,
        "buffers": _buffers(plan, strings),
        "strings": list(strings),
    }


def _advice(report: "Report") -> list[str]:
    for_memory = advice.worded(advice.memory_remedies(report.plan)) if report.verdict != "fits" else []
    if not report.fits:
        return for_memory
    for_margin = [f"for more margin, {remedy}" for remedy in for_memory[:1]]
    return for_margin + advice.worded(report.remedies)


def _pipeline(plan: Plan) -> SavedPipeline | None:
    if plan.pipeline is None:
        return None
    pipeline, options, timetable = plan.pipeline, plan.options, plan.pipeline.timetable
    return {
        "rows": pipeline.rows,
        "micro_batches": options.micro_batches,
        "training": pipeline.is_training,
        "schedule": options.schedule,
        "recompute": options.recompute,
        "period": timetable.period,
        "cyclic": timetable.is_cyclic,
        "phased": options.scheduler.is_phased,
        "slots": [
            {
                "stage": timetable.stage(number),
                "ipu": task.spec.ipu,
                "start": timetable.starts[number],
                "stalls": seconds_by_kind(np.array(task.stalls), plan.system).sum(-1).tolist(),
            }
            for number, task in enumerate(plan.tasks)
        ],
        "bubble_seconds": idling.of(plan).bubble_seconds,
    }


def _supersteps(plan: Plan, strings: dict[str, int]) -> tuple[Any, list[SavedSection]]:
    columns: dict[str, Any] = {name: [] for name in SavedSupersteps.__annotations__}
    sections, works = [], []
    for section in plan.sections:
        start, walked = len(columns["name"]), list(section.program.walk())
        for step, trips in walked:
            node = step.nodes[-1] if step.nodes else None
            columns["name"].append(strings[step.name])
            columns["source"].append(strings[node.source if node else ""])
            columns["scope"].append(strings[node.scope.path if node else ""])
            columns["results"].append(strings[", ".join(map(str, step.results))])
            columns["ipus"].append(list(step.placement))
            columns["tiles"].append(step.split.tiles)
            columns["trips"].append(trips)
            columns["nested"].append(sum(body.length for body in step.bodies))
            columns["flops"].append(int(step.rule.flops()) if step.rule else 0)
        works.append(section.work([step for step, _ in walked]))
        sections.append(
            {"name": section.name, "runs": section.runs, "start": start, "stop": start + len(walked)}
        )
        if section.spec.before_task is not None:
            sections[-1]["before_slot"] = section.spec.before_task
    seconds = seconds_by_kind(np.concatenate(works), plan.system)
    columns["seconds"] = {
        kind: [float(f"{s:.6g}") for s in column] for kind, column in zip(KINDS, seconds.T.tolist())
    }
    return columns, sections


def _buffers(plan: Plan, strings: dict[str, int]) -> Any:
    columns = {name: [] for name in SavedBuffers.__annotations__}
    for buffer in plan.memory.buffers:
        columns["name"].append(strings[buffer.name])
        columns["category"].append(strings[buffer.category])
        columns["type"].append(strings[str(buffer.value) if buffer.value else ""])
        columns["ipus"].append(list(buffer.placement))
        columns["first"].append(buffer.first)
        columns["tiles"].append(buffer.tiles)
        columns["tile_bytes"].append(int(buffer.tile_bytes))
        columns["start"].append(buffer.start)
        columns["stop"].append(None if buffer.stop == FOREVER else buffer.stop)
    return columns
