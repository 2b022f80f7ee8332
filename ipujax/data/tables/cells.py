"""What one cell of a table means: a column's name, a number, or a category."""

import re
import unicodedata

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
# How a spreadsheet, pandas or `numpy.savetxt` may have rewritten the whole number 3: 3.0, 3,00, 3.000e+00.
_REWRITTEN_WHOLE = re.compile(r"-?\d{1,15}[.,]0{1,2}|-?\d([.,]\d+)?[eE]\+\d\d", re.ASCII)
#: A string in quotes, as JSON or Python writes one.
QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")
#: The ways to say yes and no, in small letters.
FLAGS = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n", ""), False),
}


def column_key(name: str) -> str:
    """Return a column's name in a form that ignores case, spaces, hyphens and underscores."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).strip(" #\"'")
    return re.sub(r"[\s_-]+", "_", words).casefold()


def to_number(cell: str) -> float:
    """Return the number in a cell, which may have a decimal comma, or NaN if there is none."""
    plain = unicodedata.normalize("NFKC", cell).replace(",", ".").replace("−", "-")
    return float(plain) if _NUMBER.fullmatch(plain) else float("nan")


def is_number(cell: str) -> bool:
    """Return whether `to_number` finds a number in the cell."""
    return (number := to_number(cell)) == number


def looks_numeric(cell: str) -> bool:
    """Return whether a cell is meant as a number, as "1,234.5" and "$5" are, even if it will be refused."""
    return is_number(cell) or bool(re.fullmatch(r"[-+−($€£\s]*+\d[\d\s.,'’]*+[-)%$€£\s]*", cell))


def category(cell: str) -> str:
    """Return a label or an id in the form in which it is compared."""
    if is_number(cell):
        cell = unicodedata.normalize("NFKC", cell).replace("−", "-")
    cell = unicodedata.normalize("NFC", cell)
    if _REWRITTEN_WHOLE.fullmatch(cell) and (number := to_number(cell)).is_integer():
        return str(int(number))
    return cell
