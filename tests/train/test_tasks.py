"""Every task learns, is scored rightly, and predicts on new input."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file
from train.samples import SMALL, TINY_BERT, logged, small_system

import ipujax
from ipujax import data, models
from ipujax.train import RunConfig, predict, train, workload
from ipujax.train.inference.forward import over_rows
from ipujax.train.loading import load
from ipujax.train.loop.runs import _over_folds
from ipujax.train.tasks.registry import resolve

COLOURS, ANIMALS = ["red", "green", "blue"], ["cat", "dog", "fox"]


def test_the_last_short_batch_is_evaluated_with_one_compilation():
    traces = []

    def identity(params, piece):
        traces.append(piece.shape)
        return params * piece

    run = over_rows(identity, resolve(RunConfig(batch_size=4, **SMALL)))
    outputs = run(jnp.ones(()), np.arange(10, dtype=np.float32))
    assert outputs.tolist() == list(range(10)) and outputs.mean() == 4.5
    assert traces == [(4,)]


def test_micro_batches_are_weighted_by_their_scored_tokens():
    work = workload(RunConfig(batch_size=2, micro_batches=2, **TINY_BERT))
    scored = np.arange(100) < np.array([[10], [100]])
    batch = {"labels": np.repeat(np.float32([[1], [2]]), 100, 1), "weights": scored.astype(np.float32)}

    def loss_fn(w, piece):
        return (w * piece["labels"] * piece["weights"]).sum() / piece["weights"].sum()

    step = ipujax.train_step(loss_fn, optax.sgd(1.0), **work.options)
    w, _, loss = step(jnp.ones(()), step.init(jnp.ones(())), batch)
    np.testing.assert_allclose([loss, 1 - w], 210 / 110, rtol=1e-6)


def test_an_epoch_holds_every_graph_once_however_tight_the_packs(config):
    dataset = load(config.replace(pack_graphs=8, pack_nodes=9))[0]
    orders = []
    for epoch in (0, 1):
        batches = list(dataset.epoch(epoch))
        assert sum(batch.node_mask.sum() for batch in batches) == len(dataset.graphs.nodes)
        orders.append(np.concatenate([batch.graph_ids[batch.label_mask] for batch in batches]).tolist())
    assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1]) == list(range(30))


def test_folds_are_balanced_and_test_each_graph_once(config):
    datasets = load(config.replace(folds=3))
    dataset, folds = datasets[0], [dataset.splits for dataset in datasets]
    assert sorted(np.concatenate([fold["test"] for fold in folds])) == list(range(30))
    for fold in folds:
        assert sorted([*fold["train"], *fold["test"]]) == list(range(30))
        assert dataset.graphs.labels[fold["test"]].mean() == 0.5


@pytest.mark.slow
def test_graph_classification_by_cross_validation(config, tmp_path):
    result = train(config.replace(model="gin", folds=2, steps=40, eval_every=25), tmp_path, progress=False)
    accuracies = [fold["test_accuracy"] for fold in result.metrics["folds"]]
    assert result.metrics["test_accuracy"] == pytest.approx(np.mean(accuracies)) and min(accuracies) > 0.8
    assert [step for step, _ in logged(tmp_path / "fold-1", "test_accuracy")] == [25, 40]
    with pytest.raises(ValueError, match="fold-0"):
        predict(tmp_path, config.data)
    answers = predict(tmp_path / "fold-0", config.data)
    assert np.mean([answer["label"] == str(answer["id"] % 2) for answer in answers]) > 0.8


@pytest.mark.slow
def test_node_classification_in_float16_with_stochastic_rounding(tmp_path):
    graph = data.community_graph(200)
    edges = {"features": graph.nodes, "senders": graph.senders, "receivers": graph.receivers}
    np.savez(tmp_path / "train.npz", labels=graph.labels, **edges, **graph.splits)
    np.savez(tmp_path / "new.npz", **edges)
    config = RunConfig(model="gnn", data=tmp_path / "train.npz", epochs=40, precision="float16-sr", **SMALL)
    result = train(config.replace(loss_scale="auto"), tmp_path / "run", progress=False)
    assert result.config.model == "gcn" and result.metrics["test_accuracy"] > 0.8
    assert {x.dtype.name for x in load_file(tmp_path / "run/export/model.safetensors").values()} == {
        "float16"
    }
    labels = np.array([int(answer["label"]) for answer in predict(tmp_path / "run", tmp_path / "new.npz")])
    assert (labels == graph.labels)[graph.splits["test"]].mean() == pytest.approx(
        result.metrics["test_accuracy"]
    )


@pytest.mark.slow
def test_schnet_regression_over_replicas_answers_in_the_targets_units(tmp_path):
    graphs = data.toy_molecules(96)
    targets = 1000 + 50 * graphs.labels
    np.savez(
        tmp_path / "molecules.npz", features=graphs.nodes, positions=graphs.positions, targets=targets,
        node_graph=graphs.node_graph, train=np.arange(80), test=np.arange(80, 96),
    )  # fmt: skip
    config = RunConfig(
        model="schnet", data=tmp_path / "molecules.npz", layers=1, hidden=8, epochs=40, **SMALL
    )
    config = config.replace(system=small_system(2), replicas=2, learning_rate=0.03)
    mae = train(config, tmp_path / "run", progress=False).metrics["test_mae"]
    assert mae < 0.6 * abs(targets - targets.mean()).mean()
    values = [list(answer["values"].values()) for answer in predict(tmp_path / "run", config.data)]
    assert abs(values - targets)[80:].mean() == pytest.approx(mae, rel=1e-3)


def test_text_classification_and_its_export(tmp_path):
    rows = [f"the {colour} {animal};{colour}" for colour in COLOURS for animal in ANIMALS] * 4
    (tmp_path / "rows.csv").write_text("\r\n".join(["Message;Label", *rows]), encoding="utf-16")
    config = RunConfig(data=tmp_path / "rows.csv", epochs=30, batch_size=12, **TINY_BERT)
    config = config.replace(hidden=64, learning_rate=0.003)
    result = train(config, tmp_path / "run", progress=False)
    assert result.metrics["test_accuracy"] == 1 and "4 of 36 items are held out" in result.notes[0]

    texts = ["a blue fox", "the red dog"]
    answers = predict(tmp_path / "run", texts)
    assert [answer["label"] for answer in answers] == ["blue", "red"]
    folder = tmp_path / "run/export"
    with pytest.raises(ValueError, match=r"its model is in .*export"):
        train(config.replace(pretrained=tmp_path / "run"), tmp_path / "next", progress=False)
    model = models.BertClassifier(models.load_bert_config(folder), 3)
    batch, _ = data.encode_texts(data.WordPiece.load(folder), texts, 8)
    params = models.load_bert_params(folder, jax.eval_shape(model.init, jax.random.key(0), batch)["params"])
    plain = jax.nn.softmax(jax.jit(model.apply)({"params": params}, batch)).max(-1)
    np.testing.assert_allclose([answer["probability"] for answer in answers], plain, rtol=1e-4)
    with pytest.raises(ValueError, match="takes texts with no context"):
        predict(tmp_path / "run", [("Which?", "This.")])


@pytest.mark.slow
def test_masked_lm_on_packed_rows_in_mixed_precision(tmp_path):
    (tmp_path / "text.txt").write_text("\n\n".join(["one two three four", "red green blue"] * 40))
    config = RunConfig(data=tmp_path / "text.txt", steps=120, sequence_length=16, batch_size=8, **TINY_BERT)
    result = train(
        config.replace(precision="mixed", mask_rate=0.3, holdout=0), tmp_path / "run", progress=False
    )
    assert result.metrics["train_loss"] < 0.5 * np.log(7)  # seven words, equally frequent
    answers = predict(tmp_path / "run", ["one [MASK] three [MASK]", "red green [MASK]"])
    assert [answer["tokens"] for answer in answers] == [["two", "four"], ["blue"]]
    with pytest.raises(ValueError, match=r"no \[MASK\]"):
        predict(tmp_path / "run", ["one two"])


@pytest.mark.slow
def test_span_prediction_over_several_windows(tmp_path):
    def record(i):
        colour, before = COLOURS[i % 3], "so " * (i % 17)
        answers = [{"text": colour, "answer_start": len(before)}]
        return {
            "id": i,
            "question": "which ?",
            "context": f"{before}{colour} cat and dog",
            "answers": answers,
        }

    (tmp_path / "questions.jsonl").write_text("\n".join(json.dumps(record(i)) for i in range(51)))
    config = RunConfig(data=tmp_path / "questions.jsonl", epochs=12, sequence_length=16, **TINY_BERT)
    metrics = train(config, tmp_path / "run", progress=False).metrics
    assert metrics["test_exact_match"] == metrics["test_f1"] == 1
    (answer,) = predict(tmp_path / "run", [("which ?", "so " * 20 + "green dog")])
    assert answer["answer"] == "green"


def test_a_fold_whose_score_overflows_leaves_the_others_their_results():
    metrics = _over_folds([{"test_loss": 1.0, "test_mae": 1.0}, {"test_loss": np.inf, "test_mae": 3.0}])
    assert np.isnan(metrics["test_loss_std"]) and (metrics["test_mae"], metrics["test_mae_std"]) == (2, 1)
    assert [fold["test_loss"] for fold in metrics["folds"]] == [1, None]
