"""A checkpoint's tokenizer files as two objects: those of `tokenizer.json` and of `tokenizer_config.json`.

Older checkpoints have only `vocab.txt`, or `vocab.json` and `merges.txt`. For those, this writes the
description that `transformers` would. It is always in the format that `tokenizers` reads before and after
1.0, which is why it is built as data and not with the library's classes.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ipujax.data.hub import MissingFile, model_file, optional_file, optional_settings
from ipujax.data.tables.records import read_json_object
from ipujax.reading import DataError, PathLike, read_text

Json = dict[str, Any]

BERT_SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
MAX_WORD_CHARS = 100  # BERT's own limit: a longer word is [UNK].
ROLES = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
_ROBERTA_SPECIAL = ("<pad>", "<unk>", "<s>", "</s>", "<mask>")
# Keys of `tokenizer_config.json` that `transformers` puts before those of the normaliser.
_NORMALIZER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# The classes of `transformers` whose rules are those that are written here for each bare vocabulary.
_CLASSES_OF_FILE = {
    "vocab.txt": ("Bert", "DistilBert", "Electra", "MobileBert", "SqueezeBert", "ConvBert", "MPNet"),
    "vocab.json": ("GPT2", "Roberta", "Bart", "Longformer"),
}
# These split text in Python, whatever `tokenizer.json` says.
_CLASSES_WITH_OWN_CODE = (
    "BertJapanese", "Bertweet", "Phobert", "RoFormer", "RoCBert", "Flaubert", "XLM", "GPTNeoXJapanese",
)  # fmt: skip
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(name_or_path: PathLike) -> tuple[Json, Json]:
    """Return the description and the settings of a model, a folder, a `tokenizer.json` or a `vocab.txt`."""
    path = Path(name_or_path).expanduser()
    source = path.parent if path.is_file() else name_or_path
    file = path if path.is_file() else _main_file(source)
    settings = optional_settings(source, "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # which took the place of these two files
        settings |= optional_settings(source, "special_tokens_map.json")
        added = optional_settings(source, "added_tokens.json")
    else:
        added = {}
    if template := optional_file(source, "chat_template.jinja"):  # which wins over the key
        settings["chat_template"] = read_text(template)
    try:
        # Older checkpoints name the tokenizer's class in the model's configuration.
        key = "tokenizer_class"
        name = settings.get(key) or optional_settings(source, "config.json").get(key)
        _refuse_other_rules(file, name, settings)
        description = _description(source, file)
        _add_tokens(
            description, {i: {"content": content, "normalized": True} for content, i in added.items()}
        )
        return completed(description, settings)
    except DataError:
        raise
    except ValueError as error:
        raise DataError(file, str(error)) from None
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(file, f"with its settings, it does not describe a tokenizer ({error!r})") from None


def _main_file(source: PathLike) -> Path:
    for name in ("tokenizer.json", "vocab.txt"):
        if file := optional_file(source, name):
            return file
    try:
        return model_file(source, "vocab.json")
    except MissingFile:
        cause = "has no tokenizer.json, vocab.txt or vocab.json, or cannot be reached"
        raise DataError(source, f"{cause}; transformers' save_pretrained writes the first") from None


def _refuse_other_rules(file: Path, name: str | None, settings: Json) -> None:
    """Refuse a class or settings under which `transformers` would give other ids than `file` does."""
    if name:
        stem = name.removesuffix("Fast").removesuffix("Tokenizer")
        if stem in _CLASSES_WITH_OWN_CODE:
            raise ValueError(f"its tokenizer_class {name} splits text by code of its own, which is not run")
        if stem not in _CLASSES_OF_FILE.get(file.name, (stem,)):
            raise ValueError(
                f"this file does not give the rules of its tokenizer_class {name}, which needs a "
                "tokenizer.json; transformers' save_pretrained writes one"
            )
    keys = ["split_special_tokens"]
    if file.name == "vocab.json":  # `tokenizer.json` says for itself what it adds
        keys += ["add_bos_token", "add_eos_token"]
    for key in keys:
        if settings.get(key):
            raise ValueError(f"its settings have {key}, which is not supported")


def _description(source: PathLike, file: Path) -> Json:
    if file.name == "vocab.json":
        merges = read_text(model_file(source, "merges.txt")).split("\n")
        return _byte_level_description(read_json_object(file), merges)
    if file.suffix == ".json":
        return read_json_object(file)
    vocab = [line.strip(" \t") for line in read_text(file).rstrip(" \t\n").split("\n")]
    # Many models have no settings, and the vocabulary shows whether it has capitals.
    return wordpiece_description(vocab, not any(re.fullmatch("[A-Z][a-z]*", token) for token in vocab))


def wordpiece_description(vocab: Sequence[str], lowercase: bool) -> Json:
    """Return the description of BERT's tokenizer with this vocabulary."""
    return {
        "version": "1.0",
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": MAX_WORD_CHARS,
            "vocab": {token: i for i, token in enumerate(vocab)},
        },
    }


