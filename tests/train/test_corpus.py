"""A large corpus is read in blocks and laid out a batch at a time, with the results of a small one."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipujax import data
from ipujax.data.tables import records
from ipujax.data.text.rows import best_fit
from ipujax.reading import read_blocks, read_text
from ipujax.train import RunConfig
from ipujax.train.loading import load
from ipujax.train.tasks.datasets import LazyRows
from ipujax.train.tasks.text import documents

TEXT = "\ufeffthé 🫖\r\n\r\r\n\ufeffdef f():\r\r\n  a\r\n\r\n  b\n \n\nlast\rline\x1a"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_blocks_may_end_anywhere(tmp_path, encoding):
    (path := tmp_path / "a.txt").write_bytes(TEXT.encode(encoding))
    assert read_text(path) == "thé 🫖\n\ndef f():\n  a\n\n  b\n \n\nlast\nline"
    for size in range(4, 50):
        assert "".join(read_blocks(path, size)) == read_text(path)
    for most_chars in range(24, 50):
        found = data.read_documents(path, whole_blocks=True, most_chars=most_chars)["train"]
        assert found == ["thé 🫖", "def f():\n  a\n\n  b", "last\nline"]


@pytest.mark.parametrize("fault", [b"\xff", b"\0"])
def test_a_fault_in_a_later_block_gets_its_line(tmp_path, fault):
    (path := tmp_path / "a.txt").write_bytes(b"one\r\n" * 9 + fault)
    for size in range(4, 12):
        with pytest.raises(data.DataError, match="line 10"):
            list(read_blocks(path, size))


def test_json_lines_keep_their_lines_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_BLOCK_BYTES", 50)
    texts = ["word " * n for n in range(1, 20)]
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": x}) + "\n\n" for x in texts))
    assert data.read_documents(path)["train"] == texts
    path.write_text(path.read_text() + '{"text": oops}')
    with pytest.raises(data.DataError, match="line 39: invalid JSON"):
        data.read_documents(path)


def test_a_text_without_blank_lines_is_cut_between_lines_and_loses_nothing(tmp_path):
    (path := tmp_path / "a.txt").write_text(text := "\n".join(f"line {i}" for i in range(200)))
    parts = data.read_documents(path, most_chars=100)["train"]
    assert "".join(parts) == text and all(len(x) <= 100 and x.startswith("line") for x in parts)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 12), max_size=30), st.sampled_from([None, 1, 2, 3]))
def test_packing_a_size_at_a_time_is_best_fit_decreasing(sizes, most):
    rows = []
    for index in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        roomy = [r for r in rows[::-1] if sum(sizes[i] for i in [*r, index]) <= 12 and len(r) != most]
        if not roomy:
            rows.append([])
        max(roomy, key=lambda row: sum(sizes[i] for i in row), default=rows[-1]).append(index)
    assert [row.tolist() for row in best_fit(np.array(sizes, int), 12, most)] == rows


@pytest.mark.parametrize("model", ["decoder", "bert"])
def test_rows_that_are_made_when_wanted_are_the_same_in_any_process(model):
    [held] = load(RunConfig(model=model, vocab_size=128, sequence_length=32))
    lazy = dataclasses.replace(held, most_held_tokens=0)
    epoch, whole = lazy.epoch(0), held.epoch(0).rows
    assert isinstance(epoch.rows, LazyRows) and len(epoch) == len(held.epoch(0))
    batch, chosen = epoch.share(0), epoch.order[: epoch.size]
    for key in whole.keys() - ({"tokens", "labels", "masked_positions"} if model == "bert" else set()):
        np.testing.assert_array_equal(batch[key], whole[key][chosen])
    for key, second_half in lazy.epoch(0).share(0, 1, 2).items():
        np.testing.assert_array_equal(second_half, batch[key][epoch.size // 2 :])
    other = dataclasses.replace(held.sequences, values=held.sequences.values ^ 1)
    assert (
        lazy.epoch(0).digest()
        == epoch.digest()
        != dataclasses.replace(lazy, sequences=other).epoch(0).digest()
    )


def test_the_vocabulary_of_a_large_corpus_comes_from_all_over_it(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_MOST_VOCABULARY_CHARS", 100)
    (tmp_path / "a.txt").write_text("early\n\n" * 100 + "late\n\n" * 100)
    [dataset] = load(RunConfig(data=tmp_path / "a.txt", holdout=0))
    assert {"early", "late"} <= {*dataset.tokenizer.vocab}
