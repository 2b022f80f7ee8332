"""What published graph files hold reaches training, the scores and prediction."""

import itertools
import json

import jax
import numpy as np
import optax
import pytest
from scipy import sparse
from train.samples import SMALL

from ipujax.train import RunConfig, predict, train, workload
from ipujax.train.loading import load
from ipujax.train.objective import Objective
from ipujax.train.tasks.datasets import Fitted
from ipujax.train.tasks.graph.names import concealed
from ipujax.train.tasks.registry import task_of


def assays(folder, gaps):
    """Forty graphs of two nodes, and two targets of different sizes that follow from their features."""
    features = np.random.default_rng(0).normal(size=(80, 3))
    targets = features.reshape(40, 2, 3).sum(1)[:, :2] * [1, 100] + [0, 500]
    targets[gaps] = np.nan
    first = 2 * np.arange(40)
    np.savez(
        folder / "assays.npz", x=features, senders=first, receivers=first + 1, batch=np.arange(80) // 2,
        targets=targets, train=np.arange(30), test=np.arange(30, 40),
    )  # fmt: skip
    return RunConfig(model="gin", data=folder / "assays.npz", dropout=0.0, **SMALL), targets


@pytest.mark.slow
def test_each_target_is_learnt_and_scored_where_it_is_known(tmp_path):
    config, targets = assays(tmp_path, np.eye(2, dtype=bool)[np.arange(40) % 2])  # no graph has both
    result = train(config.replace(steps=60, learning_rate=0.02), tmp_path / "run", progress=False)
    answers = predict(tmp_path / "run", config.data)
    errors = np.array([list(answer["values"].values()) for answer in answers]) - targets
    scale = np.nanstd(targets[:30], 0)
    assert result.metrics["test_mae"] == pytest.approx(np.nanmean(abs(errors[30:])), rel=1e-4)
    assert result.metrics["test_loss"] == pytest.approx(np.nanmean((errors[30:] / scale) ** 2), rel=1e-4)
    assert (np.nanmean(abs(errors[:30]), 0) < 0.2 * scale).all()
    assert "40 graphs lack some of their targets, and are scored on the others." in result.notes


def test_an_update_is_the_mean_over_known_targets_however_the_batch_is_cut(tmp_path):
    gaps = np.zeros((40, 2), bool)
    gaps[:12, 0] = gaps[10:14, 1] = True
    config, _ = assays(tmp_path, gaps)
    options = dict(optimizer="sgd", pack_graphs=8, batch_size=4, micro_batches=4)
    dataset = load(config.replace(**options))[0]
    batch = dataset.fixed_rows(np.arange(30))
    objective = Objective(dataset.config)
    params = objective.init(jax.random.key(0))
    known = np.nonzero(~gaps[:30])

    def plain_loss(params):
        values = objective.module.apply({"params": params}, batch).reshape(-1, 2)
        return ((values[known] - dataset.graphs.labels[known]) ** 2).mean()

    work = workload(dataset.config)._replace(optimizer=optax.sgd(1.0))
    step = work.step()
    loss, gradients = jax.jit(jax.value_and_grad(plain_loss))(params)
    wanted = jax.tree.map(np.subtract, params, gradients)
    updated, _, found = step(params, step.init(params), batch, jax.random.key(1))
    assert float(found) == pytest.approx(float(loss), rel=1e-5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), updated, wanted)


def test_a_target_that_training_never_sees_is_refused(tmp_path):
    config, _ = assays(tmp_path, (slice(30), 1))
    with pytest.raises(ValueError, match="no training graph has a value for the target '1'"):
        load(config)[0]


