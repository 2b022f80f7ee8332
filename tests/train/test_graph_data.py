"""What published graph files hold reaches training, the scores and prediction."""

import jax
import numpy as np
import optax
import pytest
from scipy import sparse
from train.samples import SMALL

from ipujax.train import RunConfig, predict, train, workload
from ipujax.train.tasks.graph import loading as graph_data
from ipujax.train.tasks.objectives import Task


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
    dataset = graph_data.read(config.replace(**options))
    batch = dataset.fixed_rows(np.arange(30))
    task = Task(dataset.config)
    params = task.init(jax.random.key(0))
    known = np.nonzero(~gaps[:30])

    def plain_loss(params):
        values = task.module.apply({"params": params}, batch).reshape(-1, 2)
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
        graph_data.read(config)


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
    assert len(graph_data.read(config).splits["train"]) == 10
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
    dataset = graph_data.read(RunConfig(model="gcn", data=tmp_path, label_column=chosen))
    write(3)
    assert graph_data.read_new(dataset.config, dataset.names, tmp_path).graphs.nodes.tolist() == [
        [0],
        [0.5],
        [1],
    ]
