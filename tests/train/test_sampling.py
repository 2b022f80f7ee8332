"""Training on sampled neighbourhoods: nodes, links, and the advice to use them."""

import re
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from train.samples import SMALL, assert_same_run, small_system

import ipujax
from ipujax import data
from ipujax.analysis.tuning import tune_config
from ipujax.cli import main
from ipujax.train import RunConfig, estimate, predict, train
from ipujax.train.loading import load
from ipujax.train.objective import Objective
from ipujax.train.relevance import refuse_unused_flags
from ipujax.train.tasks.datasets import one_ahead

TINY = {"base": "bow", "tiles": 4, "tile_bytes": 100_000}


def communities(folder, nodes=100):
    graph = data.community_graph(nodes, classes=2, features=4)
    features = graph.nodes + graph.labels[:, None] - 0.5
    arrays = dict(x=features, y=graph.labels, senders=graph.senders, receivers=graph.receivers)
    np.savez(folder / "graph.npz", **arrays, **graph.splits)
    return folder / "graph.npz"


def clubs(folder, timed=False):
    """A table of edges alone: most pairs within each of eight clubs of six."""
    rng = np.random.default_rng(0)
    pairs = [(a, b) for a in range(48) for b in range(a) if a // 6 == b // 6 and rng.random() < 0.9]
    rows = [f"n{a},n{b}" + f",{rng.integers(30)}" * timed for a, b in pairs]
    (folder / "friends.csv").write_text("\n".join(["source,target" + ",time" * timed, *rows]))
    return RunConfig(model="gcn", task="link", data=folder / "friends.csv", holdout=0.2, **SMALL)


@pytest.mark.slow
def test_a_sampled_run_resumes_bit_for_bit_and_predicts_every_node(tmp_path, monkeypatch):
    traced = []
    loss = Objective.loss
    monkeypatch.setattr(Objective, "loss", lambda *args: traced.append(1) or loss(*args))
    sizes = dict(fanout=(3, 2), hidden=8, batch_size=8, micro_batches=2, replicas=2, decay="constant")
    config = RunConfig(
        model="sage", data=communities(tmp_path), steps=40, system=small_system(2), execution="fused", **sizes
    )
    result = train(config, tmp_path / "whole", progress=False)
    assert len(traced) == 1
    train(config.replace(steps=6), tmp_path / "parts", progress=False)  # within the second epoch
    train(config, tmp_path / "parts", resume=True, progress=False)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
    with pytest.raises(ValueError, match=r"fanout was \(3, 2\) and is now \(4, 2\)"):
        train(config.replace(fanout="4,2"), tmp_path / "parts", resume=True, progress=False)

    file = np.load(config.data)
    is_right = [int(x["label"]) for x in predict(tmp_path / "whole", config.data)] == file["y"]
    assert result.metrics["test_accuracy"] == is_right[file["test"]].mean() > 0.8


def test_an_epoch_has_each_node_once_and_samples_afresh(tmp_path):
    dataset = load(RunConfig(model="gcn", data=communities(tmp_path), fanout=(2,), batch_size=8))[0]
    items = dataset.splits["train"]

    def trees(epoch):
        batch = jax.tree.map(lambda *parts: np.concatenate(parts), *dataset.epoch(epoch))
        assert not any(leaf[30:].any() for leaf in jax.tree.leaves(batch))
        order = np.argsort(batch.nodes[0][:30, 0, 0])
        return [hop[order] for hop in batch.nodes]

    np.testing.assert_array_equal(trees(0)[0][:, 0, 0], np.sort(dataset.graphs.nodes[items, 0]))
    assert (trees(0)[1] != trees(1)[1]).any()
    epoch = dataset.epoch(0)
    for index in (0, 3):  # in the last, one process has only padding
        shares = jax.tree.map(
            lambda *parts: np.concatenate(parts), *(epoch.share(index, p, 4) for p in range(4))
        )
        jax.tree.map(np.testing.assert_array_equal, shares, epoch.share(index))


def test_other_edges_are_other_data(tmp_path):
    config = RunConfig(model="gcn", data=communities(tmp_path), fanout=(2,))

    def digest():
        return load(config)[0].epoch(0).digest()

    before = digest()
    arrays = dict(np.load(config.data))
    np.savez(
        config.data, **arrays | {"senders": arrays["senders"][::-1], "receivers": arrays["receivers"][::-1]}
    )
    assert digest() == before
    np.savez(config.data, **arrays | {"senders": np.roll(arrays["senders"], 1)})
    assert digest() != before


def test_directed_links_are_other_data(tmp_path):
    (tmp_path / "edges.csv").write_text("source,target\na,b\nb,c\n")
    config = RunConfig(model="gcn", task="link", data=tmp_path, holdout=0)
    both_ways, one_way = (load(config.replace(directed=x))[0] for x in (False, True))
    assert both_ways.epoch(0).digest() != one_way.epoch(0).digest()


def test_the_next_batch_is_made_while_this_one_is_in_use():
    made = threading.Event()

    def batches():
        yield 1
        made.set()
        raise OSError("no second")

    ahead = one_ahead(batches())
    assert next(ahead) == 1
    assert made.wait(30)
    with pytest.raises(OSError, match="no second"):
        next(ahead)


def suggested(error):
    [remedy] = error.value.remedies
    return remedy.options


@pytest.mark.slow
def test_a_graph_that_does_not_fit_gets_a_fanout_that_does(tmp_path, capsys):
    config = RunConfig(model="gcn", data=communities(tmp_path, 3000), system=TINY, steps=1)
    with pytest.raises(ipujax.OutOfTileMemory, match="Out of memory on IPU 0") as error:
        train(config, tmp_path / "run", progress=False)
    keys = suggested(error)
    assert estimate(load(config.replace(**keys))[0].config).fits

    load(config)[0].config.save(tmp_path / "whole.yaml")
    assert main(["estimate", str(tmp_path / "whole.yaml")]) == 1
    flags = f"--fanout {','.join(map(str, keys['fanout']))} --batch-size {keys['batch_size']}"
    assert capsys.readouterr().out.endswith(f"\n\nTry: {flags}: sampled neighbourhoods fit\n")
    obstacle = tune_config(tmp_path / "whole.yaml", progress=False).obstacle
    assert obstacle.endswith(f"help:\n  - {error.value.remedies[0].wording()}")


@pytest.mark.slow
def test_a_model_of_a_whole_graph_predicts_a_larger_one_by_sampling(tmp_path, monkeypatch):
    config = RunConfig(model="gcn", data=communities(tmp_path), system=TINY, steps=30, execution="fused")
    train(config, tmp_path / "run", progress=False)
    large = communities(tmp_path, 20_000)
    with pytest.raises(ipujax.OutOfTileMemory) as error:
        predict(tmp_path / "run", large)
    answers = predict(tmp_path / "run", large, **suggested(error))
    assert np.mean([int(x["label"]) for x in answers] == np.load(large)["y"]) > 0.9

    sizes = []
    infer = Objective.infer
    monkeypatch.setattr(Objective, "infer", lambda *args: sizes.append(len(args[2].labels)) or infer(*args))
    predict(tmp_path / "run", large, fanout="2,2")
    assert sizes == [512]


def test_an_estimate_needs_only_the_fanout_and_counts_the_host():
    report = estimate("sage", fanout="15,10", system={"base": "bow", "host_call_seconds": 0})
    sent_bytes = 512 * (1 + 15 + 150) * (64 + 1) * 4
    assert report.seconds["host"] == pytest.approx(
        sent_bytes / ipujax.system().host_bytes_per_second, rel=0.02
    )


@pytest.mark.slow
def test_the_tuner_needs_only_the_fanout():
    best = tune_config("gnn", fanout="5,3", system=small_system(2), keep=1, progress=False).best
    assert (best.run_config.fanout, best.run_config.batch_size) == ((5, 3), 512)
    assert estimate(best.run_config).fits


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (dict(fanout="15,0"), "fanout must be above 0"),
        (dict(fanout=""), "fanout must have from 1"),
        (dict(fanout="2000,2000"), "at most 1,048,576 nodes"),
        (dict(fanout=10, layers=2), "layers is 2, so fanout needs as many numbers, and it has 1"),
        (dict(fanout="1000,100", batch_size=4096), "Lower batch_size or fanout"),
        (dict(task="link", folds=3), "folds does not apply to task link"),
        (dict(task="link", holdout=1e-5), "too few"),
    ],
)
def test_what_cannot_be_sampled_is_refused(keys, message):
    with pytest.raises(ValueError, match=message):
        load(RunConfig(model="gcn", **keys))[0]


