"""The arrays of an `.npz` file under our names, each checked as it is taken.

Every array's header is read before any data, so a small file that would inflate to gigabytes, or one that
holds pickled objects, is refused at once.
"""

import math
import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from scipy import sparse

from ipujax.data.files import MAX_ARRAY_BYTES, SPLIT_NAMES, check_array
from ipujax.reading import DataError, check_file

MAX_SPARSE_COLUMNS = 2**20

_CSR_PARTS = ("data", "indices", "indptr", "shape")
_SYNONYMS = {
    "features": ("x", "nodes", "node_features"),
    "atomic_numbers": ("z",),
    "positions": ("pos",),
    "senders": ("src", "sources"),
    "receivers": ("dst",),
    "edge_index": (),
    "edge_features": ("edge_attr",),
    "edge_weight": ("edge_weights",),
    "node_graph": ("batch",),
    "labels": ("y",),
    "targets": (),
}
_NAMES = {name: ours for ours, others in _SYNONYMS.items() for name in (ours, *others)} | {
    name + suffix: ours for name, ours in SPLIT_NAMES.items() for suffix in ("", "_mask", "_idx", "_index")
}
# These give way to the names above, beside which they mean something else: with `senders`, `edges` holds
# features, and with a `y` for each graph, `node_labels` holds elements.
_WEAKER_NAMES = {
    "edges": "edges",
    "edge_list": "edges",
    **dict.fromkeys(("node_feat", "feat", "feats", "attr_matrix"), "features"),
    "edge_feat": "edge_features",
    **dict.fromkeys(
        ("graph_labels", "graph_label", "node_labels", "node_label", "label", "target"), "labels"
    ),
    **{
        form.format(name): ours
        for name, ours in SPLIT_NAMES.items()
        for form in ("{}_masks", "{}_indices", "idx_{}", "mask_{}")
    },
    **{
        f"{matrix}{gap}{part}": f"{matrix}_{part}"
        for matrix in ("adj", "attr", "labels")
        for gap in ("_", "_matrix.")
        for part in _CSR_PARTS
    },
    **{name: name for name in ("node_names", "class_names")},
}
_TIMES = ("times", "time", "timestamps", "timestamp", "edge_time", "edge_times", "t", "ts", "edge_year")
_NOT_FOR_LINKS = ("labels", "targets", "train", "val", "test", "class_names")
_RIVALS = {
    "edges": ("senders", "edge_index"),
    "labels": ("targets",),
    **{f"adj_{part}": ("senders", "edge_index", "edges") for part in _CSR_PARTS},
    **{f"attr_{part}": ("features",) for part in _CSR_PARTS},
    **{f"labels_{part}": ("labels", "targets") for part in _CSR_PARTS},
}


def _recognise(path: Path, files: list[str]) -> dict[str, str]:
    """Return the archive's member for each of our names."""
    members: dict[str, str] = {}
    keys = {member: member.removesuffix(".npy").lower() for member in files}
    for member, key in keys.items():
        if (name := _NAMES.get(key)) and members.setdefault(name, member) != member:
            raise DataError(path, f"both {members[name]} and {member} would be {name!r}; keep one")
    by_key = {key: member for member, key in keys.items()}
    for key, name in _WEAKER_NAMES.items():
        if key in by_key and members.keys().isdisjoint(_RIVALS.get(name, ())):
            members.setdefault(name, by_key[key])
    # Only files with an adjacency matrix have a convention for these.
    return {name: m for name, m in members.items() if "adj_indptr" in members or not name.endswith("_names")}


def _for_links(path: Path, members: dict[str, str], files: list[str]) -> dict[str, str]:
    """Add the edges' times to `members`, and take out labels and splits."""
    times = [member for member in files if member.removesuffix(".npy").lower() in _TIMES]
    if len(times) > 1:
        raise DataError(path, f"both {times[0]} and {times[1]} would be 'times'; keep one")
    kept = {name: member for name, member in members.items() if not name.startswith(_NOT_FOR_LINKS)}
    return kept | {"times": times[0]} if times else kept


def _header(archive: zipfile.ZipFile, member: str) -> tuple[tuple[int, ...], np.dtype]:
    with archive.open(member) as file:
        is_old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = npy.read_array_header_1_0(file) if is_old else npy.read_array_header_2_0(file)
    return shape, dtype


