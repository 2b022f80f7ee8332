"""Which cells of a column of labels are classes, and which are slips or marks for a missing label."""

import collections
import re
import statistics
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ipujax.data.tables.cells import is_number, looks_numeric, to_number
from ipujax.data.tables.table import Table
from ipujax.reading import DataError

# What pandas, R, databases and spreadsheets write where a value is missing.
_NO_VALUE = re.compile(r"NaN|nan|NA|N/A|n/a|<NA>|NULL|null|\\N|#N/A|#[A-Z/0]+[!?]")
_BOUND = re.compile(r"[<>≤≥]=? ?-?[\d.,]+")  # a measurement beyond an instrument's range, such as >100
#: What published data sets write for a row that has no label.
NO_LABEL_MARKS = ("-1", "-")
_MOST_UNLABELLED_SHARE = 0.1
_MOST_PLAIN_CLASSES = 20  # more whole numbers than this may be measurements


def sorted_classes(labels: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct labels in order, with 2 before 10 if all are numbers."""
    distinct = sorted(set(labels) - {""})
    return tuple(sorted(distinct, key=to_number) if all(map(is_number, distinct)) else distinct)


def withheld_marks(labels: Sequence[str]) -> set[str]:
    """Return the marks that mean "no label" here: those that are neither common nor one end of a scale."""
    counts = collections.Counter(labels)
    others = counts.keys() - NO_LABEL_MARKS
    if not others:
        return set(NO_LABEL_MARKS)
    usual_count = statistics.median(counts[label] for label in others)
    least = min(usual_count / 2, _MOST_UNLABELLED_SHARE * len(labels))
    if not all(map(is_number, others)):
        least = max(least, 1)
    marks = {mark for mark in NO_LABEL_MARKS if counts[mark] <= least}
    if "+" in others:
        marks.discard("-")
    if len(others) == 1 or others == {"0", "+1"} or any(to_number(label) < 0 for label in others):
        marks.discard("-1")
    return marks


def are_measurements(table: Table, name: str, *, is_named_as_classes: bool) -> bool:
    """Return whether a column of labels holds numbers to regress on, and not classes.

    Raises:
        DataError: if it holds many whole numbers that could be either.
    """
    cells = table.categories(name, allow_empty=True)
    cells = [cell for cell in cells if not (is_missing(cell) or _BOUND.fullmatch(cell))]
    numeric = list(filter(looks_numeric, cells))
    # One word among the numbers must not turn measurements into thousands of classes.
    if not numeric or len(numeric) < 0.9 * len(cells):
        return False
    distinct = set(numeric)
    numbers = np.array([to_number(cell) for cell in distinct])
    if (numbers % 1 > 0).any():
        return True
    is_few = len(distinct) <= _MOST_PLAIN_CLASSES
    # Classes are numbered from about 0, though a sample may lack some of them.
    is_numbering = numbers.min() >= -1 and numbers.max() <= 2 * len(distinct)
    if is_numbering and (is_few or is_named_as_classes):
        return False
    if len(distinct) > max(len(numeric) / 2, 5):
        return True
    if is_few:
        return False
    raise DataError(
        table.path,
        f"{name!r} has {len(distinct):,} different whole numbers, which could be amounts or the codes of "
        "classes; set task to regression or to classification",
    )


def slips(counts: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """Yield each label that is another spelling of a commoner one, with how it differs."""
    usual: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: -counts[label]):
        plain = " ".join(unicodedata.normalize("NFKC", label).split())
        plain = plain.rstrip(".。") or plain
        # Single letters may well differ by case alone; "Spam" and "spam" are a slip.
        first = usual.setdefault(plain.casefold() if len(plain) > 1 else plain, label)
        if first != label:
            how = "in case" if first.casefold() == label.casefold() else "by a full stop, spaces or width"
            yield label, f"differs from {first!r} only {how}; spell them alike"


def class_indices(
    table: Table,
    labels: Sequence[str],
    classes: Sequence[str],
    *,
    are_given: bool = False,
    rows: Sequence[int] = (),
) -> np.ndarray:
    """Return the index in `classes` of each row's label, or -1 where it is empty.

    A label that looks like a slip is refused, unless it is among classes that `are_given` by the caller.
    `rows` gives the row of each label, if a row may have several.
    """
    index = {name: i for i, name in enumerate(classes)} | {"": -1}
    counts = collections.Counter(filter(None, labels))
    words = [label for label in counts if not is_number(label)]
    # Among numbers, a rare word is a slip. A frequent one, such as "other", is a class.
    has_stray_word = len(counts) - len(words) >= 2 and sum(counts[word] for word in words) == 1
    misspelt = dict(slips(counts))
    for label in counts:
        if are_given and label in index:
            continue
        if _NO_VALUE.fullmatch(label):
            cause = "marks a missing value, and is not a class; delete the row, or rename a real class"
        elif has_stray_word and label in words:
            cause = "is not a class like the others; correct it or delete the row"
        elif label in misspelt:
            cause = misspelt[label]
        elif label not in index:
            cause = f"is not among the {len(classes)} classes of the training file"
        else:
            continue
        place = labels.index(label)
        raise table.error(rows[place] if rows else place, f"the label {label[:60]!r} {cause}")
    return np.array([index[label] for label in labels], np.int32)


def is_missing(cell: str) -> bool:
    """Return whether a cell is empty, or holds a mark such as `NA`."""
    return not cell or bool(_NO_VALUE.fullmatch(cell))
