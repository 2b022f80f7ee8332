"""Molecules from XYZ files, plain or extended, through ASE.

A frame has a count of atoms, a comment, and a line for each atom. The comment holds the molecule's
properties, which become a table's columns. ASE does not say where a fault is, so it gets one frame at a time.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from ipujax.data.graphs import parts
from ipujax.data.graphs.dataset import Graphs
from ipujax.data.graphs.formats.molecules import Molecules, molecule_fields
from ipujax.data.graphs.options import ReadOptions
from ipujax.data.tables.cells import column_key, is_number
from ipujax.data.tables.table import Table
from ipujax.extras import require_extra
from ipujax.reading import DataError, read_text

XYZ_SUFFIXES = (".xyz", ".extxyz")

# QM9 (Ramakrishnan et al., 2014) has "gdb" and these in its comment, and three more lines after the atoms.
_QM9 = ("id", "a", "b", "c", "mu", "alpha", "homo", "lumo", "gap", "r2", "zpve", "u0", "u", "h", "g", "cv")
_QM9_TRAILER = 3
_GEOMETRY = re.compile(r"(?i)\b(Lattice|Properties|pbc)\s*=")
_SAME_WITHIN = 2e-3  # ångströms, which allows for coordinates with three decimals


def read_xyz(files: dict[str, list[Path]], options: ReadOptions) -> Graphs:
    """Read a graph without edges from each frame in the files of each split."""
    require_extra("ase", "reading XYZ files")
    tables: dict[str, list[Table]] = {split: [] for split in files}
    elements, positions, names = [], [], []
    split_of = {path: split for split, paths in files.items() for path in paths}
    for path, split in split_of.items():
        frames = list(_frames(path))
        for number, (line, comment, rows) in enumerate(frames, 1):
            atoms = _atoms(path, line, comment, rows)
            if atoms.pbc.any() and _meets_its_images(atoms, options.cutoff):
                raise DataError(
                    path, "atoms meet across the periodic cell, and only molecules are read", line
                )
            elements.append(atoms.numbers)
            positions.append(atoms.positions)
            names.append(path.name if len(frames) == 1 else f"{path.name}:{number}")
            cells = {column_key(key): [cell] for key, cell in _properties(comment).items()}
            tables[split].append(Table(path, cells, [line], line))
    table = Molecules.joined(tables)
    node_graph = np.repeat(np.arange(len(elements), dtype=np.int32), list(map(len, elements)))
    fields, shared = molecule_fields(table, options, node_graph, names, None)
    nodes = [parts.one_hot(table.path, "atomic_number", np.concatenate(elements)), *shared]
    return Graphs(
        senders=np.zeros(0, np.int32),
        receivers=np.zeros(0, np.int32),
        node_graph=node_graph,
        positions=np.concatenate(positions, dtype=np.float32),
        molecules=_same_geometries(elements, positions),
        **parts.feature_fields(len(node_graph), nodes, []),
        **fields,
    )


def _frames(path: Path) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each frame's comment, after the number of its line, and the lines of its atoms."""
    lines = read_text(path).replace("*^", "e").rstrip().split("\n")  # QM9 has Mathematica's 1.5*^-6
    at = 0
    while at < len(lines):
        count = lines[at].strip()
        if not count and len(lines) > 1:
            at += 1
            continue
        if not re.fullmatch(r"0*[1-9]\d{0,8}", count, re.ASCII):
            raise DataError(path, f"a frame starts with its number of atoms, not {count[:40]!r}", at + 1)
        rows = lines[at + 2 : at + 2 + int(count)]
        if len(rows) < int(count):
            raise DataError(path, f"this frame has {int(count):,} atoms, but the file ends first", at + 1)
        comment = lines[at + 1].strip()
        yield at + 2, comment, rows
        at += 2 + len(rows)
        if _is_qm9(comment) and any("InChI=" in line for line in lines[at : at + _QM9_TRAILER]):
            at += _QM9_TRAILER


def _is_qm9(comment: str) -> bool:
    return comment.startswith("gdb") and len(comment.split()) == 1 + len(_QM9)


def _atoms(path: Path, line: int, comment: str, rows: list[str]) -> Any:
    """Return ASE's atoms, or raise an error that names the first line that it cannot read."""
    header = comment if _GEOMETRY.search(comment) else ""
    if (atoms := _parsed(header, rows)) is not None:
        return atoms
    faults = [number for number, row in enumerate(rows) if _parsed(header, [row]) is None]
    if not faults or (header and len(faults) == len(rows)):
        raise DataError(path, "the Properties or the Lattice here do not describe the atoms below", line)
    cause = (
        f"{rows[faults[0]].strip()[:60]!r} is not an element and three coordinates, as in 'C 0.0 1.2 -0.5'"
    )
    raise DataError(path, cause, line + 1 + faults[0])


def _parsed(header: str, rows: list[str]) -> Any:
    from ase.data import chemical_symbols
    from ase.io import extxyz

    def symbol(number: re.Match[str]) -> str:
        return f"{chemical_symbols[int(number[1])]} "

    try:
        if "Properties" not in header:  # Plain files may give atomic numbers.
            rows = [re.sub(r"^\s*(\d+)\s", symbol, row) for row in rows]
        atoms = next(extxyz.read_xyz(io.StringIO("\n".join([str(len(rows)), header, *rows, ""])), 0))
    except (ValueError, LookupError, TypeError, OSError, AssertionError, RuntimeError):
        return None
    is_sound = atoms.numbers.all() and (abs(atoms.positions) <= np.finfo(np.float32).max).all()
    return atoms if is_sound and ("Properties" not in header or "pos:" in header) else None


def _properties(comment: str) -> dict[str, str]:
    """Return the values in a comment: QM9's, a lone number, or those written `key=value` or `key: value`."""
    if _is_qm9(comment):
        return dict(zip(_QM9, comment.split()[1:]))
    if is_number(comment):
        return {"value": comment}
    pairs = re.findall(r"""(?<![\w-])([^\W\d][\w-]*)\s*(?:=|:\s)\s*(?:"([^"]*)"|'([^']*)'|(\S+))""", comment)
    cells = {key: "".join(value).rstrip(",;") for key, *value in pairs}
    return {key: cell for key, cell in cells.items() if not _GEOMETRY.match(f"{key}=")}


def _meets_its_images(atoms: Any, cutoff: float) -> bool:
    from ase.neighborlist import neighbor_list

    return bool(atoms.cell.rank) and bool(np.any(neighbor_list("S", atoms, cutoff)))


def _same_geometries(elements: list[np.ndarray], positions: list[np.ndarray]) -> np.ndarray:
    """Number the frames, so that those are equal that differ by a rigid motion and the order of the atoms."""
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    formulas: dict[bytes, dict[int, np.ndarray]] = {}
    for frame, (numbers, places) in enumerate(zip(elements, positions)):
        radii = np.linalg.norm(places - places.mean(0), axis=1)
        order = np.lexsort((radii, numbers))
        formulas.setdefault(numbers[order].tobytes(), {})[frame] = radii[order]
    groups = np.zeros(len(elements), np.int64)
    for members in formulas.values():
        frames = np.array(list(members))
        shapes, shape_of = np.unique(np.round(list(members.values()), 4), axis=0, return_inverse=True)
        pairs = KDTree(shapes).query_pairs(_SAME_WITHIN, np.inf, output_type="ndarray")
        joins = sparse.coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), (len(shapes),) * 2)
        groups[frames] = frames[connected_components(joins, directed=False)[1][shape_of.ravel()]]
    return groups
