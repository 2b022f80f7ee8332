"""Triples as people save them give one graph, and a doubtful file is refused at its line."""

import json

import pytest

from ipujax.data import DataError
from ipujax.data.graphs.formats.triples import read_triples

FACTS = [("Oslo", "in", "Norway"), ("Bergen", "in", "Norway"), ("Norway", "borders", "Sweden")]
MANY = "".join(f"e{i}\tr{i % 2}\te{i + 1}\n" for i in range(30))


def rows(separator, order=(0, 1, 2), end="\n"):
    return "".join(separator.join(fact[i] for i in order) + end for fact in FACTS)


def facts_in(triples):
    return [(triples.entities[h], triples.relations[r], triples.entities[t]) for h, r, t in triples.ids]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", rows("\t")),
        ("a.txt", "# a comment\n\n" + rows("  ", end="\r\n")),
        ("a.txt", "head tail relation\n" + rows(" ", (0, 2, 1))),
        ("a.csv", "\ufeff" + rows(", ")),
        ("a.csv", rows(";", end=";;\n")),
        ("a.csv", "Places;;\nSubject;Predicate;Object\n" + rows(";")),
        ("a.tsv", "target\tsource\ttype\n" + rows("\t", (2, 0, 1))),
        ("a.jsonl", "\n".join(json.dumps(dict(zip("hrt", fact))) for fact in FACTS)),
    ],
)
def test_every_form_gives_the_same_triples(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert facts_in(read_triples(tmp_path / name)) == FACTS


def test_names_may_hold_spaces_and_commas_and_columns_may_be_chosen(tmp_path):
    (tmp_path / "a.txt").write_text("Paris, Texas\tlies in\tthe US\ncup\ttype\tobject\n")
    facts = facts_in(read_triples(tmp_path / "a.txt"))
    assert facts == [("Paris, Texas", "lies in", "the US"), ("cup", "type", "object")]
    (tmp_path / "a.csv").write_text("to,how,what,note\n" + rows(",", (2, 1, 0, 0)))
    with pytest.warns(UserWarning, match="are not read.*'note'"):
        assert facts_in(read_triples(tmp_path / "a.csv", ("what", "how", None))) == FACTS


def test_triples_above_a_header_are_not_skipped_as_a_title(tmp_path):
    (tmp_path / "a.tsv").write_text("cat\tis\tpet\ndog\tis\tpet\nhead\ttype\tobject\nhat\tis\tthing\n")
    with pytest.raises(DataError, match="line 3: this looks like a header"):
        read_triples(tmp_path / "a.tsv")


def test_quotes_are_read_as_in_any_table(tmp_path):
    (tmp_path / "a.tsv").write_text('"Big"_Al\tsang\t"Tea\nBo\tsang\tMilk\n')
    assert facts_in(read_triples(tmp_path / "a.tsv")) == [
        ('"Big"_Al', "sang", '"Tea'),
        ("Bo", "sang", "Milk"),
    ]
    (tmp_path / "a.csv").write_text('Al,sang,"Tea,\nor ""milk"""\n')
    assert facts_in(read_triples(tmp_path / "a.csv")) == [("Al", "sang", 'Tea,\nor "milk"')]


def test_columns_between_spaces_may_be_chosen(tmp_path):
    (tmp_path / "a.txt").write_text("whom how who\n" + rows(" ", (2, 1, 0)))
    assert facts_in(read_triples(tmp_path / "a.txt", ("who", "how", "whom"))) == FACTS


def test_a_relation_that_looks_like_a_slip_is_named(tmp_path):
    (tmp_path / "a.txt").write_text(rows("\t") + "Bod\tIn\tNorway\n")
    with pytest.warns(UserWarning, match="line 4: the relation 'In' differs from 'in' only in case"):
        assert read_triples(tmp_path / "a.txt").relations == ["in", "borders", "In"]


def test_a_mark_for_a_missing_value_is_named(tmp_path):
    (tmp_path / "a.txt").write_text(rows("\t") + "Bod\tin\t#N/A\n")
    with pytest.warns(UserWarning, match="read as names.*'#N/A'"):
        assert read_triples(tmp_path / "a.txt").entities[-1] == "#N/A"


def test_splits_come_from_the_files_of_a_folder_or_from_a_column(tmp_path):
    (tmp_path / "all.csv").write_text("h,r,t,split\na,r,b,train\nb,r,c,Valid\nc,r,d,test\n")
    (tmp_path / "kg").mkdir()
    for name, text in {"train": "a r b", "valid": "b r c", "test": "c r d"}.items():
        (tmp_path / "kg" / f"{name}.txt").write_text(text)
    for triples in map(read_triples, (tmp_path / "all.csv", tmp_path / "kg")):
        assert triples.ids.tolist() == [[0, 0, 1], [1, 0, 2], [2, 0, 3]]
        assert {name: list(rows) for name, rows in triples.splits.items()} == {
            "train": [0],
            "val": [1],
            "test": [2],
        }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\tr\tb\n\nc\tr\n", "line 3: line 1 has 3 fields, and this row has 2"),
        ("a\tr\tb\nc\t\td\n", "line 2: 'relation' is empty"),
        ("a\tr\tb\t-1\n", "line 1: expected the fields head, relation, tail"),
        ("head,tail\na,b\n", "line 1: no column named relation"),
        ("h,r,t,split\na,r,b,train\na,r,c,later\n", "line 3: the split is 'later'"),
        ("drug\teffect\tprotein\n" + MANY, "line 1: this could be a header"),
        (
            "".join(f"e{i} e{i + 1} r{i % 2}\n" for i in range(30)),
            "line 1: the second column looks like entities",
        ),
        ("", "has no rows of data"),
    ],
)
def test_a_doubtful_file_is_refused_at_its_line(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(DataError, match=f"a.txt.*{message}"):
        read_triples(tmp_path / "a.txt")
