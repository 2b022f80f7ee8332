"""Short texts share rows and long ones are not cut, and neither changes any text's result."""

import json

import jax
import numpy as np
import pytest
from train.samples import SMALL, TINY_BERT, assert_same_run, small_system
from train.test_text_tasks import classifier, publish, table

from ipujax import data, models
from ipujax.cli import main
from ipujax.train import RunConfig, predict, train, workload
from ipujax.train.loading import load
from ipujax.train.objective import Objective

WORDS = ["the", "kettle", "is", "hot"]


def sentences(count=64, longest=28):
    """All but the first are short."""
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(WORDS, size)) for size in [longest, *rng.integers(1, 6, count - 1)]]


def write(folder, task, texts):
    if task == "tagging":
        blocks = ("".join(f"{word} B-{len(word)}\n" for word in text.split()) for text in texts)
        (folder / "a.conll").write_text("\n".join(blocks))
        return folder / "a.conll"
    if task == "pairs":
        rows = [(text, "is", i % 3) for i, text in enumerate(texts)]
        return table(folder / "a.csv", ("text", "pair", "label"), rows)
    labels = np.arange(len(texts)) % 3 if task == "classification" else np.arange(len(texts)) + 0.5
    return table(folder / "a.csv", ("text", "label"), zip(texts, labels))


def read(path, **keys):
    return load(RunConfig(data=path, batch_size=8, holdout=0, **TINY_BERT).replace(**keys))[0]


def epoch_totals(dataset):
    """The sums of the weights, the losses and the gradients over an epoch."""
    objective, rng = Objective(dataset.config), np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype(x.dtype), objective.param_shapes())

    @jax.jit
    def totals(batch):
        return objective.weight(batch), jax.value_and_grad(
            lambda p: objective.loss(p, batch) * objective.weight(batch)
        )(params)

    batches = list(dataset.epoch(1))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), batches[0])
    assert shapes == objective.batch_shapes(8)
    return jax.tree.map(lambda *parts: np.sum(parts, 0), *map(totals, batches))


@pytest.mark.parametrize("task", ["pairs", "tagging", pytest.param("regression", marks=pytest.mark.slow)])
def test_an_epoch_has_the_same_loss_and_gradient_with_packing_as_without(task, tmp_path):
    path = write(tmp_path, task, sentences())
    packed, alone = read(path), read(path, packing=False)
    assert packed.config.pack_texts > 1 and packed.config.sequence_length == 32 and not packed.notes[1:]
    for got, want in zip(*map(jax.tree.leaves, map(epoch_totals, (packed, alone)))):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-3)


def test_an_update_has_each_text_once_and_the_same_ones_however_it_is_cut(tmp_path):
    path = write(tmp_path, "regression", sentences())

    def updates(epoch, **keys):
        dataset = read(path, **keys)
        batches = dataset.epoch(epoch)
        return batches.digest(), [batch["labels"][batch["weights"] > 0, 0].tolist() for batch in batches]

    _, first = updates(0)
    seen = [label for labels in first for label in labels]
    assert len(set(seen)) == len(seen) == 64 and len(first) <= 9
    assert updates(0, micro_batches=4) == updates(0, micro_batches=8) == updates(0) != updates(1)


def test_any_micro_batch_of_a_packed_run_can_be_priced(tmp_path):
    work = workload(read(write(tmp_path, "tagging", sentences())).config)
    for rows in (1, 3):
        assert jax.eval_shape(work.loss_fn, work.params, work.batch(rows)).shape == ()


@pytest.mark.parametrize("keys", [{}, {"batch_size": 6, "micro_batches": 3}], ids=["chosen", "given"])
def test_packed_predictions_are_those_of_each_text_alone(keys, tmp_path):
    texts = sentences(12)
    plain = jax.nn.softmax(publish(tmp_path, classifier(3), "abc")(texts))
    answers = predict(tmp_path, texts, **SMALL | keys)
    assert [(a["text"], a["label"]) for a in answers] == [
        (x, "abc"[p.argmax()]) for x, p in zip(texts, plain)
    ]
    np.testing.assert_allclose([answer["probability"] for answer in answers], plain.max(1), atol=1e-5)


