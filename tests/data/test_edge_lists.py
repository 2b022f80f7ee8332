"""Tables of edges in the forms in which they are published."""

import gzip

import pytest

from ipujax.data import DataError, read_graphs
from ipujax.data.graphs.formats.edge_tables import Ends
from ipujax.data.graphs.formats.pairs import read_links
from ipujax.train import RunConfig
from ipujax.train.tasks.registry import task_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EDGES = [("7", "30"), ("30", "2")]


@pytest.fixture
def read(tmp_path):
    def read(text, name="pals.txt", **options):
        (tmp_path / name).write_text(text)
        return read_graphs(tmp_path / name, task="link", **options)

    return read


def pairs(graphs):
    return [(graphs.ids[a], graphs.ids[b]) for a, b in zip(graphs.senders, graphs.receivers)]


@pytest.mark.parametrize("name", ["pals.txt", "pals.csv", "class_a.txt"])
@pytest.mark.parametrize(
    "text",
    [
        "7 30\n30 2",
        "  7   30 \n\n 30\t2\n",
        "7,30\n30,2\n",
        "7,30\n# source,target\n30,2\n",
        '"7";"30";\n"30";"2";\n',
        "# Letters, from one to another\n# FromNodeId\tToNodeId\n7\t30\n# the second day\n30\t2\n",
        "# ToNodeId FromNodeId\n30 7\n2 30\n",
        "% sym unweighted\n% 2 3 3\n7 30 1\n30 2 1\n",
        "dst src\n30 7\n2 30\n",
        "# a remark\n" * 20 + "node_1,node_2\n7,30\n30,2\n",
        "Links from A to B\nsource,target\n7,30\n30,2\n",
        "#,source,target\n1,7,30\n2,30,2\n",
    ],
)
def test_each_form_gives_the_same_edges(read, text, name):
    graphs = read(text, name)
    assert pairs(graphs) == EDGES and graphs.times is None


def test_a_folder_may_hold_one_packed_list(tmp_path):
    (tmp_path / "pals.txt.gz").write_bytes(gzip.compress(b"7 30\n30 2\n"))
    (tmp_path / "README.txt").write_text("Who wrote to whom.")
    assert pairs(read_graphs(tmp_path, task="link")) == EDGES


@pytest.mark.parametrize("labels", ["0 1 2", "1 -1 1", "likes knows likes"])
def test_classes_of_edges_choose_no_rows(read, labels):
    assert len(read("source,target,label\n" + "".join(f"a,b,{x}\n" for x in labels.split())).senders) == 3


def test_a_hashtag_is_no_comment(read):
    assert pairs(read("source,target\n#tea,#pot\n", "tags.csv")) == [("#tea", "#pot")]
    assert pairs(read("source target\n#tea #pot\n")) == [("#tea", "#pot")]


def test_times_without_a_header(read):
    assert read("7,30,5,1289241911\n30,2,-1,1289241941\n").times.tolist() == [1289241911, 1289241941]
    assert read("7 30 5\n30 2 6\n", time_column="3").times.tolist() == [5, 6]


@pytest.mark.parametrize(
    ("text", "source", "target"),
    [
        ("Paid To,Payer\n30,7\n2,30\n", "payer", "Paid To"),
        ("payer to\n7 30\n30 2\n", "payer", None),
        ("x 30 7\ny 2 30\n", "3", "2"),
    ],
)
def test_chosen_columns(read, tmp_path, text, source, target):
    graphs = read(text, source_column=source, target_column=target)
    assert pairs(graphs) == EDGES
    (tmp_path / "asked.csv").write_text("source,target\n7,30\n30,2\n")
    for name in ("pals.txt", "asked.csv"):
        links = read_links(tmp_path / name, graphs, None, Ends(source, target))
        assert (links.sources == graphs.senders).all() and (links.targets == graphs.receivers).all()


def test_chosen_columns_beside_a_table_of_nodes(tmp_path):
    (tmp_path / "nodes.csv").write_text("id,label\n2,a\n7,b\n30,a\n")
    (tmp_path / "edges.csv").write_text("source,target\n30,7\n2,30\n")
    assert (
        pairs(read_graphs(tmp_path, source_column="target", target_column="source", directed=True)) == EDGES
    )
    (tmp_path / "edges.csv").write_text("user,item\n7,30\n30,2\n")
    with pytest.raises(DataError, match="'30' is both a user and an item"):
        read_graphs(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "userId,movieId\n1,1\n2,1\n",
        "% bip unweighted\n1 1\n2 1\n",
        "user_id,item_id,timestamp,state_label,comma_separated_list_of_features\n1,1,0,0,.1,.2\n2,1,6,0,.3,.4\n",
    ],
)
def test_users_and_items_are_numbered_apart(read, tmp_path, text):
    graphs = read(text)
    assert pairs(graphs) == [("user:1", "item:1"), ("user:2", "item:1")]
    assert (read_links(tmp_path / "pals.txt", graphs, None).sources == graphs.senders).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# pals\n7 30\n30\n", "line 3: line 2 has 2 fields, and this row has 1"),
        ("source target\n7 30\nsource target\n30 2\n", "line 3: the header appears again"),
        ("7,30\nsource,target\n30,2\n", "line 2: this header is below some edges"),
        ("source,target\n7,30\n1.23457E+15,2\n", "line 3: .*a spreadsheet has rounded the ids"),
        ("al bo\nbo cy\n", "or to 1 and 2 if there is no header"),
        ("source,target,label\na,b,0\n", "no row is a link"),
        ("source,target,label\na,b,1\nb,c,\n", "line 3: 'label' is empty"),
        ("source,target,split\na,b,test\n", "no train split"),
        ("".join(f"{row},7,30\n" for row in range(10)), "the sources or the rows' numbers"),
        ("#REF!,30\n30,2\n", "line 1: this could be a comment or an edge"),
        ("source,target,label\n" + "a,b,1\n" * 10 + "b,c,?\n", "line 12: 'label' is '.', and must be true"),
        ("", "no rows"),
    ],
)
def test_doubtful_lists_are_refused(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text)


@pytest.mark.parametrize("with_nodes", [False, True])
def test_a_tables_own_label_and_split_are_used(tmp_path, with_nodes):
    rows = ["a,b,1,train", "a,d,0,train", "b,c,1,train", "c,d,1,test", "b,a,1,test", "a,c,1,valid"]
    (tmp_path / "edges.csv").write_text("\n".join(["payer,payee,label,split", *rows]))
    if with_nodes:
        (tmp_path / "nodes.csv").write_text("id,age\na,1\nb,2\nc,3\nd,4\n")
    config = RunConfig(
        model="sage", task="link", data=str(tmp_path), source_column="payer", target_column="payee"
    )
    task = task_of(config)
    source = task.read(config, {})
    [splits] = task.partitions(source)
    links = source.links.ascending()
    named = ["abcd"[a] + "abcd"[b] for a, b in zip(links.sources, links.targets)]
    found = {name: [named[item] for item in items] for name, items in splits.items()}
    assert found == {"train": ["ab", "bc"], "val": ["ac"], "test": ["cd"]}

    as_released = task.read(config.replace(holdout=0.0), {"every_edge": True})
    assert {name: len(items) for name, items in as_released.splits.items()} == {"train": 5}
