"""Work out what a report's data says, once for the text, the page and comparisons."""

import collections
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ipujax.report import units
from ipujax.report.schema import Document, SavedPipeline, SavedSection
from ipujax.report.timeline import is_phased, tasks_of
from ipujax.report.units import counted, duration, ipu_name, size

LEAST_SHARE = 0.005  # of a step: a kind of time that takes less is not named
_TIE = 0.01  # stages whose times differ by a smaller share are equally slow
_HOST_CAUSES = {"call": "its call", "copies": "its copies", "waiting": "waiting for it to keep up"}


class OperationTotal(NamedTuple):
    """This sums the supersteps of one name, module, line and stage, over one step of one replica.

    The IPUs of a mesh run one program together, so they count as one.
    """

    name: str
    scope: str
    source: str
    calls: int
    seconds: float
    compute_seconds: float
    flops: float
    stage: str


class StageTotal(NamedTuple):
    """This is a stage's IPU, memory and time."""

    number: int
    ipu: int
    peak_bytes: int  # of its IPU's fullest tile
    seconds: float  # for one micro-batch, forward and backward


def operations(data: Document) -> list[OperationTotal]:
    """Add up the supersteps of each name, module, source line and stage."""
    totals: dict[tuple[str, ...], OperationTotal] = {}
    for number in range(len(data["sections"])):
        for each in _superstep_totals(data, number):
            key = each.name, each.scope, each.source, each.stage
            if earlier := totals.get(key):
                each = each._replace(
                    calls=earlier.calls + each.calls,
                    seconds=earlier.seconds + each.seconds,
                    compute_seconds=earlier.compute_seconds + each.compute_seconds,
                    flops=earlier.flops + each.flops,
                )
            totals[key] = each
    return list(totals.values())


def _superstep_totals(data: Document, number: int) -> Iterator[OperationTotal]:
    """Yield a total for each superstep that runs in the section of this number."""
    section, steps, strings = data["sections"][number], data["supersteps"], data["strings"]
    tasks = len(tasks_of(data))
    sharers = 1 if number < tasks else data["replicas"]  # replicas divide the update among them
    is_around_tasks = 0 < tasks <= number
    unscoped = "no module"
    if is_around_tasks:
        unscoped = "copies between phases" if "before_slot" in section else section["name"]
    own = range(section["start"], section["stop"])
    is_call = is_around_tasks and only_waits_for_the_host(data, section)
    for step in own[:1] if is_call else own:  # every IPU waits for the same call
        if calls := steps["trips"][step] * section["runs"]:
            ipus = 1 if is_call else len(steps["ipus"][step])
            spent = {kind: column[step] * calls * ipus for kind, column in steps["seconds"].items()}
            yield OperationTotal(
                name=strings[steps["name"][step]],
                scope=strings[steps["scope"][step]] or f"({unscoped})",
                source=strings[steps["source"][step]],
                calls=calls,
                seconds=sum(spent.values()),
                compute_seconds=spent.get("compute", 0.0),
                flops=steps["flops"][step] * calls / sharers,
                stage=_stage_name(data, number, steps["ipus"][step]),
            )


def only_waits_for_the_host(data: Document, section: SavedSection) -> bool:
    """Return whether all of a section's time is the host's, as in the call that starts a pipeline."""
    steps = range(section["start"], section["stop"])
    seconds = data["supersteps"]["seconds"]
    return not any(column[step] for kind, column in seconds.items() if kind != "host" for step in steps)


def _part(data: Document) -> str:
    return "layer" if is_phased(data) else "stage"


def _stage_name(data: Document, section: int, ipus: list[int]) -> str:
    """Name the stage of a superstep. Under `jit`, a report knows only its IPU."""
    if not (tasks := tasks_of(data)):
        return ipu_name(ipus[0], mesh_ipus(data)) if len(ipus) == 1 else "several IPUs"
    return f"{_part(data)} {tasks[section]['stage']}" if section < len(tasks) else "the rest of the step"


def run_seconds(data: Document, section: SavedSection) -> float:
    """Return the time of one run of a section."""
    steps = data["supersteps"]
    span = slice(section["start"], section["stop"])
    trips = steps["trips"][span]
    return sum(s * count for column in steps["seconds"].values() for s, count in zip(column[span], trips))


def stages(data: Document) -> list[StageTotal]:
    """Return the stages of a pipeline, or none under `jit`."""
    if data["pipeline"] is None:
        return []
    seconds = collections.defaultdict[int, float](float)
    for task, section in zip(data["pipeline"]["slots"], data["sections"]):
        seconds[task["stage"]] += run_seconds(data, section)
    return [
        StageTotal(number, ipu, max(data["replica_peak_bytes"][ipu]), seconds[number])
        for number, ipu in enumerate(data["stage_ipus"])
    ]


