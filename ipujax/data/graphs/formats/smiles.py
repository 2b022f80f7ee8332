"""Molecules from a column of SMILES, through RDKit. Atoms are nodes, and hydrogens are counted, not listed.

No feature depends on how a molecule is spelt.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ipujax.data.files import TABLE_SUFFIXES, listed, suffix_of
from ipujax.data.graphs import parts
from ipujax.data.graphs.dataset import Graphs
from ipujax.data.graphs.formats.molecules import LABELS, Molecules, molecule_fields
from ipujax.data.graphs.options import ReadOptions
from ipujax.data.tables.cells import column_key
from ipujax.data.tables.lists import SPACES, first_lines, list_table, starting_at
from ipujax.data.tables.table import Table, read_table, text_table
from ipujax.extras import require_extra
from ipujax.reading import DataError, read_text

SMILES_SUFFIXES = (".smi", ".smiles", *TABLE_SUFFIXES)

_ELEMENT = "atom.element"  # the one feature whose categories depend on the data
_USUAL = ("smiles", "canonical_smiles", "isomeric_smiles", "smile", "smi", "mol", "drug")
_MOST_CHARACTERS = 4096
_MOST_IN_ALL = 2**24  # characters, of which each may be an atom with 200 bytes of features
_SKELETON = 14  # characters of an InChIKey, which leave out stereochemistry, isotopes and mobile protons

# Each property has a way to read it, and a column for each of these values. Any other value marks none.
_Properties = dict[str, tuple[Callable[[Any], Any], Sequence[Any]]]
_ATOM: _Properties = {
    "degree": (lambda atom: atom.GetDegree(), range(7)),
    "hydrogens": (lambda atom: atom.GetTotalNumHs(), range(5)),
    "charge": (lambda atom: atom.GetFormalCharge(), (-2, -1, 1, 2, 3)),
    "hybridisation": (lambda atom: atom.GetHybridization().name, ("SP", "SP2", "SP3", "SP3D", "SP3D2")),
    "aromatic": (lambda atom: atom.GetIsAromatic(), (True,)),
    "ring": (lambda atom: atom.IsInRing(), (True,)),
    "chirality": (lambda atom: atom.HasProp("_CIPCode") and atom.GetProp("_CIPCode"), ("R", "S")),
}
_BOND: _Properties = {
    "order": (lambda bond: bond.GetBondTypeAsDouble(), (1, 1.5, 2, 3)),
    "conjugated": (lambda bond: bond.GetIsConjugated(), (True,)),
    "ring": (lambda bond: bond.IsInRing(), (True,)),
    "stereo": (lambda bond: bond.GetStereo().name.removeprefix("STEREO"), ("E", "Z")),
}


def has_smiles_features(features: Iterable[str]) -> bool:
    """Return whether these are the features of atoms that came from SMILES."""
    return any(name.startswith(f"{_ELEMENT}=") for name in features)


def read_smiles(files: dict[str, list[Path]], options: ReadOptions) -> Graphs | None:
    """Read a graph from each row in the files of each split, or return None if they have no SMILES."""
    tables = {split: [_read_table(path, options) for path in paths] for split, paths in files.items()}
    table = Molecules.joined(tables)
    column = _smiles_column(table, options)
    return None if column is None else _graphs(table, column, options)


def smiles_graphs(smiles: Sequence[str], options: ReadOptions) -> Graphs:
    """Read a graph from each of these SMILES. An error counts them as lines."""
    lines = list(range(1, len(smiles) + 1))
    table = Table(Path("the input"), {"smiles": [text.strip() for text in smiles]}, lines, 1)
    return _graphs(Molecules.joined({"train": [table]}), "smiles", options)


def _read_table(path: Path, options: ReadOptions) -> Table:
    """Read a table, or a `.smi` file, whose lines have a SMILES and then perhaps a name."""
    expected = (*_USUAL, *LABELS, options.smiles_column, options.label_column)
    if suffix_of(path) in TABLE_SUFFIXES:
        return read_table(path, expected)
    text = read_text(path)
    comments, head = first_lines(text, ("#",))
    headers = [line for line in comments if line.text.lower().startswith("#smiles")]
    headers += [line for line in head[:1] if "smiles" in line.text.lower()]
    if headers and re.search("[\t,;]", headers[0].text):
        return text_table(path, starting_at(text, headers[0].number), expected)
    if headers:
        return list_table(path, text, headers[0], SPACES)
    rows = [(number, line.split(None, 1)) for number, line in enumerate(text.split("\n"), 1)]
    rows = [(number, cells) for number, cells in rows if cells and not cells[0].startswith("#")]
    if not rows:
        raise DataError(path, "has no rows of data")
    cells = {"smiles": [row[0] for _, row in rows], "name": ["".join(row[1:]).strip() for _, row in rows]}
    return Table(path, cells, [number for number, _ in rows], rows[0][0])


def _smiles_column(table: Table, options: ReadOptions) -> str | None:
    """Return the column of SMILES, if there is one. New molecules need not have training's name for it."""
    chosen = options.smiles_column
    if chosen is not None and options.labelled:
        return table.named(chosen)
    preferred = [] if chosen is None else [column_key(chosen)]
    if usual := table.find([*preferred, *_USUAL]):
        return usual
    alike = [name for name in table.columns if "smiles" in name]
    if len(alike) > 1:
        cause = f"several columns could hold the molecules; set smiles_column to one of {listed(alike)}"
        raise table.header_error(cause)
    return alike[0] if alike else None


