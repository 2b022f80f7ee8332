"""The reader for the text that a language model learns from."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ipujax.data.files import note, split_files
from ipujax.data.tables import columns
from ipujax.data.tables.table import Table, read_table
from ipujax.data.text import conversations
from ipujax.data.text.label_files import label_files
from ipujax.data.text.plain_tables import TEXT_SUFFIXES, has_label_column, is_table
from ipujax.reading import MAX_FILE_BYTES, DataError, PathLike, decoding, read_blocks

_PARAGRAPH = re.compile(r"(?m)^(?:[^\S\n]*+\S.*\n?)++")  # a run of lines that are not blank


def read_documents(
    path: PathLike,
    text_column: str | None = None,
    *,
    whole_blocks: bool = False,
    most_chars: int = MAX_FILE_BYTES,
    encoding: str | None = None,
) -> dict[str, list[str]]:
    """Return the documents of each split: the paragraphs of plain text, or the cells of a table's column.

    A document keeps its whitespace, and an empty one is left out. A conversation gives what is said in it.

    Args:
        whole_blocks: let a document go on past blank lines while its text is indented more deeply than its
            first line, as the body of a function is.
        most_chars: a longer document becomes several, which end with a line or else a word.
    """
    wanted = columns.Wanted(text_column, pairs=False)

    def documents(file: Path) -> Iterable[str]:
        if text_column is not None or is_table(file, wanted.names):
            table = read_table(file, (*wanted.names, *conversations.CONVERSATION_NAMES), keep_spaces=True)
            return _texts(table, wanted)
        if has_label_column(file):
            note(file, "looks like a table with labels, and is read as plain text, since it has no header")
        return _paragraphs(read_blocks(file, most_chars), whole_blocks, most_chars)

    with decoding(encoding):
        if unread := label_files(path):
            listed = ", ".join(file.name for file in unread[:10])
            note(path, f"a language model does not read the labels in {listed}")
        splits = {}
        for name, files in split_files(path, TEXT_SUFFIXES, without=unread).items():
            texts = (text for file in files for text in documents(file))
            splits[name] = [
                part for text in texts for part in cut(text, most_chars) if part and not part.isspace()
            ]
            if not splits[name]:
                raise DataError(files[0], "has no text")
    return splits


def _texts(table: Table, wanted: columns.Wanted) -> list[str]:
    """Return a table's column of texts or, if it has none or that holds turns, its conversations."""
    layout = conversations.layout_of(table, wanted.text)
    usual = table.find(columns.TEXTS, wanted.text)
    if layout and (usual is None or conversations.has_turns(table, usual)):
        return [each.text for each in conversations.conversations_in(table, layout)]
    names = columns.text_columns(table, wanted)
    columns.note_unused(table, names, texts_only=True)
    return table.columns[names[0]]


def _paragraphs(blocks: Iterable[str], whole_blocks: bool, most_chars: int) -> Iterator[str]:
    """Yield the documents of a text that comes in blocks. A block's last one may go on in the next."""
    rest = ""
    for block in blocks:
        text = rest + block
        starts, stops = _spans(text, whole_blocks)
        yield from (text[start : stop - 1] for start, stop in zip(starts[:-1], stops))
        *parts, rest = cut(text[starts[-1] if starts else text.rfind("\n") + 1 :], most_chars)
        yield from parts
    yield from (rest[start:stop].removesuffix("\n") for start, stop in zip(*_spans(rest, whole_blocks)))


def _spans(text: str, whole_blocks: bool) -> tuple[list[int], list[int]]:
    starts, stops, outer_depth = [], [], 0
    for paragraph in _PARAGRAPH.finditer(text):
        depth = len(paragraph[0]) - len(paragraph[0].lstrip())
        if whole_blocks and starts and depth > outer_depth:
            stops[-1] = paragraph.end()
        else:
            starts.append(paragraph.start())
            stops.append(paragraph.end())
            outer_depth = depth
    return starts, stops


def cut(document: str, size: int) -> list[str]:
    """Cut a document into parts of at most `size` characters: after a line if possible, or else a word."""
    parts, start = [], 0
    while len(document) - start > size:
        ends = (document.rfind(space, start + size // 2, start + size) + 1 for space in "\n ")
        end = next(filter(None, ends), start + size)
        parts.append(document[start:end])
        start = end
    return [*parts, document[start:]]
