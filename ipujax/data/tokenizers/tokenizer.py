"""A checkpoint's own tokenizer, run by the `tokenizers` library, in version 0.23 or 1.0."""

import functools
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import tokenizers

from ipujax.data.tokenizers import offsets
from ipujax.data.tokenizers.files import ROLES, Json, is_wordpiece, opening_processor, read_tokenizer
from ipujax.reading import DataError, PathLike

Text = str | tuple[str, str]  # one text, or a pair

# A batch keeps every core busy. While it is encoded, it takes up to a hundred bytes for each character.
_BATCH_CHARS = 2**19 * min(os.cpu_count() or 1, 16)
_BATCH_TEXTS = 2**14


def halves(text: Text) -> tuple[str, ...]:
    """Return the one or two strings of a text."""
    return (text,) if isinstance(text, str) else text


def valid_text(text: str) -> str:
    """Drop the halves of surrogate pairs that JSON can hold, as when a tweet was cut inside an emoji."""
    return text if text.isascii() else text.encode("utf-8", "ignore").decode()


def _batches(texts: Iterable[Text]) -> Iterator[list[Text]]:
    batch: list[Text] = []
    chars = 0
    for text in texts:
        batch.append(
            valid_text(text) if isinstance(text, str) else (valid_text(text[0]), valid_text(text[1]))
        )
        chars += len(text) if isinstance(text, str) else sum(map(len, text))
        if chars >= _BATCH_CHARS or len(batch) == _BATCH_TEXTS:
            yield batch
            batch, chars = [], 0
    yield batch


