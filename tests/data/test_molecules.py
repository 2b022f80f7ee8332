"""Tables of SMILES and XYZ files."""

import sys

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from ipujax.data import DataError, read_graphs

WATER = ["O 0 0 0.119", "H 0 0.763 -0.477", "H 0 -0.763 -0.477"]


def write(path, *lines):
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def marked(row, names):
    return {name.partition(".")[2] for name, value in zip(names, row) if value}


def test_atoms_and_bonds_are_described(tmp_path):
    graphs = read_graphs(write(tmp_path / "m.csv", "SMILES,Acidity", "CC(=O)[O-],4.8", "c1ccccc1,43.5"))
    assert (graphs.task, graphs.classes, graphs.ids) == (
        "regression",
        ("acidity",),
        ("CC(=O)[O-]", "c1ccccc1"),
    )
    assert (graphs.node_counts.tolist(), graphs.edge_counts.tolist()) == ([4, 6], [6, 12])
    oxygen, carbon = (marked(row, graphs.node_features) for row in graphs.nodes[3:5])
    assert oxygen == {"element=O", "degree=1", "hydrogens=0", "charge=-1", "hybridisation=SP2"}
    assert carbon == {
        "element=C",
        "degree=2",
        "hydrogens=1",
        "hybridisation=SP2",
        "aromatic=True",
        "ring=True",
    }
    ends = zip(graphs.senders.tolist(), graphs.receivers.tolist())
    bonds = {pair: marked(row, graphs.edge_features) for pair, row in zip(ends, graphs.edges)}
    assert bonds[0, 1] == {"order=1"} and bonds[1, 2] == bonds[2, 1] == {"order=2", "conjugated=True"}
    assert bonds[9, 4] == {"order=1.5", "conjugated=True", "ring=True"}


def test_spellings_of_one_molecule_have_one_number(tmp_path):
    molecules = [
        ["c1ccccc1O", "OC1=CC=CC=C1", "[H]Oc1ccccc1", "[O-]c1ccccc1"],
        ["C1CCCCC1O"],
        ["C[C@H](N)C(=O)O", "C[C@@H](N)C(=O)O", "NC(C)C(O)=O", "CC([NH3+])C(=O)[O-]"],
        ["Oc1ccccn1", "O=c1cccc[nH]1"],
        ["CN(=O)=O", "[O-][N+](C)=O"],
        ["*CC", "CC*"],
    ]
    rows = [f"{smiles},1.5" for spellings in molecules for smiles in spellings]
    found = read_graphs(write(tmp_path / "m.csv", "smiles,y", *rows)).molecules
    wanted = np.repeat(range(len(molecules)), list(map(len, molecules)))
    np.testing.assert_array_equal(found[:, None] == found, wanted[:, None] == wanted)


@pytest.mark.parametrize(
    ("smiles", "cause"),
    [
        ("C1CC", "syntax"),
        ("C(C)(C)(C)(C)C", "valence"),
        ("c1cccc1", "kekulize"),
        ("C C O", "syntax"),
        ("CC\u2013O", "syntax"),
        ("", "empty"),
        ("C" * 5000, "limit"),
    ],
    ids=lambda value: value[:14],
)
def test_what_is_no_molecule_is_named_by_its_line(tmp_path, smiles, cause, capfd):
    path = write(tmp_path / "m.csv", "smiles,y", "CC,1.5", "", f"{smiles},2.5", "CO,1", "X,2")
    with pytest.raises(DataError, match=rf"m\.csv, line 4: .*{cause}.* 6 \(2 in all\)"):
        read_graphs(path)
    assert not capfd.readouterr().err


def test_other_columns_are_neither_labels_nor_features_unless_named(tmp_path):
    path = write(
        tmp_path / "m.csv", "name,guess,measured,solvent,drawn", "a,1.1,1.5,oil,CC", "b,2.2,2.5,gin,CO"
    )
    with pytest.raises(DataError, match=r"holds no graphs.*smiles_column"):
        read_graphs(path)
    with pytest.raises(DataError, match="Set label_column to one of 'guess', 'measured', 'solvent'"):
        read_graphs(path, smiles_column="drawn")
    with pytest.warns(UserWarning, match="not read: 'guess', 'solvent'"):
        plain = read_graphs(path, "Measured", smiles_column="drawn")
    assert all(name.startswith("atom.") for name in plain.node_features) and plain.ids == ("a", "b")
    asked = read_graphs(path, "measured,guess", smiles_column="drawn", feature_columns=["solvent"])
    assert asked.classes == ("measured", "guess")
    assert asked.node_features == (*plain.node_features, "solvent=gin", "solvent=oil")
    assert asked.nodes[:, -1].tolist() == [1, 1, 0, 0]
    with pytest.raises(DataError, match="both the label and"):
        read_graphs(path, "measured", smiles_column="drawn", feature_columns=["measured"])


def test_bounds_do_not_turn_measurements_into_classes(tmp_path):
    rows = [f"{'C' * size},{7 * size if size % 4 else '>100'}" for size in range(1, 13)]
    with pytest.raises(DataError, match="line 5: 'ic50' is '>100', which is not a finite number"):
        read_graphs(write(tmp_path / "m.csv", "smiles,ic50", *rows))
    counts = write(tmp_path / "m.csv", "smiles,sites", "C,0", "N,1", "O,>1", "S,>1")
    assert read_graphs(counts).classes == ("0", "1", ">1")


