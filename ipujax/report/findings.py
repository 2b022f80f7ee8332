"""What a report's data says, worked out once for the text, the page and comparisons."""

import collections
import math
from typing import NamedTuple

import numpy as np

from ipujax.report import units
from ipujax.report.schema import Document
from ipujax.report.units import counted, duration, ipu_name, size


class Operation(NamedTuple):
    """The supersteps of one name, module and line, over one step and all the IPUs of one replica."""

    name: str
    scope: str
    source: str
    calls: int
    seconds: float
    compute_seconds: float
    flops: float


def operations(data: Document) -> list[Operation]:
    steps, strings = data["supersteps"], data["strings"]
    slots = len(data["pipeline"]["slots"]) if data["pipeline"] else 0
    alike = mesh_ipus(data)
    totals: dict[tuple[str, str, str], list[float]] = collections.defaultdict(lambda: [0, 0.0, 0.0, 0.0])
    for number, section in enumerate(data["sections"]):
        sharers = 1 if number < slots else data["replicas"]  # replicas divide the update among them
        for step in range(section["start"], section["stop"]):
            if calls := steps["trips"][step] * section["runs"]:
                ipus = len(steps["ipus"][step]) * alike
                spent = {kind: s[step] * calls * ipus for kind, s in steps["seconds"].items()}
                added = (
                    calls,
                    sum(spent.values()),
                    spent.get("compute", 0.0),
                    steps["flops"][step] * calls * alike / sharers,
                )
                key = (
                    strings[steps["name"][step]],
                    strings[steps["scope"][step]],
                    strings[steps["source"][step]],
                )
                totals[key] = [total + more for total, more in zip(totals[key], added)]
    return [Operation(*key, int(calls), *sums) for key, (calls, *sums) in totals.items()]


def seconds_by_line(data: Document) -> dict[tuple[str, str], float]:
    """Busy time by operation and source line, largest first: repeated layers count as one."""
    totals: dict[tuple[str, str], float] = collections.defaultdict(float)
    for operation in operations(data):
        totals[operation.name, operation.source] += operation.seconds
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def fullest_tile(data: Document) -> tuple[int, int, int]:
    """Its IPU, its number and its bytes."""
    peaks = np.array(data["replica_peak_bytes"])
    ipu, tile = np.unravel_index(peaks.argmax(), peaks.shape)
    return int(ipu), int(tile), int(peaks.max())


def mesh_ipus(data: Document) -> int:
    return math.prod(axis["size"] for axis in data.get("mesh", ()))


def ipus_used(data: Document) -> int:
    return len(data["replica_peak_bytes"]) * mesh_ipus(data) * data["replicas"]


def ipu_names(data: Document) -> list[str]:
    return [ipu_name(ipu, mesh_ipus(data)) for ipu in range(len(data["replica_peak_bytes"]))]


def is_phased(data: Document) -> bool:
    return data["pipeline"] is not None and data["pipeline"]["schedule"] == "phased"


def share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def phases(data: Document) -> list[tuple[str, float]]:
    """Each phase's share of the step, largest first."""
    shares = ((kind, share(seconds, data["step_seconds"])) for kind, seconds in data["seconds"].items())
    return sorted(shares, key=lambda item: -item[1])


def rate(data: Document) -> str:
    teraflops = share(data["flops"], data["step_seconds"]) / 1e12
    return f"{units.per_second(teraflops)} TFLOP/s"


def throughput(data: Document) -> str:
    samples = data["samples_per_second"]
    return "" if samples is None else units.throughput(samples)


def verdict(data: Document) -> str:
    return data.get("verdict", "fits" if data["fits"] else "does not fit")


def headline(data: Document) -> str:
    system = data["system"]
    fit = {"fits": "Fits", "doubtful": "DOUBTFUL: may not fit", "does not fit": "DOES NOT FIT"}[verdict(data)]
    return f"{fit} on {system['name']}, using {ipus_used(data)} of {counted(system['ipus'], 'IPU')}"


def likely_step(data: Document) -> str:
    """Empty for a report that was saved without a range."""
    if "step_seconds_range" not in data:
        return ""
    low, high = map(duration, data["step_seconds_range"])
    return f"{low} to {high}, in four cases of five"


def details(data: Document) -> dict[str, str]:
    """Labelled facts that apply only to some reports."""
    found = {}
    if streamed := data["streaming_bytes"]:
        found["Streaming Memory"] = f"{size(streamed)} of {size(data['system']['streaming_bytes'])} a machine"
    if mesh := data.get("mesh"):
        axes = (f"{a['name']}={a['size']}{' (the batch)' * a['cuts_only_the_batch']}" for a in mesh)
        found["Shards"] = f"{' x '.join(axes)}; a stage's {mesh_ipus(data)} IPUs all run one program"
    if pipeline := data["pipeline"]:
        rows, pieces, replicas = pipeline["rows"], pipeline["micro_batches"], data["replicas"]
        found["Batch"] = (
            f"micro-batch {rows} x {counted(pieces, 'micro-batch', 'es')} x {counted(replicas, 'replica')} "
            f"= {rows * pieces * replicas:,}"
        )
        stages = len(data["stage_ipus"])
        if is_phased(data):
            found["Phases"] = (
                f"{counted(stages, 'layer')} in {counted(len(pipeline['slots']), 'phase')}"
                f"{', recomputing' * pipeline['recompute']}; weights load once a phase"
            )
        elif stages > 1:
            found["Pipeline"] = (
                f"{stages} stages, {pipeline['schedule']}{', recomputing' * pipeline['recompute']}; "
                f"bubble {share(pipeline['bubble_seconds'], data['step_seconds']):.1%}; "
                f"a piece takes {duration(data['latency_seconds'])}"
            )
    slopes = sorted(data["sensitivity"].items(), key=lambda item: -abs(item[1]))
    found["Most sensitive to"] = ", ".join(f"{name} ({slope:+.2f})" for name, slope in slopes[:3])
    found["Priced roughly"] = ", ".join(data["rough_ops"])
    return {label: value for label, value in found.items() if value}
