"""A decoder's tokenizer, built from the training text. It keeps case and whitespace."""

import collections
import math
import re
from collections.abc import Iterable

from ipujax.data.tokenizers.files import completed, opening_processor
from ipujax.data.tokenizers.tokenizer import Tokenizer, valid_text
from ipujax.data.tokenizers.wordpiece import ranked

_SPECIAL = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
# A word takes the space before it. Other whitespace, such as a line end and its indentation, stands alone.
_WORD = re.compile(r" ?\w+| ?[^\s\w]|\s+(?= \S)|\s+")
_MAX_TOKEN_CHARS = 32
_AFFIX_CHARS = range(2, 6)


def build_unigram(texts: Iterable[str], vocab_size: int = 4096) -> Tokenizer:
    """Build a vocabulary of at most `vocab_size` tokens, the same for the same texts in any order.

    From a size of 512 it has a token for each byte, which spell whatever it lacks. Then come the commonest
    characters, and then the commonest words, runs of whitespace, and beginnings and endings of words.
    """
    if vocab_size <= len(_SPECIAL):
        raise ValueError(f"vocab_size must be more than the {len(_SPECIAL)} special tokens, not {vocab_size}")
    words = collections.Counter(word for text in texts for word in _WORD.findall(valid_text(text)))
    letters, pieces = collections.Counter[str](), collections.Counter[str]()
    for word, count in words.items():
        for letter in word:
            letters[letter] += count
        if 1 < len(word) <= _MAX_TOKEN_CHARS:
            pieces[word] += count
        # A part counts once for each word that has it: it serves the rare words, which get no token.
        pieces.update(part for n in _AFFIX_CHARS if n < len(word) for part in (word[:n], word[-n:]))

    special = list(_SPECIAL.values())
    has_bytes = vocab_size >= 2 * len(_BYTES)
    fixed = special + _BYTES if has_bytes else special
    # A script with thousands of characters must leave room for words.
    alphabet = ranked(letters)[: max(vocab_size // 2, 512)]
    counts = letters + pieces
    total = counts.total()
    chosen = [*alphabet, *ranked(pieces)][: vocab_size - len(fixed)]
    vocab = [[token, 0.0] for token in fixed] + [[token, math.log(counts[token] / total)] for token in chosen]
    description = {
        "version": "1.0",
        "post_processor": opening_processor("<s>", special.index("<s>")),
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {
            "type": "Unigram",
            "unk_id": special.index("<unk>"),
            "vocab": vocab,
            "byte_fallback": has_bytes,
        },
    }
    settings = _SPECIAL | {
        "sep_token": "</s>",
        "tokenizer_class": "PreTrainedTokenizerFast",
        "added_tokens_decoder": {i: {"content": token, "special": True} for i, token in enumerate(special)},
    }
    return Tokenizer.described(*completed(description, settings))
