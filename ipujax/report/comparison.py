"""Find what changed between two reports."""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ipujax.options import Options, Transform
from ipujax.report import findings
from ipujax.report.schema import Document
from ipujax.report.units import duration, per_second, size

Row = tuple[str, str, str, str]  # a label, A, B, and the change

_LISTED_OPERATIONS, _LISTED_ITEMS = 5, 8
_INPUTS = "arguments", "params", "state", "batch"  # of `jit`, and of a pipeline
_NONE = "-"
_SAME = 5e-4  # a smaller change is shown as none
_ROUNDING = 1e-9  # a smaller change is no slowdown
_BEST_FIRST = "fits", "doubtful", "does not fit"
_ANSWERS = {"fits": "yes", "doubtful": "doubtful", "does not fit": "NO"}


def compare(a: Document, b: Document) -> dict[str, Any]:
    """Return versioned data in which every value is a pair, with None where a report has no such thing."""
    lines = _changed_lines(a, b)
    changes = {key: abs((after or 0) - (before or 0)) for key, (before, after) in lines.items()}
    totals = _pairs(_totals(a), _totals(b))
    unknown = [side for side, data in zip("AB", (a, b)) if not data.get("config")]
    of_model = _differing_tensors(a, b) if unknown else _pairs(a.get("config", {}), b.get("config", {}))
    settings = of_model | _pairs(_settings(a), _settings(b))
    return {
        "format": "ipujax-comparison",
        "version": 1,
        "times": a["times"],
        "faster": _faster(totals),
        "totals": totals,
        "seconds": _pairs(a["seconds"], b["seconds"]),
        "settings": {k: pair for k, pair in settings.items() if pair[0] != pair[1]},
        "notes": [_unknown_settings(unknown)] if unknown else [],
        "operations": [
            {"name": name, "source": source, "seconds": lines[name, source]}
            for name, source in sorted(lines, key=lambda key: -changes[key])
            if changes[name, source] > _ROUNDING * max(a["step_seconds"], b["step_seconds"])
        ],
    }


def headline(comparison: dict[str, Any]) -> str:
    """Say which is faster, by how much, and whether it can run."""
    totals, faster = comparison["totals"], comparison["faster"]
    measure, costs = _costs(totals)
    if faster is None:
        found = f"A and B are equally fast, by {measure}"
    else:
        found = f"{faster} is faster, by {measure}"
        if min(costs):
            factor = max(costs) / min(costs)
            found += f": {factor:,.{3 if factor < 1.01 else 2}f} times as fast"
    troubles = [
        f"{side} {'may not fit' if verdict == 'doubtful' else verdict}"
        for side, verdict in zip("AB", totals["verdict"])
        if verdict != "fits"
    ]
    return "; ".join([found, *troubles])


def tables(comparison: dict[str, Any]) -> dict[str, list[Row]]:
    """Return a comparison as people read it, by heading. Empty tables are left out."""
    kinds = (_row(kind, pair, duration) for kind, pair in comparison["seconds"].items() if any(pair))
    found = {
        "Result (times are modeled)": list(_total_rows(comparison["totals"])),
        "Time by phase": list(kinds),
        "Settings that differ": [
            (key, *_told_apart(*pair), "") for key, pair in comparison["settings"].items()
        ],
        "Busy time that changed most": [
            _row(f"{line['name']} {line['source']}".strip(), line["seconds"], duration)
            for line in comparison["operations"][:_LISTED_OPERATIONS]
        ],
    }
    return {heading: rows for heading, rows in found.items() if rows}


def slowdown_percent(totals: dict[str, list[Any]]) -> float | None:
    """Return how much longer B takes than A, for a sample or else a step. It is None if A takes no time."""
    _, (a, b) = _costs(totals)
    return 100 * (b / a - 1) if a else None


def regression(totals: dict[str, list[Any]], most_percent: float) -> str | None:
    """Say how B is worse than A, if its verdict is, or if it is slower by more than `most_percent`."""
    before, after = totals["verdict"]
    if _BEST_FIRST.index(after) > _BEST_FIRST.index(before):
        return f"the verdict went from {before!r} to {after!r}"
    measure, (a, b) = _costs(totals)
    if b <= a * (1 + most_percent / 100 + _ROUNDING):
        return None
    amount = f"{slowdown_percent(totals):,.2f}% " if a else ""
    return f"B is {amount}slower by {measure}, and the limit is {most_percent:g}%"


def _costs(totals: dict[str, list[Any]]) -> tuple[str, list[float]]:
    """Return what speed is judged by, and the seconds of each. Steps may differ in their batch."""
    if all(rates := totals["samples_per_second"]):
        return "samples/s", [1 / rate for rate in rates]
    return "the time of a step", totals["step_seconds"]


def _faster(totals: dict[str, list[Any]]) -> str | None:
    _, (a, b) = _costs(totals)
    if abs(a - b) <= _SAME * min(a, b):
        return None
    return "A" if a < b else "B"


def _pairs(a: dict[Any, Any], b: dict[Any, Any]) -> dict[Any, list[Any]]:
    return {key: [a.get(key), b.get(key)] for key in a | b}


