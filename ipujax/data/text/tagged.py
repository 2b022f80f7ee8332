"""The reader for sentences whose words have a tag each: CoNLL-style columns, or a table of lists."""

import collections
import itertools
import json
import re
from pathlib import Path

from ipujax.data.files import RECORD_SUFFIXES, note, split_files, suffix_of
from ipujax.data.tables import columns
from ipujax.data.tables.cells import category, column_key
from ipujax.data.tables.labels import is_missing, slips
from ipujax.data.tables.table import Table, read_table
from ipujax.data.text import conll
from ipujax.data.text.conll import COLUMN_SUFFIXES, TAG_COLUMNS, WORD_COLUMNS, Located
from ipujax.data.text.entities import ENTITY_TAG, Sentence, has_entities
from ipujax.data.text.plain_tables import TEXT_SUFFIXES, is_table
from ipujax.data.text.words import split_words
from ipujax.reading import DataError, PathLike, decoding, read_text

_SENTENCE_NUMBERS = ("sentence_id", "sent_id", "sentence_idx", "sentence_number", "sentence")
_WITHHELD = ("-1", "_", "-")


def read_sentences(
    path: PathLike,
    text_column: str | None = None,
    label_column: str | None = None,
    *,
    labelled: bool = True,
    encoding: str | None = None,
) -> dict[str, list[Sentence]]:
    """Return the sentences of each split.

    Args:
        text_column, label_column: the columns of words and of tags: by name, or in CoNLL by number, from 1.
        labelled: False, for prediction, reads no tags, and also takes plain sentences, one to a line or row.
            A blank one gives a sentence with no words.
    """
    splits: dict[str, list[Sentence]] = {}
    for split, files in split_files(path, (*COLUMN_SUFFIXES, *TEXT_SUFFIXES)).items():
        for file in files:
            with decoding(encoding):
                found = _read(file, text_column, label_column, labelled)
            if not any(sentence.words for _, sentence in found):
                raise DataError(file, "has no sentences")
            tags = {tag for _, sentence in found for tag in sentence.tags}
            if labelled and all(tag in _WITHHELD or is_missing(tag) for tag in tags):
                if split == "train":
                    raise DataError(file, "has no tags; give each word one, or set label_column")
                note(file, "has no tags, so it is not scored")
                continue
            _check_tags(file, found)
            splits.setdefault(split, []).extend(sentence for _, sentence in found)
    return splits


def _read(file: Path, text: str | None, label: str | None, labelled: bool) -> list[Located]:
    """Return each sentence, with the line of each of its words."""
    suffix = suffix_of(file)
    names = (*WORD_COLUMNS, *TAG_COLUMNS, *columns.USUAL_NAMES, text, label)
    if suffix not in RECORD_SUFFIXES and suffix != ".csv":
        content = read_text(file)
        has_header = is_table(file, names)
        has_rows = has_header and not conll.has_sentence_breaks(content)
        if conll.looks_like_columns(file) or (labelled and not has_rows) or conll.is_word_list(content):
            return conll.read_columns(file, content, text, label, labelled)
        if not has_header:
            lines = enumerate(map(split_words, content.removesuffix("\n").split("\n")), 1)
            return [([line] * len(words), Sentence(tuple(words))) for line, words in lines]
    return _read_lists(_by_sentence(read_table(file, names)), text, label, labelled)


def _check_tags(file: Path, found: list[Located]) -> None:
    counts = collections.Counter(tag for _, sentence in found for tag in sentence.tags)
    causes = dict(slips(counts))
    causes |= {tag: "marks a missing value" for tag in counts if is_missing(tag) or tag in ("-1", "-100")}
    if has_entities(counts):  # then a zero for an O, or a word for a tag, is a slip
        strays = [tag for tag in counts if not ENTITY_TAG.fullmatch(tag)]
        causes = dict.fromkeys(strays, "is not O, B-TYPE or the like, as the others are") | causes
    if not causes:
        return
    for lines, sentence in found:
        for line, tag in zip(lines, sentence.tags):
            if tag in causes:
                raise DataError(file, f"the tag {tag[:60]!r} {causes[tag]}", line)


def holds_sentences(table: Table, text_column: str | None) -> bool:
    """Return whether a table has lists of words, or a row for each word."""
    return _word_column(_by_sentence(table), text_column) is not None


def _by_sentence(table: Table) -> Table:
    """Turn a table with a row for each word into one with a row of lists for each sentence. Others stay."""
    number, word = table.find(_SENTENCE_NUMBERS), table.find(("word", "words", "token", "tokens"))
    if not (number and word) or _word_column(table, word):
        return table
    numbers = table.columns[number]
    if not all(re.fullmatch(r"(\w+: ?)?\S*\d|", cell) for cell in numbers):
        return table
    # Some give the number only at a sentence's first word.
    numbers = list(itertools.accumulate(numbers, lambda before, cell: cell or before))
    starts = [row for row, cell in enumerate(numbers) if row == 0 or cell != numbers[row - 1]]
    parts = [slice(*ends) for ends in itertools.pairwise([*starts, None])]
    table.filled(word)
    lists = {
        name: [json.dumps(cells[part]) for part in parts]
        for name, cells in table.columns.items()
        if name != number
    }
    return Table(table.path, lists, [table.lines[row] for row in starts], table.header_line)


def _word_column(table: Table, chosen: str | None) -> str | None:
    """Return the column whose cells are lists of words, if there is one."""
    names = [column_key(chosen)] if chosen else WORD_COLUMNS
    first_cells = {
        name: next((cell for cell in table.columns[name] if cell not in ("", "[]")), "")
        for name in names
        if name in table.columns
    }
    return next((name for name, cell in first_cells.items() if re.match(r"""\[\s*["'].*\]$""", cell)), None)


def _read_lists(
    table: Table, text_column: str | None, label_column: str | None, labelled: bool
) -> list[Located]:
    listed = _word_column(table, text_column)
    words_name = listed or table.find(WORD_COLUMNS, text_column)
    if words_name is None:
        words_name = columns.text_columns(table, columns.Wanted(pairs=False))[0]
    tags_name = table.find([column_key(label_column)] if label_column else TAG_COLUMNS) if labelled else None
    if tags_name:
        columns.note_unused(table, (words_name, tags_name))
    has_tags = tags_name is not None and any(cell not in ("", "[]") for cell in table.columns[tags_name])
    found = []
    for row, (line, cell) in enumerate(zip(table.lines, table.columns[words_name])):
        words = _items(table, row, words_name) if listed or tags_name else split_words(cell)
        tags = [category(tag) for tag in _items(table, row, tags_name)] if tags_name else []
        if len(tags) != len(words) and has_tags:
            raise table.error(row, f"there are {len(words)} words and {len(tags)} tags")
        if words or not labelled:
            found.append(([line] * len(words), Sentence(tuple(words), tuple(tags))))
    return found


def _items(table: Table, row: int, name: str) -> list[str]:
    """Return the items of a cell that holds a JSON list, or items between spaces."""
    cell = table.columns[name][row]
    if not (re.match(r"""\[(["'\d\]-]|null|\s+["'])""", cell) and cell.endswith("]")):
        return cell.split()
    try:
        items = json.loads(cell)
    except ValueError:
        cause = f'{name!r} must be a JSON list such as ["a", "b"]; save the table as JSON Lines'
        raise table.error(row, cause) from None
    if any(isinstance(item, list | dict) for item in items):
        raise table.error(row, f"{name!r} must be a list with one item for each word")
    return [item if isinstance(item, str) else json.dumps(item) for item in items]