def test_sparse_features_and_a_chosen_split(tmp_path):
    labels = np.arange(24) % 2
    matrices = {"adj": sparse.eye_array(24, k=2).tocsr(), "attr": sparse.csr_array(3 * np.eye(8)[labels])}
    parts = ("data", "indices", "indptr", "shape")
    arrays = {f"{name}_{part}": getattr(matrix, part) for name, matrix in matrices.items() for part in parts}
    masks = np.arange(24) < np.array([[4], [10]])
    np.savez(
        tmp_path / "g.npz",
        labels=labels,
        class_names=["AI", "DB"],
        train_masks=masks,
        test_masks=~masks,
        **arrays,
    )
    config = RunConfig(model="gcn", data=tmp_path / "g.npz", split=1, steps=30, **SMALL)
    assert len(load(config)[0].splits["train"]) == 10
    assert train(config, tmp_path / "run", progress=False).metrics["test_accuracy"] == 1
    assert [answer["label"] for answer in predict(tmp_path / "run", config.data)] == ["AI", "DB"] * 12
    with pytest.raises(ValueError, match="split"):
        train(config.replace(split=0), tmp_path / "run", resume=True, progress=False)


@pytest.mark.filterwarnings("ignore:.*names or descriptions")
@pytest.mark.parametrize(("column", "chosen"), [("club", "club"), ("class", None)])
def test_a_few_new_nodes_get_the_features_of_training(column, chosen, tmp_path):
    def write(count):
        rows = "".join(f"{i},Person {i},{i % 2},{i / 2}\n" for i in range(count))
        (tmp_path / "nodes.csv").write_text(f"Id,Label,{column},age\n{rows}")

    write(12)
    (tmp_path / "edges.csv").write_text("Source,Target\n0,1\n")
    dataset = load(RunConfig(model="gcn", data=tmp_path, label_column=chosen))[0]
    write(3)
    assert task_of(dataset.config).read_new(
        dataset.config, dataset.names, tmp_path
    ).graphs.nodes.tolist() == [
        [0],
        [0.5],
        [1],
    ]


def write_table(path, header, rows):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))


def test_counts_share_one_scale_which_comes_from_the_training_nodes(tmp_path):
    counts = np.eye(8)[[0, 0, 1, 2]] * [[1], [9], [2], [500]]
    arrays = dict(x=counts, y=[0, 1, 0, 1], senders=[0], receivers=[1], train=[0, 1, 2], test=[3])
    np.savez(tmp_path / "g.npz", **arrays)
    config = RunConfig(model="gcn", data=tmp_path / "g.npz")
    dataset = load(config)[0]
    np.testing.assert_array_equal(dataset.graphs.nodes, counts / 4)
    np.savez(tmp_path / "new.npz", **arrays | {"x": 2 * counts})
    new = task_of(dataset.config).read_new(dataset.config, dataset.names, tmp_path / "new.npz")
    np.testing.assert_array_equal(new.graphs.nodes, counts / 2)


@pytest.mark.filterwarnings("ignore:.*not read")
@pytest.mark.parametrize("has_features", [True, False])
def test_no_cell_of_a_table_is_stored_and_new_files_still_match(has_features, tmp_path):
    def write(people):
        rows = [(f"id{i}@x.org", f"own{i}@x.org", f"boss{i % 3}@x.org") for i in people]
        if has_features:
            write_table(tmp_path / "nodes.csv", "id,email,boss", rows)
        write_table(
            tmp_path / "edges.csv", "source,target", [(a[0], b[0]) for a, b in itertools.pairwise(rows)]
        )

    write(range(20))
    dataset = load(RunConfig(model="gcn", task="link", data=tmp_path))[0]
    stored = json.dumps(dataset.names)
    assert "@" not in stored and "email" not in stored
    write([7, 12])
    new = task_of(dataset.config).read_new(dataset.config, json.loads(stored), tmp_path).graphs
    trained = [dataset.graphs.ids.index(name) for name in new.ids]
    np.testing.assert_array_equal(new.nodes, dataset.graphs.nodes[trained])
    assert (new.nodes[0] != new.nodes[1]).any()


def with_names(config, names):
    names = concealed(names)
    source = task_of(config).read(config, names)
    return task_of(source.config).prepare(source, source.splits, Fitted(names))


