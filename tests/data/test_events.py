"""A stream of events: what a row knows of the past, and JODIE's files."""

import gzip
import tracemalloc
import warnings

import numpy as np
import pytest

from ipujax import data
from ipujax.data.graphs.events import Timeline
from ipujax.data.graphs.formats import jodie
from ipujax.data.graphs.links import Links

pytestmark = pytest.mark.filterwarnings("ignore:.*not read")

HEADER = "user_id,item_id,timestamp,state_label,comma_separated_list_of_features\n"


def test_a_row_has_the_latest_events_before_its_time():
    rng = np.random.default_rng(0)
    sources = rng.integers(6, size=60)
    times, features = rng.integers(20, size=60).astype(float), rng.normal(size=(60, 2)).astype(np.float32)
    links = Links(sources, (sources + rng.integers(1, 6, size=60)) % 6, times, features)
    events = np.argsort(times, kind="stable")[5:]
    timeline = Timeline.of(links, events)

    def earlier(node, time):
        return [e for e in events[::-1] if times[e] < time and node in (sources[e], links.targets[e])]

    def memory_row(node, time):
        return 2 * node + (len({times[e] for e in earlier(node, time)}) + 1) % 2

    asked = np.arange(0, 21, 0.5)
    rows = timeline.before(np.tile(np.arange(7), (len(asked), 1)), asked, 3, unit=2.0)
    for (row, node), root in np.ndenumerate(rows.roots):
        time, latest = asked[row], earlier(node, asked[row])[:3]
        empty = [0] * (3 - len(latest))
        others = [sources[e] + links.targets[e] - node for e in latest]
        assert root == memory_row(node, time)
        assert rows.neighbours[row, node].tolist() == [memory_row(other, time) for other in others] + empty
        assert (
            rows.directions[row, node].tolist() == [1 if sources[e] == node else -1 for e in latest] + empty
        )
        assert np.allclose(2 * np.expm1(rows.ages[row, node]), [*(time - times[latest]), *empty])
        assert rows.edges[row, node, :, 1].tolist() == [*features[latest, 1], *empty]
        gap = times[latest[0]] - times[latest[1]] if len(latest) > 1 else 0
        assert np.isclose(2 * np.expm1(rows.gaps[row, node]), gap)


def jodie_text(features):
    rows = (f"{i % 3},{i % 2},{30 * i}.0,0,{','.join(map(str, row))}\n" for i, row in enumerate(features))
    return HEADER + "".join(rows)


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.csv", str.encode),
        ("a.csv.gz", lambda text: gzip.compress(text.encode())),
        ("a.csv", lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.csv", lambda text: text.encode("utf-16")),
        ("a.csv", lambda text: f"Edits,,\n,,\n{text.upper()}".encode()),
        ("a.csv", lambda text: text.replace(",", ";").replace(".", ",").encode()),
        ("a.csv", lambda text: text.replace("\n1,", '\n"1",').encode()),
    ],
)
def test_jodies_features_and_repeated_pairs_are_kept(tmp_path, name, saved):
    features = np.arange(14 * 12).reshape(14, 12) / 4
    (tmp_path / name).write_bytes(saved(jodie_text(features)))
    graphs = data.read_graphs(tmp_path / name, task="link")
    assert graphs.edge_features == tuple(f"feature_{i}" for i in range(12))
    assert (graphs.edges == features).all() and graphs.times.tolist() == [30 * i for i in range(14)]
    assert [graphs.ids[node] for node in graphs.receivers] == ["item:0", "item:1"] * 7


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(
    "row", ["1,1,5.0,0,1,x", "1,1,5.0,0,1,nan", "1,1,5.0,0,1", "1,1,5.0,0,", "1,1", "1,1,x,0,1,1"]
)
def test_a_bad_row_of_jodies_is_named_by_its_line(tmp_path, monkeypatch, row, is_large):
    if is_large:
        monkeypatch.setattr(jodie, "MAX_FILE_BYTES", 0)
    (tmp_path / "a.csv").write_text(jodie_text(np.ones((3, 2))) + f"\n{row}\n0,0,9.0,0,1,1\n")
    with pytest.raises(data.DataError) as refusal:
        data.read_graphs(tmp_path / "a.csv", task="link")
    assert refusal.value.line == 6


def test_jodies_text_is_never_held_whole(tmp_path):
    (tmp_path / "a.csv").write_text(jodie_text([["-0.17506251075747284"] * 100] * 8000))
    tracemalloc.start()
    graphs = data.read_graphs(tmp_path / "a.csv", task="link")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert graphs.edges.shape == (8000, 100) and peak_bytes < (tmp_path / "a.csv").stat().st_size


def test_a_lone_table_has_features_if_they_are_asked_for(tmp_path):
    rows = "".join(f"{i},a,b{i},{i},{i / 2},{'xy'[i % 2]},{int(i != 1)}\n" for i in range(4))
    (tmp_path / "a.csv").write_text("id,source,target,time,amount,kind,label\n" + rows)
    with warnings.catch_warnings(action="ignore"):
        assert data.read_graphs(tmp_path / "a.csv", task="link").edges is None
        graphs = data.read_graphs(tmp_path / "a.csv", task="link", edge_features=True)
    assert graphs.edge_features == ("amount", "kind=x", "kind=y")
    assert graphs.edges.tolist() == [[0, 1, 0], [1, 1, 0], [1.5, 0, 1]]
