"""Links: their files, their splits, their negatives and their score."""

import gzip

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from ipujax.data import DataError, read_graphs
from ipujax.data.graphs.formats.pairs import read_links
from ipujax.data.graphs.links import Links, area_under_curve
from ipujax.data.graphs.sides import Sides

DAY = 86_400


def random_links(times=None):
    return Links(*np.random.default_rng(0).integers(20, size=(2, 300), dtype=np.int32), times)


def pairs(links):
    return list(zip(links.sources.tolist(), links.targets.tolist()))


def named_edges(graphs):
    return [(graphs.ids[s], graphs.ids[r]) for s, r in zip(graphs.senders, graphs.receivers)]


def test_loops_and_repeats_go():
    listed = [pair for pair in pairs(random_links()) if pair[0] != pair[1]]
    assert pairs(random_links().distinct(True)) == sorted(set(listed))
    assert pairs(random_links().distinct(False).ascending()) == sorted(
        {tuple(sorted(pair)) for pair in listed}
    )
    again = Links(np.array([0, 1, 0]), np.array([1, 0, 1]), np.array([5.0, 5.0, 6.0]))
    assert again.distinct(False).times.tolist() == [5, 6]


def test_a_link_and_its_reverse_share_a_split():
    links = random_links().distinct(True)
    splits = links.split(0.2, np.random.default_rng(0))
    assert sorted(np.concatenate(list(splits.values()))) == list(range(len(links)))
    shares = [len(items) / len(links) for items in splits.values()]
    assert dict(zip(splits, shares)) == pytest.approx({"train": 0.7, "val": 0.1, "test": 0.2}, abs=0.015)
    unordered = [set(map(frozenset, pairs(links[items]))) for items in splits.values()]
    assert sum(map(len, unordered)) == len(set.union(*unordered))
    assert splits["test"].tolist() != links.split(0.2, np.random.default_rng(1))["test"].tolist()


@pytest.mark.parametrize(
    ("times", "wanted"),
    [
        (np.arange(300) % 20, {"train": set(range(17)), "val": {17}, "test": {18, 19}}),
        (np.arange(300) % 3, {"train": {0}, "val": {1}, "test": {2}}),
        (np.arange(300) > 295, {"train": {0}, "test": {1}}),
        (np.zeros(300), {"train": {0}}),
    ],
)
def test_the_latest_links_are_held_out(times, wanted):
    splits = random_links(times.astype(float)).split(0.1, np.random.default_rng(0))
    assert {name: set(times[items].tolist()) for name, items in splits.items()} == wanted
    assert sum(map(len, splits.values())) == 300


def test_negatives_are_no_edges():
    links = random_links().distinct(True)
    everyone = Links(np.append(links.sources, [20] * 20), np.append(links.targets, np.arange(20)))
    one_side = Sides(np.zeros(21, int), np.array([0, 21]), np.arange(21))
    ends = np.stack([np.arange(21)] * 2, axis=1)
    targets, is_found = one_side.draw_negatives(everyone.adjacency(21, True), ends, 200, np.arange(21))
    for source in range(20):
        others = {t for t in range(21) if t != source and (source, t) not in pairs(links)}
        assert set(targets[source, is_found[source]]) == others
    assert not is_found[20].any()


def typed_links(sizes, relations, rng):
    """Random links of each relation, between nodes whose numbers say nothing of their types."""
    types = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    ends = [
        [rng.choice(np.flatnonzero(types == end), count) for end in pair] for pair, count in relations.items()
    ]
    return types, np.hstack(ends)


