"""Several labels for a text, and pairs without labels, as people save them."""

import numpy as np
import pyarrow.parquet
import pytest

from ipujax import data

MARKS = [[1, 1], [0, 1], [0, 0]]


def written(folder, text, name="a.csv"):
    (folder / name).write_text(text)
    return folder / name


def column(*cells):
    return "text\tlabels\n" + "".join(f"t{i}\t{cell}\n" for i, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        (column('["b c", "a"]', '["b c"]', "[]"), ("a", "b c")),
        (column("['b c', 'a', 'a']", "b c", "[]"), ("a", "b c")),
        (column("['a' \"b's\"]", '["b\\u0027s"]', "[ ]"), ("a", "b's")),
        (column("{a,b c}", '{"b c"}', "{}"), ("a", "b c")),
        (column("{'b', 'a'}", "{'b'}", "set()"), ("a", "b")),
        (column("[ 2 10]", "[10]", "[]"), ("2", "10")),
        (column("[1, 1]", "[0. 1.]", "[false, false]"), ("0", "1")),
        (column("[np.int64(1), np.int64(1)]", "[np.False_, np.True_]", "[0, 0]"), ("0", "1")),
        (column("[np.str_('a'), np.str_('b')]", "[np.str_('b')]", "[]"), ("a", "b")),
        (column("[250.01 250.2]", "[250.2]", "[]"), ("250.01", "250.2")),
        ("id,comment_text,Rude,spam\n1,t0,1,1\n2,t1,0,1.0\n3,t2,0,0\n", ("rude", "spam")),
        ("text;rude;spam\nt0;TRUE;yes\nt1;FALSE;Yes\nt2;FALSE;no\n", ("rude", "spam")),
        ("text,rude,spam\nt0,x,X\nt1,,x\nt2,,\n", ("rude", "spam")),
    ],
)
def test_every_spelling_gives_the_same_marks(text, classes, tmp_path):
    path = written(tmp_path, text)
    assert data.text_task(path) == "multilabel"
    examples = data.read_examples(path, multilabel=True)["train"]
    assert (examples.texts, examples.labels.tolist(), examples.classes) == (
        ["t0", "t1", "t2"],
        MARKS,
        classes,
    )


@pytest.mark.parametrize(
    "cells",
    [("a|b", "b", ""), ("b; a", "b;", ""), ("3,27", "27", ""), ("3 27", "27", ""), ("1.2|1.5", "1.5", "")],
)
def test_labels_between_separators_need_the_task(cells, tmp_path):
    path = written(tmp_path, column(*cells))
    assert data.text_task(path) != "multilabel"
    assert data.read_examples(path, multilabel=True)["train"].labels.tolist() == MARKS


def test_a_second_separator_is_refused_unless_it_is_part_of_a_label(tmp_path):
    path = written(tmp_path, column("a|b", "a, c"))
    assert data.read_examples(path, multilabel=True)["train"].classes == ("a", "a, c", "b")
    with pytest.raises(data.DataError, match="line 3: 'b; a' is several labels"):
        data.read_examples(written(tmp_path, column("a|b", "b; a")), multilabel=True)


def test_a_list_with_a_label_for_each_word_holds_tags(tmp_path):
    path = written(tmp_path, 'text\tlabels\nto old Oslo\t["O", "O", "B-LOC"]\nHi\t["O"]\n')
    assert data.text_task(path) == "tagging"


def test_parquet_has_lists(tmp_path):
    rows = {"text": ["t0", "t1", "t2"], "labels": [[3, 5], [5], []]}
    pyarrow.parquet.write_table(pyarrow.table(rows), tmp_path / "a.parquet")
    assert data.read_examples(tmp_path, multilabel=True)["train"].labels.tolist() == MARKS


def test_an_empty_flag_among_zeros_is_unknown_and_columns_can_be_chosen(tmp_path):
    path = written(tmp_path, "text,stars,a,b,c\nt0,5,1,,1\nt1,3,0,1,1\nt2,4,NA,0,0\n")
    assert data.text_task(path) == "classification"  # whose reader asks which column is the label
    assert data.text_task(path, label_column="b, a") == "multilabel"
    with pytest.warns(UserWarning, match="and not 'stars', 'c'"):
        examples = data.read_examples(path, label_column="b, a", multilabel=True)["train"]
    np.testing.assert_array_equal(examples.labels, [[np.nan, 1], [1, 0], [0, np.nan]])


def test_a_short_test_file_has_lists_if_the_training_file_has(tmp_path):
    written(tmp_path, column("0|2", "1"), "train.tsv")
    written(tmp_path, column("1", "0"), "test.tsv")
    test = data.read_examples(tmp_path, multilabel=True)["test"]
    assert test.classes == ("0", "1", "2") and test.labels.tolist() == [[0, 1, 0], [1, 0, 0]]