def test_packed_tags_are_those_of_each_sentence_alone(tmp_path):
    texts = [*sentences(12), "", "hot"]
    plain = publish(tmp_path, lambda config: models.BertTagger(config, 3), "abc")(texts).argmax(-1).tolist()
    expected = [["abc"[tag] for tag in tags[1 : len(text.split()) + 1]] for text, tags in zip(texts, plain)]
    assert [answer["labels"] for answer in predict(tmp_path, texts, **SMALL)] == expected


def test_a_blank_line_gets_a_blank_answer(tmp_path, capsys):
    publish(tmp_path, classifier(1))
    (tmp_path / "new.txt").write_text("\nhot\n \nis\n\n")
    flags = "--system", json.dumps(SMALL["system"]), "--execution", "fused"
    assert main(["predict", str(tmp_path), str(tmp_path / "new.txt"), *flags]) == 0
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert [(text, bool(score)) for text, score in lines] == [(x, bool(x)) for x in ("", "hot", "", "is", "")]


@pytest.mark.slow
def test_a_run_trained_on_short_texts_predicts_on_whole_long_ones(tmp_path):
    run = publish(tmp_path / "model", classifier(3), "012")
    path = write(tmp_path, "classification", sentences(6, longest=2))
    config = RunConfig(
        pretrained=tmp_path / "model", data=path, steps=1, learning_rate=1e-9, holdout=0, **SMALL
    )
    assert train(config, tmp_path / "run", progress=False).config.sequence_length == 8
    [answer] = predict(tmp_path / "run", sentences(1))
    assert answer["probability"] == pytest.approx(float(jax.nn.softmax(run(sentences(1))).max()), abs=1e-5)


@pytest.mark.slow
def test_a_packed_run_resumes_bit_for_bit_over_stages(tmp_path):
    path = write(tmp_path, "classification", sentences())
    keys = dict(system=small_system(2), stages=["layer_0"], micro_batches=2, dropout=0.1, decay="constant")
    config = RunConfig(data=path, batch_size=8, steps=11, warmup=0, **TINY_BERT | keys)
    assert train(config, tmp_path / "whole", progress=False).config.pack_texts > 1
    train(config.replace(steps=3), tmp_path / "parts", progress=False)
    train(config, tmp_path / "parts", resume=True, progress=False)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


NUMBERS = data.WordPiece(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(10, 100))])
CONTEXT = " ".join(map(str, range(10, 100)))


@pytest.mark.parametrize(("length", "tokens"), [(16, 9), (16, 40), (64, 40)])
def test_an_answer_of_any_length_is_pointed_at_and_found_again(length, tokens):
    answers = [(3 * at, CONTEXT[3 * at : 3 * (at + tokens) - 1]) for at in range(0, 91 - tokens, 5)]
    questions = [data.Question("", "10 11", CONTEXT, (answer,)) for answer in answers]
    features = data.span_features(NUMBERS, questions, length)
    starts, ends = (np.eye(length)[features.batch[name]] for name in ("start", "end"))
    assert data.best_answers(questions, features, starts, ends, allow_empty=True) == [x for _, x in answers]


def test_the_default_row_holds_the_longest_question_and_answer(tmp_path):
    answers = [{"text": CONTEXT, "answer_start": 0}]
    record = {"question": CONTEXT, "context": f"{CONTEXT} " * 9, "answers": answers}
    (tmp_path / "a.json").write_text(json.dumps(record))
    dataset = read(tmp_path / "a.json", vocab_size=256)
    rows = dataset.fixed_rows(dataset.splits["train"])
    assert rows["labels"][0].tolist() == [92, 181] and not dataset.notes
    assert "1 of 1 questions lose their end" in read(tmp_path / "a.json", sequence_length=64).notes[0]
