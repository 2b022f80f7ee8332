"""Data sets in the shapes in which they are published: nothing in them is left out or misread in silence."""

import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ipujax import data, reading

pytestmark = pytest.mark.filterwarnings("error")


def table(path, header, rows, separator=","):
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in [header, *rows]), "utf-8")
    return path


def labelled(examples):
    return [(text, examples.classes[label]) for text, label in zip(examples.texts, examples.labels)]


def notes(labels):
    return [(f"note {i}", label) for i, label in enumerate(labels)]


@pytest.mark.parametrize(
    "header",
    [
        ("index", "question", "sentence", "label"),
        ("idx", "premise", "hypothesis", "label"),
        ("id", "Sentence1", "Sentence2", "gold_label"),
        ("qid1", "question1", "question2", "is_duplicate"),
        ("#1 ID", "#1 String", "#2 String", "Quality"),
        ("pair_ID", "sentence_A", "sentence_B", "verdict"),
    ],
)
def test_both_halves_of_a_pair_are_read(header, tmp_path):
    path = table(tmp_path / "a.tsv", header, [(0, "Is it?", "It is.", "y"), (1, "Why?", "So.", "n")], "\t")
    assert data.text_task(path) == "classification"
    assert labelled(data.read_examples(path)["train"]) == [
        (("Is it?", "It is."), "y"),
        (("Why?", "So."), "n"),
    ]
    assert data.read_examples(path, None, header[-1], labelled=False)["train"].texts[0] == (
        "Is it?",
        "It is.",
    )


def test_a_column_that_is_not_read_is_named_and_can_be_chosen(tmp_path):
    path = table(tmp_path / "a.csv", ("label", "title", "content"), [(0, "Bad", "Broke"), (1, "Good", "Ok")])
    with pytest.warns(UserWarning, match="read 'content' and 'label', and not 'title'.*pair_column"):
        assert data.read_examples(path)["train"].texts == ["Broke", "Ok"]
    with pytest.warns(UserWarning, match="not 'title'"):
        data.read_documents(path)
    assert data.read_examples(path, "title", pair_column="content")["train"].texts[0] == ("Bad", "Broke")
    assert data.read_examples(path, pairs=True)["train"].texts[0] == ("Broke", "Bad")
    with pytest.raises(data.DataError, match="both halves"):
        data.read_examples(path, "title", pair_column="Title")


def test_pairs_can_be_declined_and_every_split_must_have_them(tmp_path):
    path = table(tmp_path / "train.csv", ("question", "sentence", "label"), [("a", "b", 0), ("c", "d", 1)])
    with pytest.warns(UserWarning, match="not 'question'"):
        assert data.read_examples(path, pairs=False)["train"].texts == ["b", "d"]
    table(tmp_path / "dev.csv", ("sentence", "label"), notes([0, 1]))
    with pytest.raises(data.DataError, match=r"dev\.csv.*second half"):
        data.read_examples(tmp_path)


def test_plain_text_holds_no_pairs(tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    with pytest.raises(data.DataError, match="pairs need a table"):
        data.read_examples(tmp_path / "a.txt", labelled=False, pairs=True)


def test_fractions_mean_regression(tmp_path):
    rows = [(f"a {i}", f"b {i}", i / 4) for i in range(20)]
    path = table(tmp_path / "a.csv", ("sentence1", "sentence2", "score"), rows)
    assert data.text_task(path) == "regression"
    examples = data.read_examples(path, regression=True)["train"]
    assert (examples.labels.tolist(), examples.classes) == ([row[2] for row in rows], ("score",))
    assert (
        data.text_task(table(tmp_path / "b.csv", ("text", "label"), notes(["1.0", "2.0"])))
        == "classification"
    )
    table(path, ("sentence1", "sentence2", "score"), [*rows, ("a", "b", "high")])
    assert data.text_task(path) == "regression"
    with pytest.raises(data.DataError, match="line 22: 'score' is 'high'"):
        data.read_examples(path, regression=True)


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        (("index", "sentence"), [(0, "a"), (1, "b")]),
        (("sentence", "label"), notes([-1, -1])),
        (("sentence", "label"), notes(["", ""])),
        (("sentence", "label"), notes(["NA", "NA"])),
    ],
)
@pytest.mark.parametrize("regression", [False, True])
def test_a_test_file_without_labels_is_named_and_left_out(header, rows, regression, tmp_path):
    table(tmp_path / "train.csv", ("sentence", "label"), notes([0, 1, 0]))
    table(tmp_path / "test.csv", header, rows)
    with pytest.warns(UserWarning, match=r"test\.csv"):
        assert list(data.read_examples(tmp_path, regression=regression)) == ["train"]


