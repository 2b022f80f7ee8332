"""Scores and class weights that a rare class cannot hide from. The oracles count in plain Python."""

import json
import math
from collections import Counter
from statistics import mean

import jax
import numpy as np
import pytest
from train.samples import SMALL, TINY_BERT, assert_same_run, graph_config, logged, small_system, write_graphs

from ipujax.train import RunConfig, predict, train, workload
from ipujax.train.loading import load
from ipujax.train.objective import Objective
from ipujax.train.relevance import refuse_unused_flags
from ipujax.train.tasks.classes import class_metrics, score_classes

LABELS = ["rare" if i % 5 == 0 else "usual" for i in range(30)]
STILL = {"class_weights": "balanced", "steps": 1, "learning_rate": 1e-12, "dropout": 0.0}


def write_data(folder, kind):
    """Return a configuration for 30 items, of which every fifth is of a rare class."""
    if kind == "texts":
        rows = (f"{'a ' * (20 if i == 1 else i % 3)}{i},{label}\n" for i, label in enumerate(LABELS))
        (folder / "a.csv").write_text("text,label\n" + "".join(rows))
        return RunConfig(data=folder / "a.csv", pack_texts=2, **TINY_BERT)
    if kind == "tags":
        blocks = (f"kettle{i} {label}\n" + "is usual\n" * (i % 3) for i, label in enumerate(LABELS))
        (folder / "a.conll").write_text("\n".join(blocks))
        return RunConfig(data=folder / "a.conll", pack_texts=2, **TINY_BERT)
    labels = np.int32([label == "rare" for label in LABELS])
    if kind == "graphs":
        np.savez(folder / "a.npz", **dict(np.load(write_graphs(folder / "a.npz"))) | {"labels": labels})
        return graph_config(folder / "a.npz", holdout=0.3)
    features = np.random.default_rng(0).normal(size=(30, 3))
    np.savez(folder / "a.npz", features=features, senders=range(29), receivers=range(1, 30), labels=labels)
    return RunConfig(model="gcn", data=folder / "a.npz", fanout=(2,) if kind == "sampled" else None, **SMALL)


def counted(truths, answers):
    """Return the precision, recall, F1 and support of each class that occurs."""
    scores = {}
    for name in {*truths, *answers}:
        precision = mean([truth == name for truth, answer in zip(truths, answers) if answer == name] or [0])
        recall = mean([answer == name for truth, answer in zip(truths, answers) if truth == name] or [0])
        f1 = 2 / (1 / precision + 1 / recall) if recall else 0
        scores[name] = {"precision": precision, "recall": recall, "f1": f1, "support": truths.count(name)}
    return scores


def assert_scores(metrics, by_class, truths, answers):
    expected = counted(truths, answers)
    assert by_class == {name: pytest.approx(scores) for name, scores in expected.items()}
    assert metrics["macro_f1"] == pytest.approx(mean(scores["f1"] for scores in expected.values()))
    assert metrics["majority_accuracy"] == max(Counter(truths).values()) / len(truths)


def assert_run(run, metrics, classes, splits, truths, answers):
    """Check a run of one step over all its items, with two classes, against what its export predicts."""
    losses = {name: [] for name in truths}
    for item in splits["train"]:
        chance = answers[item]["probability"]
        losses[truths[item]].append(
            -math.log(chance if answers[item]["label"] == truths[item] else 1 - chance)
        )
    balanced, plain = mean(map(mean, losses.values())), np.concatenate(list(losses.values())).mean()
    assert logged(run)[0][1] == pytest.approx(balanced, rel=1e-5) != plain
    scores = {name.removeprefix("test_"): value for name, value in metrics.items()}
    test = splits["test"]
    assert_scores(scores, classes["test"], [truths[i] for i in test], [answers[i]["label"] for i in test])


def test_a_class_may_be_never_answered_never_true_or_absent():
    labels, answers = np.array([0, 0, 0, 1, 1, 2]), np.array([0, 0, 1, 1, 3, 0])
    by_class = score_classes(labels, answers, "abcde")
    assert by_class.pop("e") == {"precision": 0, "recall": 0, "f1": 0, "support": 0}
    assert_scores(class_metrics(labels, answers, "abcde"), by_class, list("aaabbc"), list("aabbda"))


