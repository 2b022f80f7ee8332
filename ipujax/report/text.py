"""A report's data as a short table."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ipujax.report.units import duration, size

_LISTED_OPERATIONS = 5


def summary(data: Mapping[str, Any]) -> str:
    system, step = data["system"], data["step_seconds"] or 1.0
    peaks = np.array(data["peak_bytes"])
    ipu, tile = np.unravel_index(peaks.argmax(), peaks.shape)
    verdict = "Fits" if data["fits"] else "DOES NOT FIT"
    phases = ", ".join(f"{kind} {seconds / step:.0%}" for kind, seconds in data["seconds"].items() if seconds)
    rows = {
        "Fullest tile": f"{size(peaks.max())} of {size(system['tile_bytes'])} "
        f"({peaks.max() / system['tile_bytes']:.0%}), IPU {ipu} tile {tile}",
        "Streaming Memory": data["streaming_bytes"]
        and f"{size(data['streaming_bytes'])} of {size(system['streaming_bytes'])} a machine",
        "Modeled step": f"{duration(data['step_seconds'])}, {data['flops'] / step / 1e12:.3g} TFLOP/s",
        "Time by phase": phases,
        **_pipeline_rows(data),
        "Most sensitive to": ", ".join(
            f"{name} ({slope:+.2f})" for name, slope in list(data["sensitivity"].items())[:3]
        ),
        "Priced roughly": ", ".join(data["rough_ops"]),
    }
    lines = [f"{verdict} on {system['name']}, using {len(peaks) * data['replicas']} of {system['ipus']} IPUs"]
    lines += [f"  {label:<18} {value}" for label, value in rows.items() if value]
    if data["pipeline"]:
        lines += _stages(data, peaks)
    lines += _operations(data)
    lines += [f"Note: {note}" for note in data["notes"]] + [f"Try: {advice}" for advice in data["advice"]]
    return "\n".join(lines)


def superstep_seconds(data: Mapping[str, Any]) -> np.ndarray:
    """Each superstep's time in one run of its section, all its trips together."""
    steps = data["supersteps"]
    return np.sum(list(steps["seconds"].values()), 0) * steps["trips"]


def _pipeline_rows(data: Mapping[str, Any]) -> dict[str, str]:
    if not (pipeline := data["pipeline"]):
        return {}
    rows, micro_batches, replicas = pipeline["rows"], pipeline["micro_batches"], pipeline["replicas"]
    bubble = pipeline["bubble_seconds"] / data["step_seconds"]
    return {
        "Throughput": f"{data['samples_per_second']:,.0f} samples/s; one piece takes {duration(data['latency_seconds'])}",
        "Batch": f"micro-batch {rows} x {micro_batches} micro-batches x {replicas} replicas = {rows * micro_batches * replicas:,}",
        "Schedule": f"{pipeline['schedule']}{', recomputing' * pipeline['recompute']}; the bubble is {bubble:.1%} of the step",
    }


def _stages(data: Mapping[str, Any], peaks: np.ndarray) -> Iterator[str]:
    seconds, by_stage = superstep_seconds(data), collections.defaultdict(float)
    for slot, section in zip(data["pipeline"]["slots"], data["sections"]):
        by_stage[slot["stage"]] += seconds[section["start"] : section["stop"]].sum()
    yield f"  {'Stage':>5} {'IPU':>4} {'A piece':>10} {'Fullest tile':>13}"
    for stage, ipu in enumerate(data["stage_ipus"]):
        yield f"  {stage:>5} {ipu:>4} {duration(by_stage[stage]):>10} {size(peaks[ipu].max()):>13}"


def _operations(data: Mapping[str, Any]) -> Iterator[str]:
    steps, strings, seconds = data["supersteps"], data["strings"], superstep_seconds(data)
    totals: dict[tuple[str, str], float] = collections.defaultdict(float)
    for section in data["sections"]:
        for index in range(section["start"], section["stop"]):
            totals[strings[steps["name"][index]], strings[steps["source"][index]]] += (
                seconds[index] * section["runs"]
            )
    busy = sum(totals.values())
    if busy:
        yield "  Costliest operations, as shares of all busy time"
        for (name, source), spent in sorted(totals.items(), key=lambda item: -item[1])[:_LISTED_OPERATIONS]:
            yield f"  {spent / busy:>6.1%}  {name:<36} {source}".rstrip()
