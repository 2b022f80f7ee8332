"""Measured time and peak memory from a corpus on disk to the first batch of a run.

Usage: python benchmarks/corpus.py MEGABYTES [MODEL] [--form paragraphs|lines|jsonl]

The corpus is generated from the built-in documents. Its paragraphs all differ, and some hold an emoji.
MODEL is a preset, which builds a vocabulary, or a pretrained model, of which only the tokenizer is fetched.
"""

import argparse
import json
import random
import resource
import tempfile
import time
from pathlib import Path

import tokenizers

from ipujax import data
from ipujax.train import RunConfig
from ipujax.train.loading import load

FORMS = {
    "paragraphs": lambda text: f"{text}\n\n",
    "lines": lambda text: f"{text}\n",
    "jsonl": lambda text: json.dumps({"text": text}, ensure_ascii=False) + "\n",
}


def write_corpus(path: Path, size_bytes: float, form: str) -> None:
    words, rng = " ".join(data.python_documents()).split(), random.Random(0)
    with path.open("wb") as file:
        while file.tell() < size_bytes:
            start = rng.randrange(len(words))
            text = " ".join([*words[start : start + rng.randint(5, 60)], f"{rng.getrandbits(24):x}"])
            file.write(FORMS[form](f"{text} 🫖" if rng.random() < 0.001 else text).encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=float)
    parser.add_argument("model", nargs="?", default="openai-community/gpt2")
    parser.add_argument("--form", choices=FORMS, default="paragraphs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "corpus.jsonl" if args.form == "jsonl" else "corpus.txt")
        write_corpus(path, args.megabytes * 1e6, args.form)
        config = RunConfig.named(args.model).replace(data=path)
        wall, cpu = time.perf_counter(), time.process_time()
        [dataset] = load(config)
        # A run packs its first epoch three times: to count its steps, for its digest, and to train.
        steps = len(dataset.epoch(0))
        dataset.epoch(0).digest()
        dataset.epoch(0).share(0)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB.
    print(f"{args.megabytes:g} MB of {args.form}: {steps:,} steps, tokenizers {tokenizers.__version__}")
    print(f"{wall:.1f} s, {cpu:.1f} CPU s, peak {peak_bytes / 1e9:.2f} GB")
