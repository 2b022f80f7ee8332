"""Training on real data, tile by tile: accuracy, and what float16 and stochastic rounding do to it.

    python benchmarks/training.py ../shared/data                 # every run
    python benchmarks/training.py ../shared/data banking77-float16 banking77-float16-sr

DATA holds the folders `banking77`, `cora`, `mutag` and `tinyshakespeare`. Each run is `ipujax train` with the
keys below and all else at its default. Wall times are measured on this host; IPU rates are modeled.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from ipujax import data
from ipujax.train import Result, RunConfig, train

_BANKING = dict(data="banking77", pretrained="google/bert_uncased_L-2_H-128_A-2", epochs=2)
RUNS: dict[str, dict[str, Any]] = {
    "banking77": _BANKING,
    "banking77-float16": _BANKING | dict(precision="float16"),
    "banking77-float16-sr": _BANKING | dict(precision="float16-sr"),
    "banking77-pod4": _BANKING | dict(system="bow-pod4", micro_batches=8),
    "cora-gcn": dict(data="cora", model="gcn"),
    "cora-gat": dict(data="cora", model="gat"),
    "mutag-gin": dict(data="mutag", model="gin", folds=10),
    "shakespeare": dict(data="tinyshakespeare", epochs=4),
}


def unigram_entropy(result: Result) -> float:
    """Nats a token: the least loss of a model that ignores the context."""
    tokenizer = data.WordPiece.load(result.directory / "export")
    tokens = np.concatenate(tokenizer.encode(data.read_documents(result.config.need("data"))["train"]))
    _, counts = np.unique(tokens[~np.isin(tokens, tokenizer.special_ids)], return_counts=True)
    shares = counts / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def describe(result: Result) -> str:
    metrics = result.metrics
    if result.config.task == "mlm":
        return f"test loss {metrics['test_loss']:.2f}, unigram entropy {unigram_entropy(result):.2f}"
    spread = f" ± {metrics['test_accuracy_std']:.1%}" if result.config.folds else ""
    return f"test accuracy {metrics['test_accuracy']:.1%}{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("runs", metavar="RUN", nargs="*", help=", ".join(RUNS))
    args = parser.parse_args()
    if unknown := set(args.runs) - RUNS.keys():
        parser.error(f"no run is named {', '.join(unknown)}; there are {', '.join(RUNS)}")
    step_seconds = {}
    for name in args.runs or RUNS:
        config = RunConfig(**RUNS[name] | {"data": args.data / RUNS[name]["data"]})
        with tempfile.TemporaryDirectory() as out:
            began = time.perf_counter()
            result = train(config, out, progress=False)
            step_seconds[name] = result.config.batch_size / result.metrics["measured_samples_per_second"]
            print(
                f"{name}: {describe(result)}; stages on IPUs {tuple(result.report.stage_ipus)}, modeled "
                f"{result.report.samples_per_second:,.0f} samples/s; measured "
                f"{time.perf_counter() - began:.0f} s in all, median step {step_seconds[name] * 1e3:.0f} ms",
                flush=True,
            )
    if {"banking77-float16", "banking77-float16-sr"} <= step_seconds.keys():
        ratio = step_seconds["banking77-float16-sr"] / step_seconds["banking77-float16"]
        print(f"A step with stochastic rounding takes {ratio:.2f} times the wall time of one without.")


if __name__ == "__main__":
    main()
