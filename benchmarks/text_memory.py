"""Measured peak memory and time of reading and encoding copies of a table of labelled texts.

Usage: python benchmarks/text_memory.py COPIES [--table TRAIN.csv]

Without a table it generates one of 10,000 rows, from the built-in documents.
"""

import argparse
import re
import resource
import tempfile
import time
from pathlib import Path

from ipujax import data


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6  # Linux counts in KiB.


def generated_table() -> bytes:
    words = re.findall(r"[a-z]+", " ".join(data.python_documents()))
    rows = (f"{' '.join(words[3 * row : 3 * row + 12])},class {row % 77}\n" for row in range(10_000))
    return "".join(["text,label\n", *rows]).encode()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("copies", type=int)
    parser.add_argument("--table", type=Path)
    args = parser.parse_args()
    header, _, rows = (args.table.read_bytes() if args.table else generated_table()).partition(b"\n")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.csv"
        with path.open("wb") as file:
            file.writelines([header, b"\n", *[rows] * args.copies])
        before, start = peak_megabytes(), time.perf_counter()
        texts = data.read_examples(path)["train"].texts
        read = peak_megabytes() - before
        data.encode_texts(data.WordPiece.build(texts), texts, 32)
        print(f"{len(texts):,} rows, {path.stat().st_size / 1e6:.1f} MB: read +{read:.0f} MB,", end=" ")
        print(f"tokenized +{peak_megabytes() - before:.0f} MB, {time.perf_counter() - start:.1f} s")
