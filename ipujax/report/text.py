"""A report's data as a screenful of text."""

import collections
from collections.abc import Iterable, Iterator

from ipujax.report import findings
from ipujax.report.schema import Document, Pipeline
from ipujax.report.units import duration, size

_LISTED_STAGES, _LISTED_OPERATIONS, _BAR_WIDTH = 8, 3, 16


def summary(data: Document) -> str:
    ipu, tile, peak = findings.fullest_tile(data)
    room, speeds = data["system"]["tile_bytes"], (findings.throughput(data), findings.rate(data))
    rows = {
        "Fullest tile": f"{size(peak)} of {size(room)} ({peak / room:.0%}), IPU {ipu} tile {tile}",
        "Modeled step": ", ".join(filter(None, (duration(data["step_seconds"]), *speeds)))
        + ", if it had room" * (not data["fits"]),
        "On real IPUs": findings.likely_step(data),
        "Time by phase": ", ".join(f"{kind} {s:.0%}" for kind, s in findings.phases(data) if s > 0.005),
        **findings.details(data),
    }
    blocks = (
        [findings.headline(data), *(f"  {label:<18} {value}" for label, value in rows.items() if value)],
        _stages(data, data["pipeline"]) if data["pipeline"] and len(data["stage_ipus"]) > 1 else (),
        _operations(data),
        [f"Note: {note}" for note in data["notes"]] + [f"Try: {advice}" for advice in data["advice"]],
    )
    return "\n\n".join(filter(None, map(printable, blocks)))


def printable(lines: Iterable[str]) -> str:
    """Lines in which no name can act on a terminal."""
    return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)


def _stages(data: Document, pipeline: Pipeline) -> Iterator[str]:
    """Of many stages, the slowest and the fullest: those are the ones to change."""
    steps, seconds = data["supersteps"], collections.defaultdict[int, float](float)
    for slot, section in zip(pipeline["slots"], data["sections"]):
        span = slice(section["start"], section["stop"])
        for column in steps["seconds"].values():
            seconds[slot["stage"]] += sum(s * trips for s, trips in zip(column[span], steps["trips"][span]))
    ipus = data["stage_ipus"]
    peaks = [max(data["replica_peak_bytes"][ipu]) for ipu in ipus]
    slowest, fullest = (sorted(range(len(ipus)), key=lambda stage: -by[stage]) for by in (seconds, peaks))
    listed = list(dict.fromkeys(stage for pair in zip(slowest, fullest) for stage in pair))[:_LISTED_STAGES]
    yield f"  {'Stage':>5} {'IPU':>4} {'Fullest tile':>13} {'A piece':>9}"
    for stage in sorted(listed):
        bar = "#" * round(_BAR_WIDTH * findings.share(seconds[stage], seconds[slowest[0]]))
        row = f"  {stage:>5} {ipus[stage]:>4} {size(peaks[stage]):>13} {duration(seconds[stage]):>9}  {bar}"
        yield row.rstrip()
    if rest := len(ipus) - len(listed):
        yield f"  and {rest} more, neither the slowest nor the fullest"


def _operations(data: Document) -> Iterator[str]:
    totals = findings.seconds_by_line(data)
    if busy := sum(totals.values()):
        costliest = list(totals.items())[:_LISTED_OPERATIONS]
        width = max(len(name) for (name, _), _ in costliest)
        yield "  Costliest operations, as shares of busy time"
        for (name, source), seconds in costliest:
            yield f"  {seconds / busy:>6.1%}  {name:<{width}}  {source}".rstrip()
