"""Pairs, regression and tagging are learnt; pretrained heads keep their meaning; published models predict."""

import json

import jax
import numpy as np
import pytest
from data.tokenizer_samples import write_byte_level, write_unigram, write_wordpiece
from safetensors.numpy import load_file
from scipy import special, stats
from train.samples import SMALL, TINY_BERT

from ipujax import data, models
from ipujax.cli import main
from ipujax.train import RunConfig, estimate, predict, train
from ipujax.train.inference.float8 import Change
from ipujax.train.loading import load

TOKENIZERS = {
    "bert": write_wordpiece,
    "distilbert": write_wordpiece,
    "roberta": write_byte_level,
    "xlm-roberta": write_unigram,
}
STILL = SMALL | {"steps": 1, "learning_rate": 1e-9, "batch_size": 4, "holdout": 0}
FIRSTS, SECONDS = ["red", "green", "blue"], ["cat", "dog", "fox"]


def table(path, header, rows):
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [header, *rows]))
    return path


def publish(folder, build, classes=(), family="bert", hidden=8):
    """A random model as someone else's folder, and a function that runs it in plain JAX."""
    tokenizer = data.Tokenizer.load(TOKENIZERS[family](folder))
    sizes = dict(layers=1, hidden=hidden, heads=1, intermediate=8, max_positions=34)
    model = build(
        models.BertConfig(family=family, vocab_size=len(tokenizer), pad_id=tokenizer.pad_id, **sizes)
    )
    shapes = jax.eval_shape(model.init, jax.random.key(0), {"tokens": np.zeros((1, 8), np.int32)})["params"]
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(x.dtype), shapes)
    models.export_bert(folder, model.config, params, classes)
    return lambda texts: jax.jit(model.apply)({"params": params}, data.encode_texts(tokenizer, texts, 32)[0])


def classifier(count):
    return lambda config: models.BertClassifier(config, count)


@pytest.mark.slow
def test_a_pair_task_that_neither_half_solves(tmp_path):
    """The label is the sum of the halves' places in their lists."""
    rows = [(a, b, str(i + j)) for i, a in enumerate(FIRSTS) for j, b in enumerate(SECONDS)]
    path = table(tmp_path / "a.csv", ("premise", "hypothesis", "label"), rows * 10)
    config = RunConfig(data=path, steps=600, batch_size=12, holdout=0, **TINY_BERT)
    config = config.replace(hidden=64, heads=4, learning_rate=0.001)  # one head can get stuck on one half
    result = train(config, tmp_path / "run", progress=False)
    assert result.config.pairs
    answers = predict(tmp_path / "run", path)[:9]
    assert [(answer["text"], answer["pair"]) for answer in answers] == [row[:2] for row in rows]
    assert sum(answer["label"] == row[2] for answer, row in zip(answers, rows)) >= 8  # a half gives 3
    with pytest.raises(ValueError, match="trained on pairs"):
        predict(tmp_path / "run", ["red"])


@pytest.mark.slow
def test_regression_answers_and_exports_in_the_targets_units(tmp_path):
    rows = [
        (f"{a} {b}", 5000.5 + 300 * i + 100 * j) for i, a in enumerate(FIRSTS) for j, b in enumerate(SECONDS)
    ]
    table(
        tmp_path / "train.csv",
        ("text", "price"),
        [(f"{x} {text}", y) for text, y in rows for x in ("a", "a a")],
    )
    rows = [(f"{text} a", y) for text, y in rows]
    table(tmp_path / "test.csv", ("text", "price"), [*rows, rows[0]])
    config = RunConfig(data=tmp_path, steps=300, batch_size=18, **TINY_BERT).replace(
        hidden=64, learning_rate=0.002
    )
    metrics = train(config, tmp_path / "run", progress=False).metrics
    scores = np.array([answer["score"] for answer in predict(tmp_path / "run", tmp_path / "test.csv")])
    targets = [row[1] for row in [*rows, rows[0]]]
    assert (
        metrics["test_mae"] == pytest.approx(abs(scores - targets).mean(), abs=0.01)
        and metrics["test_mae"] < 100  # the mean of the targets gives 222
    )
    assert metrics["test_pearson"] == pytest.approx(stats.pearsonr(scores, targets)[0])
    assert metrics["test_spearman"] == pytest.approx(stats.spearmanr(scores.round(1), targets)[0], abs=0.01)

    (tmp_path / "run/export/ipujax.json").unlink()  # now it is anyone's Hugging Face folder
    [answer] = predict(tmp_path / "run/export", [rows[0][0]], **SMALL)
    assert answer == {"text": rows[0][0], "score": pytest.approx(scores[0], abs=0.01)}


