"""BERT's WordPiece tokenizer, from a vocabulary file or built from the training text."""

import collections
import functools
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from ipujax.data.files import DataError, PathLike, read_json_object, read_text
from ipujax.data.hub import model_file

_SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_MAX_WORD_CHARS = 100  # BERT's own limit: a longer word is [UNK].
_CHUNK_TEXTS = 1024
_CJK = (
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ceaf\U0002f800-\U0002fa1f"
)


@functools.cache
def _word_pattern() -> re.Pattern[str]:
    """BERT's words, found in the original text: `tokenizers` 1.0 reports no offsets."""
    punctuation = "".join(c for c in map(chr, range(0x80, 0x20000)) if unicodedata.category(c)[0] == "P")
    alone = rf"!-/:-@\[-`{{-~{punctuation}{_CJK}"
    return re.compile(rf"[{alone}]|[^\s{alone}]+")


def _fold(text: str) -> str:
    """Lower case without accents, as an uncased BERT sees text."""
    if text.isascii():
        return text.lower()
    return "".join(c for c in unicodedata.normalize("NFD", text) if unicodedata.category(c) != "Mn").lower()


def _valid(text: str) -> str:
    """Without the halves of surrogate pairs that JSON can hold, as when a tweet was cut inside an emoji."""
    return text if text.isascii() else text.encode("utf-8", "ignore").decode()


class WordPiece:
    """Text to ids. `vocab` lists the tokens by id, and `len` counts them.

    `pad_id`, `unknown_id`, `cls_id`, `sep_id` and `mask_id` are the ids of the special tokens.
    """

    def __init__(self, vocab: Sequence[str], lowercase: bool = True) -> None:
        ids = {token: i for i, token in enumerate(vocab)}
        if missing := [token for token in _SPECIAL if token not in ids]:
            raise ValueError(f"vocab lacks {', '.join(missing)}")
        self.vocab, self.lowercase = tuple(vocab), lowercase
        self.special_ids = tuple(ids[token] for token in _SPECIAL)
        self.pad_id, self.unknown_id, self.cls_id, self.sep_id, self.mask_id = self.special_ids
        tokenizer = Tokenizer(models.WordPiece(ids, max_input_chars_per_word=_MAX_WORD_CHARS))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.add_special_tokens(["[MASK]"])
        self._compiled = tokenizer.compile()

    def __len__(self) -> int:
        return len(self.vocab)

    @classmethod
    def load(cls, name_or_path: PathLike) -> Self:
        """From a Hugging Face model's name, a folder such as `save` writes, or a `vocab.txt`."""
        path = Path(name_or_path).expanduser()
        source = path.parent if path.is_file() else name_or_path
        file = path if path.is_file() else model_file(source, "vocab.txt")
        vocab = [line.strip(" \t") for line in read_text(file).rstrip(" \t\n").split("\n")]
        try:
            settings = model_file(source, "tokenizer_config.json")
        except DataError:  # Many models have none, and the vocabulary shows whether it has capitals.
            settings = None
        lowercase = read_json_object(settings).get("do_lower_case") if settings else None
        if lowercase is None:
            lowercase = not any(re.fullmatch("[A-Z][a-z]*", token) for token in vocab)
        try:
            return cls(vocab, bool(lowercase))
        except ValueError as error:
            raise DataError(file, str(error)) from None

    @classmethod
    def build(cls, texts: Iterable[str], vocab_size: int = 4096) -> Self:
        """An uncased vocabulary of at most `vocab_size` tokens, the same for the same texts in any order.

        It takes the characters first, so that any word can be spelled, and then the words and word endings
        that occur most often.
        """
        if vocab_size <= len(_SPECIAL):
            raise ValueError(
                f"vocab_size must be more than the {len(_SPECIAL)} special tokens, not {vocab_size}"
            )
        words = collections.Counter(w for text in texts for w in _word_pattern().findall(_fold(_valid(text))))
        letters, pieces = collections.Counter[str](), collections.Counter[str]()
        for word, count in words.items():
            if len(word) > _MAX_WORD_CHARS or not word.isprintable():
                continue
            for letter in (word[0], *(f"##{c}" for c in word[1:])):
                letters[letter] += count
            if len(word) > 1:
                pieces[word] += count
            # An ending counts once for each word that has it: it serves the rare words, which get no token.
            pieces.update(f"##{word[-n:]}" for n in range(2, min(len(word) - 2, 5) + 1))

        def ranked(counts: collections.Counter[str]) -> list[str]:
            return sorted(counts, key=lambda token: (-counts[token], token))

        # A script with thousands of characters must leave room for words: its rarer ones compete with them.
        alphabet, certain = ranked(letters), max(vocab_size // 2, 256)
        pieces.update({letter: letters[letter] for letter in alphabet[certain:]})
        return cls([*_SPECIAL, *alphabet[:certain], *ranked(pieces)][:vocab_size])

    def save(self, folder: PathLike) -> None:
        """Write `vocab.txt` and `tokenizer_config.json`, as `transformers` reads them."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "vocab.txt").write_text("\n".join(self.vocab) + "\n", encoding="utf-8", newline="\n")
        settings = {"tokenizer_class": "BertTokenizer", "do_lower_case": self.lowercase}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")

    def encode(self, texts: Iterable[str]) -> list[np.ndarray]:
        """The int32 ids of each text, with no [CLS] or [SEP]. A literal `[MASK]` becomes the mask token."""
        if isinstance(texts, str):
            raise TypeError("texts must be a list of strings, not one string")
        encoded, remaining = [], map(_valid, texts)
        while chunk := list(itertools.islice(remaining, _CHUNK_TEXTS)):
            encoded += [np.array(e.ids, np.int32) for e in self._compiled.encode_batch(chunk)]
        return encoded

    def decode(self, ids: Iterable[int]) -> str:
        """Ids back to text, with the pieces of each word joined."""
        return " ".join(self.vocab[i] for i in ids).replace(" ##", "")

    def encode_with_offsets(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """A text's ids, and `[tokens, 2]` the characters at which each token starts and stops."""
        words = list(_word_pattern().finditer(text))
        ids, offsets = [], []
        for word, pieces in zip(words, self.encode(word[0] for word in words)):
            lengths = [len(self.vocab[i].removeprefix("##")) for i in pieces]
            ids += pieces.tolist()
            if sum(lengths) == len(word[0]):
                offsets += itertools.pairwise(itertools.accumulate(lengths, initial=word.start()))
            else:  # Unknown, or changed in length by normalising: each piece stands for the whole word.
                offsets += [word.span()] * len(pieces)
        return np.array(ids, np.int32), np.array(offsets, np.int32).reshape(-1, 2)