@pytest.mark.parametrize(
    ("sizes", "relations", "listing"),
    [
        ((400, 40), {(0, 1): 2400}, "directed"),
        ((400, 40), {(0, 1): 2400}, "undirected"),
        ((400, 40), {(0, 1): 2400}, "both ways"),
        ((400, 40), {(0, 1): 1200, (1, 0): 1200}, "directed"),
        ((400, 400), {(0, 1): 2400, (0, 0): 60}, "both ways"),
        ((400, 40), {(0, 1): 2400, (0, 0): 2400}, "undirected"),
        ((400, 100, 20), {(0, 1): 2400, (1, 2): 300}, "directed"),
        ((400, 100, 20), {(0, 1): 2400, (1, 2): 400, (0, 2): 2000}, "undirected"),
        ((100, 50, 20), {(0, 1): 500, (1, 2): 300, (2, 0): 300}, "with types"),
    ],
)
def test_a_negative_has_the_type_of_the_end_that_it_replaces(sizes, relations, listing):
    types, ends = typed_links(sizes, relations, np.random.default_rng(0))
    if listing in ("both ways", "with types"):
        ends = np.sort(ends, axis=0)
    directed = listing == "directed"
    links = Links(*ends).distinct(directed)
    sides = Sides.find(links, types if listing == "with types" else np.zeros_like(types), directed)
    known = links.adjacency(len(types), directed)
    ends = np.stack([links.sources, links.targets], axis=1)
    for roots in [ends] if directed else [ends, ends[:, ::-1]]:
        negatives, is_found = sides.draw_negatives(known, roots, 2, np.arange(len(links)))
        assert is_found.mean() > 0.99
        assert (types[negatives] == types[roots[:, 1:]])[is_found].mean() > 0.98


@pytest.mark.parametrize("order", [np.sort, np.asarray])
def test_an_ordinary_graph_has_one_side(order):
    ends = np.random.default_rng(0).integers(1000, size=(3000, 2))
    assert not Sides.find(Links(*order(ends).T).distinct(False), np.zeros(1000, int), False).side_of.any()


@pytest.mark.parametrize("mark", ["NaN", "nan", "N/A", "NA", "null", "None", "#REF!"])
def test_a_missing_value_is_no_node(mark, tmp_path):
    (tmp_path / "edges.csv").write_text(f"source,target\nZA,BW\nZA,{mark}\n")
    with pytest.raises(DataError, match=r"line 3: 'target' is .* marks a missing value"):
        read_graphs(tmp_path, task="link")
    (tmp_path / "nodes.csv").write_text(f"id,area\nZA,1\nBW,2\n{mark},3\n")
    if mark == "NA":
        assert named_edges(read_graphs(tmp_path, task="link"))[1] == ("ZA", "NA")
    else:
        with pytest.raises(DataError, match=r"line 4: 'id' is .* marks a missing value"):
            read_graphs(tmp_path, task="link")


@pytest.mark.parametrize(
    ("theirs", "asked", "is_comparable"),
    [
        ("2020-01-01", "2024", False),
        ("2020-01-01", "20240101", False),
        ("2020", "2024-01-01", False),
        ("1700000000", "2024", False),
        ("2020", "2024", True),
        ("17", "2024", True),
        ("2020-01-01", "2024/01/01 09:30", True),
    ],
)
def test_times_are_compared_only_in_one_unit(theirs, asked, is_comparable, tmp_path):
    for name, time in (("graph", theirs), ("asked", asked)):
        (tmp_path / f"{name}.csv").write_text(f"source,target,time\na,b,{time}\n")
    graphs = read_graphs(tmp_path / "graph.csv", task="link")
    if is_comparable:
        assert read_links(tmp_path / "asked.csv", graphs, None).times > graphs.times
    else:
        with pytest.raises(DataError, match=f"line 2: 'time' is '{asked}', but the graph's times are"):
            read_links(tmp_path / "asked.csv", graphs, None)