@pytest.mark.slow
def test_a_tagging_task_that_no_word_solves_alone(tmp_path):
    """A name is a place after "in", and a person after "by"."""
    kinds = {"in": "B-LOC", "by": "B-PER"}
    blocks = [f"{lead} O\n{name} {tag}\nnow O\n" for lead, tag in kinds.items() for name in SECONDS]
    (tmp_path / "a.txt").write_text("\n".join(blocks * 7))
    config = RunConfig(data=tmp_path / "a.txt", steps=100, batch_size=12, **TINY_BERT)
    result = train(config.replace(hidden=64, learning_rate=0.002), tmp_path / "run", progress=False)
    assert (
        result.config.task == "tagging" and result.metrics["test_f1"] == result.metrics["test_accuracy"] == 1
    )
    with pytest.warns(UserWarning, match="1 of 3 sentences .* go in parts"):
        texts = ["in fox now", ["by", "fox", "now"], "now " * 20]
        answers = predict(tmp_path / "run", texts, sequence_length=8)
    assert answers[0] == {"words": ["in", "fox", "now"], "labels": ["O", "B-LOC", "O"]}
    assert answers[1]["labels"] == ["O", "B-PER", "O"] and len(answers[2]["labels"]) == 20


@pytest.mark.parametrize("family", ["distilbert", pytest.param("roberta", marks=pytest.mark.slow)])
def test_fine_tuning_starts_from_what_the_head_said(family, tmp_path):
    stored = ["warm", "hot", "cold"]
    logits = publish(tmp_path / "model", classifier(3), stored, family)([("the kettle", "is hot")])[0]
    path = table(
        tmp_path / "a.csv", ("text", "pair", "label"), [("the kettle", "is hot", name) for name in stored]
    )
    config = RunConfig(pretrained=tmp_path / "model", data=path, **STILL)
    assert not any("head" in note for note in train(config, tmp_path / "run", progress=False).notes)
    [answer] = predict(tmp_path / "run", [("the kettle", "is hot")])
    assert answer["label"] == stored[logits.argmax()]
    assert answer["probability"] == pytest.approx(float(jax.nn.softmax(logits).max()), abs=1e-5)
    assert models.load_bert_config(tmp_path / "run/export").family == family
    settings = json.loads((tmp_path / "run/export/tokenizer_config.json").read_text())
    assert settings["model_max_length"] == (32 if family == "roberta" else 34)


@pytest.mark.slow
def test_a_pretrained_score_keeps_its_scale(tmp_path):
    publish(tmp_path / "model", classifier(1))
    path = table(tmp_path / "a.csv", ("text", "label"), [("hot", 10.5), ("is", 90.5)])
    train(RunConfig(pretrained=tmp_path / "model", data=path, **STILL), tmp_path / "run", progress=False)
    before, after = (load_file(tmp_path / f / "model.safetensors") for f in ("model", "run/export"))
    for name in ("classifier.weight", "classifier.bias"):
        np.testing.assert_allclose(after[name], before[name], atol=1e-4)


@pytest.mark.parametrize(
    ("labels", "notes"),
    [
        (["0", "1"], ["classes ('NEG', 'POS') are not the data's ('0', '1'), so it starts afresh"]),
        (["pos", "so-so"], ["start afresh: 'so-so'", "the data lacks: 'NEG'"]),
        (["0.5", "1.5"], ["is a BertForSequenceClassification, so the head starts afresh"]),
    ],
)
def test_a_head_that_is_not_kept_whole_gets_a_note(labels, notes, tmp_path):
    publish(tmp_path / "model", classifier(2), ["NEG", "POS"])
    path = table(tmp_path / "a.csv", ("text", "label"), zip(["hot", "is"], labels))
    found = load(RunConfig(pretrained=tmp_path / "model", data=path))[0].notes
    assert len(found) == len(notes) and all(part in note for part, note in zip(notes, found))


def command(capsys, *args):
    system = "--system", "{base: bow, tiles: 8}", "--execution", "fused"
    status = main(["predict", *map(str, args), *system, "--json"])
    out, err = capsys.readouterr()
    return json.loads(out)["predictions"] if status == 0 else err


def test_a_published_scorer_takes_pairs_from_the_command_line(tmp_path, capsys):
    run = publish(tmp_path, classifier(1), family="xlm-roberta")
    answers = command(capsys, tmp_path, "--text", "is the", "--pair", "kettle", "--pair", "hot hot")
    expected = run([("is the", "kettle"), ("is the", "hot hot")])[:, 0]
    np.testing.assert_allclose([answer["score"] for answer in answers], expected, atol=1e-5)
    uneven = ["--text", "a"] * 2 + ["--pair", "b"] * 3
    assert "2 --text and 3 --pair" in command(capsys, tmp_path, *uneven)