def phase_seconds(data: Document) -> dict[str, float]:
    """Part the step of a phased plan by what the IPUs do. Any other plan has no such parts."""
    if not (pipeline := data["pipeline"]) or not is_phased(data):
        return {}
    seconds = collections.defaultdict[str, float](float)
    for number, section in enumerate(data["sections"]):
        if number < len(pipeline["slots"]):
            part = "micro-batches, with their copies of activations"
        elif "before_slot" in section:
            part = "loading weights and storing gradients" if pipeline["training"] else "loading weights"
        else:
            part = "the update" if pipeline["training"] else "the host's call"
        seconds[part] += section["runs"] * run_seconds(data, section)
    return seconds


def _slowest_stage(data: Document) -> str:
    every, names = stages(data), ipu_names(data)
    slowest = max(every, key=lambda stage: stage.seconds)
    tied = [stage.number for stage in every if stage.seconds >= (1 - _TIE) * slowest.seconds]
    if len(tied) > 1:
        found = f"{_part(data)}s {_in_ranges(tied)} tie, at {duration(slowest.seconds)} a micro-batch"
    else:
        found = f"{_part(data)} {tied[0]} on {names[slowest.ipu]}, {duration(slowest.seconds)} a micro-batch"
    by_ipu = collections.defaultdict[int, float](float)
    for stage in every:
        by_ipu[stage.ipu] += stage.seconds
    busiest = max(by_ipu, key=by_ipu.__getitem__)
    if len(by_ipu) > 1 and by_ipu[busiest] > slowest.seconds:
        return f"{found}; but the stages of {names[busiest]} take {duration(by_ipu[busiest])} together"
    return f"{found}; the mean is {duration(sum(by_ipu.values()) / len(every))}"


def _in_ranges(numbers: list[int]) -> str:
    """List rising numbers, as in `0, 2 to 5 and 7`."""
    words = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        words += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]


def seconds_by_line(data: Document) -> dict[tuple[str, str], float]:
    """Return busy time by operation and source line, largest first. Repeated layers count as one."""
    totals: dict[tuple[str, str], float] = collections.defaultdict(float)
    for operation in operations(data):
        totals[operation.name, operation.source] += operation.seconds
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def fullest_tile(data: Document) -> tuple[int, int, int]:
    """Return the fullest tile's IPU, its number and its bytes."""
    peaks = np.array(data["replica_peak_bytes"])
    ipu, tile = np.unravel_index(peaks.argmax(), peaks.shape)
    return int(ipu), int(tile), int(peaks.max())


def overflowing_tiles(data: Document) -> int:
    """Count the tiles of one replica that overflow."""
    return int((np.array(data["replica_peak_bytes"]) > data["system"]["tile_bytes"]).sum()) * mesh_ipus(data)


def streaming_excess_bytes(data: Document) -> int:
    """Return the bytes by which Streaming Memory overflows, or 0."""
    return max(0, data["streaming_bytes"] - data["system"]["streaming_bytes"])


def _overflow(data: Document) -> str:
    excess = np.maximum(np.array(data["replica_peak_bytes"]) - data["system"]["tile_bytes"], 0)
    alike = mesh_ipus(data)
    return (
        f"{overflowing_tiles(data):,} of {counted(excess.size * alike, 'tile')}"
        f"{' in each replica' if data['replicas'] > 1 else ''}, by up to {size(excess.max())} a tile "
        f"and {size(excess.sum() * alike)} in all"
    )


def _doubt(data: Document) -> str:
    """Name the IPU that is furthest from a fit beyond doubt, which need not be the fullest."""
    free_bytes = data["system"]["tile_bytes"] - np.max(data["replica_peak_bytes"], 1)
    margins = data.get("margin_bytes")
    ipu = int(np.argmax(np.subtract(margins or 0, free_bytes)))
    error = f"may be {size(margins[ipu])} too low" if margins else "may be too low by more"
    return f"{ipu_names(data)[ipu]} has {size(free_bytes[ipu])} free on a tile, but the estimate {error}"


def host_causes(data: Document) -> dict[str, float]:
    """Return the seconds of each cause of the host's time, largest first. Older reports lack them."""
    saved = data.get("host_seconds", {})
    causes = {cause: saved[key] for key, cause in _HOST_CAUSES.items() if saved.get(key)}
    return dict(sorted(causes.items(), key=lambda item: -item[1]))


def mesh_ipus(data: Document) -> int:
    """Count the IPUs that each IPU of a report stands for."""
    return math.prod(axis["size"] for axis in data.get("mesh", ()))


def ipus_used(data: Document) -> int:
    """Count the IPUs in use, over all replicas."""
    return len(data["replica_peak_bytes"]) * mesh_ipus(data) * data["replicas"]