@pytest.mark.parametrize(
    ("labels", "mark"), [([0, 1, 2] * 3, -1), ([0, 1] * 9, -1), (["yes", "no"], -1), (["yes", "no"], "-")]
)
def test_a_mark_for_no_label_is_not_a_class(labels, mark, tmp_path):
    path = table(tmp_path / "a.csv", ("text", "label"), [("unsure", mark), *notes(labels)])
    with pytest.warns(UserWarning, match=f"1 of {len(labels) + 1} rows are left out: the label {mark} "):
        examples = data.read_examples(path)["train"]
    assert labelled(examples) == notes(map(str, labels)) and str(mark) not in examples.classes


@pytest.mark.parametrize("classes", [("-1", "1"), ("-2", "-1", "0", "1", "2"), ("+", "-")])
def test_the_low_end_of_a_scale_is_a_class(classes, tmp_path):
    path = table(tmp_path / "a.csv", ("text", "label"), notes(classes))
    assert data.read_examples(path)["train"].classes == classes


def test_a_common_minus_one_beside_zero_and_one_is_a_class_with_a_note(tmp_path):
    with pytest.warns(UserWarning, match="read as a class"):
        examples = data.read_examples(table(tmp_path / "a.csv", ("text", "label"), notes([-1, 0, 1])))
    assert examples["train"].classes == ("-1", "0", "1")


@pytest.mark.parametrize(
    ("slip", "cause"),
    [
        ("NA", "missing value"),
        ("N/A", "missing value"),
        ("spam.", "differs from 'spam' only by a full stop"),
        ("spam。", "differs from 'spam'"),
        ("ｓｐａｍ", "differs from 'spam'"),
        ("Spam", "only in case"),
    ],
)
def test_a_slip_is_refused_at_its_own_line(slip, cause, tmp_path):
    path = table(tmp_path / "a.csv", ("text", "label"), notes([slip, "spam", "ham", "spam"]))
    with pytest.raises(data.DataError, match=f"line 2: the label '{slip}' .*{cause}"):
        data.read_examples(path)


def test_a_file_of_labels_goes_with_its_file_of_texts(tmp_path):
    for split in ("train", "test"):
        (tmp_path / f"{split}_text.txt").write_text("one, two\nthree\nfour\n")
    (tmp_path / "train_labels.txt").write_text("1\n0\n1\n")
    assert data.text_task(tmp_path) == "classification"
    with pytest.warns(UserWarning, match=r"test_text\.txt: has no labels"):
        splits = data.read_examples(tmp_path)
    assert labelled(splits["train"]) == [("one, two", "1"), ("three", "0"), ("four", "1")]
    for path in (tmp_path, tmp_path / "train_text.txt"):
        with pytest.warns(UserWarning, match=r"labels in train_labels\.txt"):
            assert data.read_documents(path)["train"] == ["one, two\nthree\nfour"]
    (tmp_path / "test_labels.txt").write_text("1\n0\n")
    with pytest.raises(data.DataError, match=r"has 2 labels for the 3 lines of test_text\.txt"):
        data.read_examples(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.csv.gz", "text;label\né;x\nb;y\n"),
        ("train.jsonl.gz", '{"text": "é", "label": "x"}\n{"text": "b", "label": "y"}'),
    ],
)
def test_gzip(name, content, tmp_path):
    packed = gzip.compress(content.encode())
    (tmp_path / name).write_bytes(packed)
    assert data.text_task(tmp_path) == "classification"
    assert labelled(data.read_examples(tmp_path)["train"]) == [("é", "x"), ("b", "y")]
    (tmp_path / name).write_bytes(packed[:-6])
    with pytest.raises(data.DataError, match="not a whole gzip file"):
        data.read_examples(tmp_path)
    (tmp_path / name).write_text(content, "utf-8")  # as a browser that unpacked it leaves it
    (tmp_path / name).with_suffix("").write_text(content, "utf-8")
    assert len(data.read_examples(tmp_path)["train"]) == 2


