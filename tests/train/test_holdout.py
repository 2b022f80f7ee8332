"""Nothing that is scored, nor a duplicate of it, is trained on or learned from."""

import json
import random

import numpy as np
import pytest
from train.samples import SMALL, TINY_BERT

from ipujax.train import RunConfig, train
from ipujax.train.loading import load
from ipujax.train.tasks.duplicates import same_pairs, same_texts

SPELLINGS = (str, str.upper, lambda text: text.replace(" ", "  "), lambda text: f"{text.title()}!")


def words(rng, count=3):
    return " ".join("".join(rng.choices("abcdefgh", k=5)) for _ in range(count))


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def question(context, number):
    answers = {"text": [context[:5]], "answer_start": [0]}
    return {"question": f"which {number}", "context": context, "answers": answers}


RECORDS = {
    "classes": lambda text, origin, copy: {"text": text, "label": origin % 3},
    "scores": lambda text, origin, copy: {"text": text, "label": origin + 0.5},
    "premises": lambda text, origin, copy: {
        "premise": text,
        "hypothesis": f"{origin} {copy}",
        "label": origin % 2,
    },
    "swapped": lambda text, origin, copy: {
        "sentence1": text if copy % 2 else "so",
        "sentence2": "so" if copy % 2 else text,
        "label": origin % 2,
    },
    "tags": lambda text, origin, copy: {"tokens": text.split(), "tags": ["O", "B-X", "O"]},
    "questions": lambda text, origin, copy: question(text, copy),
}


def copies(kind, count=40):
    """Each of so many texts comes in four spellings, so item `i` is a copy of text `i // 4`."""
    rng = random.Random(0)
    texts = [words(rng) for _ in range(count)]
    return [
        RECORDS[kind](spell(x), i, copy) for i, x in enumerate(texts) for copy, spell in enumerate(SPELLINGS)
    ]


