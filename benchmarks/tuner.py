"""The tuner against Graphcore's published layout of BERT-Large: `python benchmarks/tuner.py [MODEL ...]`.

Sequence length 128, a Bow Pod16 and a batch of 65,536. The tuner is not told the published layout.
Throughputs are modeled. Times are measured, each in a fresh process, so that nothing is cached. The exit
code is 1 unless the tuner's best is at least as fast as that layout, in at most 20 times a report's CPU time.

    bert        ipujax's own BERT, as in configs/bert-large-pod16.yaml
    marked      the transformer of ../shared/acceptance, whose markers fix the split
    unmarked    the same without its markers
"""

import contextlib
import multiprocessing
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import optax

import ipujax
from ipujax.analysis.tuning import tune_config
from ipujax.train import estimate

ROOT = Path(__file__).resolve().parents[1]
CONFIG = str(ROOT / "configs" / "bert-large-pod16.yaml")
MODELS = "bert", "marked", "unmarked"
BATCH_SIZE, MOST_REPORTS = 65536, 20
MACHINE: dict[str, Any] = dict(system="bow-pod16", partials="float16")
# From the source that CONFIG cites.
PUBLISHED: dict[str, Any] = dict(replicas=4, micro_batches=2048, offload="optimizer", memory_proportion=0.25)


def transformer(marked: bool) -> tuple[Any, ...]:
    """`(loss_fn, optimizer, params, batch, key)`"""
    sys.path.insert(0, str(ROOT.parent / "shared" / "acceptance"))
    from transformer import Transformer  # pyright: ignore[reportMissingImports]

    if not marked:  # this process does nothing else
        ipujax.virtual_graph = lambda ipu: contextlib.nullcontext()
    model = Transformer((3, 7, 7, 7), hidden=1024, heads=16, vocab=30400, seq_len=128)
    lamb = optax.lamb(1e-3)
    lamb = lamb._replace(init=lambda params, init=lamb.init: init(optax.tree.cast(params, "float32")))
    return model.loss, lamb, model.params(), model.batch(BATCH_SIZE), jax.random.key(0)


def published(model: str) -> tuple[ipujax.Report, str]:
    if model == "bert":
        return estimate(CONFIG), ""
    loss_fn, optimizer, params, batch, key = transformer(marked=True)
    step = ipujax.train_step(loss_fn, optimizer, **MACHINE, **PUBLISHED)
    return step.report(params, jax.eval_shape(step.init, params), batch, key), ""


def tuned(model: str) -> tuple[ipujax.Report, str]:
    tuning = (
        tune_config(CONFIG) if model == "bert" else ipujax.tune(*transformer(model == "marked"), **MACHINE)
    )
    return tuning.best.report, tuning.best.flags


def measure(run: Callable[[str], tuple[ipujax.Report, str]], model: str) -> dict[str, Any]:
    jax.random.key(0)  # JAX's own start is not part of either time
    cpu, wall = time.process_time(), time.perf_counter()
    report, flags = run(model)
    found = {"fits": report.fits, "rate": report.samples_per_second, "flags": flags}
    return found | {"cpu": time.process_time() - cpu, "wall": time.perf_counter() - wall}


def main(models: list[str]) -> int:
    if unknown := set(models) - set(MODELS):
        sys.exit(f"unknown model {', '.join(sorted(unknown))}; there are {', '.join(MODELS)}")
    passed = True
    for model in models or MODELS:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            vendor, ours = (pool.apply(measure, (run, model)) for run in (published, tuned))
        speed, cpu, wall = (ours[name] / vendor[name] for name in ("rate", "cpu", "wall"))
        passed &= ours["fits"] and speed >= 1 and cpu <= MOST_REPORTS
        print(
            f"{model}\n"
            f"  modeled samples/s  tuned {ours['rate']:,.0f}, published layout {vendor['rate']:,.0f}"
            f"{'' if vendor['fits'] else ' (does not fit)'}: {speed:.3f} x\n"
            f"  measured CPU s     tuner {ours['cpu']:.1f}, one report {vendor['cpu']:.1f}: {cpu:.1f} x\n"
            f"  measured wall s    tuner {ours['wall']:.1f}, one report {vendor['wall']:.1f}: {wall:.1f} x\n"
            f"  {ours['flags']}",
            flush=True,
        )
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
