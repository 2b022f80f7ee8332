"""Files of numbers with no header, as TUDataset and OGB publish them.

The published form, commas and decimal points, is streamed through Arrow, so its text is never in memory. A
file that Arrow refuses is read line by line, which takes what a spreadsheet saved or finds the faulty line.
"""

import array
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from ipujax.data.files import MAX_ARRAY_BYTES, check_array
from ipujax.reading import DataError, check_file, read_text


def read_numbers(
    path: Path,
    dtype: DTypeLike,
    *,
    rows: int | None = None,
    of: str = "",
    columns: int | None = None,
    gaps: bool = False,
) -> np.ndarray:
    """Read an array `[rows, columns]`. `of` names what the rows are. With `gaps`, an empty cell is NaN."""
    import pyarrow  # Slow to import, and most runs never need it.

    check_file(path, MAX_ARRAY_BYTES)
    try:
        values = _gather(path, _at_most(path, _streamed(path, gaps), rows, of), np.dtype(dtype), gaps)
    except (pyarrow.ArrowException, OSError) as error:
        try:
            values = _gather(path, _line_by_line(path, gaps), np.dtype(dtype), gaps)
        except DataError as refusal:
            if refusal.line is not None:
                raise
            # It may only be too large to read as text, and then Arrow knows the cause.
            raise DataError(path, f"{refusal.cause}; read as a stream: {str(error)[:200]!r}") from None
    if not len(values) and rows != 0:
        raise DataError(path, "has no numbers")
    if rows not in (None, len(values)):
        raise DataError(path, f"has {len(values):,} lines of numbers, but there are {rows:,} {of}")
    if len(values) and columns not in (None, values.shape[1]):
        raise row_error(path, 0, f"has {values.shape[1]} numbers on a line, and must have {columns}")
    return values.reshape(len(values), columns or values.shape[1])


def row_error(path: Path, row: int | np.integer, cause: str) -> DataError:
    """Return an error that points at the line which holds a row of `read_numbers`."""
    try:
        line, _ = next(itertools.islice(_lines(path, gaps=False), int(row), None))
    except (DataError, StopIteration):  # too large to read as text, or the row is all gaps
        line = row + 1
    return DataError(path, cause, line)


def _at_most(path: Path, blocks: Iterable[np.ndarray], rows: int | None, of: str) -> Iterator[np.ndarray]:
    """Stop unpacking a file as soon as it is far longer than it should be."""
    count = 0
    for block in blocks:
        if rows is not None and count > rows:
            raise DataError(path, f"has over {count:,} lines of numbers, but there are {rows:,} {of}")
        count += len(block)
        yield block


def _gather(path: Path, blocks: Iterable[np.ndarray], dtype: np.dtype, gaps: bool) -> np.ndarray:
    gathered = bytearray()  # grows in place, where joining arrays would hold them all twice
    rows = 0
    width = 1
    for block in blocks:
        if dtype.kind == "i":
            good = (block == np.round(block)) & (abs(block) < 2**31)
            wanted = "a whole number below 2,147,483,648"
        else:
            good = (abs(block) <= np.finfo(np.float32).max) | (np.isnan(block) & gaps)
            wanted = "a finite number"
        if not good.all():
            row, column = np.argwhere(~good)[0]
            raise row_error(path, rows + row, f"{block[row, column]:g} is not {wanted}")
        check_array(path, "its numbers", len(gathered) + block.size * dtype.itemsize)
        gathered += block.astype(dtype).tobytes()
        rows += len(block)
        width = block.shape[1]
    return np.frombuffer(gathered, dtype).reshape(rows, width)


def _streamed(path: Path, gaps: bool) -> Iterator[np.ndarray]:
    from pyarrow import csv

    options = csv.ReadOptions(autogenerate_column_names=True, use_threads=False)
    with csv.open_csv(path, options) as reader:
        types = dict.fromkeys(reader.schema.names, "float64")
    numbers = csv.ConvertOptions(column_types=types, null_values=None if gaps else [])
    with csv.open_csv(path, options, convert_options=numbers) as reader:
        for batch in reader:
            yield np.stack([column.to_numpy(zero_copy_only=False) for column in batch.columns], axis=1)


def _lines(path: Path, gaps: bool) -> Iterator[tuple[int, str]]:
    for line, match in enumerate(re.finditer(r"(.*)\n?", read_text(path)), 1):
        text = match[1].strip(" ") if gaps else match[1].replace('"', "").strip(" \t,;")
        if text:
            yield line, text.replace('"', "")


def _line_by_line(path: Path, gaps: bool) -> Iterator[np.ndarray]:
    values = array.array("d")
    first_line = width = 0
    for line, text in _lines(path, gaps):
        if re.search(r"\d *[;\t]|[;\t] *-?\d+,", text):  # Beside these, a comma is a decimal comma.
            text = text.replace(",", ".")
        cells = re.split(r" *[,;\t] *| +" if gaps else r"\s*[,;]\s*|\s+", text)
        if not width:
            first_line, width = line, len(cells)
        if len(cells) != width:
            raise DataError(
                path, f"line {first_line} has {width} numbers, and this one has {len(cells)}", line
            )
        try:
            values.extend(float(cell or "nan") for cell in cells)
        except ValueError:
            raise DataError(path, f"{text[:40]!r} is not numbers separated by commas", line) from None
    if width:
        yield np.frombuffer(values).reshape(-1, width)