class TokenFrame(NamedTuple):
    """The special tokens before, between and after texts, as in `[CLS] first [SEP] second [SEP]`."""

    specials: list[list[int]]
    special_types: list[list[int]]
    text_types: list[int]

    @property
    def texts(self) -> int:
        """The number of texts that it holds."""
        return len(self.text_types)

    @property
    def size(self) -> int:
        """The number of its special tokens."""
        return sum(map(len, self.specials))

    def around(self, *parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens and the types of a sequence that holds these ids."""
        tokens, types = list(self.specials[0]), list(self.special_types[0])
        for index, ids in enumerate(parts):
            tokens += ids.tolist() + self.specials[index + 1]
            types += [self.text_types[index]] * len(ids) + self.special_types[index + 1]
        return np.array(tokens, np.int32), np.array(types, np.int32)


def _role(key: str) -> "functools.cached_property[int]":
    def token_id(self: "Tokenizer") -> int:
        if key not in self._role_ids:
            raise ValueError(f"the tokenizer has no {key}")
        return self._role_ids[key]

    return functools.cached_property(token_id)


class Tokenizer:
    """Turns text into ids. `vocab` lists the tokens by id, and `len` counts them.

    `pad_id`, `unknown_id`, `cls_id`, `sep_id` and `mask_id` are the ids of the special tokens, and
    `special_ids` has those and any others.
    """

    pad_id = _role("pad_token")
    unknown_id = _role("unk_token")
    cls_id = _role("cls_token")
    sep_id = _role("sep_token")
    mask_id = _role("mask_token")

    @classmethod
    def load(cls, name_or_path: PathLike) -> Self:
        """Load one from a Hugging Face model's name, a folder, a `tokenizer.json` or a `vocab.txt`."""
        description, settings = read_tokenizer(name_or_path)
        try:
            return cls.described(description, settings)
        except Exception as error:  # Before 1.0, the library raises this class itself.
            cause = f"tokenizers {tokenizers.__version__} cannot read its tokenizer ({error})"
            raise DataError(name_or_path, cause) from None

    @classmethod
    def described(cls, description: Json, settings: Json) -> Self:
        """Make one from the contents of `tokenizer.json` and of `tokenizer_config.json`."""
        tokenizer = cls.__new__(cls)
        tokenizer._start(description, settings)
        return tokenizer

    def _start(self, description: Json, settings: Json) -> None:
        # Kept to be saved: what 1.0 writes, the versions that `transformers` needs cannot read.
        self._json = json.dumps(description, ensure_ascii=False)
        self._settings = settings
        library: Any = tokenizers.Tokenizer.from_str(self._json)
        self._library = library.compile() if hasattr(library, "compile") else library

        ids = self._library.get_vocab()
        by_id = {token_id: token for token, token_id in ids.items()}
        self.vocab = tuple(by_id.get(i, f"[unused id {i}]") for i in range(max(by_id) + 1))
        self._added = {token["content"] for token in description["added_tokens"]}
        named = {role: token for role in ROLES if isinstance(token := settings.get(role), str)}
        self._role_ids = {role: ids[token] for role, token in named.items() if token in ids}
        others = [ids[token["content"]] for token in description["added_tokens"] if token.get("special")]
        self.special_ids = tuple(dict.fromkeys([*self._role_ids.values(), *others]))
        self.is_wordpiece = is_wordpiece(description)
        self._is_byte_level = (description.get("decoder") or {}).get("type") == "ByteLevel"
        self._frames: dict[int, TokenFrame] = {}

    def __len__(self) -> int:
        return len(self.vocab)

    @property
    def chat_template(self) -> str | None:
        """The Jinja program that turns messages into text, if the checkpoint has one."""
        match self._settings.get("chat_template"):
            case [*named]:
                return next((each.get("template") for each in named if each.get("name") == "default"), None)
            case template:
                return template

    @property
    def named_tokens(self) -> dict[str, str]:
        """The special tokens by their roles, such as `eos_token`."""
        tokens = {key: x for key, x in self._settings.items() if key.endswith("_token")}
        spelled = {key: x.get("content") if isinstance(x, dict) else x for key, x in tokens.items()}
        return {key: token for key, token in spelled.items() if isinstance(token, str)}

    def save(
        self,
        folder: PathLike,
        max_length: int | None = None,
        *,
        for_words: bool = False,
        chat_template: str | None = None,
    ) -> None:
        """Write the files that `transformers` reads.

        Args:
            max_length: the most tokens that the model takes, at which `transformers` will cut texts.
            for_words: have it put a space before the first word too, as `encode_words` does.
            chat_template: one to save in place of its own.
        """
        # Older versions of `transformers` noted where their files lay.
        settings = {key: x for key, x in self._settings.items() if not key.endswith(("_path", "_file"))}
        if max_length is not None:
            settings["model_max_length"] = max_length
        if chat_template is not None:
            settings["chat_template"] = chat_template
        if for_words and self._is_byte_level:
            settings["add_prefix_space"] = True
        files = {"tokenizer.json": self._json, "tokenizer_config.json": json.dumps(settings, indent=2)}
        if self.is_wordpiece:
            files["vocab.txt"] = "\n".join(self.vocab[: max(self._library.get_vocab(False).values()) + 1])
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            Path(folder, name).write_text(text + "\n", encoding="utf-8", newline="\n")

    def encode(self, texts: Iterable[Text]) -> list[np.ndarray]:
        """Return each text's int32 ids, with no special token but those it spells out, such as `[MASK]`."""
        return list(self.encode_lazily(texts))

    def encode_lazily(self, texts: Iterable[Text]) -> Iterator[np.ndarray]:
        """Yield what `encode` returns. The texts are taken in batches, and each is encoded on all cores."""
        if isinstance(texts, str):
            raise TypeError("texts must be a list of strings, not one string")
        # Before 1.0, `encode_batch` also works out the offsets.
        encode = getattr(self._library, "encode_batch_fast", self._library.encode_batch)
        for batch in _batches(texts):
            for encoding in encode(batch, add_special_tokens=False):
                yield np.array(encoding.ids, np.int32)

    def encode_prompts(self, texts: Iterable[str]) -> list[np.ndarray]:
        """Return each text's ids as a decoder reads them: after `opening`, unless the text spells it out."""
        return list(map(self.opened, self.encode_lazily(texts)))

    def opened(self, ids: np.ndarray) -> np.ndarray:
        """Return a text's ids after `opening`, unless they begin with it."""
        if ids[: len(self.opening)].tolist() == self.opening:
            return ids
        return np.concatenate([self.opening, ids], dtype=np.int32)

    def for_prompts(self) -> "Tokenizer":
        """Return one that `transformers` can prompt a decoder with. BERT's would end a prompt with [SEP]."""
        description = json.loads(self._json)
        if (description.get("post_processor") or {}).get("type") != "BertProcessing":
            return self
        description["post_processor"] = opening_processor(self.vocab[self.cls_id], self.cls_id)
        settings = self._settings | {"tokenizer_class": "PreTrainedTokenizerFast"}
        return Tokenizer.described(description, settings)

    def encode_words(self, words: Sequence[str]) -> list[np.ndarray]:
        """Return the ids of each word, as after a space. Every word has at least one."""
        distinct = list(dict.fromkeys(words))
        encoded = dict(zip(distinct, self.encode(f" {word}" for word in distinct)))
        return [encoded[w] if len(encoded[w]) else np.array([self.unknown_id], np.int32) for w in words]

    def encode_with_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a text's ids, and `[tokens, 2]` the characters at which each token starts and stops."""
        text = re.sub("[\ud800-\udfff]", "\ufffd", text)  # replaced, so that the characters keep their places
        encoding = self._library.encode(text, add_special_tokens=False)
        spans = encoding.offsets if hasattr(encoding, "offsets") else self._spans(text, encoding.ids)
        places = np.array(offsets.tidied(text, spans), np.int32).reshape(-1, 2)
        return np.array(encoding.ids, np.int32), places

    def _spans(self, text: str, ids: Sequence[int]) -> list[offsets.Span]:
        tokens = [self.vocab[i] for i in ids]
        if self._is_byte_level:
            return offsets.byte_spans(text, tokens, self._added)
        marker = "##" if self.is_wordpiece else "▁"
        unknown = self._settings.get("unk_token")
        pieces = [token.removeprefix(marker) for token in tokens]
        return offsets.text_spans(text, pieces, unknown, unknown_is_word=self.is_wordpiece)

    def decode(self, ids: Iterable[int]) -> str:
        """Turn ids back into text."""
        return self._library.decode(list(map(int, ids)), skip_special_tokens=False)

    @functools.cached_property
    def opening(self) -> list[int]:
        """The special tokens that begin a text, such as Llama's `<s>`."""
        [bare] = self.encode(["a"])
        [framed] = self._library.encode_batch(["a"])
        return list(itertools.takewhile(lambda token: token not in bare, framed.ids)) if len(bare) else []

    def frame(self, texts: int = 1) -> TokenFrame:
        """Return the special tokens around one text or a pair."""
        if texts not in self._frames:
            probe = self.vocab[self.mask_id]  # a token that is in no frame
            [framed] = self._library.encode_batch([probe if texts == 1 else (probe, probe)])
            places = [at for at, token_id in enumerate(framed.ids) if token_id == self.mask_id]
            gaps = [slice(a + 1, b) for a, b in itertools.pairwise([-1, *places, len(framed.ids)])]
            self._frames[texts] = TokenFrame(
                specials=[framed.ids[gap] for gap in gaps],
                special_types=[framed.type_ids[gap] for gap in gaps],
                text_types=[framed.type_ids[at] for at in places],
            )
        return self._frames[texts]
