"""A small tokenizer of each kind, in the files that checkpoints have."""

import json
import string

WORDS = ["the", "kettle", "is", "hot", "##s", "schon", "schön", "中", "文", "##文", ",", "?"]
ROBERTA_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]


def write_wordpiece(folder, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]), "utf-8"
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_byte_level(folder):
    """As GPT-2 does, printable bytes stand for themselves, and the other 68 are spelt from U+0100 on."""
    folder.mkdir(exist_ok=True)
    spelt = map(chr, [*range(33, 127), *range(161, 173), *range(174, 256 + 68)])
    merges = ["h o", "ho t", "Ġ hot", "i s", "Ġ is"]
    vocab = [*ROBERTA_SPECIAL, *spelt, *(merge.replace(" ", "") for merge in merges), "<mask>"]
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(vocab)}))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]), "utf-8")
    return folder


def write_unigram(folder):
    folder.mkdir(exist_ok=True)
    words = ["▁the", "▁kettle", "▁is", "▁hot", "▁fi", "▁", ",", "?", "ö", *string.ascii_lowercase]
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    description = {
        "version": "1.0",
        "normalizer": {"type": "NFKC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
        "decoder": metaspace,
        "model": {
            "type": "Unigram",
            "unk_id": 3,
            "vocab": [[token, -1.0] for token in [*ROBERTA_SPECIAL, *words, "<mask>"]],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return folder
