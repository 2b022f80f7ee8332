"""Files as people save them give the clean file's result; broken ones give file, line and cause."""

import csv
import io
import json
import pickle
import random
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from ipujax import data

ROWS = [
    ("Where is my card?", "card"),
    ("Café charged me twice, why?", "fee"),
    ('He said "no" to €5', "fee"),
    ("Two lines\nof text", "card"),
    ("It’s late; very late", "card"),
]


def delimited(rows=ROWS, header=("text", "label"), **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return file.getvalue()


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def pairs(examples):
    return [(text, examples.classes[label]) for text, label in zip(examples.texts, examples.labels)]


CLEAN = delimited()
RECORDS = [{"Text": text, "label": label} for text, label in ROWS]
SAVED = {
    "clean.csv": CLEAN,
    **{
        f"{name}.csv": CLEAN.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
    "windows.csv": CLEAN.replace("\n", "\r\n"),
    "mac.csv": CLEAN.replace("\n", "\r").rstrip(),
    "semicolons.csv": delimited(delimiter=";"),
    "named-separator.csv": "sep=|\n" + delimited(delimiter="|"),
    "tabs.tsv": delimited(delimiter="\t"),
    "excel-unicode.txt": delimited(delimiter="\t").encode("utf-16"),
    "quoted.CSV": delimited(quoting=csv.QUOTE_ALL),
    "title.csv": "Tickets, March\n\n" + CLEAN,
    "padded-title.csv": "Tickets;\n;\n" + delimited(delimiter=";"),
    "blank-rows.csv": CLEAN.replace("fee\n", "fee\n\n,\n  \n"),
    "header-case.csv": delimited(header=(" TEXT", "Label ")),
    "other-text-name.csv": "Tickets\n" + delimited(header=("Customer said", "Category")),
    "other-label-name.csv": delimited(header=("text", "team")),
    "pandas-index.csv": delimited([(i, *row) for i, row in enumerate(ROWS)], ("", "text", "label")),
    "empty-columns.csv": delimited([("", *row, "") for row in ROWS], ("", "text", "label", "")),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "list.json": json.dumps(RECORDS, indent=2),
}


@pytest.mark.parametrize("name", SAVED)
def test_saved_forms_give_the_clean_result(name, tmp_path):
    assert pairs(data.read_examples(write(tmp_path, name, SAVED[name]))["train"]) == ROWS


BROKEN = [
    ("a.csv", CLEAN + "one, two,fee\n", 8, "has 2 fields, and this row has 3; put quotes"),
    ("a.csv", "text,label\na, b,x\nc, d,y\ne, f,y\n", 2, "this row has 3"),
    ("a.csv", CLEAN + "cut off", 8, "this row has 1"),
    ("a.csv", CLEAN + '"open,fee\nnext,card\n', 8, "quote is never closed"),
    ("a.csv", 'text,label\n"open,fee\n"next",card\n', 2, "quote is never closed"),
    ("a.csv", CLEAN + "x" * 140_000 + ",fee\n", 8, "limit of 131,072 characters"),
    ("a.tsv", 'text\tlabel\n"a\tx\nb"\ty\nc\tx\n', 2, "could be text, or could join the lines"),
    ("a.csv", CLEAN + "no label,\n", 8, "'label' is empty"),
    ("a.csv", CLEAN + "x,Fee\n", 8, "differs from 'fee' only in case"),
    ("a.csv", CLEAN + "x,#N/A\n", 8, "not a class"),
    ("a.csv", "text,label\na,0\nb,1\nc,l\n", 4, "not a class"),
    ("a.csv", CLEAN + "Total,5\n", 8, "looks like a sum"),
    ("a.csv", CLEAN + CLEAN, 8, "header appears again"),
    ("a.csv", CLEAN.partition("\n")[2], 1, "which column is the text"),
    ("a.csv", "id,label\n1,a\n2,b\n", 1, "which column is the text"),
    ("a.csv", "text,team,mood\na,b,c\n", 1, "which column is the label"),
    ("a.csv", "text,label,Text\na,b,c\n", 1, "2 columns named 'text'"),
    ("a.csv", "text,label\na,x\nb,x\n", None, "at least two"),
    ("a.csv", CLEAN.encode() + "é,fee\n".encode("cp1252"), 8, "0xe9 is not valid UTF-8"),
    ("a.csv", "text,label\nпривет,x\n".encode("cp1251"), 2, "Save the whole file as UTF-8"),
    ("a.csv", "text,label\n", None, "no rows"),
    ("a.csv", "", None, "no rows"),
    ("a.csv", b"PK\x03\x04rest", None, "Excel"),
    ("a.pkl", pickle.dumps(ROWS), None, "pickle"),
    ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b" "label": 0}', 2, "invalid JSON at column 14"),
    ("a.jsonl", '{"text": "a", "label": 1}\n[1]', 2, "must be an object"),
    ("a.jsonl", '{"text": "a", "text": "b", "label": 1}', 1, "'text' appears twice"),
    ("a.jsonl", '{"text": "a", "label": [1, 2]}', 1, "is a list"),
    ("a.json", '[\n{"text": "a", "label": 1},\n{"text": "b", "label": NaN}]', 3, "'label' is empty"),
    ("a.json", "[" * 100_000, 1, "invalid JSON"),
]


@pytest.mark.parametrize(("name", "content", "line", "cause"), BROKEN, ids=[case[3] for case in BROKEN])
def test_broken_files_name_the_place_and_cause(name, content, line, cause, tmp_path):
    path = write(tmp_path, name, content)
    with pytest.raises(data.DataError, match=cause) as caught:
        data.read_examples(path)
    assert str(caught.value).startswith(f"{path}, line {line}: " if line else f"{path}: ")


def test_random_tables_come_back_whole(tmp_path):
    rng = random.Random(0)
    for _ in range(300):
        texts = ["".join(rng.choices('ab ,;|\n"#é', k=rng.randint(1, 9))) for _ in range(rng.randint(2, 6))]
        rows = [(text.strip() or "a", "xy"[i % 2]) for i, text in enumerate(texts)]
        content = delimited(rows, (rng.choice(["text", "said"]), "label"), delimiter=rng.choice(",;\t|"))
        assert pairs(data.read_examples(write(tmp_path, "a.csv", content))["train"]) == rows, content


def test_tsv_without_quoting(tmp_path):
    path = write(tmp_path, "a.tsv", 'label\tsentence\n10\t"Open quote\n2.0\tclosed" here\n1.000e+01\tc\n')
    examples = data.read_examples(path)["train"]
    assert pairs(examples) == [('"Open quote', "10"), ('closed" here', "2"), ("c", "10")]
    assert examples.classes == ("2", "10")


def test_columns_can_be_chosen(tmp_path):
    path = write(tmp_path, "a.csv", "text,Full Body,label,Team\na,b,c,d\ne,f,g,h\n")
    assert pairs(data.read_examples(path, "full_body", "team")["train"]) == [("b", "d"), ("f", "h")]
    assert data.read_documents(path, "Full Body") == {"train": ["b", "f"]}
    with pytest.raises(data.DataError, match="did you mean 'team'"):
        data.read_examples(path, label_column="teem")


def test_a_folder_gives_splits_with_the_training_classes(tmp_path):
    write(tmp_path, "Train.csv", CLEAN)
    write(tmp_path, "my-dev.jsonl", '{"text": "a", "label": "fee"}')
    write(tmp_path, "categories.json", '["card", "fee"]')
    write(tmp_path, "._Train.csv", b"\0\0")
    splits = data.read_examples(tmp_path)
    assert list(splits) == ["train", "val"] and splits["val"].labels.tolist() == [1]
    write(tmp_path, "test.csv", "text,label\na,card\nb,loan\n")
    with pytest.raises(
        data.DataError, match=r"test\.csv, line 3: the label 'loan' is not among the 2 classes"
    ):
        data.read_examples(tmp_path)
    (tmp_path / "test.csv").rename(tmp_path / "more.csv")
    with pytest.warns(UserWarning, match=r"not read.*more\.csv"):
        data.read_examples(tmp_path)


def test_plain_text_and_unlabelled_input(tmp_path):
    path = write(tmp_path, "a.txt", "One \r\ntwo\r\n \r\n\r\nThree\r\n".encode("utf-16"))
    assert data.read_documents(path) == {"train": ["One \ntwo", "Three"]}
    assert data.read_examples(path, labelled=False)["train"].texts == ["One", "two", "", "", "Three"]
    column = write(tmp_path, "b.csv", 'text\n"a, b"\nc; d\ne; f\n')
    assert data.read_examples(column, labelled=False)["train"].texts == ["a, b", "c; d", "e; f"]
    tasks = [data.text_task(file) for file in (path, column, write(tmp_path, "c.csv", CLEAN))]
    assert tasks == ["mlm", "mlm", "classification"]


def test_missing_and_oversized_files(tmp_path):
    with pytest.raises(data.DataError, match="no such file"):
        data.text_task(tmp_path / "absent")
    with pytest.raises(data.DataError, match=r"holds no \.csv"):
        data.read_examples(tmp_path)
    with open(tmp_path / "big.txt", "wb") as file:
        file.truncate(2**28 + 1)
    with pytest.raises(data.DataError, match="268,435,457 bytes, and the limit is 268,435,456"):
        data.read_documents(tmp_path / "big.txt")


def test_memory_follows_the_file_and_not_its_longest_row(tmp_path):
    rows = [
        (f"row {i} of a file about cards and fees, as long as most", f"class {i % 77}") for i in range(5000)
    ]
    path = write(tmp_path, "a.csv", delimited([*rows, ("long " * 20_000, "class 0")]))
    tracemalloc.start()
    data.read_examples(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * path.stat().st_size


CONTEXT = "The café opened in 1999."
QUESTIONS = [data.Question("a", "When?", CONTEXT, ((19, "1999"),)), data.Question("b", "Who?", CONTEXT)]


def squad(context=CONTEXT, start=19):
    answered = {"id": "a", "question": "When?", "answers": [{"text": "1999", "answer_start": start}]}
    qas = [answered, {"id": "b", "question": "Who?", "answers": [], "is_impossible": True}]
    return json.dumps({"data": [{"paragraphs": [{"context": context, "qas": qas}]}]}, indent=1)


FLAT = "\n".join(
    json.dumps(
        q._asdict()
        | {"answers": {"answer_start": [a[0] for a in q.answers], "text": [a[1] for a in q.answers]}}
    )
    for q in QUESTIONS
)


@pytest.mark.parametrize("content", [squad(), squad(start="19"), FLAT])
def test_squad(content, tmp_path):
    path = write(tmp_path, "a.json", content)
    assert data.text_task(path) == "span"
    assert data.read_questions(path) == {"train": QUESTIONS}


def test_squad_with_accents_split_after_the_characters_were_counted(tmp_path):
    path = write(tmp_path, "a.json", squad(CONTEXT.replace("é", "e\u0301")))
    assert data.read_questions(path)["train"][0] == QUESTIONS[0]


def test_broken_squad(tmp_path):
    path = write(tmp_path, "a.json", squad(start=17))
    with pytest.raises(data.DataError, match=r"line 9: .*qas\[0\] \(id a\).* the context has 'n 19'"):
        data.read_questions(path)
    assert data.read_questions(path, labelled=False)["train"][0].answers == ()
    with pytest.raises(data.DataError, match=r"'context' in data\[0\]\.paragraphs\[0\] must be text"):
        data.read_questions(write(tmp_path, "a.json", squad(context=None)))


def test_readers_do_not_import_jax():
    subprocess.run(
        [sys.executable, "-c", "import sys, ipujax.data; assert 'jax' not in sys.modules"], check=True
    )


@pytest.mark.shared
def test_banking77():
    folder = Path(__file__).parents[3] / "shared" / "data" / "banking77"
    for name, examples in data.read_examples(folder).items():
        with open(folder / f"{name}.csv", encoding="utf-8", newline="") as file:
            rows = [
                (row["text"].strip().replace("\r\n", "\n"), row["category"]) for row in csv.DictReader(file)
            ]
        assert pairs(examples) == rows and len(rows) == {"train": 10_003, "test": 3080}[name]


def test_the_training_file_can_be_predicted_with_the_same_columns(tmp_path):
    (path := tmp_path / "rows.csv").write_text("Comment,Mood\nit works,glad\nit broke,sad\n")
    assert data.read_examples(path, None, "Mood", labelled=False)["train"].texts == ["it works", "it broke"]
    path.write_text("text\nit works\n")
    assert data.read_examples(path, None, "Mood", labelled=False)["train"].texts == ["it works"]
