"""Graphs as they are published. Each file is generated in a real one's shape."""

import gzip
import tracemalloc

import numpy as np
import pytest
from scipy import sparse

from ipujax import data
from ipujax.data.graphs.formats.edge_lists import plain_edges

RNG = np.random.default_rng(0)
WORDS = RNG.poisson(0.15, (12, 30)).astype(np.float32)
PAIRS = np.array([(i, (i + 1) % 12) for i in range(12)] + [(3, 2), (5, 5)])
CLASSES = np.arange(12) % 3
THIRDS = np.stack([np.roll(np.arange(12) // 4, shift) for shift in range(5)])  # five splits of the nodes


def edge_set(graphs):
    return sorted(zip(graphs.senders.tolist(), graphs.receivers.tolist()))


def assert_is_the_ring(graphs):
    assert edge_set(graphs) == sorted({*map(tuple, PAIRS.tolist()), *map(tuple, PAIRS[:, ::-1].tolist())})
    np.testing.assert_array_equal(graphs.nodes, WORDS, strict=True)
    assert (graphs.task, graphs.labels.tolist()) == ("node", CLASSES.tolist())
    assert graphs.senders.dtype == graphs.receivers.dtype == graphs.node_graph.dtype == np.int32


def assert_has_split(graphs, number):
    wanted = {
        name: np.flatnonzero(THIRDS[number] == i).tolist() for i, name in enumerate(("train", "val", "test"))
    }
    assert {name: members.tolist() for name, members in graphs.splits.items()} == wanted


def csr(prefix, dense):
    matrix = sparse.csr_array(dense)
    return {prefix + part: getattr(matrix, part) for part in ("data", "indices", "indptr", "shape")}


def npz(folder, arrays):
    np.savez(folder / "g.npz", **{name: array for name, array in arrays.items() if array is not None})
    return folder / "g.npz"


ADJACENCY = np.zeros((12, 12), np.float32)
ADJACENCY[*PAIRS.T] = 1
MATRICES = csr("adj_", ADJACENCY) | csr("attr_", WORDS) | {"labels": CLASSES}
LISTS = {"node_features": WORDS, "node_labels": CLASSES, "edges": PAIRS}
MASKS = {f"{name}_masks": i == THIRDS for i, name in enumerate(("train", "val", "test"))}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "arrays",
    [
        MATRICES,
        csr("adj_matrix.", ADJACENCY) | csr("attr_matrix.", WORDS) | {"labels": CLASSES},
        csr("adj_", ADJACENCY.astype(bool)) | {"attr_matrix": WORDS} | csr("labels_", np.eye(3)[CLASSES]),
        LISTS,
        {"features": WORDS, "target": CLASSES, "edges": PAIRS.T.astype(np.uint16)},
    ],
)
def test_every_layout_of_an_npz_gives_the_same_graph(arrays, tmp_path):
    graphs = data.read_graphs(npz(tmp_path, arrays))
    assert_is_the_ring(graphs)
    assert graphs.edges is None
    assert edge_set(data.read_graphs(tmp_path, directed=True)) == sorted(map(tuple, PAIRS.tolist()))


def test_names_beside_the_matrices_are_used_and_pickles_are_not(tmp_path):
    names = {"node_names": [f"p{i}" for i in range(12)], "class_names": [b"AI", b"DB", b"IR"]}
    with pytest.warns(UserWarning, match="not read: 'metadata'$"):
        graphs = data.read_graphs(npz(tmp_path, MATRICES | names | {"metadata": {"year": 2000}}))
    assert (graphs.classes, graphs.ids[11]) == (("AI", "DB", "IR"), "p11")
    with pytest.warns(UserWarning, match="not read: 'class_names'$"):
        graphs = data.read_graphs(npz(tmp_path, MATRICES | {"class_names": np.array(["AI", 1], object)}))
    assert graphs.classes == ("0", "1", "2")


def test_weights_are_features_and_a_stored_zero_is_no_edge(tmp_path):
    arrays = dict(adj_data=[2.5, 0, 1], adj_indices=[1, 2, 2], adj_indptr=[0, 2, 3, 3], adj_shape=[3, 3])
    graphs = data.read_graphs(npz(tmp_path, arrays), labelled=False, directed=True)
    assert edge_set(graphs) == [(0, 1), (1, 2)]
    assert (graphs.edge_features, graphs.edges.tolist()) == (("weight",), [[2.5], [1]])


def test_two_edges_are_rows_of_edges_and_columns_of_edge_index(tmp_path):
    for name, wanted in {"edges": [(0, 1), (2, 3)], "edge_index": [(0, 2), (1, 3)]}.items():
        path = npz(tmp_path, {"x": WORDS, "y": CLASSES, name: [[0, 1], [2, 3]]})
        assert edge_set(data.read_graphs(path, directed=True)) == wanted


def test_edges_and_node_labels_give_way_to_the_usual_names(tmp_path):
    arrays = {"nodes": WORDS, "senders": PAIRS[:, 0], "receivers": PAIRS[:, 1], "y": CLASSES}
    with pytest.warns(UserWarning, match="not read: 'edges', 'node_labels'"):
        graphs = data.read_graphs(npz(tmp_path, arrays | {"edges": 0 * PAIRS, "node_labels": 0 * CLASSES}))
    assert_is_the_ring(graphs)


@pytest.mark.parametrize(
    "splits",
    [
        MASKS,
        {name[:-1]: masks.T.astype(np.uint8) for name, masks in MASKS.items()},
        {f"idx_{name[:-6]}": np.nonzero(masks)[1].reshape(5, 4) for name, masks in MASKS.items()},
    ],
)
def test_one_of_several_splits_is_chosen(splits, tmp_path):
    path = npz(tmp_path, LISTS | splits)
    with pytest.warns(UserWarning, match="has 5 splits .* the first is used"):
        assert_has_split(data.read_graphs(path), 0)
    assert_has_split(data.read_graphs(path, split=3), 3)
    with pytest.raises(data.DataError, match="has no split '5'; it has '0', '1', '2', '3', '4'"):
        data.read_graphs(path, split=5)


def test_one_test_mask_serves_every_split(tmp_path):
    masks = {"train_mask": np.eye(12, 3, dtype=bool), "test_mask": np.arange(12) > 9}
    splits = data.read_graphs(npz(tmp_path, LISTS | masks), split=2).splits
    assert (splits["train"].tolist(), splits["test"].tolist()) == ([2], [10, 11])


def test_sparse_features_give_the_packs_of_dense_ones(tmp_path):
    path = npz(tmp_path, MATRICES)
    columns = [str(i) for i in reversed(range(30))]
    dense, kept = (
        data.read_graphs(path, sparse=s).normalized().with_features(columns) for s in (False, True)
    )
    assert isinstance(kept.nodes, sparse.csr_array)
    scale = max(WORDS[dense.splits.get("train", slice(None))].sum(1).mean(), 1)
    for graphs in (kept, dense):
        packed = data.pack_graphs(graphs).nodes
        np.testing.assert_allclose(packed, WORDS[None, :, ::-1] / scale, rtol=1e-6, strict=True)


def test_features_too_wide_to_be_dense_stay_sparse(tmp_path):
    arrays = csr("adj_", sparse.eye_array(10_000, k=1)) | csr("attr_", sparse.eye_array(10_000, 60_000))
    path = npz(tmp_path, arrays)
    with pytest.raises(data.DataError, match=r"without sparse=True, .* 2,400,000,000 bytes"):
        data.read_graphs(path, labelled=False)
    graphs = data.read_graphs(path, labelled=False, sparse=True).normalized()
    assert (graphs.nodes.shape, graphs.nodes.nnz) == ((10_000, 60_000), 10_000)
    with pytest.raises(ValueError, match="10,000 nodes of 60,000 features"):
        data.pack_graphs(graphs)


BROKEN_ARRAYS = [
    (MATRICES | {"adj_indptr": None}, "part of the sparse matrix 'adj', but no adj_indptr"),
    (MATRICES | {"adj_indices": MATRICES["adj_indices"] + 1}, r"adj_\* form no CSR matrix"),
    (MATRICES | {"adj_indices": MATRICES["adj_indices"] - 1}, r"adj_\* form no CSR matrix"),
    (MATRICES | {"adj_indptr": np.arange(13)}, "indptr must rise to the number of values, 14"),
    (MATRICES | {"adj_shape": [10**12, 10**12]}, r"adj_\* form no CSR matrix"),
    (MATRICES | {"adj_shape": [12, 13]}, r"'adj_shape' is \[12, 13\], and must be \[12, 12\]"),
    (MATRICES | {"attr_shape": [12, 10**9]}, "has 1,000,000,000 columns"),
    (MATRICES | {"attr_data": MATRICES["attr_data"] * np.inf}, r"attr_data\[0\] is inf"),
    (MATRICES | {"class_names": ["AI", "DB"]}, "holds 2, but 'class_names' has 2 names"),
    (MATRICES | {"labels": None} | csr("labels_", np.ones((12, 2))), "row 0 .* has 2 classes"),
    (LISTS | {"edges": np.ones((5, 3))}, r"'edges' has shape \[5, 3\]"),
    (LISTS | {"edges": PAIRS + 1}, "edge 11: the edge names node 12"),
    (LISTS | {"edges": None, "links": PAIRS, "w": [1]}, "has no edges.*; not understood: 'links', 'w'$"),
    (LISTS | {"node_labels": None, "topic": CLASSES}, "has no labels.*; not understood: 'topic'$"),
    (LISTS | {"node_labels": [f"Person {i}" for i in range(12)]}, "names and not classes"),
    (LISTS | MASKS | {"val_masks": THIRDS[:2] == 1}, "has 5 splits, but 'val' is given for 2"),
    (LISTS | MASKS | {"val_masks": THIRDS == 0}, "0 is in both 'train' and 'val'"),
    ({"arr_0": WORDS}, "no array of a graph.*; not understood: 'arr_0'"),
]


@pytest.mark.filterwarnings("ignore:.*splits")
@pytest.mark.parametrize(("arrays", "message"), BROKEN_ARRAYS, ids=[m for _, m in BROKEN_ARRAYS])
def test_broken_arrays_name_the_cause(arrays, message, tmp_path):
    with pytest.raises(data.DataError, match=message):
        data.read_graphs(npz(tmp_path, arrays))


def lines(rows):
    return "".join(",".join(map(str, np.atleast_1d(row).tolist())) + "\n" for row in rows)


def ogb(folder, files, suffix=".csv.gz"):
    for name, rows in files.items():
        if rows is not None:
            path = folder / f"{'' if '/' in name else 'raw/'}{name}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            text = (rows if isinstance(rows, str) else lines(rows)).encode()
            path.write_bytes(gzip.compress(text, 1) if suffix.endswith("gz") else text)
    return folder


def ogb_split(name, number):
    parts = enumerate(("train", "valid", "test"))
    return {f"split/{name}/{part}": np.flatnonzero(THIRDS[number] == i) for i, part in parts}


ARXIV = {
    "edge": PAIRS,
    "node-feat": WORDS,
    "node-label": CLASSES,
    "num-node-list": [12],
    "num-edge-list": [14],
}
ARXIV |= ogb_split("time", 1)
# Three molecules, one of them a lone atom.
MOLECULES = {
    "num-node-list": [2, 1, 2],
    "num-edge-list": [1, 0, 1],
    "edge": [(0, 1), (1, 0)],
    "node-feat": [(element, 0, 4, 5, 3, 0, 2, 0, 0) for element in (5, 5, 10, 7, 0)],
    "edge-feat": [(0, 0, 0), (1, 0, 0)],
    "graph-label": [0, 1, 0],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", [".csv.gz", ".csv"])
def test_a_node_data_set_of_ogb_by_any_of_its_paths(suffix, tmp_path):
    ogb(tmp_path, ARXIV, suffix)
    (tmp_path / "RELEASE_v1.txt").write_text("This is the first release.")
    for path in (tmp_path, tmp_path / "raw", tmp_path / "raw" / f"edge{suffix}"):
        graphs = data.read_graphs(path)
        assert_is_the_ring(graphs)
        assert_has_split(graphs, 1)


def test_ogb_files_that_a_spreadsheet_saved(tmp_path):
    saved = {name: "\ufeff" + lines(rows).replace(",", ";").replace(".", ",") for name, rows in ARXIV.items()}
    saved["node-label"] = lines(CLASSES).replace("\n", "\r\n")
    assert_is_the_ring(data.read_graphs(ogb(tmp_path, saved, ".csv")))


def test_ogb_names_its_splits_and_what_is_left(tmp_path):
    ogb(tmp_path, ARXIV | ogb_split("random", 2) | {"node_year": 2000 + CLASSES})
    with pytest.warns(UserWarning, match=r"not read: 'node_year.csv.gz'"):
        assert_has_split(data.read_graphs(tmp_path, split="time"), 1)
        assert_has_split(data.read_graphs(tmp_path, split="random"), 2)


def test_ogb_molecules_are_numbered_afresh_and_hold_categories(tmp_path):
    graphs = data.read_graphs(ogb(tmp_path, MOLECULES))
    assert (graphs.task, graphs.node_graph.tolist()) == ("graph", [0, 0, 1, 2, 2])
    assert edge_set(graphs) == [(0, 1), (1, 0), (3, 4), (4, 3)]
    assert graphs.node_features[:4] == ("element=0", "element=5", "element=7", "element=10")
    assert graphs.nodes[:, :4].argmax(1).tolist() == [1, 1, 3, 2, 0] and (graphs.nodes.sum(1) == 9).all()
    assert graphs.edges[:, graphs.edge_features.index("bond=1")].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("text", ["1.0,\n,\nnan,0.0\n", '1,0;\n;\n"";0,0\n'])
def test_ogb_assays_keep_their_gaps(text, tmp_path):
    graphs = data.read_graphs(ogb(tmp_path, MOLECULES | {"graph-label": text}))
    np.testing.assert_array_equal(graphs.labels, [[1, np.nan], [np.nan, np.nan], [np.nan, 0]])
    pack = data.pack_graphs(graphs)
    assert pack.target_mask.tolist() == [[[True, False], [False, False], [False, True]]]
    plain = data.pack_graphs(graphs, partly_labelled=False)  # for a loop that knows only label_mask
    assert not plain.label_mask.any() and not plain.labels.any()


def test_ogb_labels_may_be_measured_or_missing(tmp_path):
    graphs = data.read_graphs(ogb(tmp_path, MOLECULES | {"graph-label": [-0.5, 2, 1]}))
    assert (graphs.task, graphs.labels.tolist()) == ("regression", [[-0.5], [2], [1]])
    graphs = data.read_graphs(ogb(tmp_path, MOLECULES | {"graph-label": '1.0\n""\n0.0\n'}))
    assert (graphs.classes, graphs.labels.tolist()) == (("0", "1"), [1, -1, 0])


def test_a_separator_after_each_label_makes_no_second_target(tmp_path):
    with pytest.warns(UserWarning, match="column 2 is empty"):
        graphs = data.read_graphs(ogb(tmp_path, MOLECULES | {"graph-label": "1,\n0,\n1,\n"}))
    assert (graphs.task, graphs.labels.tolist()) == ("graph", [1, 0, 1])


BROKEN_FOLDERS = [
    (MOLECULES | {"edge": "0,1\n\n3,4\n"}, "edge.csv.gz, line 3: the edge names node 3, but the 2 nodes of"),
    (MOLECULES | {"edge": "0,1\n1,0.5\n"}, "line 2: 0.5 is not a whole number"),
    (MOLECULES | {"edge": "src,dst\n0,1\n1,0\n"}, "line 1: 'src,dst' is not numbers"),
    (MOLECULES | {"edge": [(0, 1)]}, "1 lines of numbers, but there are 2 edges"),
    (MOLECULES | {"edge": None, "bonds": [(0, 1)]}, "has no edge.csv.gz; not understood: 'bonds.csv.gz'"),
    (MOLECULES | {"num-node-list": [2, 0, 3]}, "line 2: the count is 0"),
    (MOLECULES | {"num-node-list": [2, 2 * 10**9, 3]}, "and the limit is"),
    (
        MOLECULES | {"node-feat": "1,2\n3,\n" * 2 + "1,2\n"},
        "line 2: line 1 has 2 numbers, and this one has 1",
    ),
    (MOLECULES | {"graph-label": "get name\nset\nrun\n"}, "line 1: 'get name' is not numbers"),
    (ARXIV | {"node-label": np.eye(12)}, "12 labels on a line, and the node task needs one class"),
    (ARXIV | {"split/time/test": [12]}, "time: 'test' holds 12"),
    ({"triplet-type-list": "author,writes,paper\n"}, "several types of node or edge"),
]


@pytest.mark.parametrize(("files", "message"), BROKEN_FOLDERS, ids=[m for _, m in BROKEN_FOLDERS])
def test_broken_ogb_folders_name_the_place_and_cause(files, message, tmp_path):
    with pytest.raises(data.DataError, match=message):
        data.read_graphs(ogb(tmp_path, files))


def test_a_download_cut_short_is_refused(tmp_path):
    path = ogb(tmp_path, ARXIV) / "raw" / "node-feat.csv.gz"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(data.DataError, match=r"node-feat.csv.gz: is not a whole gzip file"):
        data.read_graphs(tmp_path)


def test_ogb_is_read_in_memory_near_that_of_its_arrays(tmp_path):
    pairs = np.random.default_rng(0).integers(20_000, size=(400_000, 2))
    text = "".join(f"{a},{b}\n" for a, b in pairs.tolist())
    ogb(tmp_path, {"edge": text, "num-node-list": [20_000], "num-edge-list": [len(pairs)]})
    data.read_graphs(tmp_path, labelled=False)  # for the imports
    tracemalloc.start()
    graphs = data.read_graphs(tmp_path, labelled=False)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 3 * (graphs.senders.nbytes + graphs.receivers.nbytes)
    np.testing.assert_array_equal(graphs.receivers[: len(pairs)], pairs[:, 1])


def tables(folder, name="nodes", **columns):
    for table, cells in {"nodes": {"id": range(12)}, "edges": {"source": [0], "target": [1]}}.items():
        if not (folder / f"{table}.csv").exists():
            (folder / f"{table}.csv").write_text(lines([list(cells), *zip(*cells.values())]))
    rows = [("id", *columns), *zip(range(12), *columns.values())]
    (folder / f"{name}.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return folder


@pytest.mark.parametrize(
    "names", ["train_mask val_mask test_mask", "Train Valid Test", "isTrain isDev isTest"]
)
@pytest.mark.parametrize("flags", [("False", "True"), ("0.0", "1.0"), ("", "x"), ("no", "YES")])
def test_mask_columns_are_splits(names, flags, tmp_path):
    masks = {name: np.take(flags, THIRDS[1] == i) for i, name in enumerate(names.split())}
    graphs = data.read_graphs(tables(tmp_path, label=CLASSES, age=range(12), **masks))
    assert graphs.node_features == ("age",)
    assert_has_split(graphs, 1)


def test_numbered_mask_columns_are_several_splits(tmp_path):
    masks = {f"{name[:-1]}_{n}": rows[n] for name, rows in MASKS.items() for n in range(5)}
    graphs = data.read_graphs(tables(tmp_path, label=CLASSES, **masks), split=4)
    assert graphs.node_features == ("constant",)
    assert_has_split(graphs, 4)


def test_columns_that_only_sound_like_splits_are_features(tmp_path):
    columns = {"is_valid": CLASSES > 0, "test": CLASSES * 7, "set": CLASSES}
    graphs = data.read_graphs(tables(tmp_path, label=CLASSES, **columns))
    assert graphs.node_features == ("is_valid=False", "is_valid=True", "set", "test") and not graphs.splits
    graphs = data.read_graphs(
        tables(tmp_path, label=CLASSES, set=np.take(["train", "dev", "test"], THIRDS[2]))
    )
    assert_has_split(graphs, 2)


def test_masks_and_names_of_graphs_are_not_targets(tmp_path):
    tables(tmp_path, graph=[0, 0, *range(1, 11)])
    (tmp_path / "nodes.csv").write_text((tmp_path / "nodes.csv").read_text() + "12,11\n")
    masks = {name[:-1]: rows[0].astype(int) for name, rows in MASKS.items()}
    graphs = data.read_graphs(
        tables(tmp_path, "graphs", label=list("abcdefghijkl"), gap=CLASSES / 2, **masks)
    )
    assert (graphs.task, graphs.classes) == ("regression", ("gap",))
    assert_has_split(graphs, 0)


def test_a_model_trained_on_a_mask_column_keeps_it(tmp_path):
    tables(tmp_path, train_mask=CLASSES % 2)
    assert data.read_graphs(tmp_path, labelled=False, features=["train_mask"]).node_features == (
        "train_mask",
    )


PEOPLE = [f"Person {i}" for i in (0, 0, *range(10))]


def test_display_names_are_neither_classes_nor_features(tmp_path):
    for columns, chosen in (({"class": CLASSES}, None), ({"club": CLASSES}, "club")):
        with pytest.warns(UserWarning, match="names or descriptions: 'label'"):
            graphs = data.read_graphs(tables(tmp_path, Label=PEOPLE, age=range(12), **columns), chosen)
        assert (graphs.labels.tolist(), graphs.node_features) == (CLASSES.tolist(), ("age",))
    assert len(data.read_graphs(tmp_path, "Label").classes) == 10


BROKEN_TABLES = [
    (dict(Label=PEOPLE, club=CLASSES), "names and not classes.* set label_column; the header has .*'club'"),
    (dict(Label=range(12)), "names and not classes"),
    (dict(label=[""] * 12, topic=CLASSES), "'label' is empty; the header has .*'topic'"),
    (dict(topic=CLASSES), "has no labels.* the header has 'id', 'topic'"),
    (dict(label=CLASSES, train_mask=CLASSES), "line 4: 'train_mask' is '2', and must be true or false"),
    (
        dict(label=CLASSES, train_mask=CLASSES > 0, test_mask=CLASSES > 1),
        "line 4: .* both the train and the test",
    ),
]


@pytest.mark.parametrize(("columns", "message"), BROKEN_TABLES, ids=[m for _, m in BROKEN_TABLES])
def test_broken_tables_name_the_place_and_cause(columns, message, tmp_path):
    with pytest.raises(data.DataError, match=message):
        data.read_graphs(tables(tmp_path, **columns))


@pytest.mark.parametrize("separator", [",", "\t", ";"])
def test_a_plain_edge_list_gives_what_any_table_gives(separator, tmp_path):
    ids = ["7", "007", "NA", "a b", "é"]
    (tmp_path / "nodes.csv").write_text("id,label\n" + "".join(f"{name},1\n" for name in ids), "utf-8")
    rows = [("Weight", "To", "From"), (0.1, "007", "7"), (-2e3, "NA", "é"), (3, "a b", "007")]
    text = "".join(separator.join(map(str, row)) + "\n" for row in rows)
    for title in ("", "Exported\n\n"):
        (tmp_path / "edges.csv").write_text(title + text, "utf-8")
        assert (plain_edges(tmp_path / "edges.csv", ids) is None) == bool(title)
        graphs = data.read_graphs(tmp_path, directed=True)
        assert (graphs.senders.tolist(), graphs.receivers.tolist()) == ([0, 4, 1], [1, 2, 3])
        np.testing.assert_array_equal(graphs.edges, np.float32([[0.1], [-2e3], [3]]), strict=True)
        assert graphs.edge_features == ("weight",)
    for old, new, message in (
        ("é", "e", "line 3: node 'e' is not in"),
        ("0.1", "inf", "line 2: 'weight' is"),
    ):
        (tmp_path / "edges.csv").write_text(text.replace(old, new), "utf-8")
        with pytest.raises(data.DataError, match=message):
            data.read_graphs(tmp_path)


def test_tables_may_be_gzipped_with_or_without_their_plain_copies(tmp_path):
    files = list(tables(tmp_path, label=CLASSES).iterdir())
    for file in files:
        file.with_suffix(".csv.gz").write_bytes(gzip.compress(file.read_bytes()))
    for file in files:
        file.unlink()
        assert data.read_graphs(tmp_path).labels.tolist() == CLASSES.tolist()