def test_splits_come_from_a_column_or_from_the_names_of_files(tmp_path):
    path = write(tmp_path / "molecules.csv", "smiles,active,split", "C,0,train", "N,1,test", "O,1,train")
    graphs = read_graphs(path)
    assert (graphs.task, graphs.labels.tolist(), graphs.splits["test"].tolist()) == ("graph", [0, 1, 1], [1])
    (folder := tmp_path / "parts").mkdir()
    write(folder / "train.smi", "smiles active", "C 0", "O 1")
    write(folder / "test.smi", "active smiles", "1 N")
    assert read_graphs(folder).splits["test"].tolist() == [2]
    write(folder / "test.smi", "active smiles", "1 N(")
    with pytest.raises(DataError, match=r"test\.smi, line 2"):
        read_graphs(folder)


@pytest.mark.parametrize("header", ["smiles name y", "#SMILES name y", "# measured\n smiles  name y"])
def test_the_header_of_a_list_gives_its_separator(tmp_path, header):
    graphs = read_graphs(
        write(tmp_path / "m.smi", header, " ClCCCl 1,2-dichloroethane 1.5", "C\tmethane\t2.5")
    )
    assert graphs.ids == ("1,2-dichloroethane", "methane") and graphs.labels.tolist() == [[1.5], [2.5]]


def test_a_list_of_smiles_may_name_its_molecules(tmp_path):
    path = write(tmp_path / "new.smi", "# SMILES and names", "CC(=O)O acetic acid", "", "C#N")
    assert read_graphs(path, task="graph", labelled=False).ids == ("acetic acid", "C#N")


@pytest.mark.parametrize(
    ("comment", "label"),
    [
        ("-76.25", "value"),
        ("energy=-76.25", "energy"),
        ("energy: -76.25", "energy"),
        ('Properties=species:S:1:pos:R:3 energy=-76.25 pbc="F F F"', "energy"),
        ('Lattice="20 0 0 0 20 0 0 0 20" energy=-76.25', "energy"),
    ],
)
def test_a_frame_s_comment_gives_its_label(tmp_path, comment, label):
    graphs = read_graphs(write(tmp_path / "w.xyz", "3", comment, *WATER, "1", comment, "O 0 0 0"), cutoff=1.2)
    assert (graphs.classes, graphs.labels.tolist()) == ((label,), [[-76.25]] * 2)
    assert graphs.node_features == ("atomic_number=1", "atomic_number=8") and graphs.ids[1] == "w.xyz:2"
    assert graphs.positions[1].tolist() == pytest.approx([0, 0.763, -0.477])
    assert {*zip(graphs.senders.tolist(), graphs.receivers.tolist())} == {(0, 1), (0, 2), (1, 0), (2, 0)}


@pytest.mark.filterwarnings("ignore:.*not read")
def test_a_folder_in_the_form_of_qm9(tmp_path):
    for number in (1, 2):
        comment = "\t".join([f"gdb {number}", *(f"{number}.{place}5" for place in range(15))])
        atoms = [f"{row.replace('O 0', 'O 1.5*^-6')}\t-0.3" for row in WATER]
        write(tmp_path / f"gdb_{number}.xyz", "3", comment, *atoms, "1.0\t2.0", "O\tO", "InChI=1S/H2O/h1H2")
    graphs = read_graphs(tmp_path, "gap")
    assert graphs.ids == ("1", "2") and graphs.labels.tolist() == [[1.75], [2.75]]


def test_a_geometry_is_the_same_however_it_is_turned_and_listed(tmp_path):
    rng = np.random.default_rng(0)
    first, other = rng.normal(size=(2, 4, 3))
    turned = Rotation.from_rotvec([1, 2, 3]).apply(first)[::-1] + 5
    lines = []
    for elements, places in (("CHHO", first), ("6118", other), ("OHHC", turned)):
        lines += ["4", "1.5", *(f"{e} {x:.3f} {y:.3f} {z:.3f}" for e, (x, y, z) in zip(elements, places))]
    molecules = read_graphs(write(tmp_path / "m.xyz", *lines)).molecules
    assert molecules[0] == molecules[2] != molecules[1]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (["3", "1.5", *WATER[:2]], "line 6: this frame has 3 atoms"),
        (["2", "1.5", *WATER], "line 10: a frame starts with its number"),
        (["2", "1.5", WATER[0], "Xy 0 0 1"], "line 9: 'Xy 0 0 1' is not an element"),
        (["2", "1.5", WATER[0], "H 0 0"], "line 9"),
        (["2", "1.5", "H 0 nan 0", WATER[0]], "line 8"),
        (["1", 'Lattice="3 0 0 0 3 0 0 0 3" value=1.5', "Cu 0 0 0"], "line 7: .*periodic"),
    ],
)
def test_a_faulty_frame_is_named_by_its_line(tmp_path, frame, message):
    with pytest.raises(DataError, match=message):
        read_graphs(write(tmp_path / "m.xyz", "3", "2.5", *WATER, *frame))


@pytest.mark.parametrize(
    ("extra", "name", "text"), [("rdkit", "m.csv", "smiles,y\nC,1"), ("ase", "m.xyz", "1")]
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, extra, name, text):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ValueError, match=rf"pip install 'ipujax\[{extra}\]'"):
        read_graphs(write(tmp_path / name, text))