def test_the_area_is_the_share_of_pairs_in_order():
    positives, negatives = np.random.default_rng(0).integers(6, size=(2, 40)) + np.array([[1], [0]])
    wanted = (np.sign(positives[:, None] - negatives).mean() + 1) / 2
    assert area_under_curve(positives, negatives) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("column", "cells", "gaps"),
    [
        ("Timestamp", ["1700000000", "1700000001"], 1),  # which float32 cannot tell apart
        ("date", ["2024-01-31", "2024/02/02"], 2 * DAY),
        ("time", ["2024-01-31 09:30", "2024-01-31T11:30:00+01:00"], 3600),
    ],
)
@pytest.mark.parametrize("with_nodes", [False, True])
def test_times_in_a_table(column, cells, gaps, with_nodes, tmp_path):
    (tmp_path / "edges.csv").write_text(f"Source;Target;{column}\nbo;al;{cells[0]}\nal;cy;{cells[1]}\n")
    if with_nodes:
        (tmp_path / "nodes.csv").write_text("id,age\ncy,3\nbo,2\nal,1\n")
    for path in (tmp_path, tmp_path / "edges.csv"):
        graphs = read_graphs(path, task="link")
        assert named_edges(graphs) == [("bo", "al"), ("al", "cy")]
        assert np.diff(graphs.times).tolist() == [gaps]
        assert graphs.node_features == (("age",) if with_nodes else ("constant",))
        assert graphs.edges is None


def test_times_in_other_forms(tmp_path):
    days = np.array(["1970-01-02", "1970-01-04"], "datetime64[ms]")
    np.savez(tmp_path / "g.npz", edge_index=[[0, 4], [1, 2]], timestamps=days)
    parquet.write_table(pyarrow.table({"src": [0, 4], "dst": [1, 2], "met": days}), tmp_path / "pals.parquet")
    (raw := tmp_path / "ogb" / "raw").mkdir(parents=True)
    files = {"edge": "0,1\n4,2", "num-node-list": 5, "num-edge-list": 2, "edge_year": f"{DAY}\n{3 * DAY}"}
    for name, text in files.items():
        (raw / f"{name}.csv.gz").write_bytes(gzip.compress(f"{text}\n".encode()))
    for name, column, nodes in (("g.npz", None, 5), ("pals.parquet", "Met", 4), ("ogb", None, 5)):
        graphs = read_graphs(tmp_path / name, task="link", time_column=column)
        assert (graphs.times.tolist(), len(graphs.nodes)) == ([DAY, 3 * DAY], nodes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,target,date\na,b,01/02/2024\n", "line 2: 'date' is '01/02/2024', which is no certain time"),
        ("source,target,time\na,b,1\nb,c,\n", "line 3: 'time' is empty"),
        ("source,target,time\na,b,1\nb,c,soon\n", "line 3: 'time' is 'soon'"),
        ("source,target,date,time\na,b,1,2\n", "both 'time' and 'date' could be the time; set time_column"),
        ("source,target,date\na,b,20240131\nb,c,2024\n", "line 3: 'date' has both 20240131 and 2024"),
        ("payer,payee\na,b\n", "no column named source"),
    ],
)
def test_doubtful_edges_are_refused(text, message, tmp_path):
    (tmp_path / "edges.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        read_graphs(tmp_path, task="link")


def test_edges_alone_point_to_the_link_task(tmp_path):
    (tmp_path / "friends.csv").write_text("source,target\na,b\n")
    with pytest.raises(DataError, match="suits task link"):
        read_graphs(tmp_path / "friends.csv")


def test_labels_and_splits_are_no_features_of_links(tmp_path):
    (tmp_path / "nodes.csv").write_text("id,label,split,age\na,x,train,1\nb,y,test,2\n")
    (tmp_path / "edges.csv").write_text("source,target\na,b\n")
    with pytest.warns(UserWarning, match="not read: 'label', 'split'"):
        assert read_graphs(tmp_path, task="link").node_features == ("age",)


def test_a_huge_node_number_is_refused_at_once(tmp_path):
    np.savez(tmp_path / "g.npz", senders=[0], receivers=[2**40])
    with pytest.raises(DataError, match="the nodes up to number 1,099,511,627,776 would take"):
        read_graphs(tmp_path / "g.npz", task="link")
