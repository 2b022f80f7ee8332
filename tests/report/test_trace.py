"""The trace is laid out from saved data alone, so the plan's closed-form time is its oracle."""

import collections
import json

import pytest
from report import samples

from ipujax.report import timeline, trace


def slices(report, category=None):
    events = trace.events(report.to_dict())["traceEvents"]
    return [event for event in events if event["ph"] == "X" and category in (None, event["cat"])]


def ends_ns(event):
    start = round(event["ts"] * 1000)
    return start, start + round(event["dur"] * 1000)


def last_end_seconds(events):
    return max((ends_ns(event)[1] for event in events), default=0) * 1e-9


@pytest.mark.parametrize("kind", samples.EVERY_KIND)
def test_the_trace_is_as_long_as_the_step(kind):
    report = samples.EVERY_KIND[kind]()
    assert last_end_seconds(slices(report)) == pytest.approx(report.step_seconds, rel=2e-5, abs=1e-9)


@pytest.mark.parametrize("is_pipelined", [True, False])
def test_the_trace_includes_the_wait_for_a_slow_host(is_pipelined):
    report = samples.host_bound(is_pipelined)
    assert slices(report)[-1]["name"] == "waiting for the host"
    assert last_end_seconds(slices(report)) == pytest.approx(report.step_seconds, rel=2e-5)


@pytest.mark.parametrize("kind", [kind for kind in samples.EVERY_KIND if kind != "empty"])
def test_phases_add_up_to_the_reports(kind):
    report = samples.EVERY_KIND[kind]()
    phases = slices(report, "phase")
    ipus = len({event["tid"] for event in phases})
    for name, seconds in report.seconds.items():
        waits = [
            event for event in slices(report, "section") if event["name"] == f"waiting for copies: {name}"
        ]
        lengths = [event["dur"] * 1e-6 for event in [*waits, *(e for e in phases if e["name"] == name)]]
        if name != "idle":  # each slice is rounded to a nanosecond
            assert sum(lengths) == pytest.approx(seconds * ipus, rel=1e-5, abs=1e-9 * (len(lengths) + 1))


@pytest.mark.parametrize("kind", samples.EVERY_KIND)
def test_slices_nest_as_perfetto_requires(kind):
    stacks = collections.defaultdict(list)
    for event in sorted(slices(samples.EVERY_KIND[kind]()), key=lambda event: event["ts"]):
        (start, stop), stack = ends_ns(event), stacks[event["tid"]]
        while stack and stack[-1][0] <= start:
            stack.pop()
        assert not stack or stop <= stack[-1][0]
        parents = {"section": [None], "superstep": ["section", "superstep"], "phase": ["superstep"]}
        assert (stack[-1][1] if stack else None) in parents[event["cat"]]
        stack.append((stop, event["cat"]))


@pytest.mark.parametrize("schedule", ["grouped", "interleaved", "sequential"])
def test_each_micro_batch_passes_through_the_stages_in_order(schedule):
    report = samples.training(schedule=schedule)
    names = [section.name for section in report.plan.sections if section.name.startswith("stage")]
    for micro_batch in range(6):
        runs = [event for event in slices(report, "section") if event.get("args") == {"piece": micro_batch}]
        assert [run["name"] for run in runs] == names
        assert all(ends_ns(a)[1] <= ends_ns(b)[0] for a, b in zip(runs, runs[1:]))  # noqa: RUF007


def test_under_jit_ipus_take_turns():
    steps = sorted(slices(samples.placed(), "superstep"), key=ends_ns)
    assert len({event["tid"] for event in steps}) == 2
    assert sum(event["dur"] for event in steps) * 1e-6 == pytest.approx(last_end_seconds(steps))


def test_a_loop_holds_its_body_and_an_untaken_branch_is_left_out():
    steps = slices(samples.looped(), "superstep")
    outer, inner = (event for event in steps if event["name"] == "scan")
    body = next(event for event in steps if event["name"] == "dot_general")
    assert [event["args"]["trips"] for event in (outer, inner, body)] == [1, 3, 15]
    assert (
        outer["ts"] <= inner["ts"] <= body["ts"] and ends_ns(body)[1] <= ends_ns(inner)[1] < ends_ns(outer)[1]
    )
    assert "neg" not in {event["name"] for event in steps}


@pytest.mark.parametrize("schedule", ["grouped", "interleaved", "sequential"])
def test_folding_a_long_pipeline_moves_nothing(schedule, monkeypatch):
    data = samples.training(schedule=schedule).to_dict()
    data["pipeline"]["micro_batches"] = 41
    unfolded = timeline.ReportTimeline(data).runs
    monkeypatch.setattr(timeline, "_MOST_RUNS", 1)
    runs = timeline.ReportTimeline(data).runs
    drawn, folded = [run for run in runs if not run.folded], max(run.folded for run in runs)
    assert folded > 30 and set(drawn) < set(unfolded) and drawn[-1] == unfolded[-1]
    assert len(drawn) + folded * len(data["pipeline"]["slots"]) == len(unfolded)


def test_a_million_micro_batches_make_a_small_trace(tmp_path):
    report = samples.training(10**6)
    report.save(tmp_path / "run.trace.json")
    assert (tmp_path / "run.trace.json").stat().st_size < 10e6
    events = json.loads((tmp_path / "run.trace.json").read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events if event["name"] == "thread_name"] == ["IPU 0", "IPU 1"]
    timed = [event for event in events if event["ph"] == "X"]
    assert last_end_seconds(timed) == pytest.approx(report.step_seconds, rel=2e-5)
    assert max(event.get("args", {}).get("piece", 0) for event in timed) == 10**6 - 1