def test_a_run_reads_its_data_again_with_the_names_that_it_stored(tmp_path):
    rows = [(i, f"u{i:02}@x.org", 3, "ab"[i % 2]) for i in range(12)]
    write_table(tmp_path / "nodes.csv", "id,email,age,label", rows)
    write_table(tmp_path / "edges.csv", "source,target", [(0, 1)])
    features = ["age", *(f"email={row[1]}" for row in rows)]
    names = dict(classes=["-1", "b", "a"], node_features=features, edge_features=[], normalized=True)
    dataset = with_names(RunConfig(model="gcn", data=tmp_path), names)
    np.testing.assert_array_equal(dataset.graphs.nodes, np.c_[np.full(12, 3), np.eye(12)] / 4)
    assert dataset.graphs.labels.tolist() == [2, 1] * 6 and dataset.config.outputs == 3
    assert "@" not in json.dumps(dataset.names)


def test_a_table_keeps_the_rows_that_it_learned(tmp_path):
    write_table(tmp_path / "edges.csv", "source,target", [("a", "b"), ("b", "NaN")])
    names = dict(node_features=["constant"], edge_features=[], node_ids=["b", "NaN", "gone", "a"])
    dataset = with_names(RunConfig(model="gcn", task="link", data=tmp_path, holdout=0), names)
    assert dict(zip(dataset.graphs.ids, dataset.graphs.nodes)) == {"b": 0, "NaN": 1, "a": 3}
    assert dataset.config.table_nodes == 4


def test_targets_in_a_table_may_be_marked_as_missing(tmp_path):
    write_table(tmp_path / "nodes.csv", "id,graph", [(i, i // 2) for i in range(6)])
    write_table(tmp_path / "edges.csv", "source,target", [(0, 1)])
    write_table(tmp_path / "graphs.csv", "id,a,b", [(0, 1.5, "NA"), (1, "NaN", "NA"), (2, 2.5, 7)])
    dataset = load(RunConfig(model="gin", data=tmp_path, holdout=0))[0]
    assert (dataset.names["mean"], dataset.splits["train"].tolist()) == ([2, 7], [0, 2])


@pytest.mark.parametrize("directed", [True, False])
def test_telling_buyers_from_goods_earns_no_score(directed, tmp_path):
    rng = np.random.default_rng(0)
    orders = [(f"buyer{i}", f"good{j}") for i in range(100) for j in rng.choice(20, 4, replace=False)]
    write_table(tmp_path / "edges.csv", "source,target", orders)
    dataset = load(RunConfig(model="gcn", task="link", data=tmp_path, directed=directed))[0]
    is_good = np.char.startswith(dataset.graphs.ids, "good")
    items = dataset.splits["test"]
    for rows in (dataset.fixed_rows(items), dataset.rows(items, rng)):
        batch = rows.make(items)
        roots = is_good[batch.nodes[0]]
        logits = (roots[:, :1] != roots[:, 1:]).astype(float)
        outputs = {"values": logits, "loss": logits, "is_scored": batch.label_mask}
        assert dataset.metrics(items, rows, outputs)["auc"] == 0.5


def test_a_node_table_s_types_keep_negatives_apart(tmp_path):
    write_table(tmp_path / "nodes.csv", "id,node_type", [(i, "abc"[i % 3]) for i in range(60)])
    write_table(tmp_path / "edges.csv", "source,target", np.random.default_rng(0).integers(60, size=(300, 2)))
    dataset = load(RunConfig(model="gcn", task="link", data=tmp_path))[0]
    items = dataset.splits["test"]
    roots = dataset.fixed_rows(items).make(items).nodes[0]
    np.testing.assert_array_equal(roots[:, 1], roots[:, 2])


@pytest.mark.slow
def test_new_files_need_not_be_encoded_like_the_training_data(tmp_path):
    text = "source,target\nčaj,káva\nkáva,mléko\nmléko,cukr\n"
    for encoding in ("cp1250", "utf-8"):
        (tmp_path / f"{encoding}.csv").write_text(text, encoding)
    keys = dict(task="link", fanout=(1,), batch_size=4, steps=1, holdout=0, encoding="cp1250")
    train(
        RunConfig(model="gcn", data=tmp_path / "cp1250.csv", **keys | SMALL), tmp_path / "run", progress=False
    )
    answers = predict(tmp_path / "run", tmp_path / "utf-8.csv")
    assert answers[0]["source"] == "čaj"
    assert predict(tmp_path / "run", tmp_path / "cp1250.csv", encoding="cp1250") == answers
