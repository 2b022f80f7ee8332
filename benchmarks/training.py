"""Training on real data: accuracy, and what float16 and stochastic rounding do to it.

    python benchmarks/training.py DATA                 # every run
    python benchmarks/training.py DATA banking77-float16 banking77-float16-sr

DATA holds the folders `banking77`, `collegemsg`, `cora`, `esol`, `mutag`, `tinyshakespeare` and `umls`, in
any format that docs/files.md lists. They are published at github.com/PolyAI-LDN/task-specific-datasets,
snap.stanford.edu, github.com/kimiyoung/planetoid, github.com/csjtx1021/DGBO, github.com/ysig/GraKeL,
github.com/karpathy/char-rnn and github.com/pykeen/pykeen. Each run is `ipujax train` with the keys below and
all else at its default. Wall times are measured on this host; IPU rates are modeled.
"""

import argparse
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import ipujax
from ipujax import data
from ipujax.train import Result, RunConfig, predict, train, workload
from ipujax.train.objective import Objective

_BANKING = dict(data="banking77", pretrained="google/bert_uncased_L-2_H-128_A-2", epochs=2)
RUNS: dict[str, dict[str, Any]] = {
    "banking77": _BANKING,
    "banking77-float16": _BANKING | dict(precision="float16"),
    "banking77-float16-sr": _BANKING | dict(precision="float16-sr"),
    "banking77-autocast": _BANKING | dict(loss_scale="auto"),  # the float32 model under `ipujax.autocast`
    "banking77-float8": _BANKING,  # trained alike, then tested in float8 too
    "banking77-pod4": _BANKING | dict(system="bow-pod4", micro_batches=8),
    "banking77-shards": _BANKING | dict(system="bow-pod4", shards=2),
    "banking77-lora": _BANKING | dict(lora_rank=16, epochs=4),
    "cora-gcn": dict(data="cora", model="gcn"),
    "cora-gat": dict(data="cora", model="gat"),
    "cora-sampled": dict(data="cora", model="gcn", fanout=(10, 10)),
    "cora-links": dict(data="cora", model="gcn", task="link"),
    "mutag-gin": dict(data="mutag", model="gin", folds=10),
    "esol-gin": dict(data="esol", model="gin", label_column="measured log solubility in mols per litre"),
    "collegemsg-tgn": dict(data="collegemsg/CollegeMsg.txt", model="tgn"),
    "umls-complex": dict(data="umls", model="complex"),
    "umls-rotate": dict(data="umls", model="rotate"),
    "umls-transe": dict(data="umls", model="transe"),
    "shakespeare": dict(data="tinyshakespeare", epochs=10),
}


def baselines(result: Result) -> tuple[float, float]:
    """Return the unigram entropy, and the least masked-LM loss of a model that ignores context, in nats.

    The second is lower, because a fifth of the scored tokens show a word, and half of those the right one.
    """
    tokenizer = data.WordPiece.load(result.directory / "export")
    tokens = np.concatenate(tokenizer.encode(data.read_documents(result.config.need("data"))["train"]))
    counts = np.delete(np.bincount(tokens, minlength=len(tokenizer)), tokenizer.special_ids)
    words, one_word = counts / counts.sum(), np.arange(len(counts)) == 0

    def entropy(shares: np.ndarray) -> float:
        return float(-(shares[shares > 0] * np.log(shares[shares > 0])).sum())

    def shown(shares: np.ndarray) -> np.ndarray:
        return 0.5 * shares + 0.5 / len(shares)

    information = entropy(shown(words)) - entropy(shown(one_word))
    return entropy(words), entropy(words) - 0.2 * information


def describe(result: Result) -> str:
    metrics = result.metrics
    if result.config.task == "mlm":
        unigram, no_context = baselines(result)
        return f"test loss {metrics['test_loss']:.2f}, unigram {unigram:.2f}, no context {no_context:.2f}"
    if result.config.task == "link":
        baseline = f", by recency {metrics['test_recency_auc']:.3f}" if "test_recency_auc" in metrics else ""
        return f"test AUC {metrics['test_auc']:.3f}{baseline}"
    if result.config.task == "triples":
        return f"test MRR {metrics['test_mrr']:.3f}, hits at 10 {metrics['test_hits_at_10']:.3f}"
    if result.config.task == "regression":
        return f"test MAE {metrics['test_mae']:.3f}"
    spread = f" ± {metrics['test_accuracy_std']:.1%}" if result.config.folds else ""
    return f"test accuracy {metrics['test_accuracy']:.1%}{spread}"


def in_float8(result: Result) -> str:
    test = data.read_examples(result.config.need("data"))["test"]
    answers = predict(result.directory, test.texts, precision="float8", system="c600")
    labels = np.array(test.classes)[test.labels]
    return f"in float8 {np.mean(labels == [answer['label'] for answer in answers]):.1%}; "


def run(name: str, folder: Path) -> str:
    config = RunConfig(**RUNS[name] | {"data": folder / RUNS[name]["data"]})
    converted = {method: ipujax.autocast(getattr(Objective, method)) for method in ("loss", "infer")}
    casting = mock.patch.multiple(Objective, **converted) if name.endswith("autocast") else nullcontext()
    with casting, tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        result = train(config, out, progress=False)
        narrow = in_float8(result) if name.endswith("float8") else ""
        return (
            f"{describe(result)}; {narrow}stages on IPUs {tuple(result.report.stage_ipus)}, modeled "
            f"{result.report.samples_per_second:,.0f} samples/s; measured {time.perf_counter() - began:.0f} s"
        )


def rounding_cost(repeats: int = 30) -> str:
    """Time the Banking77 step with and without a rounding key. They alternate, to meet the same load."""
    work = workload(RunConfig(task="classification", outputs=77, sequence_length=40, precision="float16"))
    step, rng, key = work.step(), np.random.default_rng(0), jax.random.key(0)
    params = jax.tree.map(lambda x: jnp.asarray(rng.normal(0, 0.02, x.shape), x.dtype), work.params)
    batch = jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), work.batch(work.batch_size))
    batch["tokens"] = jnp.asarray(rng.integers(30522, size=batch["tokens"].shape))
    opt_state = step.init(params)

    def seconds(**rounding: jax.Array) -> float:
        began = time.perf_counter()
        jax.block_until_ready(step(params, opt_state, batch, key, **rounding))
        return time.perf_counter() - began

    turns = [(seconds(), seconds(rounding_key=key)) for _ in range(1 + repeats)]
    nearest, stochastic = np.median(turns[1:], axis=0)
    return (
        f"{stochastic * 1e3:.0f} ms against {nearest * 1e3:.0f} ms measured, {stochastic / nearest:.2f} times"
    )


def main() -> None:
    names = [*RUNS, "rounding-cost"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("runs", metavar="RUN", nargs="*", help=", ".join(names))
    args = parser.parse_args()
    if unknown := set(args.runs) - set(names):
        parser.error(f"no run is named {', '.join(unknown)}; there are {', '.join(names)}")
    for name in args.runs or names:
        print(f"{name}: {run(name, args.data) if name in RUNS else rounding_cost()}", flush=True)


if __name__ == "__main__":
    main()
