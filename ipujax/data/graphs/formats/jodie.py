"""JODIE's tables of events (Kumar, Zhang and Leskovec, 2019), whose last name stands for many features.

The published files are too large to hold as text, so their form is read a block of lines at a time. A file
that was saved again in another form is left to `edge_tables`, which gives the same table and features.
"""

import functools
import gzip
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from ipujax.data.files import check_array
from ipujax.data.graphs.parts import Features
from ipujax.data.tables.table import Table
from ipujax.reading import MAX_FILE_BYTES, DataError, check_file, check_rows

FEATURES = "comma_separated_list_of_features"
STATE_LABEL = "state_label"  #: a label for another task, and so no feature
MAX_BYTES = 2**32

_NAMES = ("user_id", "item_id", "timestamp", STATE_LABEL)
_HEADER = ",".join([*_NAMES, FEATURES]).encode()
_LINE_BYTES = 2**17
_BLOCK_LINES = 1024


def feature_names() -> Iterator[str]:
    """Yield the names that the features get, in order."""
    return (f"feature_{place}" for place in itertools.count())


def without_features(table: Table) -> tuple[Table, list[Features]]:
    """Take the numbered features out of a table that was read as text."""
    names = list(itertools.takewhile(table.columns.__contains__, feature_names()))
    return table.without(names), [(table.numbers(name)[:, None], [name]) for name in names]


def read_published(path: Path) -> tuple[Table, list[Features]] | None:
    """Return the first four columns and the features, or None if the file must be read as text."""
    if not path.is_file():
        return None
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            if file.readline(_LINE_BYTES).removeprefix(b"\xef\xbb\xbf").strip() != _HEADER:
                return None
            check_file(path, MAX_BYTES)
            try:
                return _streamed(path, file)
            except DataError:
                if max(path.stat().st_size, file.tell()) > MAX_FILE_BYTES:
                    raise
                return None
    except (OSError, EOFError, zlib.error):
        return None


def _streamed(path: Path, file: IO[bytes] | gzip.GzipFile) -> tuple[Table, list[Features]]:
    table = Table(path, {name: [] for name in _NAMES}, [], 1, ",")
    features = bytearray()  # grows in place, where joining arrays would hold them all twice
    width = 0
    cell = functools.cache(lambda raw: raw.decode("ascii").strip())  # Ids repeat, and each is stored once.
    lines = enumerate(iter(functools.partial(file.readline, _LINE_BYTES), b""), 2)
    while block := list(itertools.islice(lines, _BLOCK_LINES)):
        check_rows(path, block[-1][0], "lines or more")
        if file.tell() > MAX_BYTES:
            raise DataError(path, f"unpacks to more than the limit of {MAX_BYTES:,} bytes")
        rests = {}
        for number, line in block:
            if line.isspace():
                continue
            *cells, rests[number] = line.split(b",", len(_NAMES))
            width = width or rests[number].count(b",") + 1
            if len(cells) < len(_NAMES) or len(line) == _LINE_BYTES or b'"' in line or not line.isascii():
                raise _unlike_the_first(path, width, number)
            for column, raw in zip(table.columns.values(), cells):
                column.append(cell(raw))
        if rests:
            table.lines.extend(rests)
            if (values := _numbers(list(rests.values()), width)) is None:
                number = next(number for number, rest in rests.items() if _numbers([rest], width) is None)
                raise _unlike_the_first(path, width, number)
            check_array(path, "its features", len(features) + values.nbytes)
            features += values.tobytes()
    if not table.lines:
        raise DataError(path, "has no rows of data")
    names = list(itertools.islice(feature_names(), width))
    return table, [(np.frombuffer(features, np.float32).reshape(-1, width), names)]


def _numbers(lines: list[bytes], width: int) -> Any:
    """Return float32 `[lines, width]`, or None unless each line has so many finite numbers."""
    if not all(map(bytes.strip, lines)):  # NumPy would pass over an empty one.
        return None
    try:
        values = np.loadtxt(lines, np.float32, comments=None, delimiter=",", ndmin=2)
    except ValueError:
        return None
    return values if values.shape[1] == width and np.isfinite(values).all() else None


def _unlike_the_first(path: Path, width: int, line: int) -> DataError:
    cause = f"a row of so large a file must have {len(_NAMES)} plain fields and then {width} finite numbers"
    return DataError(path, cause, line)
