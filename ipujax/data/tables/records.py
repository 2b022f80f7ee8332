"""JSON, JSON Lines and Parquet as Python values, each with the line or row on which it starts."""

import collections
import datetime
import decimal
import json
import re
from pathlib import Path
from typing import Any

from ipujax.data.files import note
from ipujax.reading import MAX_FILE_BYTES, DataError, check_file, check_rows, read_blocks, read_text

_BATCH_ROWS = 1024
_BLOCK_BYTES = 2**22


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, strict=False)
_JSON_GAP = re.compile(r"[\s,]*")


def starts_as_records(text: str) -> bool:
    """Return whether a text begins with a JSON object, or with a list of them."""
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def json_lines(path: Path) -> tuple[list[tuple[int, Any]], int]:
    """Return the values of a JSON Lines file, and its length. Its whole text is never in memory."""
    sizes = [(block.count("{") + block.count("["), len(block)) for block in read_blocks(path, _BLOCK_BYTES)]
    brackets, chars = map(sum, zip(*sizes))
    check_rows(path, brackets, "opening brackets")
    values, line, rest = [], 1, ""
    for block in read_blocks(path, _BLOCK_BYTES):
        rest += block
        end = rest.rfind('\n{"') + 1
        values += json_values(path, rest[:end], line)
        line, rest = line + rest.count("\n", 0, end), rest[end:]
    return values + json_values(path, rest, line), chars


def json_values(path: Path, text: str, first_line: int = 1) -> list[tuple[int, Any]]:
    """Return each JSON value in `text` with its first line: one for a JSON file, many for JSON Lines."""
    check_rows(path, text.count("{") + text.count("["), "opening brackets")
    values, line, counted, end = [], first_line, 0, 0
    while (gap := _JSON_GAP.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            at = first_line + error.lineno - 1
            begun = f", in the value that starts on line {line}" if at != line else ""
            raise DataError(path, f"invalid JSON at column {error.colno}{begun}: {error.msg}", at) from None
        except (ValueError, RecursionError) as error:
            raise DataError(path, f"invalid JSON: {error}", line) from None
        values.append((line, value))
    return values


def read_json_object(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    values = json_values(path, read_text(path))
    if len(values) != 1 or not isinstance(values[0][1], dict):
        raise DataError(path, "must hold one JSON object, {...}")
    return values[0][1]


def parquet_records(path: Path) -> list[tuple[int, Any]]:
    """Return each row as JSON's values. Numbered classes get the names that Hugging Face stored for them."""
    import pyarrow.parquet  # Slow to import, and most runs never need it.

    check_file(path)
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            metadata = file.schema_arrow.metadata or {}
            converted = [field.name for field in file.schema_arrow if not _is_plain(field.type)]
            batches = _batches(path, file)
        records = [record for batch in batches for record in batch.to_pylist()]
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(path, f"is not a whole Parquet file ({error})") from None
    for column in dict.fromkeys(converted):
        try:
            for record in records:
                record[column] = _plain(record[column])
        except UnicodeDecodeError:
            note(path, f"{column[:40]!r} is not read, since it holds bytes that are not UTF-8 text")
            for record in records:
                del record[column]
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    for column, feature in features.items():
        if names := _class_names(feature):
            for record in records:
                record[column] = _named(record.get(column), names)
    return list(enumerate(records, 1))


def _batches(path: Path, file: Any) -> list[Any]:
    """Unpack a Parquet file. What its footer shows to be too large is refused before that."""
    check_rows(path, file.metadata.num_rows, "rows")
    too_large = DataError(path, f"unpacks to more than the limit of {MAX_FILE_BYTES:,} bytes")
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    if sum(max(chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks) > MAX_FILE_BYTES:
        raise too_large
    batches, size_bytes = [], 0
    for batch in file.iter_batches(_BATCH_ROWS):
        # A dictionary holds each value once, but its rows will each get a copy.
        columns = (c.dictionary_decode() if hasattr(c, "dictionary") else c for c in batch.columns)
        if (size_bytes := size_bytes + sum(column.nbytes for column in columns)) > MAX_FILE_BYTES:
            raise too_large
        batches.append(batch)
    return batches


def _is_plain(kind: Any) -> bool:
    """Return whether Arrow's values of a type, or the items of its lists, are already those of JSON."""
    from pyarrow import types

    if hasattr(kind, "value_type"):
        return _is_plain(kind.value_type)
    return types.is_string(kind) or types.is_integer(kind) or types.is_floating(kind)


def _plain(value: Any) -> Any:
    """Turn a value of a type that JSON lacks into the number or the text that a CSV file would hold."""
    match value:
        case decimal.Decimal():
            return int(value) if value == int(value) else float(value)
        case bytes():
            return value.decode()
        case datetime.date() | datetime.time():
            return str(value)
        case list():
            return list(map(_plain, value))
    return value


def _class_names(feature: Any) -> dict[int, str]:
    """Return the name of each number in a column of classes, or of lists of classes."""
    match feature:
        case {"names": [*names]}:
            return dict(enumerate(names))
        case {"feature": inner} | [inner]:
            return _class_names(inner)
    return {}


def _named(value: Any, names: dict[int, str]) -> Any:
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    return names.get(value, value) if isinstance(value, int) else value
