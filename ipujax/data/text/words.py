"""Where the words of a text are."""

import functools
import re
import unicodedata

_CJK = (
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ceaf\U0002f800-\U0002fa1f"
)


@functools.cache
def _punctuation() -> str:
    beyond_ascii = "".join(c for c in map(chr, range(0x80, 0x20000)) if unicodedata.category(c)[0] == "P")
    return rf"!-/:-@\[-`{{-~{beyond_ascii}"


@functools.cache
def bert_words() -> re.Pattern[str]:
    """Return the pattern of BERT's words, where each punctuation mark and Chinese character stands alone."""
    alone = _punctuation() + _CJK
    return re.compile(rf"[{alone}]|[^\s{alone}]+")


def split_words(text: str) -> list[str]:
    """Split text as tagged corpora do: like BERT, but "3.5" and "Stratford-upon-Avon" stay whole."""
    letters = rf"[^\s{_punctuation()}{_CJK}]++"
    return re.findall(rf"{letters}(?:[-.'’_/&@]{letters}|(?<=\d)[,:]\d{{1,3}})*|\S", text)
