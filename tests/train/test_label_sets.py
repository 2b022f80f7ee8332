"""The task `multilabel`, on texts and on graphs."""

import json

import numpy as np
import pytest
from scipy import special, stats
from train.samples import SMALL, TINY_BERT, assert_resumes_exactly, small_system, write_graphs
from train.test_text_tasks import classifier, publish

from ipujax import data, models
from ipujax.train import RunConfig, predict, train
from ipujax.train.inference.float8 import Change
from ipujax.train.loading import load

THINGS = ["red", "cat", "sea"]


def write_texts(folder):
    """Each text names its labels, and whether some have "sea" is not known."""
    for split, numbers in {"train": range(64), "test": range(64, 88)}.items():
        lines = ["text,red,cat,sea"]
        for i in numbers:
            marks = [i >> bit & 1 for bit in range(3)]
            text = " ".join(["a"] * (i // 8 % 3) + [name for name, mark in zip(THINGS, marks) if mark])
            lines.append(f"{i // 8} {text},{marks[0]},{marks[1]},{marks[2] if i % 7 else ''}")
        (folder / f"{split}.csv").write_text("\n".join(lines) + "\n")
    return RunConfig(data=folder, batch_size=16, **TINY_BERT)


def test_scores_count_known_labels_alone_and_do_not_flatter(tmp_path):
    [dataset] = load(write_texts(tmp_path).replace(packing=False))
    items = dataset.splits["test"]
    rows, marks = dataset.fixed_rows(items), dataset.labels_of(items)
    logits = np.random.default_rng(0).normal(size=marks.shape)
    outputs = {"values": logits, "loss": np.where(np.isnan(marks), 9.0, 1.0)}
    metrics, classes = dataset.metrics(items, rows, outputs), dataset.class_scores(items, rows, outputs)
    hits, false, missed = (
        ((marks == mark) & ((logits > 0) == said)).sum(0) for mark, said in [(1, 1), (0, 1), (1, 0)]
    )
    pairs = [(x[y == 1], x[y == 0]) for x, y in zip(logits.T, marks.T)]
    assert metrics == pytest.approx({
        "loss": 1,
        "micro_f1": hits.sum() / (hits.sum() + (false + missed).sum() / 2),
        "macro_f1": np.mean(hits / (hits + (false + missed) / 2)),
        "exact_match": np.mean(((logits > 0) == marks).all(1, where=~np.isnan(marks))),
        "auc": np.mean([stats.mannwhitneyu(a, b).statistic / len(a) / len(b) for a, b in pairs]),
    })  # fmt: skip
    assert [classes[name]["precision"] for name in THINGS] == pytest.approx(hits / (hits + false))
    assert [classes[name]["recall"] for name in THINGS] == pytest.approx(hits / (hits + missed))
    silent = dataset.metrics(items, rows, outputs | {"values": -np.ones(marks.shape)})
    assert (silent["micro_f1"], silent["macro_f1"], silent["auc"]) == (0, 0, 0.5)


def test_a_published_head_gives_each_label_its_own_probability(tmp_path):
    logits_of = publish(tmp_path, classifier(6), list("zyxwvu"))
    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(settings | {"problem_type": "multi_label_classification"})
    )
    texts = ["hot tea", "the kettle", "tea"]
    *answers, blank = predict(tmp_path, [*texts, ""], **SMALL)
    for answer, want in zip(answers, special.expit(logits_of(texts)), strict=True):
        assert answer["probabilities"] == pytest.approx(dict(zip("zyxwvu", want)), abs=1e-5)
        assert answer["labels"] == sorted(name for name, chance in zip("zyxwvu", want) if chance > 0.5)
    assert max(len(answer["labels"]) for answer in answers) > 1 and blank["labels"] is None


def test_float8_compares_answers_with_different_numbers_of_labels():
    before, after = ({"labels": x, "probabilities": {"a": y}} for x, y in [([], 0.25), (["a"], 0.75)])
    assert Change.between([before], [after], RunConfig(task="multilabel")) == (1, 1, 0.5)


@pytest.mark.slow
def test_texts_are_learnt_in_float16_over_stages_and_replicas_and_resume_exactly(tmp_path):
    config = write_texts(tmp_path).replace(
        layers=2, stages=["layer_1"], system=small_system(4), replicas=2, micro_batches=2
    )
    config = config.replace(
        precision="float16", hidden=64, heads=4, learning_rate=0.002, steps=80, checkpoint_every=73
    )
    result = train(config, tmp_path / "whole", progress=False)
    assert result.config.task == "multilabel" and result.metrics["test_macro_f1"] > 0.9
    assert result.classes["test"]["sea"]["support"] == 9
    assert models.load_head(tmp_path / "whole/export")[:2] == ("multilabel", tuple(THINGS))
    assert_resumes_exactly(result)


@pytest.mark.slow
def test_graphs_are_learnt_in_float16_over_stages_and_replicas_and_resume_exactly(tmp_path):
    path = write_graphs(tmp_path / "graphs.npz", count=60)
    graphs = data.read_graphs(path)
    marks = np.stack([graphs.labels, 1 - graphs.labels, graphs.labels], 1).astype(float)
    marks[::5, 2] = np.nan
    np.savez(path, **dict(np.load(path)) | {"labels": marks})
    config = RunConfig(
        model="gnn", data=path, layers=2, hidden=16, steps=80, checkpoint_every=73, holdout=0.2, **SMALL
    )
    config = config.replace(precision="float16", stages=["layer_1"], system=small_system(4), replicas=2)
    result = train(config, tmp_path / "whole", progress=False)
    assert result.config.task == "multilabel" and result.metrics["test_macro_f1"] > 0.85
    want = [[name for name, mark in zip("012", [*row[:2], row[0]]) if mark] for row in marks]
    assert np.mean([answer["labels"] == x for answer, x in zip(predict(result.directory, path), want)]) > 0.85
    assert_resumes_exactly(result)