def ipu_names(data: Document) -> list[str]:
    """Name each IPU, or mesh, of one replica."""
    return [ipu_name(ipu, mesh_ipus(data)) for ipu in range(len(data["replica_peak_bytes"]))]


def share(part: float, whole: float) -> float:
    """Divide a part by its whole, giving 0 if the whole is 0."""
    return part / whole if whole else 0.0


def kind_shares(data: Document) -> list[tuple[str, float]]:
    """Return the share of the step that each kind of time takes, largest first."""
    shares = ((kind, share(seconds, data["step_seconds"])) for kind, seconds in data["seconds"].items())
    return sorted(shares, key=lambda item: -item[1])


def rate(data: Document) -> str:
    """Format the modeled floating-point operations per second."""
    teraflops = share(data["flops"], data["step_seconds"]) / 1e12
    return f"{units.per_second(teraflops)} TFLOP/s"


def throughput(data: Document) -> str:
    """Format the samples per second, or return nothing if the report has no batch."""
    samples = data["samples_per_second"]
    return "" if samples is None else units.throughput(samples)


def verdict(data: Document) -> str:
    """Return a report's verdict. One that was saved without it only fits or does not."""
    return data.get("verdict", "fits" if data["fits"] else "does not fit")


def headline(data: Document) -> str:
    """Say in one line whether the plan fits, and on how many IPUs."""
    system = data["system"]
    fit = {"fits": "Fits", "doubtful": "DOUBTFUL: may not fit", "does not fit": "DOES NOT FIT"}[verdict(data)]
    cause = ": Streaming Memory overflows" if streaming_excess_bytes(data) else ""
    return f"{fit} on {system['name']}, using {ipus_used(data)} of {counted(system['ipus'], 'IPU')}{cause}"


def likely_step(data: Document) -> str:
    """Describe the range of the step's time, unless the report was saved without one."""
    if "step_seconds_range" not in data:
        return ""
    low, high = map(duration, data["step_seconds_range"])
    return f"{low} to {high}, in four cases of five"


def details(data: Document) -> dict[str, str]:
    """Return labelled facts that apply only to some reports."""
    found = {}
    if verdict(data) == "doubtful":
        found["Why doubtful"] = _doubt(data)
    if overflowing_tiles(data):
        found["Over capacity"] = _overflow(data)
    if streamed := data["streaming_bytes"]:
        found["Streaming Memory"] = f"{size(streamed)} of {size(data['system']['streaming_bytes'])} a machine"
    if excess := streaming_excess_bytes(data):
        found["Streaming Memory"] += f", {size(excess)} too much"
    if share(data["seconds"].get("host", 0), data["step_seconds"]) > LEAST_SHARE:
        found["Host's time"] = ", ".join(f"{cause} {duration(s)}" for cause, s in host_causes(data).items())
    if mesh := data.get("mesh"):
        axes = (f"{a['name']}={a['size']}{' (the batch)' if a['cuts_only_the_batch'] else ''}" for a in mesh)
        found["Shards"] = f"{' x '.join(axes)}; a stage's {mesh_ipus(data)} IPUs all run one program"
    if pipeline := data["pipeline"]:
        found |= _pipeline_details(data, pipeline)
    slopes = sorted(data["sensitivity"].items(), key=lambda item: -abs(item[1]))
    found["Most sensitive to"] = ", ".join(f"{name} ({slope:+.2f})" for name, slope in slopes[:3])
    found["Priced roughly"] = ", ".join(data["rough_ops"])
    return {label: value for label, value in found.items() if value}


def _pipeline_details(data: Document, pipeline: SavedPipeline) -> dict[str, str]:
    rows, micro_batches, replicas = pipeline["rows"], pipeline["micro_batches"], data["replicas"]
    factors = f"{rows} x {counted(micro_batches, 'micro-batch', 'es')} x {counted(replicas, 'replica')}"
    found = {"Batch": f"micro-batch {factors} = {rows * micro_batches * replicas:,}"}
    count, recomputing = len(data["stage_ipus"]), ", recomputing" if pipeline["recompute"] else ""
    if is_phased(data):
        phases = counted(len(pipeline["slots"]), "phase")
        found["Phases"] = f"{counted(count, 'layer')} in {phases}{recomputing}; weights load once a phase"
    elif count > 1:
        bubble = share(pipeline["bubble_seconds"], data["step_seconds"])
        found["Pipeline"] = (
            f"{count} stages, {pipeline['schedule']}{recomputing}; "
            f"bubble {'under 0.1%' if 1e-12 < bubble < 0.001 else format(bubble, '.1%')}; "
            f"a micro-batch takes {duration(data['latency_seconds'])}"
        )
    if count > 1:
        found[f"Slowest {_part(data)}"] = _slowest_stage(data)
    return found
