"""Which cells of a column of labels are classes, and which are slips or marks for a missing label."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ipujax.data.tables.cells import is_number, to_number
from ipujax.data.tables.table import Table

# What pandas, R, databases and spreadsheets write where a value is missing.
_NO_VALUE = re.compile(r"NaN|nan|NA|N/A|n/a|<NA>|NULL|null|\\N|#N/A|#[A-Z/0]+[!?]")
_MOST_UNLABELLED_SHARE = 0.1  # where -1 could also be the third class of -1, 0 and 1


def sorted_classes(labels: Iterable[str]) -> tuple[str, ...]:
    """The distinct labels in an order that no row order affects: 2 before 10, if all are numbers."""
    distinct = sorted(set(labels) - {""})
    return tuple(sorted(distinct, key=to_number) if all(map(is_number, distinct)) else distinct)


def withheld_marks(labels: Sequence[str]) -> set[str]:
    """Published data sets write -1 or a dash for a row with no label, unless that is one end of a scale."""
    counts = collections.Counter(labels)
    others = counts.keys() - {"-1", "-"}
    marks = set() if "+" in others else {"-"}
    if others == {"0", "1"}:
        is_class = counts["-1"] > _MOST_UNLABELLED_SHARE * len(labels)
    else:
        is_class = len(others) == 1 or others == {"0", "+1"} or any(to_number(x) < 0 for x in others)
    return marks if is_class else marks | {"-1"}


def slips(counts: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """Each label that is another spelling of a commoner one, with how it differs."""
    usual: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: -counts[label]):
        plain = " ".join(unicodedata.normalize("NFKC", label).split())
        plain = plain.rstrip(".。") or plain
        # Single letters may well differ by case alone; "Spam" and "spam" are a slip.
        first = usual.setdefault(plain.casefold() if len(plain) > 1 else plain, label)
        if first != label:
            how = "in case" if first.casefold() == label.casefold() else "by a full stop, spaces or width"
            yield label, f"differs from {first!r} only {how}; spell them alike"


def class_indices(table: Table, labels: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """The index in `classes` of each row's label, or -1 where it is empty."""
    index = {name: i for i, name in enumerate(classes)} | {"": -1}
    counts = collections.Counter(filter(None, labels))
    words = [label for label in counts if not is_number(label)]
    # Among numbers, a rare word is a slip. A frequent one, such as "other", is a class.
    has_stray_word = len(counts) - len(words) >= 2 and sum(counts[word] for word in words) == 1
    misspelt = dict(slips(counts))
    for label in counts:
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
        raise table.error(labels.index(label), f"the label {label[:60]!r} {cause}")
    return np.array([index[label] for label in labels], np.int32)


def is_missing(cell: str) -> bool:
    return not cell or bool(_NO_VALUE.fullmatch(cell))