def _changed_lines(a: Document, b: Document) -> dict[tuple[str, str], list[float | None]]:
    """Pair the busy time of each source line, and name the line by its costliest operation.

    Two plans may fuse a line's operations differently, so only those without a line are paired by name.
    """
    sides = findings.seconds_by_line(a), findings.seconds_by_line(b)
    lines = collections.defaultdict[str, list[tuple[str, str]]](list)
    for name, source in sides[0] | sides[1]:
        lines[source or name].append((name, source))
    paired = {}
    for keys in lines.values():
        name, source = max(keys, key=lambda key: sum(side.get(key, 0) for side in sides))
        label = f"{name} and {len(keys) - 1} more" if len(keys) > 1 else name
        spent = ([side[key] for key in keys if key in side] for side in sides)
        paired[label, source] = [sum(seconds) if seconds else None for seconds in spent]
    return paired


def _totals(data: Document) -> dict[str, Any]:
    return {
        "fits": data["fits"],
        "verdict": findings.verdict(data),
        "ipus": findings.ipus_used(data),
        "step_seconds": data["step_seconds"],
        "samples_per_second": data["samples_per_second"],
        "fullest_tile_bytes": findings.fullest_tile(data)[2],
        "overflowing_tiles": findings.overflowing_tiles(data),
        "streaming_bytes": data["streaming_bytes"],
        "streaming_excess_bytes": findings.streaming_excess_bytes(data),
    }


def _settings(data: Document) -> dict[str, Any]:
    pipeline = dict(data["pipeline"] or {})
    return {
        **Options().reported(Transform.TRAIN_STEP),  # for the options that a report lacks
        "micro_batch": pipeline.get("rows"),
        **{key: pipeline.get(key) for key in ("micro_batches", "schedule", "recompute")},
        **{key: data[key] for key in ("replicas", "stage_ipus")},
        **data["options"],
        "shards": findings.mesh_ipus(data),
        **{f"system.{key}": value for key, value in data["system"].items()},
    }


def _unknown_settings(sides: list[str]) -> str:
    lacking = f"{sides[0]} holds no" if len(sides) == 1 else "Neither holds a"
    return f"{lacking} run configuration, so the model and its optimizer are known only by their tensors"


def _differing_tensors(a: Document, b: Document) -> dict[str, list[Any]]:
    """Return the inputs that only one side has. They stand for the settings of a user's function."""
    before, after = _tensors(a), _tensors(b)
    whole = {key: [sorted(before[key]), sorted(after[key])] for key in ("float_types", "optimizer_state")}
    own = {key: [sorted(before[key] - after[key]), sorted(after[key] - before[key])] for key in _INPUTS}
    return whole | own


def _tensors(data: Document) -> dict[str, set[str]]:
    buffers, strings = data["buffers"], data["strings"]
    found = collections.defaultdict[str, set[str]](set)
    words = collections.defaultdict[str, set[str]](set)  # in the paths below each root
    for row in set(zip(buffers["name"], buffers["category"], buffers["type"])):
        name, category, tensor_type = (strings[index] for index in row)
        root, *path = name.split("/")
        words[root].update(part for part in path if not part.isdigit())
        if "float" in tensor_type:
            found["float_types"].add(tensor_type.partition("[")[0])
        if category == "arguments" or root in _INPUTS:
            found[category if category == "arguments" else root].add(tensor_type)
    found["optimizer_state"] = words["opt_state"] - words["params"]  # its fields, such as Adam's `mu`
    return found


def _total_rows(totals: dict[str, list[Any]]) -> Iterator[Row]:
    before, after = (_ANSWERS[verdict] for verdict in totals["verdict"])
    yield "fits", before, after, ""
    for key, label, show in (
        ("samples_per_second", "samples/s", per_second),
        ("step_seconds", "step", duration),
        ("fullest_tile_bytes", "fullest tile", size),
        ("overflowing_tiles", "tiles over capacity", "{:,}".format),
        ("streaming_bytes", "Streaming Memory", size),
        ("streaming_excess_bytes", "of that, too much", size),
        ("ipus", "IPUs in use", str),
    ):
        if any(totals[key]):
            yield _row(label, totals[key], show)


def _row(label: str, pair: list[Any], show: Callable[[Any], str]) -> Row:
    before, after = pair
    shown_before, shown_after = (_NONE if value is None else show(value) for value in pair)
    return label, shown_before, shown_after, _change(after / before) if before and after is not None else ""


def _change(ratio: float) -> str:
    if abs(ratio - 1) < _SAME:
        return ""
    return f"x{ratio:,.1f}" if ratio >= 2 else f"{ratio - 1:+.1%}"


def _told_apart(before: Any, after: Any) -> tuple[str, str]:
    """Word a setting's two values. Long lists are shown from just before their first difference."""
    start = 0
    if isinstance(before, list) and isinstance(after, list):
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(before, after))
        start = max(0, len(list(shared)) - 1)
    return _setting(before, start), _setting(after, start)


def _setting(value: Any, start: int) -> str:
    if isinstance(value, list):
        words = [str(item) for item in value]
        if len(words) <= _LISTED_ITEMS:
            return " ".join(words) or _NONE
        stop = start + _LISTED_ITEMS // 2
        opening, ending = "... " if start else "", " ..." if stop < len(words) else ""
        return f"{opening}{' '.join(words[start:stop])}{ending} ({len(words)})"
    if isinstance(value, float):
        return f"{value:.12g}"
    return _NONE if value is None else str(value)