def test_splits_share_their_classes(tmp_path):
    written(tmp_path, column('["c", "a"]'), "train.tsv")
    written(tmp_path, column('["b"]', '["c"]'), "val.tsv")
    written(tmp_path, "text\nt0\n", "test.tsv")
    with pytest.warns(UserWarning, match="test.tsv: has no labels"):
        splits = data.read_examples(tmp_path, multilabel=True)
    marks = {name: part.labels.tolist() for name, part in splits.items()}
    assert marks == {"train": [[1, 0, 1]], "val": [[0, 1, 0], [0, 0, 1]]}


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (column('["a", "b"]', '["a", "b"'), 3, "are not a list"),
        (column("[1, 2]", "(1, 2)"), 3, "are not a list"),
        (column('["a", "b"]', '["a", b"]'), 3, "are not a list"),
        (column('["a", "b"]', '[["a"], "b"]'), 3, "are not a list"),
        (column('["a", "b"]', '{"a": 1, "b": 0}'), 3, "are not a list"),
        (column('["spam", "ham"]', '["spam"]', '["Spam"]'), 4, "only in case"),
        (column('["a", "b"]', "[]", ""), 4, r"write \[\] if there are none"),
        (column("[0, 1, 0]", "[0, 2, 0]", "[1, 1, 0]"), 3, "each of 3 labels"),
        (column("[0, 1]", "[0, 1, 0]", "[1, 1, 0]"), 2, "each of 3 labels"),
        (column("[0. 1. 0.5]", "[0.2 0.9 0.1]"), 2, "a score for each class, such as 0.5"),
        (column("[0, 1]", "[1, -1]"), 3, "a score for each class, such as -1"),
        ("text,a,b\n" + "u,1,0\n" * 10 + "u,0,2\n", 12, "'b' is '2', and must be 1 or 0"),
        ("text,a,b\nu,1,0\nu,,\n", 3, "write 0 in each column"),
        (column("[]", "[]"), None, "no training text has any label"),
    ],
)
def test_a_slip_is_refused_with_its_line(text, line, cause, tmp_path):
    path = written(tmp_path, text)
    assert data.text_task(path) == "multilabel"
    with pytest.raises(data.DataError, match=cause) as error:
        data.read_examples(path, multilabel=True)
    assert (error.value.path.name, error.value.line) == ("a.csv", line)


def test_pairs_without_labels_train_an_embedding(tmp_path):
    assert data.text_task(written(tmp_path, "anchor,positive,negative\na,b,c\n")) == "embedding"
    path = written(tmp_path, "id,question1,question2\n1,a,b\n2,c,d\n")
    assert data.text_task(path) == "embedding"
    assert data.read_pairs(path) == {"train": [("a", "b"), ("c", "d")]}
    with pytest.raises(data.DataError, match="line 3: 'positive' is empty"):
        data.read_pairs(written(tmp_path, "anchor,positive\na,b\nc,\n"))
    graded = written(tmp_path, "question1,question2,is_duplicate\na,b,1\nc,d,0\n")
    assert data.text_task(graded) == "classification"
    with pytest.raises(data.DataError, match="'is_duplicate' grades them"):
        data.read_pairs(graded)


@pytest.mark.parametrize(
    "graphs", ["id,a,b\n0,1,1\n1,0,1\n2,0,0\n3,,\n", "id;labels\n0;['a', 'b']\n1;['b']\n2;[]\n3;\n"]
)
def test_a_table_of_graphs_gives_several_labels(graphs, tmp_path):
    written(tmp_path, "id,graph\n0,0\n1,1\n2,2\n3,3\n", "nodes.csv")
    written(tmp_path, "source,target\n0,0\n", "edges.csv")
    written(tmp_path, graphs, "graphs.csv")
    found = data.read_graphs(tmp_path)
    assert (found.task, found.classes, found.labelled.tolist()) == ("multilabel", ("a", "b"), [1, 1, 1, 0])
    assert found.labels[:3].tolist() == MARKS


def test_assays_of_molecules_are_labels_unless_they_are_asked_for_as_numbers(tmp_path):
    path = written(tmp_path, "NR-AR,SR-p53,mol_id,smiles\n1,,a,CCO\n0,1,b,CC\n")
    found = data.read_graphs(path)
    assert (found.task, found.classes) == ("multilabel", ("nr_ar", "sr_p53"))
    np.testing.assert_array_equal(found.labels, [[1, np.nan], [0, 1]])
    assert data.read_graphs(path, task="regression").task == "regression"


def test_ogb_has_a_column_for_each_label(tmp_path):
    files = {
        "num-node-list": "1\n1\n1",
        "num-edge-list": "1\n0\n0",
        "edge": "0,0",
        "graph-label": "1,1\n0,1\n0,0",
    }
    for name, text in files.items():
        written(tmp_path, text + "\n", f"{name}.csv")
    found = data.read_graphs(tmp_path)
    assert (found.task, found.labels.tolist()) == ("multilabel", MARKS)
    written(tmp_path, "1,1\n0,2\n0,0\n", "graph-label.csv")
    with pytest.raises(data.DataError, match=r"graph-label\.csv, line 2: each label"):
        data.read_graphs(tmp_path, task="multilabel")