def _byte_level_description(vocab: Json, merges: Sequence[str]) -> Json:
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    pairs = [line for line in merges if line and not line.startswith("#version")]
    return {
        "version": "1.0",
        "pre_tokenizer": dict(byte_level),
        "decoder": dict(byte_level),
        "model": {"type": "BPE", "vocab": vocab, "merges": pairs},
    }


def opening_processor(token: str, token_id: int) -> Json:
    """Return the last step of a decoder's tokenizer, which begins a text with `token` and leaves it open."""
    opening = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [opening, first],
        "pair": [opening, first, second],
        "special_tokens": {token: {"id": token, "ids": [token_id], "tokens": [token]}},
    }


def is_wordpiece(description: Json) -> bool:
    """Return whether a description is that of a WordPiece."""
    return "max_input_chars_per_word" in description["model"]  # older files give no type


def completed(description: Json, settings: Json) -> tuple[Json, Json]:
    """Make the two agree, and have them name every special token that the vocabulary has."""
    description |= {"truncation": None, "padding": None}  # rows are cut and padded elsewhere
    _add_tokens(description, {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()})
    ids = _name_special_tokens(description, settings)

    normalizer = description.get("normalizer") or {}
    if normalizer.get("type") == "BertNormalizer":
        for key, field in _NORMALIZER_KEYS.items():
            if settings.get(key) is not None:
                normalizer[field] = bool(settings[key])
            settings[key] = normalizer[field]
        settings.setdefault("tokenizer_class", "BertTokenizer")
    pre_tokenizer = description.get("pre_tokenizer") or {}
    if pre_tokenizer.get("type") == "ByteLevel" and settings.get("add_prefix_space") is not None:
        pre_tokenizer["add_prefix_space"] = bool(settings["add_prefix_space"])

    if is_wordpiece(description):
        if missing := [usual for role, usual in zip(ROLES, BERT_SPECIAL) if role not in ids]:
            raise ValueError(f"vocab lacks {', '.join(missing)}")
        description["model"]["unk_token"] = settings["unk_token"]
        if not description.get("decoder"):
            description["decoder"] = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    if not description.get("post_processor") and {"cls_token", "sep_token"} <= ids.keys():
        ends = {end: [settings[f"{end}_token"], ids[f"{end}_token"]] for end in ("cls", "sep")}
        roberta = {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False}
        kind = {"type": "BertProcessing"} if is_wordpiece(description) else roberta
        description["post_processor"] = kind | ends
    return description, settings


def _name_special_tokens(description: Json, settings: Json) -> dict[str, int]:
    """Enter each special token in both, so that it is one token wherever it is spelled. Return the ids."""
    vocab = description["model"]["vocab"]
    known = vocab if isinstance(vocab, dict) else {token: i for i, (token, _) in enumerate(vocab)}
    known = known | {token["content"]: token["id"] for token in description["added_tokens"]}
    # A decoder has no mask, and its vocabulary may hold "<s>" as ordinary text.
    has_mask = "<mask>" in known or settings.get("mask_token")
    ids = {}
    for role, *usual in zip(ROLES, BERT_SPECIAL, _ROBERTA_SPECIAL if has_mask else BERT_SPECIAL):
        token = settings.get(role) or next((name for name in usual if name in known), "")
        if isinstance(token, str):
            token = {"content": token, "lstrip": token == "<mask>"}  # RoBERTa's stands for a word's space too
        if token["content"] in known:
            settings[role] = token["content"]
            ids[role] = known[token["content"]]
            _add_tokens(description, {ids[role]: token | {"special": True}})
    return ids


def _add_tokens(description: Json, tokens: dict[int, Json]) -> None:
    """Enter tokens under their ids, but for those that the description already has."""
    added = description.setdefault("added_tokens", [])
    known = {token["content"] for token in added}
    for token_id, token in tokens.items():
        if token["content"] not in known:
            known.add(token["content"])
            flags = {flag: bool(token.get(flag)) for flag in _TOKEN_FLAGS}
            added.append({"id": token_id, "content": token["content"]} | flags)
    added.sort(key=lambda token: token["id"])  # the library numbers new tokens in this order
