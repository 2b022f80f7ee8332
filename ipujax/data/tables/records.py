"""JSON, JSON Lines and Parquet as Python values, each with the line or row on which it starts."""

import collections
import json
import re
from pathlib import Path
from typing import Any

from ipujax.reading import MAX_FILE_BYTES, DataError, check_file, read_text

_BATCH_ROWS = 1024


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, strict=False)
_JSON_GAP = re.compile(r"[\s,]*")


def json_values(path: Path, text: str) -> list[tuple[int, Any]]:
    """Each JSON value in `text` with the line it starts on: one for a JSON file, many for JSON Lines."""
    values, line, counted, end = [], 1, 0, 0
    while (gap := _JSON_GAP.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            begun = f", in the value that starts on line {line}" if error.lineno != line else ""
            raise DataError(
                path, f"invalid JSON at column {error.colno}{begun}: {error.msg}", error.lineno
            ) from None
        except (ValueError, RecursionError) as error:
            raise DataError(path, f"invalid JSON: {error}", line) from None
        values.append((line, value))
    return values


def read_json_object(path: Path) -> dict[str, Any]:
    """A file that holds one JSON object."""
    values = json_values(path, read_text(path))
    if len(values) != 1 or not isinstance(values[0][1], dict):
        raise DataError(path, "must hold one JSON object, {...}")
    return values[0][1]


def parquet_records(path: Path) -> list[tuple[int, Any]]:
    """Each row as a dict. Numbered classes get the names that Hugging Face's `datasets` stored for them."""
    import pyarrow.parquet  # Slow to import, and most runs never need it.

    check_file(path)
    batches, size_bytes = [], 0
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            metadata = file.schema_arrow.metadata or {}
            for batch in file.iter_batches(_BATCH_ROWS):
                size_bytes += batch.nbytes
                if size_bytes > MAX_FILE_BYTES:
                    raise DataError(path, f"unpacks to more than the limit of {MAX_FILE_BYTES:,} bytes")
                batches.append(batch)
        records = [record for batch in batches for record in batch.to_pylist()]
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(path, f"is not a whole Parquet file ({error})") from None
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    for column, feature in features.items():
        if names := _class_names(feature):
            for record in records:
                record[column] = _named(record.get(column), names)
    return list(enumerate(records, 1))


def _class_names(feature: Any) -> dict[int, str]:
    """Of a column of classes, or of lists of them."""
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
