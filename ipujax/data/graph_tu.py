"""Graphs in the text format of TUDataset (Morris et al., 2020): one file for each array, ids from 1."""

import array
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ipujax.data import graph_parts as parts
from ipujax.data.files import list_files
from ipujax.data.graphs import Graphs, Task
from ipujax.reading import DataError, read_text


class _Numbers(NamedTuple):
    path: Path
    values: np.ndarray  # [rows, columns]
    lines: array.array

    def error(self, row: int, cause: str) -> DataError:
        return DataError(self.path, cause, self.lines[row])

    def whole(self, columns: int) -> np.ndarray:
        if self.values.shape[1] != columns:
            raise self.error(0, f"has {self.values.shape[1]} numbers on a line, and must have {columns}")
        for row, column in np.argwhere((self.values != np.round(self.values)) | (abs(self.values) >= 2**31))[
            :1
        ]:
            raise self.error(row, f"{self.values[row, column]:g} is not a whole number below 2,147,483,648")
        return self.values.astype(np.int32)


def _read(path: Path, rows: int | None, of: str) -> _Numbers:
    values, lines, width = array.array("d"), array.array("q"), 0
    for line, match in enumerate(re.finditer(r"(.*)\n?", read_text(path)), 1):
        if not (text := match[1].replace('"', "").strip(" \t,;")):
            continue
        if re.search(r"\d *[;\t]", text):  # Beside these separators, a comma is a decimal comma.
            text = text.replace(",", ".")
        cells = re.split(r"\s*[,;]\s*|\s+", text)
        if len(cells) != (width := width or len(cells)):
            raise DataError(path, f"line {lines[0]} has {width} numbers, and this one has {len(cells)}", line)
        try:
            values.extend(map(float, cells))
        except ValueError:
            raise DataError(path, f"{text[:40]!r} is not numbers separated by commas", line) from None
        lines.append(line)
    if not lines:
        raise DataError(path, "has no numbers")
    if rows not in (None, len(lines)):
        raise DataError(path, f"has {len(lines):,} lines of numbers, but there are {rows:,} {of}")
    numbers = _Numbers(path, np.array(values).reshape(len(lines), width), lines)
    for row, column in np.argwhere(~(abs(numbers.values) <= np.finfo(np.float32).max))[:1]:
        raise numbers.error(row, f"{numbers.values[row, column]} is not a finite number")
    return numbers


def read_tu(adjacency: Path, task: Task | None) -> Graphs:
    """The data set whose `NAME_A.txt` is `adjacency`."""
    prefix = adjacency.name[: -len("A.txt")]
    files = {file.name.lower(): file for file in list_files(adjacency.parent, (".txt",))}

    def read(name: str, rows: int | None = None, of: str = "") -> _Numbers | None:
        path = files.get(f"{prefix}{name}.txt".lower())
        return _read(path, rows, of) if path else None

    def features(kind: str, rows: int, labels_too: bool = True) -> list[parts.Features]:
        found = []
        if labels_too and (labels := read(f"{kind}_labels", rows, f"{kind}s")):
            columns = labels.whole(labels.values.shape[1]).T
            found += [parts.one_hot(labels.path, f"label_{i}", column) for i, column in enumerate(columns)]
        if attributes := read(f"{kind}_attributes", rows, f"{kind}s"):
            found.append(parts.numbered(attributes.values))
        return found

    if not (indicator := read("graph_indicator")):
        raise DataError(adjacency.parent, f"has no {prefix}graph_indicator.txt")
    node_graph = indicator.whole(1)[:, 0] - 1
    present = np.unique(node_graph)
    for row in np.flatnonzero((node_graph < 0) | (node_graph >= len(present)))[:1]:
        raise indicator.error(
            row, f"names graph {node_graph[row] + 1}, but ids must run from 1 without a gap"
        )
    pairs = _read(adjacency, None, "")
    senders, receivers = pairs.whole(2).T - 1
    parts.check_edges(senders, receivers, node_graph, pairs.error, first_id=1)

    classes, targets = (read(f"graph_{name}", len(present), "graphs") for name in ("labels", "attributes"))
    task = task or (
        "graph" if classes else "regression" if targets else "node" if len(present) == 1 else "graph"
    )
    if task == "regression":
        source = targets or classes
        values = source.values if source else None
    else:
        source = classes if task == "graph" else read("node_labels", len(node_graph), "nodes")
        values = source.whole(1)[:, 0] if source else None
    nodes = features("node", len(node_graph), labels_too=task != "node")
    return Graphs(
        senders=senders,
        receivers=receivers,
        node_graph=node_graph,
        ids=tuple(str(i + 1) for i in range(len(node_graph) if task == "node" else len(present))),
        **parts.feature_fields(len(node_graph), nodes, features("edge", len(senders))),
        **parts.label_fields(task, values, node_graph),
    )
