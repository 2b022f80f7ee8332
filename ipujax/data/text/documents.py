"""The reader for the text that a language model learns from."""

import re
from pathlib import Path

from ipujax.data.files import note, split_files
from ipujax.data.tables import columns
from ipujax.data.tables.table import read_table
from ipujax.data.text.label_files import label_files
from ipujax.data.text.plain_tables import TEXT_SUFFIXES, has_label_column, is_table
from ipujax.reading import DataError, PathLike, decoding, read_text

_PARAGRAPH = re.compile(r"(?m)^(?:[^\S\n]*+\S.*\n?)++")  # a run of lines that are not blank


def read_documents(
    path: PathLike, text_column: str | None = None, *, whole_blocks: bool = False, encoding: str | None = None
) -> dict[str, list[str]]:
    """Return the documents of each split: the paragraphs of plain text, or the cells of a table's column.

    A document keeps its whitespace, and an empty one is left out.

    Args:
        whole_blocks: let a document go on past blank lines while its text is indented more deeply than its
            first line, as the body of a function is.
    """
    wanted = columns.Wanted(text_column, pairs=False)

    def documents(file: Path) -> list[str]:
        if text_column is not None or is_table(file, wanted.names):
            table = read_table(file, wanted.names, keep_spaces=True)
            names = columns.text_columns(table, wanted)
            columns.note_unused(table, names, texts_only=True)
            return [cell for cell in table.columns[names[0]] if cell.strip()]
        if has_label_column(file):
            note(file, "looks like a table with labels, and is read as plain text, since it has no header")
        return _paragraphs(read_text(file), whole_blocks)

    with decoding(encoding):
        if unread := label_files(path):
            listed = ", ".join(file.name for file in unread[:10])
            note(path, f"a language model does not read the labels in {listed}")
        splits = {}
        for name, files in split_files(path, TEXT_SUFFIXES, lambda file: file not in unread).items():
            splits[name] = [text for file in files for text in documents(file)]
            if not splits[name]:
                raise DataError(files[0], "has no text")
    return splits


def _paragraphs(text: str, whole_blocks: bool) -> list[str]:
    starts, stops, outer_depth = [], [], 0
    for paragraph in _PARAGRAPH.finditer(text):
        depth = len(paragraph[0]) - len(paragraph[0].lstrip())
        if whole_blocks and starts and depth > outer_depth:
            stops[-1] = paragraph.end()
        else:
            starts.append(paragraph.start())
            stops.append(paragraph.end())
            outer_depth = depth
    return [text[start:stop].removesuffix("\n") for start, stop in zip(starts, stops)]
