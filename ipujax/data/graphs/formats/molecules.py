"""What SMILES and XYZ files share: a table with a row for each molecule, and what its columns are for.

No column is a feature unless it is asked for. Published tables often hold the answer a second time, as
another model's prediction or in another unit.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from ipujax.data.files import listed
from ipujax.data.graphs import parts
from ipujax.data.graphs.formats import columns
from ipujax.data.graphs.masks import all_split_columns, rows_by_split, table_splits
from ipujax.data.graphs.options import ReadOptions
from ipujax.data.tables.label_sets import holds_label_sets
from ipujax.data.tables.labels import are_measurements
from ipujax.data.tables.table import Table
from ipujax.reading import DataError

_KINDS = ("mol", "molecule", "compound", "cmpd", "drug", "chembl")
_IDS = (*(kind + ending for kind in _KINDS for ending in ("_id", "id")), "id", "cid", "name", "iupac")
_ROW_NUMBERS = ("index", "idx", "num", "no", "i", "frame", "step", "unnamed:_0", "_index_level_0_")
LABELS = (*columns.LABEL, "labels", "y")


@dataclasses.dataclass(frozen=True)
class Molecules(Table):
    """A table whose rows may come from several files."""

    paths: Sequence[Path] = ()  #: the file of each row
    file_splits: Sequence[str] = ()  #: the split that the name of each row's file gives

    @classmethod
    def joined(cls, splits: dict[str, list[Table]]) -> Self:
        """Put the tables of each split end to end. A column that a table lacks is empty in its rows."""
        tables = [table for members in splits.values() for table in members]
        names = dict.fromkeys(name for table in tables for name in table.columns)
        cells = {
            name: [cell for table in tables for cell in table.columns.get(name, [""] * len(table.lines))]
            for name in names
        }
        return cls(
            tables[0].path,
            cells,
            [line for table in tables for line in table.lines],
            tables[0].header_line,
            tables[0].separator,
            paths=[table.path for table in tables for _ in table.lines],
            file_splits=[name for name, members in splits.items() for table in members for _ in table.lines],
        )

    def error(self, row: int | np.integer, cause: str) -> DataError:
        return DataError(self.paths[int(row)], cause, self.lines[row])


def molecule_fields(
    table: Molecules,
    options: ReadOptions,
    node_graph: np.ndarray,
    names: Sequence[str],
    structure: str | None,
) -> tuple[dict[str, Any], list[parts.Features]]:
    """Return the labels, splits and ids as fields of `Graphs`, and the features that each atom shares.

    `names` stand in for ids that the table lacks, and `structure` is its column of SMILES if it has one.
    """
    if options.task in ("node", "link"):
        raise DataError(
            table.path, f"holds molecules, which are labelled whole, so task {options.task} cannot apply"
        )
    features = list(dict.fromkeys(key for name in options.feature_columns for key in table.chosen(name)))
    id_column = table.find(_IDS)
    spoken_for = {structure, *features, *_IDS, *_ROW_NUMBERS, *all_split_columns(table)}
    others = [name for name, cells in table.columns.items() if name not in spoken_for and any(cells)]
    if options.labelled:
        labels = _label_columns(table, options.label_column, others)
        if shared := {*labels} & {structure, *features}:
            raise table.header_error(
                f"{min(shared)!r} cannot be both the label and what it is predicted from"
            )
        options.unread.extend(name for name in others if name not in labels)
        task = options.task
        if task is None and are_measurements(table, labels[0], is_named_as_classes=labels[0] in LABELS):
            task = "regression"
        fields = columns.read_labels(table, labels, task) | {"splits": _splits(table, options)}
    else:
        fields = parts.label_fields(options.task or "graph", None, node_graph)
    ids = table.columns[id_column] if id_column else names
    fields["ids"] = tuple(own or name for own, name in zip(ids, names))
    of_molecules = (columns.read_feature(table, name, options) for name in features)
    return fields, [(values[node_graph], feature_names) for values, feature_names in of_molecules]


def _label_columns(table: Table, chosen: str | None, others: Sequence[str]) -> list[str]:
    """Return the chosen columns, or the one of a usual name, or the only one that could be the label."""
    if chosen is not None:
        return table.chosen(chosen)
    usual = [name for name in others if name in LABELS]
    candidates = usual or [name for name in others if columns.could_be_labels(table.columns[name])]
    if not candidates:
        raise table.header_error("has no labels: give each molecule a class or a number, such as energy")
    if len(candidates) > 1 and not holds_label_sets(table, candidates):
        cause = f"cannot tell which column is the label. Set label_column to one of {listed(candidates)}"
        raise DataError(table.path, f"{cause}, or to several with commas between", table.header_line)
    return candidates


def _splits(table: Molecules, options: ReadOptions) -> dict[str, np.ndarray]:
    """Return the splits that the files' names give, or else those of the table's own columns."""
    own = table_splits(table, options)
    by_file = rows_by_split(np.array(table.file_splits))
    return by_file if len(by_file) > 1 else own