@pytest.mark.parametrize("kind", ["texts", "tags", "graphs", "nodes", "sampled"])
def test_the_classes_of_each_folds_training_items_weigh_the_same(kind, tmp_path):
    for dataset in load(write_data(tmp_path, kind).replace(folds=4, class_weights="balanced")):
        objective, totals = Objective(dataset.config), np.zeros(2)
        for batch in map(objective.weighting(dataset), dataset.epoch(1)):
            labels, weights = objective.task.targets(batch)
            totals += [weights[labels == label].sum() for label in (0, 1)]
        assert totals[0] == pytest.approx(totals[1]) and totals[0] > 15
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), batch)
    assert shapes == workload(dataset.config).batch(dataset.config.batch_size)


@pytest.mark.parametrize("kind", ["texts", "tags", "graphs", "nodes", "sampled"])
def test_always_giving_the_usual_class_does_not_look_good(kind, tmp_path):
    [dataset] = load(write_data(tmp_path, kind).replace(holdout=0.4))
    items = dataset.splits["test"]
    rare, usual = ("rare", "usual") if kind in ("texts", "tags") else ("1", "0")
    truths = [rare if i % 5 == 0 else usual for i in items]
    truths += [usual] * sum(items % 3) if kind == "tags" else []
    rows = dataset.fixed_rows(items)
    batch = rows.make(rows.items) if hasattr(rows, "make") else rows
    shape = Objective(dataset.config).task.targets(batch)[0].shape
    label = np.full(shape, dataset.names["classes"].index(usual))
    outputs = {"label": label, "loss": np.ones(shape)}
    metrics = dataset.metrics(items, rows, outputs)
    assert_scores(metrics, dataset.class_scores(items, rows, outputs), truths, [usual] * len(truths))
    assert metrics["accuracy"] == metrics["majority_accuracy"] > 0.7 and metrics["macro_f1"] < 0.5


@pytest.mark.slow
def test_the_loss_and_scores_of_a_fold_over_micro_batches_and_replicas(tmp_path):
    config = write_data(tmp_path, "graphs").replace(folds=2, pack_graphs=4, batch_size=8, **STILL)
    config = config.replace(micro_batches=2, replicas=2, system=small_system(2))
    result = train(config, tmp_path / "run", progress=False)
    metrics, classes = result.metrics, result.classes["folds"][1]
    assert metrics["test_macro_f1"] == pytest.approx(mean(fold["test_macro_f1"] for fold in metrics["folds"]))
    truths, run = ["1" if label == "rare" else "0" for label in LABELS], tmp_path / "run/fold-1"
    assert_run(run, metrics["folds"][1], classes, load(config)[1].splits, truths, predict(run, config.data))


def test_a_weighted_run_resumes_bit_for_bit(tmp_path):
    config = write_data(tmp_path, "graphs").replace(class_weights="balanced", eval_every=2)
    whole = train(config, tmp_path / "whole", progress=False)
    train(config.replace(steps=4), tmp_path / "parts", progress=False)
    parts = train(config, tmp_path / "parts", resume=True, progress=False)
    assert_same_run(parts.directory, whole.directory)
    assert logged(parts.directory, "test_macro_f1") == logged(whole.directory, "test_macro_f1")
    stored = json.loads((parts.directory / "result.json").read_text())
    assert stored["classes"] == whole.classes and whole.classes["test"]["1"]["support"] > 0
    assert all(isinstance(value, int | float) for value in whole.metrics.values())


@pytest.mark.parametrize(("model", "task"), [("bert", "regression"), ("bert", "mlm"), ("gcn", "link")])
def test_a_task_without_classes_refuses_the_flag(model, task):
    config = RunConfig(model=model, task=task, class_weights="balanced")
    with pytest.raises(ValueError, match=f"--class-weights does not apply to task {task}"):
        refuse_unused_flags(config, ["class_weights"])
