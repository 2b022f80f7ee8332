"""Prints the memory table of docs/files.md: python tests/data/measure_memory.py TRAIN.csv COPIES."""

import resource
import sys
import tempfile
import time
from pathlib import Path

from ipujax import data


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6  # Linux counts in KiB.


if __name__ == "__main__":
    header, _, rows = Path(sys.argv[1]).read_bytes().partition(b"\n")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.csv"
        with path.open("wb") as file:
            file.writelines([header, b"\n", *[rows] * int(sys.argv[2])])
        before, start = peak_megabytes(), time.perf_counter()
        texts = data.read_examples(path)["train"].texts
        read = peak_megabytes() - before
        data.encode_texts(data.WordPiece.build(texts), texts, 32)
        print(f"{len(texts):,} rows, {path.stat().st_size / 1e6:.1f} MB: read +{read:.0f} MB,", end=" ")
        print(f"tokenized +{peak_megabytes() - before:.0f} MB, {time.perf_counter() - start:.1f} s")
