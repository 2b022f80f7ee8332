"""Summarise a report's data as a screenful of text."""

from collections.abc import Iterable, Iterator

from ipujax.report import findings
from ipujax.report.schema import Document
from ipujax.report.timeline import is_phased
from ipujax.report.units import duration, size

_LISTED_STAGES, _LISTED_OPERATIONS, _BAR_WIDTH = 8, 3, 16


def summary(data: Document) -> str:
    """Return the text that printing a report shows."""
    ipu, tile, peak = findings.fullest_tile(data)
    capacity = data["system"]["tile_bytes"]
    speeds = duration(data["step_seconds"]), findings.throughput(data), findings.rate(data)
    where = f"{findings.ipu_names(data)[ipu]} tile {tile}"
    shares = findings.kind_shares(data)
    rows = {
        "Fullest tile": f"{size(peak)} of {size(capacity)} ({peak / capacity:.0%}), {where}",
        "Modeled step": ", ".join(filter(None, speeds)) + ("" if data["fits"] else ", with enough memory"),
        "On real IPUs": findings.likely_step(data),
        "Time by phase": ", ".join(f"{kind} {s:.0%}" for kind, s in shares if s > findings.LEAST_SHARE),
        **findings.details(data),
    }
    parts = _phases(data) if is_phased(data) else _stages(data)
    blocks = (
        [findings.headline(data), *(f"  {label:<18} {value}" for label, value in rows.items() if value)],
        parts if data["pipeline"] and len(data["stage_ipus"]) > 1 else (),
        _operations(data),
        [f"Note: {note}" for note in data["notes"]] + [f"Try: {advice}" for advice in data["advice"]],
    )
    return "\n\n".join(filter(None, map(printable, blocks)))


def printable(lines: Iterable[str]) -> str:
    """Join lines, with whatever could act on a terminal spelled out."""
    return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)


def _stages(data: Document) -> Iterator[str]:
    """List the stages. Of many, list the slowest and the fullest, which are the ones to change."""
    _, ipus, peaks, seconds = zip(*findings.stages(data))
    slowest, fullest = (sorted(range(len(ipus)), key=lambda stage: -by[stage]) for by in (seconds, peaks))
    listed = list(dict.fromkeys(stage for pair in zip(slowest, fullest) for stage in pair))[:_LISTED_STAGES]
    yield f"  {'Stage':>5} {'IPU':>4} {'Fullest tile':>13} {'Micro-batch':>12}"
    for stage in sorted(listed):
        bar = "#" * round(_BAR_WIDTH * findings.share(seconds[stage], seconds[slowest[0]]))
        first_ipu = ipus[stage] * findings.mesh_ipus(data)
        row = f"  {stage:>5} {first_ipu:>4} {size(peaks[stage]):>13} {duration(seconds[stage]):>12}  {bar}"
        yield row.rstrip()
    if rest := len(ipus) - len(listed):
        yield f"  and {rest} more, neither the slowest nor the fullest"


def _phases(data: Document) -> Iterator[str]:
    yield "  The step, over all phases"
    yield from (f"  {duration(spent):>9}  {part}" for part, spent in findings.phase_seconds(data).items())


def _operations(data: Document) -> Iterator[str]:
    totals = findings.seconds_by_line(data)
    if busy := sum(totals.values()):
        costliest = list(totals.items())[:_LISTED_OPERATIONS]
        width = max(len(name) for (name, _), _ in costliest)
        yield "  Costliest operations, as shares of busy time"
        for (name, source), seconds in costliest:
            yield f"  {seconds / busy:>6.1%}  {name:<{width}}  {source}".rstrip()
