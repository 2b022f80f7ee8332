"""A checkpoint's tokenizer is its own, from any of its files, and is saved whole."""

import json

import pytest
from data.tokenizer_samples import WORDS, write_byte_level, write_unigram, write_wordpiece

from ipujax import data


def pieces(tokenizer, text):
    return [tokenizer.vocab[i] for i in tokenizer.encode([text])[0]]


def sources(tokenizer, text):
    return [text[start:stop] for start, stop in tokenizer.encode_with_offsets(text)[1]]


@pytest.mark.parametrize(
    ("settings", "text", "expected"),
    [
        ({}, "Schön 中文", ["schon", "中", "文"]),
        ({"strip_accents": False}, "Schön", ["schön"]),
        ({"do_lower_case": False}, "Schön hot", ["[UNK]", "hot"]),
        ({"tokenize_chinese_chars": False}, "中文", ["中", "##文"]),
        ({}, "hot [SEP][UNK] [PAD]", ["hot", "[SEP]", "[UNK]", "[PAD]"]),
        ({"added_tokens_decoder": {len(WORDS) + 5: {"content": "<e1>"}}}, "hot<e1>", ["hot", "<e1>"]),
    ],
)
def test_settings_are_honoured_and_saved(settings, text, expected, tmp_path):
    tokenizer = data.WordPiece.load(write_wordpiece(tmp_path, **settings))
    assert pieces(tokenizer, text) == expected
    tokenizer.save(tmp_path / "again", 77)
    assert json.loads((tmp_path / "again/tokenizer_config.json").read_text())["model_max_length"] == 77
    for name in ("vocab.txt", "tokenizer_config.json"):
        (tmp_path / "again" / name).unlink()
    assert pieces(data.WordPiece.load(tmp_path / "again"), text) == expected


def test_a_repeated_token_keeps_the_later_ones_in_their_places(tmp_path):
    data.WordPiece(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "a", "b"]).save(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    assert data.Tokenizer.load(tmp_path).encode(["a b"])[0].tolist() == [6, 7]


def test_added_tokens_in_their_older_file(tmp_path):
    (write_wordpiece(tmp_path) / "added_tokens.json").write_text(json.dumps({"covid19": len(WORDS) + 5}))
    tokenizer = data.Tokenizer.load(tmp_path)
    assert tokenizer.encode(["COVID19"])[0].tolist() == [len(WORDS) + 5] == [len(tokenizer) - 1]


def test_cutting_and_padding_in_the_file_are_not_applied(tmp_path):
    file = write_unigram(tmp_path) / "tokenizer.json"
    cutting = {"truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0}}
    file.write_text(json.dumps(json.loads(file.read_text()) | cutting))
    assert pieces(data.Tokenizer.load(tmp_path), "hot " * 5) == ["▁hot"] * 5


@pytest.mark.parametrize(
    ("write", "tokens", "types"),
    [
        (write_wordpiece, "[CLS] hot [SEP] hot [SEP]", [0, 0, 0, 1, 1]),
        (write_byte_level, "<s> hot </s> </s> hot </s>", [0] * 6),
        (write_unigram, "<s> ▁hot </s> </s> ▁hot </s>", [0] * 6),
    ],
)
def test_a_pair_is_framed_as_its_family_does(write, tokens, types, tmp_path):
    tokenizer = data.Tokenizer.load(write(tmp_path))
    batch, _ = data.encode_texts(tokenizer, [("hot", "hot")], 8)
    used = batch["segments"] > 0
    assert " ".join(tokenizer.vocab[i] for i in batch["tokens"][used]) == tokens
    assert batch["types"][used].tolist() == types and set(batch["tokens"][~used]) == {tokenizer.pad_id}


@pytest.mark.parametrize(("sizes", "kept"), [((9, 1), (4, 1)), ((2, 9), (2, 3)), ((9, 8), (3, 2))])
def test_the_longer_half_of_a_pair_is_cut_first(sizes, kept, tmp_path):
    tokenizer = data.Tokenizer.load(write_wordpiece(tmp_path))
    batch, shortened = data.encode_texts(tokenizer, [("hot " * sizes[0], "is " * sizes[1])], 8)
    tokens = [tokenizer.vocab[i] for i in batch["tokens"][0]]
    assert (tokens.count("hot"), tokens.count("is"), shortened) == (*kept, 1)


@pytest.mark.parametrize(
    ("write", "text", "expected"),
    [
        (
            write_wordpiece,
            " SCHÖN\u200b zis,is[SEP]中\ud83d hots",
            ["SCHÖN", "zis", ",", "is", "[SEP]", "中", "hot", "s"],
        ),
        (write_byte_level, "hot é <mask> hot\n", ["hot", "", "é", "é", "<mask>", "hot", ""]),
        (write_unigram, "ｈｏｔ  hot🙂🙂s ﬁ", ["ｈｏｔ", "hot", "🙂🙂", "s", "ﬁ"]),
    ],
)
def test_offsets_point_into_the_original_text(write, text, expected, tmp_path):
    assert sources(data.Tokenizer.load(write(tmp_path)), text) == expected


@pytest.mark.parametrize("write", [write_wordpiece, write_byte_level, write_unigram])
def test_answers_are_found_again_with_any_tokenizer(write, tmp_path):
    context = "the kettle is hot, " * 6 + "schön is the kettle"
    question = data.Question("a", "is the?", context, ((context.index("schön"), "schön is"),))
    features = data.span_features(data.Tokenizer.load(write(tmp_path)), [question], 32)
    starts, ends = ((features.batch[name][:, None] == range(32)) * 1.0 for name in ("start", "end"))
    assert len(starts) > 1 and data.best_answers([question], features, starts, ends) == ["schön is"]


def test_bad_tokenizers_are_refused(tmp_path):
    with pytest.raises(data.DataError, match=r"has no tokenizer\.json, vocab\.txt or vocab\.json"):
        data.Tokenizer.load(tmp_path)
    file = write_unigram(tmp_path) / "tokenizer.json"
    with pytest.raises(data.DataError, match="not a WordPiece"):
        data.WordPiece.load(tmp_path)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"normalizer": {"type": "Unheard"}}))
    with pytest.raises(data.DataError, match="cannot read its tokenizer"):
        data.Tokenizer.load(tmp_path)
    file.write_text("{}")
    with pytest.raises(data.DataError, match="does not describe a tokenizer"):
        data.Tokenizer.load(tmp_path)
