"""With nothing set, text is read whole and for the task that it is meant for."""

import csv
import json
import random

import pytest
from data.tokenizer_samples import write_byte_level, write_wordpiece

from ipujax import data
from ipujax.data.tokenizers.unigram import build_unigram

pytestmark = pytest.mark.filterwarnings("error")

CODE = "    def boil(self):\n\tif Hot:  \n\n            return 'é'"
REVIEWS = [(f"Review {i}, at last", ["good", "bad"][i % 2]) for i in range(12)]


def table(path, rows, separator=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    return path


def with_labels(folder, labels, name="label"):
    return table(folder / "a.csv", [("text", name), *((f"note {i}", x) for i, x in enumerate(labels))])


def test_documents_keep_their_whitespace_and_empty_ones_are_left_out(tmp_path):
    texts = ["", CODE + "\n", " \n", " b"]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    table(tmp_path / "a.csv", [("id", "text"), *enumerate(texts)])
    for name in ("a.jsonl", "a.csv"):
        assert data.read_documents(tmp_path / name) == {"train": [CODE + "\n", " b"]}


def test_a_blank_line_inside_a_block_does_not_end_a_decoders_document(tmp_path):
    (tmp_path / "a.txt").write_text(f"\n{CODE}\n\n    next\n", "utf-8")
    (tmp_path / "empty.txt").write_text("\n")
    assert data.read_documents(tmp_path, whole_blocks=True)["train"] == [CODE, "    next"]
    assert data.read_documents(tmp_path)["train"] == [*CODE.split("\n\n"), "    next"]
    with pytest.raises(data.DataError, match="has no text"):
        data.read_documents(tmp_path / "empty.txt")


@pytest.mark.parametrize("separator", "\t,;|")
def test_a_table_named_txt_is_a_table(separator, tmp_path):
    for name in ("train.txt", "test.txt"):
        path = table(tmp_path / name, [("Sentence", "Label"), *REVIEWS], separator)
    texts = [text for text, _ in REVIEWS]
    assert data.text_task(tmp_path) == "classification"
    assert [part.texts for part in data.read_examples(tmp_path).values()] == [texts, texts]
    assert data.read_examples(path, labelled=False)["train"].texts == texts
    assert data.read_documents(path)["train"] == texts
    with pytest.raises(data.DataError, match="looks like a table with labels"):
        data.text_task(table(path, REVIEWS, separator))


@pytest.mark.parametrize("title", ["Reviews\nof March\nby shop\n\n", "Reviews\t\n\t\n"])
def test_a_table_named_txt_may_have_a_title(title, tmp_path):
    (tmp_path / "a.txt").write_text(f"{title}text\tlabel\nfine\t1\nso so\t0\nfair\t0\nbad\t−1\n", "utf-8")
    assert data.text_task(tmp_path / "a.txt") == "classification"
    with pytest.warns(UserWarning, match="label -1 is common"):
        assert data.read_examples(tmp_path / "a.txt")["train"].classes == ("-1", "0", "1")


def test_records_named_txt_are_a_table(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(json.dumps({"text": a, "label": b}) for a, b in REVIEWS))
    assert data.text_task(tmp_path / "a.txt") == "classification"


@pytest.mark.parametrize(
    "text", ["Question, my lord?\nAsk, then.\n" * 9, "\tx = 1\n\ty = 2\n" * 9, "a = 1;\nb = 2;\n" * 9]
)
def test_prose_with_separators_is_still_prose(text, tmp_path):
    (tmp_path / "a.txt").write_text(text)
    assert data.text_task(tmp_path / "a.txt") == "mlm"


@pytest.mark.parametrize(
    ("labels", "name", "task"),
    [
        (random.Random(0).sample(range(10**6), 90), "label", "regression"),
        ([100 * i for i in range(1, 9)], "price", "regression"),
        (range(18, 90), "age", "regression"),
        ([1, 2, 3, 4, 5] * 9, "stars", "classification"),
        ([200, 404, 500] * 9, "status", "classification"),
        ([*range(77)] * 3, "label", "classification"),
    ],
)
def test_whole_numbers_are_classes_only_if_they_repeat_or_number_them(labels, name, task, tmp_path):
    assert data.text_task(with_labels(tmp_path, labels, name)) == task


@pytest.mark.parametrize(("labels", "name"), [(range(0, 9000, 100), "target"), (range(100), "score")])
def test_many_whole_numbers_that_repeat_are_not_guessed_at(labels, name, tmp_path):
    with pytest.raises(data.DataError, match="set task to regression or to classification"):
        data.text_task(with_labels(tmp_path, [*labels] * 4, name))


@pytest.mark.parametrize("others", [[0, 1, 2], range(40), ["fees", "cards"]])
def test_a_minus_one_as_common_as_the_classes_is_one(others, tmp_path):
    path = with_labels(tmp_path, [-1, *others] * 5)
    with pytest.warns(UserWarning, match="read as a class"):
        examples = data.read_examples(path)["train"]
    assert len(examples) == 5 + 5 * len(others) and examples.classes[0] == "-1"
    with pytest.warns(UserWarning, match="5 of .* rows are left out"):
        assert len(data.read_examples(path, classes=examples.classes[1:])["train"]) == 5 * len(others)


def test_a_test_file_of_minus_ones_is_withheld_even_where_that_is_a_class(tmp_path):
    with_labels(tmp_path, [-1, 1]).rename(tmp_path / "train.csv")
    with_labels(tmp_path, [-1, -1]).rename(tmp_path / "test.csv")
    with pytest.warns(UserWarning, match="so it is not scored"):
        assert list(data.read_examples(tmp_path)) == ["train"]


def test_given_classes_are_taken_as_they_are(tmp_path):
    examples = data.read_examples(with_labels(tmp_path, ["EU", "NA"]), classes=("NA", "EU"))["train"]
    assert examples.labels.tolist() == [1, 0]


def test_a_suffix_may_name_the_split(tmp_path):
    for suffix, count in (("train", 4), ("testa", 3), ("testb", 2)):
        (tmp_path / f"ned.{suffix}").write_text("In O\nGent B-LOC\n\n" * count)
    assert data.text_task(tmp_path) == "tagging"
    counts = {name: len(part) for name, part in data.read_sentences(tmp_path).items()}
    assert counts == {"train": 4, "val": 3, "test": 2}


def test_a_built_vocabulary_keeps_case_and_accents():
    texts = ["Co", "CO", "co", "có"]
    tokenizer = data.WordPiece.build(texts)
    assert [tokenizer.decode(ids) for ids in tokenizer.encode(texts)] == texts


@pytest.mark.parametrize(("vocab_size", "text"), [(64, CODE), (600, "Unseen:\r\n\t中文 🙂")])
def test_a_decoders_built_vocabulary_loses_nothing(vocab_size, text, tmp_path):
    documents = [CODE, "boil it", "boil that"]
    built = build_unigram(documents, vocab_size)
    assert len(built) <= vocab_size and built.vocab == build_unigram(documents[::-1], vocab_size).vocab
    built.save(tmp_path)
    tokenizer = data.Tokenizer.load(tmp_path)
    assert tokenizer.decode(tokenizer.encode_prompts([text])[0]) == f"<s>{text}"
    assert len(tokenizer.encode(["boil"])[0]) == 1


def test_a_prompt_gets_one_opening_token(tmp_path):
    tokenizer = data.Tokenizer.load(write_byte_level(tmp_path))
    bare, opened = tokenizer.encode_prompts(["hot", "<s>hot"])
    assert bare.tolist() == opened.tolist() and tokenizer.decode(bare) == "<s>hot"


def test_a_chat_template_is_saved_again(tmp_path):
    (write_wordpiece(tmp_path, chat_template="older") / "chat_template.jinja").write_text("{{ a }}\n")
    data.Tokenizer.load(tmp_path).save(tmp_path / "again")
    assert json.loads((tmp_path / "again/tokenizer_config.json").read_text())["chat_template"] == "{{ a }}\n"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("tokenizer_class", "BertJapaneseTokenizer"),
        ("tokenizer_class", "Own"),
        ("split_special_tokens", True),
    ],
)
def test_rules_that_are_not_followed_are_refused_by_name(key, value, tmp_path):
    with pytest.raises(data.DataError, match=key):
        data.Tokenizer.load(write_wordpiece(tmp_path, **{key: value}))


def test_a_tokenizer_class_in_the_models_configuration_counts_too(tmp_path):
    (write_wordpiece(tmp_path) / "config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    with pytest.raises(data.DataError, match="BertJapaneseTokenizer"):
        data.Tokenizer.load(tmp_path)
