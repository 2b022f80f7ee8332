"""The table of edges in its plainest form, which is how graphs of millions of edges come.

Arrow reads it and looks the ids up, with no Python object for each edge. Any other table, and any with a
fault to explain, is left to `read_table`, which gives the same edges for this one.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ipujax.data.files import RECORD_SUFFIXES, suffix_of
from ipujax.data.graphs.parts import Features
from ipujax.data.tables.cells import column_key
from ipujax.reading import read_text

SENDER = ("source", "src", "from", "sender", "source_id")
RECEIVER = ("target", "dst", "to", "receiver", "target_id", "destination")
_ROLES = dict.fromkeys(SENDER, "source") | dict.fromkeys(RECEIVER, "target") | {"weight": "weight"}


def plain_edges(path: Path, node_ids: Sequence[str]) -> tuple[np.ndarray, np.ndarray, list[Features]] | None:
    """Read senders, receivers and weights from a table that has nothing else, or else return None."""
    import pyarrow.compute  # Slow to import, and most runs never need it.

    if suffix_of(path) in RECORD_SUFFIXES or len(set(node_ids)) < len(node_ids):
        return None
    if (table := _read(path)) is None:
        return None
    known = pyarrow.array(node_ids)
    index_in = pyarrow.compute.index_in  # pyright: ignore[reportAttributeAccessIssue]
    ends = [index_in(table[end], known) for end in ("source", "target")]
    if any(end.null_count for end in ends):
        return None
    features = []
    if "weight" in table.column_names:
        weights = table["weight"].to_numpy()
        if not (abs(weights) <= np.finfo(np.float32).max).all():
            return None
        features.append((weights.astype(np.float32)[:, None], ["weight"]))
    return np.array(ends[0]), np.array(ends[1]), features


def _read(path: Path) -> Any:
    import pyarrow
    from pyarrow import csv

    raw = read_text(path).encode()
    if (header := re.match(rb'[\w" ]+([,;\t]).*\n', raw)) is None:
        return None
    separator = header[1].decode()
    names = [_ROLES.get(column_key(name.strip()), "") for name in header[0].decode().split(separator)]
    # A quote in the rows may mean several things.
    if (
        sorted(names) not in (["source", "target"], ["source", "target", "weight"])
        or raw.find(b'"', header.end()) >= 0
    ):
        return None
    types = {"source": "string", "target": "string", "weight": "float64"}
    try:
        table = csv.read_csv(
            pyarrow.BufferReader(raw),
            csv.ReadOptions(column_names=names, skip_rows=1, use_threads=False),
            csv.ParseOptions(delimiter=separator),
            csv.ConvertOptions(column_types=types),
        )
    except pyarrow.ArrowException:
        return None
    return table if len(table) else None
