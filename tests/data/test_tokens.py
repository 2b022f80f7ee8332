"""The tokenizer, and the batches made from its ids."""

import numpy as np
import pytest

from ipujax import data

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
SMALL = data.WordPiece([*SPECIAL, "un", "##want", "##ed", "cafe", ",", "run", "##ning", "中"])
NUMBERS = data.WordPiece([*SPECIAL, *map(str, range(200))])


def test_words_split_longest_piece_first():
    [ids] = SMALL.encode(["UNwantéd,\u00a0running [MASK] zebra中 \ud83d"])
    assert [SMALL.vocab[i] for i in ids] == [
        "un",
        "##want",
        "##ed",
        ",",
        "run",
        "##ning",
        "[MASK]",
        "[UNK]",
        "中",
    ]
    assert SMALL.decode(ids[:4]) == "unwanted ,"


def test_offsets_point_into_the_original_text():
    text = "  Unwanted,cafe\u0301 zebra中"
    ids, offsets = SMALL.encode_with_offsets(text)
    assert ids.tolist() == SMALL.encode([text])[0].tolist()
    assert [text[a:b] for a, b in offsets] == ["Un", "want", "ed", ",", "cafe\u0301", "zebra", "中"]


def test_a_built_vocabulary_spells_its_text_in_any_order_and_is_saved(tmp_path):
    documents = data.python_documents()[:300]
    tokenizer = data.WordPiece.build(documents, 500)
    assert tokenizer.vocab == data.WordPiece.build(documents[::-1], 500).vocab
    assert len(set(tokenizer.vocab)) == len(tokenizer) == 500 and "the" in tokenizer.vocab
    assert tokenizer.unknown_id not in np.concatenate(tokenizer.encode(documents))
    tokenizer.save(tmp_path)
    loaded = data.WordPiece.load(tmp_path)
    assert (loaded.vocab, loaded.lowercase) == (tokenizer.vocab, False)


def test_a_bare_vocabulary_file_shows_its_own_case(tmp_path):
    (file := tmp_path / "vocab.txt").write_text("\r\n".join([*SPECIAL, "paris", "Paris", " "]))
    assert data.WordPiece.load(file).encode(["Paris"])[0].tolist() == [6]
    file.write_text("a\nb\n")
    with pytest.raises(data.DataError, match=r"lacks \[PAD\]"):
        data.WordPiece.load(file)


def test_long_texts_are_counted_when_cut_and_whole_when_split():
    texts = ["0 1", "0 1 2 3 4"]
    batch, shortened = data.encode_texts(NUMBERS, texts, 5)
    assert (batch["tokens"].tolist(), shortened) == ([[2, 5, 6, 3, 0], [2, 5, 6, 7, 3]], 1)
    assert batch["segments"].sum(1).tolist() == [4, 5]
    sequences = data.split_documents(NUMBERS, texts, 5)
    assert [s.tolist() for s in sequences] == [[2, 5, 6, 3], [2, 5, 6, 7, 3], [2, 8, 9, 3]]


@pytest.mark.parametrize(("max_per_row", "least_fill"), [(None, 0.95), (3, 0.9), (1, 0.4)])
def test_packing_keeps_every_sequence(max_per_row, least_fill):
    rng = np.random.default_rng(0)
    sequences = [rng.integers(5, 200, size) for size in rng.integers(1, 33, 300)]
    batch = data.pack_sequences(sequences, 32, max_per_row)
    unpacked = []
    for tokens, segments, positions in zip(batch["tokens"], batch["segments"], batch["positions"]):
        for segment in range(1, segments.max() + 1):
            unpacked.append(tokens[segments == segment].tolist())
            assert positions[segments == segment].tolist() == list(range(len(unpacked[-1])))
    assert sorted(unpacked) == sorted(s.tolist() for s in sequences)
    assert batch["segments"].max() <= (max_per_row or 32) and (batch["segments"] > 0).mean() > least_fill
    with pytest.raises(ValueError, match="33 tokens, but a row has room for 32"):
        data.pack_sequences([np.ones(33)], 32)


def test_masking_follows_the_recipe_and_can_be_undone():
    rng = np.random.default_rng(0)
    sequences = [np.r_[2, rng.integers(5, 205, size), 3] for size in [0, 1, *[40] * 1000]]
    batch = data.pack_sequences(sequences, 48, 1)
    masked = data.mask_tokens(batch, NUMBERS, rng)
    assert sorted(masked["weights"].sum(1)) == [0, 1, *[6] * 1000]
    rows, slots = np.nonzero(masked["weights"])
    places, labels = (rows, masked["masked_positions"][rows, slots]), masked["labels"][rows, slots]
    shown = masked["tokens"][places]
    assert labels.min() >= 5 and shown.min() == NUMBERS.mask_id
    assert [(shown == NUMBERS.mask_id).mean(), (shown == labels).mean()] == pytest.approx(
        [0.8, 0.1], abs=0.02
    )
    masked["tokens"][places] = labels
    np.testing.assert_array_equal(masked["tokens"], batch["tokens"])


def test_every_answer_of_a_long_context_is_found_in_some_window():
    context = " ".join(map(str, range(100, 150)))
    questions = [
        data.Question(str(i), "1 2", context, ((4 * i, context[4 * i : 4 * i + 11]),)) for i in range(48)
    ]
    questions.append(data.Question("none", "1 " * 40, context))
    features = data.span_features(NUMBERS, questions, 16)
    assert NUMBERS.decode(features.batch["tokens"][0, :6]) == "[CLS] 1 2 [SEP] 100 101"
    assert features.batch["types"][0].tolist() == [0] * 4 + [1] * 12
    starts, ends = (np.eye(16)[features.batch[name]] for name in ("start", "end"))
    answers = data.best_answers(questions, features, starts, ends, allow_empty=True)
    assert answers == [q.answers[0][1] for q in questions[:-1]] + [""]
    assert data.best_answers(questions, features, starts, ends)[-1] != ""


def test_scores_are_squads():
    question = data.Question("", "", "", ((0, "the red fox"), (0, "Fox")))
    scores = data.answer_scores(
        [question] * 3 + [question._replace(answers=())], ["A fox!", "red hen", "", ""]
    )
    assert scores == pytest.approx({"exact_match": 2 / 4, "f1": (1 + 0.5 + 0 + 1) / 4})


def test_an_answer_that_normalises_to_nothing_does_not_count():
    question = data.Question("", "", "", ((0, "Paris"), (0, ".")))
    assert data.answer_scores([question], [""]) == {"exact_match": 0, "f1": 0}
    assert data.answer_scores([question._replace(answers=((0, "The"),))], [""]) == {"exact_match": 1, "f1": 1}
