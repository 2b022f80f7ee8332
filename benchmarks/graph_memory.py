"""Measured peak memory and time of reading a generated graph, with ten edges and 64 features for each node.

As tables it has one feature, since a table of 64 would pass the limit on a file's size.

Usage: python benchmarks/graph_memory.py npz|csr|ogb|tables NODES
"""

import argparse
import concurrent.futures
import gzip
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.csv
from numpy.typing import ArrayLike
from scipy import sparse

from ipujax import data


def write_csv(path: Path, columns: dict[str, ArrayLike]) -> None:
    """Write a table. OGB's files are gzipped, and have no header."""
    is_ogb = path.suffix == ".gz"
    with gzip.open(path, "wb", 1) if is_ogb else path.open("wb") as file:
        pyarrow.csv.write_csv(
            pyarrow.table(columns), file, pyarrow.csv.WriteOptions(include_header=not is_ogb)
        )


def write(folder: Path, form: str, count: int) -> None:
    rng = np.random.default_rng(0)
    senders, receivers = rng.integers(count, size=(2, 10 * count))
    features = rng.standard_normal((count, 64), np.float32).round(3)
    labels = rng.integers(8, size=count)
    ends = {"source": senders, "target": receivers}
    columns = {f"f{i}": column for i, column in enumerate(features.T)}
    if form == "npz":
        np.savez(folder / "g.npz", x=features, edges=np.stack([senders, receivers], 1), y=labels)
    elif form == "csr":
        matrices = {
            "adj": sparse.csr_array((np.ones(len(senders), bool), (senders, receivers)), (count, count)),
            "attr": sparse.csr_array(features * (features > 1.28)),  # a tenth of them
        }
        parts = ("data", "indices", "indptr", "shape")
        arrays = {f"{name}_{part}": getattr(m, part) for name, m in matrices.items() for part in parts}
        np.savez(folder / "g.npz", labels=labels, **arrays)
    elif form == "ogb":
        lists = {"node-label": labels, "num-node-list": [count], "num-edge-list": [len(senders)]}
        files = {"edge": ends, "node-feat": columns} | {name: {"": cells} for name, cells in lists.items()}
        for name, table in files.items():
            write_csv(folder / f"{name}.csv.gz", table)
    else:
        write_csv(folder / "nodes.csv", {"id": np.arange(count), "label": labels, "f0": columns["f0"]})
        write_csv(folder / "edges.csv", ends)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("form", choices=("npz", "csr", "ogb", "tables"))
    parser.add_argument("nodes", type=int, nargs="?", default=1_000_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with concurrent.futures.ProcessPoolExecutor(1) as writer:  # so that its memory is not counted
            writer.submit(write, Path(folder), args.form, args.nodes).result()
        before_megabytes = peak_megabytes()
        start_seconds = time.process_time()
        graphs = data.read_graphs(folder, sparse=True)
        seconds = time.process_time() - start_seconds
    grown_megabytes = peak_megabytes() - before_megabytes
    print(
        f"{len(graphs.senders):,} edges with their reverses: {grown_megabytes:.0f} MB, {seconds:.1f} s of CPU"
    )