def test_flags_of_other_tasks_are_refused():
    for task, key in (("graph", "fanout"), ("node", "negatives"), ("link", "pack_nodes")):
        with pytest.raises(ValueError, match="does not apply"):
            refuse_unused_flags(RunConfig(model="gcn", task=task).replace(**{key: 3}), [key])


@pytest.mark.parametrize(("timed", "directed"), [(False, False), (False, True), (True, False)])
def test_no_message_crosses_a_held_out_link_a_later_one_or_the_row_s_own(timed, directed, tmp_path):
    dataset = load(clubs(tmp_path, timed).replace(fanout=(6,), negatives=2, directed=directed))[0]
    links = dataset.links

    def edges(items):
        pairs = set(zip(links.sources[items].tolist(), links.targets[items].tolist()))
        return pairs if directed else pairs | {pair[::-1] for pair in pairs}

    train_items = dataset.splits["train"]
    for split, items in dataset.splits.items():
        rows = (
            dataset.rows(items, np.random.default_rng(0)) if split == "train" else dataset.fixed_rows(items)
        )
        batch = rows.make(items)
        taken = edges(train_items if split == "train" else slice(None))
        for item, roots, seen, degrees in zip(items, *batch.nodes, batch.degrees[0]):
            allowed = edges(
                train_items[links.times[train_items] < links.times[item] if timed else train_items != item]
            )
            for root, senders, degree in zip(roots, seen.reshape(4, 6), degrees):
                assert sorted(senders[:degree]) == sorted(s for s, r in allowed if r == root)
            assert tuple(roots[:2]) in edges([item])
            assert not {(roots[0], other) for other in roots[2:]} & taken


