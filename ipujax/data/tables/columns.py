"""Which columns of a table hold the text, its second half and the label. The rest are named in a note."""

import re
from collections.abc import Collection
from typing import NamedTuple

from ipujax.data.files import listed, note
from ipujax.data.tables.cells import column_key, is_number
from ipujax.data.tables.label_sets import flag_share
from ipujax.data.tables.table import Table

TEXTS = ("text", "sentence", "utterance", "review", "content", "message", "query", "question", "body")
_LABELS = ("label", "labels", "category", "class", "intent", "target", "sentiment", "topic")
# Labels of GLUE, SNLI and SICK. Elsewhere a column of such a name may be anything, so these come last.
_RARER_LABELS = ("gold_label", "is_duplicate", "quality", "score", "similarity_score", "relatedness_score")
_PAIRS = (
    *((f"{name}{gap}1", f"{name}{gap}2") for name in ("sentence", "text", "question") for gap in ("", "_")),
    *((f"{name}_a", f"{name}_b") for name in ("sentence", "text")),
    *((first, second) for first in ("question", "query") for second in ("sentence", "passage", "document")),
    ("premise", "hypothesis"),
    ("claim", "evidence"),
    ("anchor", "positive"),
    ("text", "text_pair"),
    ("text", "pair"),
    ("1_string", "2_string"),
)
_ID = re.compile(r"(gu|uu?|q|[12]_|pair_?)?id\d?|idx|index|unnamed:_0|_index_level_0_")
_LEAST_FLAG_SHARE = 0.9  # so that a slip in a column of flags is refused, and does not hide the column

#: Every name that shows a row to be the header.
USUAL_NAMES = (*TEXTS, *_LABELS, *_RARER_LABELS, *(name for pair in _PAIRS for name in pair))


class Wanted(NamedTuple):
    """The columns that the user chose. None leaves a choice to the usual names."""

    text: str | None = None
    label: str | None = None
    pair: str | None = None
    pairs: bool | None = None  #: whether there must be a second half, or must be none

    @property
    def names(self) -> tuple[str | None, ...]:
        """The names that show a row to be the header."""
        return *USUAL_NAMES, self.text, self.label, self.pair


def text_columns(table: Table, wanted: Wanted) -> tuple[str, ...]:
    """Return the column of the texts, or the two of a pair."""
    label = table.find([column_key(wanted.label)] if wanted.label else _LABELS)
    text, pair = table.find((), wanted.text), table.find((), wanted.pair)
    if pair is None and wanted.pairs is not False:
        usual = [names for names in _PAIRS if {*names} <= table.columns.keys() - {label}]
        # A column named "text" is the text, whatever else there is.
        first = text or (None if wanted.pairs else table.find(["text"]))
        text, pair = next((names for names in usual if first in (None, names[0])), (text, None))
    if text is None:
        text = _text_column(table, label, pair)
    if pair is None and wanted.pairs:
        others = _worded(table, {text, label})
        if len(others) != 1:
            raise table.header_error("cannot tell which column is each text's second half: set pair_column")
        pair = others[0]
    if pair == text:
        raise table.header_error(f"{text!r} cannot be both halves of a pair")
    return (text,) if pair is None else (text, pair)


def _worded(table: Table, taken: Collection[str | None]) -> list[str]:
    return [name for name in _others(table, taken) if not all(map(is_number, table.columns[name]))]


def _others(table: Table, taken: Collection[str | None]) -> list[str]:
    return [name for name in table.columns if name not in taken and not _ID.fullmatch(name)]


def _text_column(table: Table, label: str | None, pair: str | None) -> str:
    if name := table.find([name for name in TEXTS if name not in (label, pair)]):
        return name
    # Beside a known label column, the one column of words is the text. With no known name at all the file
    # may have no header, and a guess would lose its first row.
    label = label or table.find(_RARER_LABELS)
    if (label or pair) and len(worded := _worded(table, {label, pair})) == 1:
        return worded[0]
    raise table.header_error(
        "cannot tell which column is the text: name it 'text' in a header, or set text_column"
    )


def label_column(table: Table, wanted: Wanted, texts: Collection[str]) -> str | None:
    """Return the column of the labels, or None if the table has none that could be."""
    others = _others(table, texts)
    label = table.find([name for name in _LABELS if name not in texts], wanted.label)
    if label is None and len(others) > 1:
        label = table.find([name for name in _RARER_LABELS if name not in texts])
    if label is None and len(others) <= 1:
        return next(iter(others), None)
    if label is None or label in texts:
        raise no_label_error(table)
    return label


def label_set_columns(table: Table, wanted: Wanted) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the columns of the texts, and those of their labels: one of lists, or several of flags."""
    if wanted.label:
        flags = table.chosen(wanted.label)
    else:
        taken = [name and column_key(name) for name in (wanted.text, wanted.pair)]
        flags = [] if table.find(_LABELS) else _flag_columns(table, taken)
    if len(flags) > 1:
        return text_columns(table.without(flags[1:]), wanted._replace(label=flags[0])), tuple(flags)
    texts = text_columns(table, wanted)
    if (label := label_column(table, wanted, texts)) is None:
        raise no_label_error(table)
    return texts, (label,)


def _flag_columns(table: Table, taken: Collection[str | None]) -> list[str]:
    return [name for name in _others(table, taken) if flag_share(table, name) >= _LEAST_FLAG_SHARE]


def unused_columns(table: Table, used: Collection[str | None]) -> list[str]:
    """Return the other columns that hold anything, but for ids."""
    return [name for name in _others(table, used) if any(table.columns[name])]


def no_label_error(table: Table) -> ValueError:
    """Return the error for a table whose column of labels is not clear."""
    cause = "cannot tell which column is the label: name it 'label', or set label_column"
    if len(_flag_columns(table, ())) > 1:
        cause += ", or set task to multilabel for those of 0 and 1"
    return table.header_error(cause)


def grade_column(table: Table) -> str | None:
    """Return the column that says how well the halves of each pair match, if they do not all match alike."""
    names = (name for name in ("label", "labels", *_RARER_LABELS) if name in table.columns)
    return next((name for name in names if len(set(table.categories(name, allow_empty=True))) > 1), None)


def is_usual_label(name: str) -> bool:
    """Return whether a column's name says that it holds labels."""
    return name in _LABELS


def note_unused(table: Table, used: Collection[str | None], *, texts_only: bool = False) -> None:
    """Name the columns that are not read, but for ids, and for labels where only texts are read."""
    if unused := unused_columns(table, {*used, *_LABELS, *_RARER_LABELS} if texts_only else used):
        read = " and ".join(repr(name) for name in used if name in table.columns)
        advice = "text_column, pair_column and label_column choose"
        note(table.path, f"read {read}, and not {listed(unused)}; {advice}")
