"""BERT's WordPiece tokenizer, from a list of tokens or built from the training text."""

import collections
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Self

from ipujax.data.text.words import bert_words
from ipujax.data.tokenizers.files import BERT_SPECIAL, MAX_WORD_CHARS, completed, wordpiece_description
from ipujax.data.tokenizers.tokenizer import Text, Tokenizer, halves, valid_text
from ipujax.reading import DataError, PathLike


def _fold(text: str) -> str:
    """Return the text in lower case without accents, as an uncased BERT sees it."""
    if text.isascii():
        return text.lower()
    return "".join(c for c in unicodedata.normalize("NFD", text) if unicodedata.category(c) != "Mn").lower()


def ranked(counts: collections.Counter[str]) -> list[str]:
    """Return the tokens from the commonest down, with ties in the order of the alphabet."""
    return sorted(counts, key=lambda token: (-counts[token], token))


class WordPiece(Tokenizer):
    """A `Tokenizer` with BERT's rules. `vocab` lists the tokens by id, and must hold the special ones."""

    def __init__(self, vocab: Sequence[str], lowercase: bool = True) -> None:
        self._start(*completed(wordpiece_description(vocab, lowercase), {}))
        self.vocab = tuple(vocab)

    @classmethod
    def load(cls, name_or_path: PathLike) -> Self:
        """Load one from a Hugging Face model's name, a folder such as `save` writes, or a `vocab.txt`."""
        tokenizer = super().load(name_or_path)
        if not tokenizer.is_wordpiece:
            raise DataError(name_or_path, "its tokenizer is not a WordPiece; Tokenizer.load reads any kind")
        return tokenizer

    @classmethod
    def build(cls, texts: Iterable[Text], vocab_size: int = 4096, lowercase: bool = False) -> Self:
        """Build a vocabulary of at most `vocab_size` tokens, the same for the same texts in any order.

        It takes the characters first, so that any word can be spelled, and then the words and word endings
        that occur most often. Case and accents are kept, unless `lowercase` is set.
        """
        if vocab_size <= len(BERT_SPECIAL):
            raise ValueError(
                f"vocab_size must be more than the {len(BERT_SPECIAL)} special tokens, not {vocab_size}"
            )
        valid = (valid_text(half) for text in texts for half in halves(text))
        seen = map(_fold, valid) if lowercase else valid
        words = collections.Counter(word for text in seen for word in bert_words().findall(text))
        letters, pieces = collections.Counter[str](), collections.Counter[str]()
        for word, count in words.items():
            if len(word) > MAX_WORD_CHARS or not word.isprintable():
                continue
            for letter in (word[0], *(f"##{c}" for c in word[1:])):
                letters[letter] += count
            if len(word) > 1:
                pieces[word] += count
            # An ending counts once for each word that has it: it serves the rare words, which get no token.
            pieces.update(f"##{word[-n:]}" for n in range(2, min(len(word) - 2, 5) + 1))

        # A script with thousands of characters must leave room for words: its rarer ones compete with them.
        alphabet, certain = ranked(letters), max(vocab_size // 2, 256)
        pieces.update({letter: letters[letter] for letter in alphabet[certain:]})
        return cls([*BERT_SPECIAL, *alphabet[:certain], *ranked(pieces)][:vocab_size], lowercase)

    @property
    def lowercase(self) -> bool:
        """Whether text is put in lower case first."""
        return bool(self._settings.get("do_lower_case"))

    def decode(self, ids: Iterable[int]) -> str:
        """Turn ids back into text, with the pieces of each word joined."""
        return " ".join(self.vocab[i] for i in ids).replace(" ##", "")
