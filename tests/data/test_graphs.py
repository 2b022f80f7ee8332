"""The three graph formats, and packing."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest

from ipujax import data

# A path of three nodes and a pair, in each format.
NPZ = {
    "features": np.float32([[0.5], [1.5], [2.5], [3.5], [4.5]]),
    "senders": [0, 1, 3],
    "receivers": [1, 2, 4],
    "node_graph": [0, 0, 0, 1, 1],
    "labels": [1, -1],
}
TU = {
    "T_A.txt": "1, 2\n2, 3\n4, 5\n",
    "T_graph_indicator.txt": "1\n1\n1\n2\n2\n",
    "T_graph_labels.txt": "1\n-1\n",
    "T_node_attributes.txt": "0.5\n1.5\n2.5\n3.5\n4.5\n",
}
TABLES = {
    "nodes.csv": "graph,id,size\nA,1,0.5\nA,2,1.5\nA,3,2.5\nB,1,3.5\nB,2,4.5\n",
    "edges.csv": "graph,source,target\nA,1,2\nA,2,3\nB,1,2\n",
    "graphs.csv": "id,label\nA,1\nB,-1\n",
}


def save(folder, files):
    if "." not in next(iter(files)):
        np.savez_compressed(folder / "g.npz", **{k: v for k, v in files.items() if v is not None})
        return folder
    for name, content in files.items():
        if content is not None:
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@pytest.mark.parametrize(
    "files",
    [
        NPZ,
        {
            "x": NPZ["features"],
            "edge_index": [[0, 1, 3], [1, 2, 4]],
            "batch": NPZ["node_graph"],
            "y": [[1.0], [-1.0]],
        },
        TU,
        {
            name: (text.replace("\n", "\r\n\r\n").replace(", ", "\t")).encode("utf-16")
            for name, text in TU.items()
        },
        TU | {"T_A.txt": '"1";"2"\n"2";"3"\n"4";"5"'},
        TU | {name: text.replace("\n", ",\n") + ",\n" for name, text in TU.items()},
        TABLES,
        {
            name: "Export\n\n" + text.upper().replace(",", ";").replace(".", ",")
            for name, text in TABLES.items()
        },
        TABLES | {"graphs.csv": "Graph ID,active,notes\nA,1.0,checked\nB,-1.0,\n"},
    ],
)
def test_every_format_gives_the_same_graphs(files, tmp_path):
    graphs = data.read_graphs(save(tmp_path, files))
    assert (graphs.task, graphs.classes, graphs.labels.tolist()) == ("graph", ("-1", "1"), [1, 0])
    assert (graphs.senders.tolist(), graphs.receivers.tolist()) == ([0, 1, 3, 1, 2, 4], [1, 2, 4, 0, 1, 3])
    np.testing.assert_array_equal(graphs.nodes, NPZ["features"], strict=True)
    assert graphs.node_graph.tolist() == NPZ["node_graph"]
    assert data.read_graphs(tmp_path, directed=True).senders.tolist() == [0, 1, 3]


def test_tu_with_decimal_commas(tmp_path):
    graphs = data.read_graphs(save(tmp_path, TU | {"T_node_attributes.txt": "0,5;1,25\n" * 5}))
    assert graphs.nodes.tolist() == [[0.5, 1.25]] * 5


def test_a_node_task_from_tables(tmp_path):
    nodes = "id,colour,label,split\nu,red,cat,train\nv,blue,,train\nw,red,dog,Test\n"
    graph = data.read_graphs(
        save(tmp_path, {"nodes.csv": nodes, "edges.tsv": "from\tto\nu\tv\nv\tu\nw\tu\n"})
    )
    assert (graph.task, graph.ids, graph.labels.tolist()) == ("node", ("u", "v", "w"), [0, -1, 1])
    assert graph.node_features == ("colour=blue", "colour=red") and len(graph.senders) == 4
    assert data.pack_graphs(graph, indices=graph.splits["train"]).label_mask.tolist() == [
        [True, False, False]
    ]
    assert graph.with_features(["colour=red", "colour=green", "colour=blue"]).nodes[1].tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match=r"not trained on .*colour=blue"):
        graph.with_features(["colour=red"])
    with pytest.raises(ValueError, match=r"also needs \['age'\]"):
        graph.with_features([*graph.node_features, "age"])


def test_molecules_with_and_without_listed_edges(tmp_path):
    atoms = "molecule,id,element,x,y,z\nm,0,C,0,0,0\nn,0,H,0,0,0\nm,1,O,1.2,0,0\nm,2,H,0,7,0\n"
    save(tmp_path, {"atoms.csv": atoms, "molecules.csv": "id,energy,gap\nm,-1.5,2\nn,0.25,3\n"})
    graphs = data.read_graphs(tmp_path)
    assert (graphs.task, graphs.classes) == ("regression", ("energy", "gap"))
    assert graphs.labels.tolist() == [[-1.5, 2], [0.25, 3]] and graphs.positions[3].tolist() == [0, 7, 0]
    assert (graphs.senders.tolist(), graphs.receivers.tolist()) == ([0, 2], [2, 0])
    assert data.read_graphs(tmp_path, "gap", task="regression").labels.tolist() == [[2], [3]]
    graphs = data.read_graphs(save(tmp_path, {"bonds.csv": "molecule,source,target,order\nm,2,1,1.5\n"}))
    pack = data.pack_graphs(graphs)
    assert (pack.senders.tolist(), pack.edges.tolist()) == ([[2, 1]], [[[1.5], [1.5]]])


def test_labels_are_needed_only_for_training(tmp_path):
    save(tmp_path, NPZ | {"labels": None})
    with pytest.raises(data.DataError, match="no labels"):
        data.read_graphs(tmp_path)
    packs = data.pack_graphs(data.read_graphs(tmp_path, task="regression", labelled=False))
    assert packs.graph_ids.tolist() == [[0, 1]] and not packs.label_mask.any()


BROKEN = [
    (NPZ | {"labels": np.array([{}, {}])}, "pickled objects"),
    (NPZ | {"receivers": [1, 2, 5]}, "edge 2: the edge names node 5, but the 5 nodes are numbered from 0"),
    (NPZ | {"receivers": [1, 3, 4]}, "edge 1: the edge joins nodes of two different graphs"),
    (NPZ | {"receivers": [1, 2]}, r"'receivers' has shape \[2\], and must have shape \[3\]"),
    (NPZ | {"receivers": [1, 2, 3.5]}, r"receivers\[2\] is 3.5, not a whole number"),
    (NPZ | {"receivers": None}, "has no edges"),
    (NPZ | {"features": np.full((5, 2), np.nan)}, r"features\[0, 0\] is nan"),
    (NPZ | {"labels": [0, 1, 0]}, "3 rows, for 5 nodes in 2 graphs"),
    (NPZ | {"labels": np.eye(2)}, "not one-hot"),
    (NPZ | {"train": [0, 1], "test_mask": [False, True]}, "1 is in both 'train' and 'test'"),
    (NPZ | {"train": [2]}, "'train' holds 2"),
    (NPZ | {"test": [1]}, "a test split but no train split"),
    ({"g.npz": b"PK\x03\x04 cut short"}, "not a whole .npz file"),
    (TU | {"T_A.txt": "1, 2\n\n0, 1\n"}, "T_A.txt, line 3: the edge names node 0, but .* numbered from 1"),
    (TU | {"T_A.txt": "1, 2\n2\n"}, "T_A.txt, line 2: line 1 has 2 numbers, and this one has 1"),
    (TU | {"T_graph_labels.txt": "1\nyes\n"}, "labels.txt, line 2: 'yes' is not numbers"),
    (TU | {"T_graph_labels.txt": "1\n"}, "1 lines of numbers, but there are 2 graphs"),
    (TU | {"T_graph_indicator.txt": "1\n1\n1\n2\n2000000000\n"}, "line 5: names graph 2000000000"),
    (TU | {"T_graph_indicator.txt": None}, "has no T_graph_indicator.txt"),
    (TU | TABLES, "several data sets"),
    (
        TABLES | {"edges.csv": TABLES["edges.csv"] + "B,1,3\n"},
        "edges.csv, line 5: node '3' of graph 'B' is not in",
    ),
    (TABLES | {"edges.csv": "source,target\n1,2\n"}, "nodes.csv, line 5: this node id is already on line 2"),
    (TABLES | {"edges.csv": "1,2\n2,3\n"}, "edges.csv, line 1: no column named source"),
    (TABLES | {"nodes.csv": TABLES["nodes.csv"] + "B,3,n/a\n"}, "line 7: 'size' is 'n/a'"),
    (TABLES | {"nodes.csv": TABLES["nodes.csv"] + 'B,3,"1,234"\n'}, "line 7: .* decimals or thousands"),
    (TABLES | {"graphs.csv": TABLES["graphs.csv"] + "C,1\n"}, "graphs.csv, line 4: graph 'C' has no node"),
    (TABLES | {"graphs.csv": "id,label,split\nA,1,trian\nB,0,test\n"}, "line 2: the split is 'trian'"),
    (TABLES | {"nodes.csv": None}, "no table of nodes"),
    ({"notes.txt": "hello"}, "holds no graphs"),
]


@pytest.mark.parametrize(("files", "message"), BROKEN, ids=[message for _, message in BROKEN])
def test_broken_graphs_name_the_place_and_cause(files, message, tmp_path):
    with pytest.raises(data.DataError, match=message):
        data.read_graphs(save(tmp_path, files))


def test_an_npz_is_refused_by_the_size_that_it_declares(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "|u1", "fortran_order": False, "shape": (10**6, 1000)}
    )
    with zipfile.ZipFile(tmp_path / "g.npz", "w") as archive:
        archive.writestr("features.npy", header.getvalue())
    with pytest.raises(data.DataError, match="4,000,000,000 bytes, and the limit is 2,147,483,648"):
        data.read_graphs(tmp_path)


def test_packs_hold_every_graph_whole_and_in_order():
    graphs, order = data.toy_molecules(40), np.random.default_rng(0).permutation(40)
    packs = data.pack_graphs(graphs, data.PackSize(30, 200, 4), order, multiple=8)
    assert len(packs.nodes) % 8 == 0 and packs.graph_ids[packs.graph_ids >= 0].tolist() == order.tolist()
    np.testing.assert_array_equal(packs.labels[packs.label_mask], graphs.labels[order])
    for p, slot in np.argwhere(packs.graph_ids >= 0):
        edges = packs.edge_mask[p] & (packs.node_graph[p][packs.senders[p]] == slot)
        wanted = graphs.node_graph[graphs.senders] == packs.graph_ids[p, slot]
        np.testing.assert_array_equal(packs.edges[p][edges], graphs.edges[wanted])
        for end in ("senders", "receivers"):
            ours, theirs = getattr(packs, end)[p][edges], getattr(graphs, end)[wanted]
            np.testing.assert_array_equal(packs.positions[p][ours], graphs.positions[theirs])


def test_905_nodes_with_room_for_900_are_repacked_or_refused(tmp_path):
    def read(node_graph):
        return data.read_graphs(
            save(tmp_path, NPZ | {"features": np.ones(905), "node_graph": node_graph}), labelled=False
        )

    size = data.PackSize(900, 8, 2)
    assert data.pack_graphs(read(np.arange(905) // 500), size).node_mask.sum(1).tolist() == [500, 405]
    with pytest.raises(ValueError, match="graph 0 has 905 nodes, but a pack has room for 900"):
        data.pack_graphs(data.community_graph(905), size)


@pytest.mark.shared
def test_cora_and_mutag():
    folder = Path(__file__).parents[3] / "shared" / "data"
    cora, mutag = data.read_graphs(folder / "cora"), data.read_graphs(folder / "mutag")
    assert (cora.nodes.shape, len(cora.senders), len(cora.classes)) == ((2708, 1433), 10_556, 7)
    assert [len(members) for members in cora.splits.values()] == [140, 500, 1000]
    np.testing.assert_allclose(cora.normalized().nodes[cora.splits["train"]].sum(1).mean(), 1, rtol=1e-5)
    assert (mutag.nodes.shape, mutag.edges.shape, np.bincount(mutag.labels).tolist()) == (
        (3371, 7),
        (7442, 4),
        [63, 125],
    )
