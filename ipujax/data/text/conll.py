"""CoNLL-style columns: a word on each line with its tags, and a blank line after each sentence."""

import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from ipujax.data.files import note, suffix_of
from ipujax.data.tables.cells import category, column_key
from ipujax.data.text.entities import ENTITY_TAG, Sentence, has_entities
from ipujax.reading import DataError, read_sample

COLUMN_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bmes")
WORD_COLUMNS = ("tokens", "words", "token", "word", "text", "sentence")
TAG_COLUMNS = ("ner_tags", "tags", "labels", "ner", "tag", "label", "pos_tags", "upos", "pos")
_COMMENT = re.compile(r"#(#| [\w. ]+ ?[=:]| ?newdoc| ?newpar|\thttp)")

Located = tuple[list[int], Sentence]  # with the line of each word
_Row = tuple[int, list[str]]  # a line's number and its fields


def _blocks(text: str) -> Iterator[list[_Row]]:
    """Yield the rows of each sentence, less comments and the marks between documents."""
    has_tabs = "\t" in text.rstrip()
    block: list[_Row] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        fields = [field.strip(" ") for field in line.rstrip(" \t").split("\t")]
        fields = fields if has_tabs and len(fields) > 1 else re.findall(r"[^ \t]+", line)
        if not any(fields) or fields[0] == "-DOCSTART-":
            if block:
                yield block
            block = []
        elif block or not _is_comment(line, fields):
            block.append((number, fields))


def _is_comment(line: str, fields: list[str]) -> bool:
    """Return whether a line is a comment, and not a sentence that begins with "#" or with a hashtag."""
    return bool(_COMMENT.match(line)) and not ("=" not in line and ENTITY_TAG.fullmatch(fields[-1]))


def looks_like_columns(file: Path) -> bool:
    """Return whether a file has a word on each line, and its tag beside it."""
    if suffix_of(file) in COLUMN_SUFFIXES:
        return True
    blocks = list(_blocks(read_sample(file)))
    rows = [fields for block in blocks for _, fields in block]
    width = _usual_width(rows)
    alike = [fields for fields in rows if len(fields) == width and " " not in fields[0]]
    if width < 2 or len(alike) < 0.8 * len(rows) or len(rows) <= len(blocks):
        return False
    words, *others = zip(*alike)
    for tags in others:
        in_scheme = list(filter(ENTITY_TAG.fullmatch, tags))
        # Bare letters could as well be grades, or words.
        is_typed = any(len(tag) > 1 for tag in in_scheme)
        is_bare = len(blocks) > 1 and {"B", "O"} <= {*in_scheme}
        if len(in_scheme) >= 0.8 * len(tags) and (is_typed or is_bare):
            return True
    # Parts of speech are in capitals, and words mostly are not.
    return len(blocks) > 1 and _capitals_share(words) < 0.5 < _capitals_share(others[-1])


def _usual_width(rows: Sequence[list[str]]) -> int:
    return statistics.mode(map(len, rows)) if rows else 0


def _capitals_share(cells: Sequence[str]) -> float:
    return sum(cell.isupper() and len(cell) > 1 for cell in cells) / len(cells)


def has_sentence_breaks(text: str) -> bool:
    """Return whether a blank line stands between two others."""
    return bool(re.search(r"\S[ \t]*+\n[ \t]*+\n\s*+\S", text))


def is_word_list(text: str) -> bool:
    """Return whether a text has one word on each line, as columns without their tags do."""
    return has_sentence_breaks(text) and not re.search(r"\S[ \t]++\S", text)


def read_columns(
    file: Path, text: str, text_column: str | None, label_column: str | None, labelled: bool
) -> list[Located]:
    """Return the sentences in a file's `text`, with the line of each word."""
    blocks = list(_blocks(text))
    if not blocks:
        return []
    header = [column_key(field) for field in blocks[0][0][1]]
    if {*header} & {*WORD_COLUMNS} and {*header} & {*TAG_COLUMNS, column_key(label_column or "")}:
        blocks = list(filter(None, [blocks[0][1:], *blocks[1:]]))
    else:
        header = []
    width = _usual_width([fields for block in blocks for _, fields in block])
    for line, fields in (row for block in blocks for row in block):
        if len(fields) != width:
            raise DataError(file, f"most lines have {width} columns, and this one has {len(fields)}", line)

    first_words = [block[0][1] for block in blocks]
    is_numbered = width > 2 and all(re.match(r"[01]\b", fields[0]) for fields in first_words)
    is_conllu = is_numbered and width == 10
    if is_conllu:  # ranges such as 3-4, and empty nodes such as 8.1, are not words
        blocks = [[row for row in block if row[1][0].isdecimal()] for block in blocks]
    rows = [fields for block in blocks for _, fields in block]
    usual_word = 1 if is_numbered else 0
    word = _column_index(file, header, width, text_column, WORD_COLUMNS, usual_word)
    tag = None
    if labelled and width > 1:
        usual = 3 if is_conllu else _last_entity_column(rows, word)
        tag = _column_index(file, header, width, label_column, TAG_COLUMNS, usual)
        if width > usual_word + 2 and label_column is None:
            note(file, f"of {width} columns, read the tags in column {tag + 1}; label_column chooses another")

    def sentence(block: list[_Row]) -> Sentence:
        tags = () if tag is None else tuple(category(fields[tag]) for _, fields in block)
        return Sentence(tuple(fields[word] for _, fields in block), tags)

    return [([line for line, _ in block], sentence(block)) for block in blocks]


def _last_entity_column(rows: list[list[str]], word: int) -> int:
    later = range(len(rows[0]) - 1, word, -1)
    with_entities = (i for i in later if has_entities(fields[i] for fields in rows))
    return next(with_entities, len(rows[0]) - 1)


def _column_index(
    file: Path, header: list[str], width: int, chosen: str | None, names: Sequence[str], usual: int
) -> int:
    if chosen is None:
        return next((header.index(name) for name in names if name in header), usual)
    if column_key(chosen) in header:
        return header.index(column_key(chosen))
    if chosen.isdecimal() and 1 <= int(chosen) <= width:
        return int(chosen) - 1
    raise DataError(file, f"has no column {chosen!r}; give its number, from 1 to {width}")