def test_a_published_masked_lm_has_its_own_mask(tmp_path, capsys):
    best = publish(tmp_path, models.BertMaskedLM, family="roberta")(["hot <mask>"])[0, 2].argmax()
    [answer] = command(capsys, tmp_path, "--text", "hot <mask>")
    assert answer["tokens"] == [data.Tokenizer.load(tmp_path).decode([best])]
    assert "has no <mask> to fill" in command(capsys, tmp_path, "--text", "hot [MASK]")


def test_a_published_model_answers_questions_and_tags(tmp_path, capsys):
    publish(tmp_path / "span", models.BertSpanPredictor, family="distilbert")
    [answer] = command(capsys, tmp_path / "span", "--text", "is hot?", "--context", "The kettle")
    assert answer["answer"] in ("The", "kettle", "The kettle")
    logits = publish(tmp_path / "tags", lambda c: models.BertTagger(c, 3), "abc")(["hots is"])
    [answer] = command(capsys, tmp_path / "tags", "--text", "hots is")
    assert answer["labels"] == ["abc"[logits[0, at].argmax()] for at in (1, 3)]
    assert "takes no --pair" in command(capsys, tmp_path / "tags", "--text", "a", "--pair", "b")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "albert"}, "the models that work are BERT .*DistilBERT"),
        ({"architectures": ["BertModel"]}, "is a BertModel, and predict needs a head"),
        ({"problem_type": "regression"}, "for regression with 2 outputs"),
        ({"architectures": ["BertForMaskedLM"]}, r"cls\.predictions.* is missing"),
        ({"vocab_size": 9}, "its tokenizer has 17 tokens, but its model has room for 9"),
    ],
)
def test_a_published_model_that_cannot_predict_is_refused(changes, cause, tmp_path):
    publish(tmp_path, classifier(2))
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(data.DataError, match=cause):
        predict(tmp_path, ["hot [MASK]"], **SMALL)


@pytest.mark.parametrize(("family", "task"), [("roberta", "tagging"), ("distilbert", "regression")])
def test_an_estimate_needs_only_the_configuration(family, task, tmp_path):
    publish(tmp_path, models.Bert, family=family)
    (tmp_path / "model.safetensors").unlink()
    assert estimate(str(tmp_path), task=task, **SMALL).fits
    with pytest.raises(ValueError, match=f"has at most {32 if family == 'roberta' else 34}"):
        estimate(str(tmp_path), sequence_length=35)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [["a", "b", "c"], []])
def test_float8_says_what_it_gains_and_what_it_changes(classes, tmp_path, capsys):
    run = publish(tmp_path, classifier(len(classes) or 1), classes, hidden=32)
    texts = ["the kettle", "is hot", "hot hot kettle"]
    system = "{base: c600, tiles: 8}"
    flags = ["--system", system, "--precision", "float8", *(f"--text={text}" for text in texts)]
    assert main(["predict", str(tmp_path), *flags, "--json"]) == 0
    out, err = capsys.readouterr()
    answers, found = (json.loads(out)[key] for key in ("predictions", "float8"))
    assert "Modeled on c600" in err and ("Answers that differ" in err) == bool(classes)
    assert "bert/layer_0/expand/kernel" in found["scales"] and "bert/embeddings/word" not in found["scales"]
    assert found["modeled"]["float8"]["weight_bytes"] < found["modeled"]["float16"]["weight_bytes"]
    logits = np.asarray(run(texts))
    own = special.softmax(logits, 1).max(1) if classes else logits[:, 0]
    change = abs(own - np.array([answer["probability" if classes else "score"] for answer in answers])).mean()
    assert 0 < change < 0.1 * abs(own).mean() and found["mean_change"] == pytest.approx(change, rel=0.02)
    if classes:
        changed = sum(answer["label"] != classes[best] for answer, best in zip(answers, logits.argmax(1)))
        assert found["changed_answers"] == changed
        assert predict(tmp_path, texts, precision="float8", system=system) == answers


def test_changed_answers_are_counted_apart_from_their_numbers():
    before = [{"tokens": ["a", "b"], "probabilities": [0.5, 0.5]}] * 2
    after = [before[0] | {"probabilities": [0.5, 0.75]}, before[0] | {"tokens": ["c", "d"]}]
    assert Change.between(before, after, RunConfig(task="mlm")) == (2, 1, 0.0625)