def _load(path: Path, archive: zipfile.ZipFile, unread: list[str], links: bool) -> dict[str, np.ndarray]:
    members = _recognise(path, archive.namelist())
    if links:
        members = _for_links(path, members, archive.namelist())
    total_bytes = 0
    for name, member in list(members.items()):
        shape, dtype = _header(archive, member)
        if dtype.hasobject and (name.endswith("_names") or not shape):  # as `None` is saved
            del members[name]
        elif dtype.hasobject:
            raise DataError(path, f"{name!r} holds pickled objects, which are never read; save plain arrays")
        # Narrow types are widened to four bytes once read.
        total_bytes += math.prod(max(n, 1) for n in shape) * max(dtype.itemsize, 4)
        check_array(path, f"{name!r}, of shape {shape}, with the arrays before it", total_bytes)
    used = set(members.values())
    unread.extend(member.removesuffix(".npy") for member in archive.namelist() if member not in used)
    if not members:
        raise DataError(path, "has no array of a graph, such as 'features'")
    return {name: npy.read_array(archive.open(m), allow_pickle=False) for name, m in members.items()}


class Arrays:
    """The arrays of the file at `path`. The names of those that mean nothing to us go into `unread`."""

    def __init__(self, path: Path, unread: list[str], *, links: bool) -> None:
        self.path = path
        check_file(path, MAX_ARRAY_BYTES)
        try:
            with zipfile.ZipFile(path) as archive:
                self.arrays = _load(path, archive, unread, links)
        except DataError:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
            raise DataError(path, f"is not a whole .npz file ({error})") from None

    def take(self, name: str, rows: int | None = None, *, index: bool = False) -> np.ndarray | None:
        """Return an array of numbers, or with `index` a list of whole ones. Labels may be text, or NaN."""
        if (array := self.arrays.get(name)) is None:
            return None
        is_label = name in ("labels", "targets")
        if array.ndim == 2 and array.shape[1] == 1 and (index or is_label):
            array = array[:, 0]
        if array.dtype.kind not in ("biufU" if name == "labels" else "biuf"):
            raise DataError(self.path, f"{name!r} must hold numbers, not {array.dtype}")
        most_axes = 1 if index else 2
        if not 1 <= array.ndim <= most_axes or rows not in (None, len(array)) or 0 in array.shape[1:]:
            raise self.shape_error(name, f"[{'n' if rows is None else rows}{'' if index else ', columns'}]")
        if array.dtype.kind != "f":
            return array
        largest = np.finfo(np.float32).max
        # The extremes clear most arrays, with no second array of their size.
        if index or not -largest <= array.min(initial=0) <= array.max(initial=0) <= largest:
            is_bad = ~(abs(array) <= largest) & ~(np.isnan(array) & is_label)
            if index:
                is_bad |= array != np.round(array)
            if is_bad.any():
                place = np.argwhere(is_bad)[0]
                cause = f"is {array[tuple(place)]}, not a {'whole' if index else 'finite'} number"
                raise DataError(self.path, f"{name}{place.tolist()} {cause}")
        return array.astype(np.int64) if index else array

    def shape_error(self, name: str, wanted: str) -> DataError:
        """Return an error that gives an array's shape and the `wanted` one."""
        shape = list(self.arrays[name].shape)
        return DataError(self.path, f"{name!r} has shape {shape}, and must have shape {wanted}")

    def matrix(self, name: str) -> sparse.csr_array | None:
        """Return the float32 matrix whose CSR arrays are `NAME_data`, `NAME_indices` and so on."""
        found = [self.take(f"{name}_{part}", index=part != "data") for part in _CSR_PARTS]
        if all(array is None for array in found):
            return None
        values, indices, starts, shape = found
        if values is None or indices is None or starts is None or shape is None:
            missing = [f"{name}_{part}" for part, array in zip(_CSR_PARTS, found) if array is None]
            raise DataError(self.path, f"has part of the sparse matrix {name!r}, but no {', '.join(missing)}")
        if len(shape) != 2:
            raise self.shape_error(f"{name}_shape", "[2]")
        try:
            matrix = sparse.csr_array(
                (values.astype(np.float32), indices, starts), shape=tuple(shape.tolist())
            )
            matrix.check_format()
            # SciPy would drop the values past the last row, and checks no order in an empty matrix.
            if starts[-1] != len(values) or (starts[1:] < starts[:-1]).any():
                raise ValueError(f"indptr must rise to the number of values, {len(values):,}")
        except (ValueError, OverflowError) as error:
            raise DataError(self.path, f"the arrays {name}_* form no CSR matrix: {error}") from None
        if name != "adj" and not 0 < shape[1] <= MAX_SPARSE_COLUMNS:
            limit = f"it must have from 1 to {MAX_SPARSE_COLUMNS:,}"
            raise DataError(self.path, f"the matrix {name!r} has {shape[1]:,} columns, and {limit}")
        for part in _CSR_PARTS:
            del self.arrays[f"{name}_{part}"]
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix

    def names(self, name: str, count: int | None = None) -> tuple[str, ...]:
        """Return a list of texts, which is empty if the file has no such array."""
        if (array := self.arrays.get(name)) is None:
            return ()
        if array.ndim != 1 or count not in (None, len(array)):
            raise self.shape_error(name, f"[{count or 'n'}]")
        return tuple(x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in array.tolist())
