"""Save a report, whole or not at all, and read one back."""

import itertools
import json
import math
import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec import ValidationError

from ipujax.report import page, trace
from ipujax.report.schema import FORMAT, VERSION, Capacity, Document, SavedPipeline
from ipujax.report.timeline import tasks_of, timetable_of
from ipujax.schedules import SCHEDULES
from ipujax.writing import write_users_file

_HOW = "report.save('run.json') and `ipujax estimate TARGET --save run.json` write one"


def save(path: str | os.PathLike[str], data: Document) -> None:
    """Write a report's data, page or trace, as the file's suffix asks."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file's name, such as 'run.html', not {path!r}")
    name = Path(path).name.lower()
    if name.endswith(".html"):
        write_users_file(path, page.render([data]))
    elif name.endswith(".json"):
        content = trace.events(data) if name.endswith(".trace.json") else data
        write_users_file(path, json.dumps(content, separators=(",", ":")) + "\n")
    else:
        raise ValueError(
            "path must end in .html (a profile), .json (its data) or .trace.json (a trace for Perfetto), "
            f"not {os.fspath(path)!r}"
        )


def read(path: str | os.PathLike[str]) -> Document:
    """Read a saved report, or the one in a run's directory."""
    return checked(*parse(path))


def checked(path: Path, found: Any) -> Document:
    """Return a file's JSON as a report, and refuse whatever is not a whole one."""
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        is_trace = isinstance(found, dict) and "traceEvents" in found
        raise ValueError(f"{path} is {'a trace, ' if is_trace else ''}not an ipujax report; {_HOW}")
    version = found.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{path} is a report of version {version}, but this ipujax reads {VERSION}: upgrade ipujax"
        )
    try:
        data = msgspec.convert(found, Document)
        _check_parts(data)
    except ValidationError as error:
        raise ValueError(f"{path} is a damaged report: {error}. Save it again") from None
    return data


def parse(given: str | os.PathLike[str]) -> tuple[Path, Any]:
    """Return the file that a path means, and its JSON. A run's directory means its report."""
    path = Path(given, "report.json") if Path(given).is_dir() else Path(given)
    content = path.read_bytes()  # from bytes, `json` also reads the UTF-16 of PowerShell's `>`
    if not content.strip():
        raise ValueError(f"{path} is empty; {_HOW}")
    if content.lstrip().startswith(b"<"):
        raise ValueError(f"{path} is a page, not a report's JSON; {_HOW}")
    try:
        return path, json.loads(content, object_pairs_hook=_without_repeats, parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}); {_HOW}") from None


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a number that JSON has")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r} has two values")
    return found


def _check_parts(data: Document) -> None:
    """Check that a report's parts agree, which types cannot say. Each check relies on those before it."""
    if data["version"] != VERSION:
        raise ValidationError(f"there is no version {data['version']}")
    if "verdict" in data and data["fits"] == (data["verdict"] == "does not fit"):
        raise ValidationError("`verdict` and `fits` disagree")
    low, high = data.get("step_seconds_range", [data["step_seconds"]] * 2)
    if not low <= data["step_seconds"] <= high:
        raise ValidationError("`step_seconds_range` must hold `step_seconds`")
    try:
        tiles = msgspec.convert(data["system"], Capacity)["tiles"]
    except ValidationError as error:
        raise ValidationError(f"in `system`, {error}") from None
    ipus, steps, sections = len(data["replica_peak_bytes"]), data["supersteps"], data["sections"]
    for key in "replica_peak_bytes", "replica_peak_steps":
        if [len(row) for row in data[key]] != [tiles] * ipus:
            raise ValidationError(f"`{key}` must have {ipus} rows of {tiles} tiles")
    if "margin_bytes" in data and len(data["margin_bytes"]) != ipus:
        raise ValidationError(f"`margin_bytes` must have an entry for each of {ipus} IPUs")
    _check_columns("supersteps", {**steps, **steps["seconds"]}, len(data["strings"]), ipus)
    _check_columns("buffers", dict(data["buffers"]), len(data["strings"]), ipus)
    edges = [0, *(section["stop"] for section in sections)]
    if [*(section["start"] for section in sections), len(steps["name"])] != edges or edges != sorted(edges):
        raise ValidationError("`sections` must cover the supersteps in order")
    for start, stop in itertools.pairwise(edges):
        if any(index + steps["nested"][index] >= stop for index in range(start, stop)):
            raise ValidationError("`supersteps.nested` runs past the end of a section")
    tasks = tasks_of(data)
    if len(tasks) > len(sections):
        raise ValidationError("`pipeline` must have no more tasks than there are sections")
    if data["pipeline"]:
        _check_timetable(data["pipeline"])
    if any(section.get("before_slot", 0) > len(tasks) for section in sections):
        raise ValidationError("a section's `before_slot` is beyond the tasks of `pipeline`")
    if math.prod(axis["size"] for axis in data.get("mesh", ())) > data["system"]["ipus"]:
        raise ValidationError("`mesh` has more IPUs than the system")
    if any(ipu >= ipus for ipu in (*data["stage_ipus"], *(task["ipu"] for task in tasks))):
        raise ValidationError(f"a stage is on an IPU beyond the {ipus} of a replica")


def _check_timetable(pipeline: SavedPipeline) -> None:
    tasks = pipeline["slots"]
    is_explicit = "phased" in pipeline and all("start" in task for task in tasks)
    if not is_explicit and pipeline["schedule"] not in SCHEDULES:
        raise ValidationError(
            "`pipeline` must give the ticks of its tasks, since its schedule is not built in"
        )
    if any(task["stage"] >= len(tasks) for task in tasks):
        raise ValidationError("`pipeline` has a stage without a task")
    timetable = timetable_of(pipeline)
    if timetable.tasks != len(tasks) or list(timetable.starts) != sorted({0, *timetable.starts}):
        raise ValidationError("`pipeline` must have a tick for each task, rising from 0")
    if pipeline["period"] > len(tasks):
        raise ValidationError("`pipeline` must have a period within its tasks")


def _check_columns(table: str, columns: dict[str, Any], strings: int, ipus: int) -> None:
    rows = len(columns["name"])
    for key, column in columns.items():
        if isinstance(column, list) and len(column) != rows:
            raise ValidationError(f"`{table}.{key}` has {len(column)} entries, but `{table}.name` has {rows}")
    for key in "name", "source", "scope", "results", "category", "type":
        if max(columns.get(key, ()), default=-1) >= strings:
            raise ValidationError(f"`{table}.{key}` points past the end of `strings`")
    if max(itertools.chain.from_iterable(columns["ipus"]), default=0) >= ipus:
        raise ValidationError(f"`{table}.ipus` names an IPU beyond the {ipus} of a replica")