def test_nodes_without_features_learn_their_links(tmp_path):
    config = clubs(tmp_path).replace(fanout=(4,), hidden=8, table_width=8, batch_size=32, steps=60)
    result = train(config.replace(learning_rate=0.05), tmp_path / "run", progress=False)
    assert result.config.table_nodes == 48
    assert result.metrics["test_auc"] > 0.9

    (tmp_path / "asked.csv").write_text("source,target\nn7,n8\nn7,n40\n")
    near, far = predict(tmp_path / "run", config.data, links=tmp_path / "asked.csv")
    assert (far["source"], far["target"]) == ("n7", "n40")
    assert near["probability"] > 0.5 > far["probability"]
    # Nodes keep their rows in a file that has only some of them.
    header, *rows = Path(config.data).read_text().split("\n")
    (tmp_path / "club.csv").write_text(
        "\n".join([header, *(row for row in rows if re.match("n([6-9]|1[01]),", row))])
    )
    own = predict(tmp_path / "run", tmp_path / "club.csv")
    whole = predict(tmp_path / "run", config.data)
    assert len(whole) == len(rows)
    wanted = [x["probability"] for x in whole if 6 <= int(x["source"][1:]) < 12]
    assert [x["probability"] for x in own] == pytest.approx(wanted, abs=0.05)

    (tmp_path / "asked.csv").write_text("source,target\nn7,zed\n")
    with pytest.raises(data.DataError, match="line 2: node 'zed' is not in the graph"):
        predict(tmp_path / "run", config.data, links=tmp_path / "asked.csv")
    with pytest.raises(ValueError, match="has none for 'zed'"):
        predict(tmp_path / "run", tmp_path / "asked.csv")


def test_shards_cut_a_table_that_overflows_one_ipu():
    config = RunConfig(model="gcn", task="link", table_nodes=5_000_000, system="bow-pod8")
    whole, cut = (estimate(config, shards=shards) for shards in (1, 8))
    assert (whole.verdict, cut.verdict) == ("does not fit", "fits")
    assert ["float32[5000000,32]" in str(report.plan) for report in (whole, cut)] == [True, False]


@pytest.mark.slow
def test_a_table_in_shards_is_suggested_and_learns_the_same(tmp_path):
    nodes = 9001  # which no count of shards divides
    ring = np.arange(nodes)
    np.savez(tmp_path / "ring.npz", senders=ring, receivers=np.roll(ring, 1), y=ring % 2, train=ring[::9])
    config = RunConfig(model="sage", data=tmp_path / "ring.npz", hidden=64, steps=4, decay="constant")
    config = config.replace(system={"base": "bow", "ipus": 4, "tiles": 4, "tile_bytes": 600_000})
    with pytest.raises(ipujax.OutOfTileMemory, match="shards=4: sampled"):
        train(config, tmp_path / "none", progress=False)

    config = config.replace(fanout=(2,), batch_size=128)
    cut = train(config.replace(shards=4, execution="strict"), tmp_path / "cut", progress=False)
    whole = train(config.replace(**SMALL | {"system": "bow"}), tmp_path / "whole", progress=False)
    tables = [load_file(run.directory / "export/model.safetensors")["table"] for run in (cut, whole)]
    np.testing.assert_allclose(*tables, atol=1e-4)
    answers = [[x["probability"] for x in predict(run.directory, config.data)] for run in (cut, whole)]
    np.testing.assert_allclose(*answers, atol=1e-4)
