"""Tagged sentences: their files, their rows and their score."""

import json

import pytest

from ipujax import data
from ipujax.data.text.words import split_words

SENTENCES = [
    data.Sentence(("#", "New", "York", "calls"), ("O", "B-LOC", "I-LOC", "O")),
    data.Sentence(('"', "Zoë", ","), ("O", "B-PER", "O")),
]


def columns(line="{word} {tag}", before="", gap="\n\n"):
    def block(sentence):
        rows = enumerate(zip(*sentence), 1)
        return before + "\n".join(line.format(n=n, word=word, tag=tag) for n, (word, tag) in rows)

    return gap.join(map(block, SENTENCES)) + "\n"


def records(words="tokens", tags="ner_tags", cell=list):
    return "\n".join(json.dumps({"id": 1, words: cell(s.words), tags: cell(s.tags)}) for s in SENTENCES)


def write(folder, name, content):
    (folder / name).write_text(content, "utf-8", newline="")
    return folder / name


SAVED = {
    "spaces.txt": columns(),
    "tabs.tsv": columns("{word}\t{tag}"),
    "excel.tsv": columns("{word}\t{tag}", gap="\n\t\n").replace("\n", "\r\n"),
    "header.tsv": "Word\tTag\n" + columns("{word}\t{tag}"),
    "conll2003.txt": "-DOCSTART- -X- -X- O\n\n" + columns("{word} NN B-NP {tag}"),
    "eng.train": columns("{word}   {tag} ", gap="\n \n\n"),
    "comments.conll": columns(before="# sent_id = 7\n"),
    "numbered.iob2": columns("{n}\t{word}\t{tag}\t-\t-", before="# text = so\n"),
    "ud.conllu": columns("{n}\t{word}\t_\t{tag}" + "\t_" * 6, before="# a = b\n1-2\tx" + "\t_" * 8 + "\n"),
    "word-rows.csv": "Sentence #,Word,Tag\nSentence: 1,#,O\n,New,B-LOC\n,York,I-LOC\n,calls,O\n"
    'Sentence: 2,"""",O\n,Zoë,B-PER\n,",",O\n',
    "word-rows.jsonl": "\n".join(
        json.dumps({"sentence_id": number, "words": word, "labels": tag})
        for number, sentence in enumerate(SENTENCES)
        for word, tag in zip(*sentence)
    ),
    "lists.jsonl": records(),
    "other-names.json": records("words", "labels"),
}


@pytest.mark.filterwarnings("ignore:.*label_column chooses another")
@pytest.mark.parametrize("name", SAVED)
def test_saved_forms_give_the_same_sentences(name, tmp_path):
    path = write(tmp_path, name, SAVED[name])
    assert data.text_task(path) == "tagging"
    assert data.read_sentences(path) == {"train": SENTENCES}
    assert [s.words for s in data.read_sentences(path, labelled=False)["train"]] == [
        s.words for s in SENTENCES
    ]


def test_words_and_tags_between_spaces(tmp_path):
    assert (
        data.read_sentences(write(tmp_path, "a.jsonl", records("text", "tags", " ".join)))["train"]
        == SENTENCES
    )


def test_another_column_of_tags_is_named_and_can_be_chosen(tmp_path):
    path = write(tmp_path, "a.txt", columns("{word} NN {tag}"))
    with pytest.warns(UserWarning, match="of 3 columns, read the tags in column 3"):
        data.read_sentences(path)
    assert data.read_sentences(path, label_column="2")["train"][1].tags == ("NN",) * 3
    with pytest.raises(data.DataError, match="give its number, from 1 to 3"):
        data.read_sentences(path, label_column="4")


