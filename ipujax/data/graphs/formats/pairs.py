"""A table of pairs of nodes: a graph that has no table of nodes, or the links that a model is asked about."""

import dataclasses
import re
from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np

from ipujax.data.files import listed, note
from ipujax.data.graphs import parts
from ipujax.data.graphs.dataset import Graphs
from ipujax.data.graphs.formats import columns, jodie
from ipujax.data.graphs.formats.edge_tables import USUAL_ENDS, Ends, id_prefixes, read_edge_table
from ipujax.data.graphs.links import Links
from ipujax.data.graphs.masks import all_split_columns, link_rows, table_splits
from ipujax.data.graphs.options import ReadOptions
from ipujax.data.graphs.times import read_comparable_times, read_times, time_column
from ipujax.data.tables.cells import column_key, is_number
from ipujax.data.tables.labels import is_missing
from ipujax.data.tables.table import Table
from ipujax.reading import DataError

_NO_ID = ("None", "NAN", "NaT")  # Each could be a class, so `is_missing` lets them pass.
_ROUNDED_ID = re.compile(r"\d[.,]\d{1,5}E\+[1-9]\d")  # what Excel saves of a number with over 11 digits


def read_ids(table: Table, column: str, *known: Container[str]) -> list[str]:
    """Read a column of ids. A mark for a missing value is refused, unless it is among the `known` ids."""
    ids = table.categories(column)
    for name in dict.fromkeys(ids):
        if (is_missing(name) or name in _NO_ID) and not any(name in each for each in known):
            cause = f"{column!r} is {name!r}, which marks a missing value; delete the row or rename the id"
            raise table.error(ids.index(name), cause)
    cells = table.columns[column]
    if rounded := next(filter(_ROUNDED_ID.fullmatch, dict.fromkeys(cells)), None):
        cause = f"{column!r} is {rounded!r}, so a spreadsheet has rounded the ids; import them as text"
        raise table.error(cells.index(rounded), cause)
    return ids


def read_lone_edges(path: Path, options: ReadOptions) -> Graphs:
    """Read a graph from its edges alone. The nodes are those that the edges name, and have no features."""
    table, ends, features = _read_with_features(path, options.ends, options.time_column)
    sides = zip(ends, id_prefixes(*ends))
    ids = sorted({prefix + name for end, prefix in sides for name in read_ids(table, end, options.known_ids)})
    if all(end.endswith("_id") for end in ends) and any(options.ends) and not any(id_prefixes(*ends)):
        note(path, f"{listed(ends)} share one set of ids; name them user and item if each counts its own")
    table, splits = own_links(table, options)
    time = time_column(table, options.time_column)
    table, numbered = jodie.without_features(table)
    features += numbered
    unread = set(table.columns) - {*ends, time}
    if options.edge_features:
        unread &= {"id", jodie.STATE_LABEL}
        features += columns.read_features(table, options, {*ends, time, *unread})
    elif "weight" in unread and all(map(is_number, set(table.columns["weight"]))):
        unread.remove("weight")
        features.append(columns.read_feature(table, "weight", options))
    _note_unread(table, unread)
    senders, receivers = _pairs(table, ends, ids)
    times, dated = read_times(table, time)
    node_graph = np.zeros(len(ids), np.int32)
    return Graphs(
        senders=senders,
        receivers=receivers,
        times=times,
        dated=dated,
        edge_splits=splits,
        node_graph=node_graph,
        ids=tuple(ids),
        **parts.feature_fields(len(ids), [], features),
        **parts.label_fields("link", None, node_graph),
    )


def _read_with_features(
    path: Path, chosen: Ends, time: str | None
) -> tuple[Table, tuple[str, str], list[parts.Features]]:
    """Do as `read_edge_table` does, but return apart any features that are too many to be cells."""
    if published := jodie.read_published(path):
        table, features = published
        return table, chosen.require(table), features
    return *read_edge_table(path, chosen, time), []


def own_links(table: Table, options: ReadOptions) -> tuple[Table, dict[str, np.ndarray]]:
    """Apply an edge table's `label` and splits. Return its links without those columns, and the splits."""
    if options.every_edge:
        return table, {}
    used = all_split_columns(table)
    if (rows := link_rows(table)) is not None:
        used.add("label")
        if others := len(table.lines) - len(rows):
            advice = "rename the column if it means something else"
            note(table.path, f"{others:,} rows are left out, since 'label' says they are no links; {advice}")
        kept = {name: [cells[row] for row in rows] for name, cells in table.columns.items()}
        table = dataclasses.replace(table, columns=kept, lines=[table.lines[row] for row in rows])
    splits = table_splits(table, options) if options.labelled else {}
    parts.require_train_split(table.path, splits)
    return table.without(used - options.trained_columns), splits


def read_links(path: Path, graphs: Graphs, chosen_time: str | None, chosen: Ends = USUAL_ENDS) -> Links:
    """Read pairs of the nodes of `graphs`, in the table's order. The time is optional.

    The chosen columns are those of the graph's own table, so this one may have the usual names instead.
    """
    try:
        table, ends, _ = _read_with_features(path, chosen, chosen_time)
    except DataError:
        table, ends, _ = _read_with_features(path, USUAL_ENDS, chosen_time)
    time = time_column(table, table.find([column_key(chosen_time)]) if chosen_time else None)
    _note_unread(table, set(table.columns) - {*ends, time})
    sources, targets = _pairs(table, ends, graphs.node_ids)
    return Links(sources, targets, read_comparable_times(table, time, graphs) if time else None)


def _note_unread(table: Table, names: Container[str]) -> None:
    if unread := [name for name in table.columns if name in names]:
        note(table.path, f"not read: {listed(unread)}")


def _pairs(table: Table, ends: tuple[str, str], ids: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the two ends of each row as indices into `ids`."""
    number_of = {name: number for number, name in enumerate(ids)}

    def numbers(column: str, prefix: str) -> np.ndarray:
        names = table.categories(column)
        found = np.array([number_of.get(prefix + name, number_of.get(name, -1)) for name in names], np.int32)
        if (is_unknown := found < 0).any():
            row = is_unknown.argmax()
            cause = f"node {names[row][:40]!r} is not in the graph, whose ids are like {ids[-1][:40]!r}"
            raise table.error(row, cause)
        return found

    sources, targets = map(numbers, ends, id_prefixes(*ends))
    return sources, targets