def _graphs(table: Molecules, column: str, options: ReadOptions) -> Graphs:
    """Read one graph from each row, with each bond in both directions."""
    require_extra("rdkit", "reading SMILES")
    from rdkit import Chem, rdBase

    smiles = table.columns[column]
    if (total := sum(map(len, smiles))) > _MOST_IN_ALL:
        raise DataError(
            table.path, f"its SMILES have {total:,} characters, and the limit is {_MOST_IN_ALL:,}"
        )
    elements, atoms, bonds, ends, sizes, skeletons, faults = [], [], [], [], [], [], {}
    with rdBase.BlockLogs():
        for row, text in enumerate(smiles):
            try:
                molecule = _parse(text)
            except ValueError as error:
                faults[row] = f"{text[:60]!r} is not a molecule: {error}"
                continue
            for bond in map(molecule.GetBondWithIdx, range(molecule.GetNumBonds())):
                ends.append((len(elements) + bond.GetBeginAtomIdx(), len(elements) + bond.GetEndAtomIdx()))
                bonds.append(_marks(bond, _BOND))
            for atom in map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms())):
                elements.append(atom.GetSymbol())
                atoms.append(_marks(atom, _ATOM))
            sizes.append(molecule.GetNumAtoms())
            if options.labelled:
                skeletons.append(
                    Chem.MolToInchiKey(molecule)[:_SKELETON] or Chem.MolToSmiles(molecule, False)
                )
    if faults:
        first, *others = faults
        lines = [str(table.lines[row]) for row in others if table.paths[row] == table.paths[first]]
        also = f". Nor are those on lines {', '.join(lines[:20])} ({len(faults):,} in all)" if lines else ""
        raise table.error(first, f"{faults[first]}{also}")

    node_graph = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    fields, shared = molecule_fields(table, options, node_graph, smiles, column)
    nodes = [parts.one_hot(table.path, _ELEMENT, np.array(elements)), _features("atom", atoms, _ATOM)]
    first, second = np.array(ends, np.int32).reshape(-1, 2).T
    return Graphs(
        senders=np.concatenate([first, second]),
        receivers=np.concatenate([second, first]),
        node_graph=node_graph,
        molecules=np.unique(skeletons, return_inverse=True)[1] if skeletons else np.arange(len(sizes)),
        **parts.feature_fields(len(node_graph), nodes + shared, [_features("bond", bonds + bonds, _BOND)]),
        **fields,
    )


def _parse(text: str) -> Any:
    """Return RDKit's molecule, or raise a `ValueError` that says what is wrong."""
    from rdkit import Chem

    if not text:
        raise ValueError("the cell is empty")
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {_MOST_CHARACTERS:,}")
    settings: Any = Chem.SmilesParserParams()
    settings.parseName = False  # or else "C C O" would be methane, named "C O"
    is_plain = text.isascii() and text.isprintable()  # RDKit stops reading at any other character
    if is_plain and (molecule := Chem.MolFromSmiles(text, settings)) is not None and molecule.GetNumAtoms():
        return molecule
    settings.sanitize = False
    if is_plain and (unchecked := Chem.MolFromSmiles(text, settings)) is not None:
        Chem.SanitizeMol(unchecked)  # Its error names the atom.
    raise ValueError("it does not follow the syntax of SMILES")


def _marks(item: Any, properties: _Properties) -> bytes:
    """Return a byte for each column of an atom or a bond."""
    found = ((read(item), values) for read, values in properties.values())
    return bytes([own == value for own, values in found for value in values])


def _features(kind: str, marks: list[bytes], properties: _Properties) -> parts.Features:
    names = [f"{kind}.{name}={value}" for name, (_, values) in properties.items() for value in values]
    return np.frombuffer(b"".join(marks), np.uint8).reshape(-1, len(names)).astype(np.float32), names