@pytest.mark.parametrize(
    ("name", "content", "task"),
    [
        ("a.txt", "The DET\ncat NOUN\n\nIt PRON\nsat VERB\n", "tagging"),
        ("a.txt", "So much\ndepends upon\n\na red\nwheel barrow\n", "mlm"),
        ("a.txt", "so do I\nand so I\n\nas am I\n", "mlm"),
        ("a.tsv", "text\tlabel\ngood\tPOS\nbad\tNEG\n", "classification"),
        ("a.tsv", "text\tlabel\nso good\tPOS\n\nso bad\tNEG\nnot so\tNEG\n", "classification"),
        ("a.tsv", "text\tlabel\ngood\tB\nbad\tO\nfine\tB\nso\tO\nfar\tB\n", "classification"),
    ],
)
def test_tagged_columns_are_told_from_prose_and_tables(name, content, task, tmp_path):
    assert data.text_task(write(tmp_path, name, content)) == task


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("a.conll", columns() + "alone\n", 9, "most lines have 2 columns, and this one has 1"),
        ("a.conll", columns() + "so 0\n", 9, "the tag '0' is not O, B-TYPE"),
        ("a.conll", columns() + "so B-loc\n", 9, "differs from 'B-LOC' only in case"),
        ("a.conll", "a\nb\n\nc\n", None, "has no tags"),
        ("a.conll", "\n", None, "has no sentences"),
        ("a.jsonl", records() + '\n{"tokens": ["a", "b"], "ner_tags": ["O"]}', 3, "2 words and 1 tags"),
        ("a.jsonl", records() + '\n{"tokens": ["a"], "ner_tags": [null]}', 3, "missing value"),
        ("a.csv", "tokens,tags\n['a' 'b'],['O' 'O']\n", 2, "must be a JSON list"),
    ],
)
def test_broken_files_name_the_place_and_cause(name, content, line, cause, tmp_path):
    with pytest.raises(data.DataError, match=cause) as caught:
        data.read_sentences(write(tmp_path, name, content))
    assert caught.value.line == line


@pytest.mark.parametrize("untagged", [columns("{word}"), columns("{word} _")])
def test_a_test_file_without_tags_is_named_and_left_out(untagged, tmp_path):
    write(tmp_path, "train_with_labels.txt", columns())
    assert data.text_task(tmp_path) == "tagging"
    write(tmp_path, "test.txt", untagged)
    with pytest.warns(UserWarning, match=r"test\.txt: has no tags"):
        assert data.read_sentences(tmp_path) == {"train": SENTENCES}


def test_plain_sentences_are_split_as_corpora_split_them(tmp_path):
    words = ("In", "Stratford-upon-Avon", ",", "(", "1,200.5", ")", "isn't", "हिन्दी", "中", "文", ".")
    text = "In Stratford-upon-Avon, (1,200.5) isn't हिन्दी 中文."
    assert tuple(split_words(text)) == words
    for name, content in {"a.txt": f"{text}\n\nSo\n", "a.csv": f'id,text\n1,"{text}"\n2,\n3,So\n'}.items():
        found = data.read_sentences(write(tmp_path, name, content), labelled=False)["train"]
        assert [sentence.words for sentence in found] == [words, (), ("So",)]


def test_every_word_is_scored_once_at_its_first_token():
    tokenizer = data.WordPiece(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "##a"])
    long = data.Sentence(("aa", "a", "aaa", "\u200b", "a" * 9), tuple("xyxyx"))
    features = data.tag_features(tokenizer, [long, data.Sentence(("a",), ("y",))], "xy", 6)
    batch = features.batch
    assert batch["tokens"].tolist() == [
        [2, 5, 6, 5, 3, 0],
        [2, 5, 6, 6, 1, 3],
        [2, 5, 6, 6, 6, 3],
        [2, 5, 3, 0, 0, 0],
    ]
    assert features.sentences.tolist() == [0, 0, 0, 1]
    assert batch["labels"][batch["weights"] > 0].tolist() == [0, 1, 0, 1, 0, 1]
    assert batch["tokens"][batch["weights"] > 0].tolist() == [5, 5, 5, 1, 5, 5]


@pytest.mark.parametrize(
    "tags", ["B-A I-A B-A O B-C", "I-A I-A B-A O I-C", "B-A E-A S-A O S-C", "B-A L-A U-A O U-C"]
)
def test_entities_are_scored_whole_in_any_scheme(tags):
    sentence = data.Sentence(tuple("abcde"), tuple(tags.split()))
    perfect = data.entity_scores([sentence], [["B-A", "I-A", "B-A", "O", "B-C"]])
    assert perfect == {"precision": 1, "recall": 1, "f1": 1}
    # Of three entities one is found. Two run together, so the only other answer is wrong.
    scores = data.entity_scores([sentence], [["B-A", "I-A", "I-A", "O", "I-C"]])
    assert scores == pytest.approx({"precision": 1 / 2, "recall": 1 / 3, "f1": 2 / 5})
    assert data.entity_scores([sentence], [["O"] * 5])["f1"] == 0