@pytest.mark.parametrize("folds", [None, 3])
@pytest.mark.parametrize("kind", RECORDS)
def test_copies_and_shared_passages_stay_on_one_side(tmp_path, kind, folds):
    datasets = load(RunConfig(data=write(tmp_path / "a.jsonl", copies(kind)), folds=folds, **TINY_BERT))
    for dataset in datasets:
        trained, scored = dataset.splits["train"], dataset.splits["test"]
        assert not set(trained // 4) & set(scored // 4) and len(trained) + len(scored) == 160
        assert len(scored) in ((52, 56) if folds else (16,)) and dataset.config == datasets[0].config


def test_texts_are_the_same_in_any_case_width_or_accent():
    groups = same_texts(["Café au lait.", "cafe\u0301 AU\u00a0lait", "ｃａｆｅ au lait\u200b", "cafe au thé"])
    assert groups.tolist() == [0, 0, 0, 1]


def test_a_few_topics_do_not_join_all_pairs():
    pairs = [(f"note {i // 3}", f"topic {i % 3}") for i in range(90)]
    groups = same_pairs(pairs, by_halves=True).reshape(30, 3)
    assert (groups == groups[:, :1]).all() and len(set(groups[:, 0])) == 30


def test_training_gives_up_what_a_test_file_repeats(tmp_path):
    records = copies("classes")
    write(tmp_path / "train.jsonl", records[::4])
    write(tmp_path / "test.jsonl", [*records[1:12:4], {"text": "new", "label": 0}])
    [dataset] = load(RunConfig(data=tmp_path, **TINY_BERT))
    assert dataset.splits["train"].tolist() == list(range(3, 40)) and len(dataset.splits["test"]) == 4
    assert any("3 of 40 training items are left out" in note for note in dataset.notes)


def test_a_copy_of_the_training_file_is_not_scored(tmp_path):
    for name in ("train", "test"):
        write(tmp_path / f"{name}.jsonl", copies("questions", 3))
    [dataset] = load(RunConfig(data=tmp_path, **TINY_BERT))
    assert {name: len(items) for name, items in dataset.splits.items()} == {"train": 12}


@pytest.mark.parametrize("model", ["bert", "decoder"])
@pytest.mark.parametrize("separator", ["\n\n", "\n"], ids=["documents", "one document"])
def test_held_out_text_is_in_neither_training_nor_the_vocabulary(tmp_path, model, separator):
    """Each line has a letter of its own, and is longer than a row."""
    letters = [chr(0x4E00 + i) for i in range(40)]
    lines = [" ".join(letter * 110) for letter in letters]
    (tmp_path / "a.txt").write_text(separator.join(lines * 2 if separator == "\n\n" else lines), "utf-8")
    config = RunConfig(model=model, data=tmp_path / "a.txt", sequence_length=32, **TINY_BERT)
    [dataset] = load(config.replace(vocab_size=512))
    seen = dataset.tokenizer.decode(dataset.fixed_rows(dataset.splits["train"])["labels"].ravel())
    known = dataset.tokenizer.decode(range(len(dataset.tokenizer)))
    alone = [dataset.tokenizer.encode([letter])[0] for letter in letters]
    in_vocabulary = {
        x for x, ids in zip(letters, alone) if x in known and x in dataset.tokenizer.decode(ids[-1:])
    }
    assert (
        len(dataset.splits["test"]) and in_vocabulary == set(letters) & set(seen) and len(in_vocabulary) == 36
    )


def test_each_fold_has_the_vocabulary_and_the_scale_of_its_own_training_texts(tmp_path):
    records = [{"text": chr(0x4E00 + i), "label": i**2 + 0.5} for i in range(12)]
    for dataset in load(RunConfig(data=write(tmp_path / "a.jsonl", records), folds=3, **TINY_BERT)):
        trained = [records[item] for item in dataset.splits["train"]]
        assert {x["text"] for x in records} & set(dataset.tokenizer.vocab) == {x["text"] for x in trained}
        targets = [x["label"] for x in trained]
        assert (dataset.names["mean"], dataset.names["scale"]) == pytest.approx(
            (np.mean(targets), np.std(targets))
        )


def repeated_paths(path, **labels):
    """Twenty paths of four nodes, three times each: with their nodes shuffled, and moved and turned."""
    rng = np.random.default_rng(0)
    features, positions = (np.repeat(rng.normal(size=(20, 4, 3)), 3, axis=0) for _ in range(2))
    positions = positions @ np.linalg.qr(rng.normal(size=(60, 3, 3)))[0] + rng.normal(size=(60, 1, 3))
    places = rng.permuted(np.arange(240).reshape(60, 4), axis=1)
    order = np.argsort(places.ravel())
    nodes = {"features": features.reshape(-1, 3)[order], "positions": positions.reshape(-1, 3)[order]}
    edges = {"senders": places[:, :-1].ravel(), "receivers": places[:, 1:].ravel()}
    np.savez(path, node_graph=np.arange(240) // 4, **nodes, **edges, **labels)
    return path


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("model", ["gin", "schnet"])
def test_repeated_graphs_stay_on_one_side_and_out_of_the_scale(tmp_path, model):
    targets = np.arange(60.0)[:, None] ** 2 + 0.5
    for dataset in load(
        RunConfig(model=model, data=repeated_paths(tmp_path / "a.npz", targets=targets), folds=4)
    ):
        trained, scored = dataset.splits["train"], dataset.splits["test"]
        assert len(scored) == 15 and not set(trained // 3) & set(scored // 3)
        assert dataset.names["mean"] == pytest.approx([targets[trained].mean()])


def test_the_nodes_of_repeated_graphs_stay_with_their_copies(tmp_path):
    [dataset] = load(
        RunConfig(model="gcn", data=repeated_paths(tmp_path / "a.npz", labels=np.arange(240) % 2))
    )
    trained, scored = (set(dataset.graphs.nodes[dataset.splits[name], 0]) for name in ("train", "test"))
    assert len(scored) == 8 and not trained & scored


def test_a_pair_that_was_linked_before_is_not_scored(tmp_path):
    ends = np.random.default_rng(0).integers(25, size=(300, 2))
    (tmp_path / "a.csv").write_text(
        "source,target,time\n" + "".join(f"{a},{b},{t}\n" for t, (a, b) in enumerate(ends))
    )
    [dataset] = load(RunConfig(model="gcn", task="link", data=tmp_path / "a.csv"))
    pairs = {
        name: set(map(frozenset, zip(dataset.links.sources[items], dataset.links.targets[items])))
        for name, items in dataset.splits.items()
    }
    assert pairs["val"] and pairs["test"] and not pairs["train"] & (pairs["val"] | pairs["test"])


def test_a_decoders_perplexity_is_that_of_its_held_out_tokens(tmp_path):
    [dataset] = load(
        RunConfig(
            model="decoder",
            data=write(tmp_path / "a.jsonl", [{"text": x["text"]} for x in copies("classes")]),
            **TINY_BERT,
        )
    )
    rows = dataset.fixed_rows(dataset.splits["test"])
    outputs = {"loss": np.where(rows["weights"] > 0, np.log(7), 99)}
    assert dataset.metrics(dataset.splits["test"], rows, outputs)["perplexity"] == pytest.approx(7)


@pytest.mark.slow
def test_random_labels_score_at_chance(tmp_path):
    sizes = dict(layers=1, hidden=32, vocab_size=1024, steps=150, learning_rate=5e-3, holdout=0.3)
    config = RunConfig(data=write(tmp_path / "a.jsonl", copies("classes", 60)), **sizes, **SMALL)
    metrics = train(config, tmp_path / "run", progress=False).metrics
    assert metrics["train_loss"] < 0.3 and metrics["test_accuracy"] < 0.6
