"""The characters that each token came from. `tokenizers` reports them before 1.0, and no longer does.

They are found again by spelling the tokens out along the text, both in one plain form.
"""

import bisect
import unicodedata
from collections.abc import Collection, Sequence

from ipujax.data.text.words import bert_words

Span = tuple[int, int]

# What a normaliser may drop: accents, controls and spaces.
_DROPPED = {"Mn", "Cc", "Cf", "Co", "Cn", "Zs", "Zl", "Zp"}
# In a byte-level token, printable bytes stand for themselves, and the others are spelt from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTES = {chr(byte): byte for byte in range(256)} | {chr(256 + i): b for i, b in enumerate(_UNPRINTABLE)}


def byte_spans(text: str, tokens: Sequence[str], added: Collection[str]) -> list[Span]:
    """Return the spans of byte-level tokens, which have a character for each byte unless they are `added`."""
    raw = text.encode()
    owners = [at for at, character in enumerate(text) for _ in character.encode()] + [len(text)]
    spans, stop = [], 0
    for token in tokens:
        # Without spaces: the tokenizer may add one, and an added token may swallow those beside it.
        piece = (token.encode() if token in added else bytes(map(_BYTES.__getitem__, token))).strip()
        start = max(raw.find(piece, stop), stop)
        stop = min(start + len(piece), len(raw))
        spans.append(_span(owners, start, stop))
    return spans


def _span(owners: Sequence[int], start: int, stop: int) -> Span:
    return owners[start], owners[stop - 1] + 1 if stop > start else owners[start]


def text_spans(text: str, pieces: Sequence[str], unknown: str | None, unknown_is_word: bool) -> list[Span]:
    """Return the spans of tokens that are pieces of the normalised text, given without their markers.

    The `unknown` token stands for a whole word, or else for the characters up to the next piece.
    """
    forms = [_plain(character) for character in text]
    plain = "".join(forms)
    owners = [at for at, form in enumerate(forms) for _ in form] + [len(text)]
    spans, cursor = [], 0
    for index, piece in enumerate(pieces):
        if found := _spell(plain, cursor, _plain(piece)):
            start, stop = found
        else:
            start = _skip_dropped(plain, cursor)
            word = bert_words().match(text, owners[start])
            following = _plain("".join(pieces[index + 1 : index + 2]))
            if word and unknown_is_word and piece == unknown:
                stop = bisect.bisect_left(owners, word.end())
            else:
                stop = _next_piece(plain, start, following)
        spans.append(_span(owners, start, stop))
        cursor = stop
    return spans


def _next_piece(plain: str, start: int, piece: str) -> int:
    """Return the first place after `start` that holds `piece` or a space."""
    for at in range(start + 1, len(plain)):
        if plain[at].isspace() or (piece and plain.startswith(piece, at)):
            return at
    return len(plain)


def _plain(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFKD", text.casefold()).casefold()


def _is_dropped(character: str) -> bool:
    return unicodedata.category(character) in _DROPPED or character in "\ufffd▁"


def _skip_dropped(plain: str, at: int) -> int:
    while at < len(plain) and _is_dropped(plain[at]):
        at += 1
    return at


def _spell(plain: str, at: int, piece: str) -> Span | None:
    """Return the span of `piece`, if it comes next."""
    places = []
    for character in piece:
        while at < len(plain) and plain[at] != character and _is_dropped(plain[at]):
            at += 1
        if not plain.startswith(character, at):
            return None
        places.append(at)
        at += 1
    return (places[0], at) if places else (at, at)


def tidied(text: str, spans: Sequence[Span]) -> list[Span]:
    """Trim the spaces from each span, and give it back the accents that a normaliser took off its end."""
    result = []
    for (start, stop), (following, _) in zip(spans, [*spans[1:], (len(text), 0)]):
        while start < stop and text[start].isspace():
            start += 1
        while start < stop and text[stop - 1].isspace():
            stop -= 1
        while start < stop < following and unicodedata.category(text[stop]) == "Mn":
            stop += 1
        result.append((start, stop))
    return result