def test_the_limit_applies_to_what_a_file_unpacks_to(tmp_path, monkeypatch):
    (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a" * 2000))
    with pytest.raises(data.DataError, match="unpacks to more than the limit of 1,000"):
        reading.read_text(path, 1000)
    monkeypatch.setattr("ipujax.data.tables.records.MAX_FILE_BYTES", 10_000)
    pq.write_table(pa.table({"text": ["a" * 100] * 500}), tmp_path / "a.parquet")
    with pytest.raises(data.DataError, match="unpacks to more than the limit of 10,000"):
        data.read_documents(tmp_path / "a.parquet")


def parquet(path, columns, **features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns, metadata=metadata), path)
    return path


def test_parquet_shards_with_named_classes_and_a_withheld_test_split(tmp_path):
    names = {"names": ["negative", "positive"], "_type": "ClassLabel"}
    for name, texts, labels in [
        ("train-00000-of-00002", ["good"], [1]),
        ("train-00001-of-00002", ["bad"], [0]),
        ("validation-00000-of-00001", ["fine"], [1]),
        ("test-00000-of-00001", ["so"], [-1]),
    ]:
        parquet(tmp_path / f"{name}.parquet", {"idx": [0], "sentence": texts, "label": labels}, label=names)
    with pytest.warns(UserWarning, match="test-00000"):
        splits = data.read_examples(tmp_path)
    assert {name: labelled(part) for name, part in splits.items()} == {
        "train": [("good", "positive"), ("bad", "negative")],
        "val": [("fine", "positive")],
    }


def test_parquet_of_tags_and_of_questions(tmp_path):
    tags = {"feature": {"names": ["O", "B-LOC"]}, "_type": "Sequence"}
    path = parquet(tmp_path / "a.parquet", {"tokens": [["to", "Oslo"]], "ner_tags": [[0, 1]]}, ner_tags=tags)
    assert data.text_task(path) == "tagging"
    assert data.read_sentences(path) == {"train": [data.Sentence(("to", "Oslo"), ("O", "B-LOC"))]}
    answers = [{"text": ["Oslo"], "answer_start": [3]}]
    parquet(path, {"id": ["a"], "question": ["Where?"], "context": ["To Oslo"], "answers": answers})
    assert data.text_task(path) == "span"
    assert data.read_questions(path)["train"] == [data.Question("a", "Where?", "To Oslo", ((3, "Oslo"),))]


def test_broken_parquet(tmp_path):
    path = parquet(tmp_path / "a.parquet", {"text": ["a", None], "label": [0, 1]})
    with pytest.raises(data.DataError, match=r"a\.parquet, row 2: 'text' is empty"):
        data.read_examples(path)
    (tmp_path / "a.csv").write_bytes(path.read_bytes())
    with pytest.raises(data.DataError, match=r"ends in \.parquet"):
        data.read_examples(tmp_path / "a.csv")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(data.DataError, match="not a whole Parquet file"):
        data.read_examples(path)


def question(path, **fields):
    path.write_text(json.dumps({"id": "a", "question": "Where?", "context": "It is on the shelf."} | fields))
    return path


@pytest.mark.parametrize(("text", "start"), [(" the shelf", 9), ("the shelf", 8), ("the shelf ", 9)])
def test_an_answer_that_is_off_by_a_space(text, start, tmp_path):
    path = question(tmp_path / "a.json", answers=[{"text": text, "answer_start": start}])
    assert data.read_questions(path)["train"][0].answers == ((9, "the shelf"),)


@pytest.mark.parametrize("withheld", [{}, {"answers": []}, {"answers": {"text": [], "answer_start": []}}])
def test_questions_whose_answers_are_withheld(withheld, tmp_path):
    question(tmp_path / "train.json", answers=[{"text": "It", "answer_start": 0}])
    question(tmp_path / "test.json", **withheld)
    with pytest.warns(UserWarning, match=r"test\.json: has no answers"):
        assert list(data.read_questions(tmp_path)) == ["train"]


def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path):
    rng = random.Random(0)
    scripts = [
        "abc def,\n",
        "éàüßÉ",
        "€’“…½",
        "中文한국어",
        "🙂👍🏽",
        "абвГД",
        "हिन्दी",
        "!@#~{}",
        "\x1b\x0c\u200b",
        "ÃÂ",
    ]
    for _ in range(200):
        letters = "".join(rng.sample(scripts, 2)) + scripts[0] * rng.randint(0, 3)
        text = "".join(rng.choices(letters, k=rng.randint(1, 80)))
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
            (tmp_path / "a.txt").write_bytes(text.encode(encoding))
            assert reading.read_text(tmp_path / "a.txt") == text, encoding
