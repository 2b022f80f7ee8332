"""Write a report as Chrome's JSON trace events, which Perfetto opens.

Each IPU of one replica is a thread. Its slices nest: a section, its loops and supersteps, kinds of time.
Every micro-batch runs the same supersteps, so in a long pipeline only the first few micro-batches list them.
"""

import bisect
from collections.abc import Iterator
from typing import Any

from ipujax.report.findings import ipu_names
from ipujax.report.schema import Document
from ipujax.report.timeline import ReportTimeline, Run, tasks_of

_MOST_SUPERSTEPS = 10_000  # over the micro-batches that list theirs

Event = dict[str, Any]


def events(data: Document) -> dict[str, Any]:
    """Return a report's trace, ready for `json.dumps`."""
    timeline = ReportTimeline(data)
    tasks = len(tasks_of(data))
    detailed = max(1, _MOST_SUPERSTEPS // max(1, sum(map(len, timeline.spans[:tasks]))))
    found = [_name("process_name", 0, f"{data['system']['name']}, one replica (modeled)")]
    found += (_name("thread_name", ipu, name) for ipu, name in enumerate(ipu_names(data)))
    for run in timeline.runs:
        if run.section is None:
            name, args = f"{run.folded:,} more micro-batches", {}
        else:
            name = data["sections"][run.section]["name"]
            args = {} if run.micro_batch is None else {"piece": run.micro_batch}
        found.append(_slice(name, "section", run.ipu, run.start_ps, run.stop_ps, args))
        if run.section is not None and (run.micro_batch or 0) < detailed:
            found += _supersteps(data, timeline, run.section, run)
    for ipu, start_ps, stop_ps, kind in timeline.stalls:
        found.append(_slice(f"waiting for copies: {kind}", "section", ipu, start_ps, stop_ps, {}))
    start_ps, stop_ps = timeline.working_ps, timeline.working_ps + timeline.host_wait_ps
    for ipu in sorted({run.ipu for run in timeline.runs}):
        found.append(_slice("waiting for the host", "section", ipu, start_ps, stop_ps, {}))
    return {
        "traceEvents": [event for event in found if event.get("dur") != 0],
        "displayTimeUnit": "ns",
        "otherData": {"format": "ipujax-trace", "version": 1, "times": data["times"]},
    }


def _supersteps(data: Document, timeline: ReportTimeline, section: int, run: Run) -> Iterator[Event]:
    steps, strings = data["supersteps"], data["strings"]
    spans = [span for span in timeline.spans[section] if span.ipu == run.ipu]
    for span in spans:
        step, start = span.step, run.start_ps + span.start_ps
        end = step + steps["nested"][step]  # a loop's slice holds its body
        last = spans[bisect.bisect_right(spans, end, key=lambda span: span.step) - 1] if end > step else span
        args = {key: strings[steps[key][step]] for key in ("source", "scope", "results")}
        args |= {key: steps[key][step] for key in ("tiles", "trips", "flops")}
        yield _slice(
            strings[steps["name"][step]], "superstep", run.ipu, start, run.start_ps + last.stop_ps, args
        )
        for kind, lengths in timeline.phases_ps.items():
            if lengths[step]:
                yield _slice(kind, "phase", run.ipu, start, start + lengths[step], {})
                start += lengths[step]


def _slice(name: str, category: str, ipu: int, start_ps: int, stop_ps: int, args: dict[str, Any]) -> Event:
    """Make a slice in Perfetto's nanoseconds. Rounding both ends keeps it inside its parent."""
    start_ns, stop_ns = start_ps // 1000, stop_ps // 1000
    event = {
        "name": name,
        "cat": category,
        "ph": "X",
        "ts": start_ns / 1e3,
        "dur": (stop_ns - start_ns) / 1e3,
    }
    return event | _thread(ipu) | ({"args": args} if args else {})


def _name(kind: str, ipu: int, name: str) -> Event:
    return {"name": kind, "ph": "M", "args": {"name": name}} | _thread(ipu)


def _thread(ipu: int) -> Event:
    # Perfetto treats thread 0, and one numbered like its process, specially.
    return {"pid": 1, "tid": 100 + ipu}
