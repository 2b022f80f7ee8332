"""The tuner against Graphcore's published layouts: `python benchmarks/tuner.py [MODEL ...]`.

BERT-Large has sequence length 128, a Bow Pod16 and a batch of 65,536. The tuner is not told the layout.
Throughputs are modeled. Times are measured, each in a fresh process, so that nothing is cached. The exit
code is 1 unless the tuner's best is at least as fast as that layout, in at most 20 times a report's CPU time.
If that layout is doubtful, it is held against a search that may be so too.

    bert        ipujax's own BERT, as in configs/bert-large-pod16.yaml
    marked      BERT-Large in plain JAX, whose markers fix the split
    unmarked    the same without its markers
    gpt-j       GPT-J on a Pod16 with 128 sequences of 1,024 tokens, against 16 shards in phases
"""

import contextlib
import functools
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
from ipujax.analysis.validation.networks import transformer_programs
from ipujax.analysis.validation.networks.transformer import Settings, Transformer
from ipujax.train import estimate

ROOT = Path(__file__).resolve().parents[1]
CONFIG = str(ROOT / "configs" / "bert-large-pod16.yaml")
MODELS = "bert", "marked", "unmarked", "gpt-j"
BATCH_SIZE, MOST_REPORTS = 65536, 20
MACHINE: dict[str, Any] = dict(system="bow-pod16", partials="float16")
# From the source that CONFIG cites.
PUBLISHED: dict[str, Any] = dict(replicas=4, micro_batches=2048, offload="optimizer", memory_proportion=0.25)
# From graphcore/examples, nlp/gpt_j/popxl.
GPT_J_MACHINE: dict[str, Any] = dict(system="pod16", partials="float16")
GPT_J_PUBLISHED: dict[str, Any] = dict(shards=16, micro_batches=128, schedule="phased")


def transformer(marked: bool) -> tuple[Any, ...]:
    """Return `(loss_fn, optimizer, params, batch, key)` for BERT-Large in plain JAX."""
    if not marked:  # this process does nothing else
        transformer_programs.virtual_graph = lambda ipu: contextlib.nullcontext()
    settings = Settings(checkpoint=True, norm_after=True, fused_qkv=True, mask="padding", dropout=True)
    layers = Transformer(1024, 16, 4096, 30400, "float16", settings)
    model = transformer_programs.Pipelined(
        layers, transformer_programs.branch_ipus([3, 7, 7, 7]), 128, "tied", 20
    )
    lamb = optax.lamb(1e-3)
    lamb = lamb._replace(init=lambda params, init=lamb.init: init(optax.tree.cast(params, "float32")))
    return model.loss, lamb, model.parameters(), model.batch(BATCH_SIZE), jax.random.key(0)


def gpt_j() -> tuple[Any, ...]:
    """Return `(loss_fn, optimizer, params, batch, key)` for GPT-J."""
    model = Transformer(4096, 16, 16384, 50400, "float16", Settings(checkpoint=True, parallel=True))
    logits, params = transformer_programs.language_model(model, 28)

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits(params, tokens), tokens).mean()

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-5))
    return loss, optimizer, params, jax.ShapeDtypeStruct((128, 1024), "int32"), None


def published(model: str) -> tuple[ipujax.Report, str]:
    if model == "bert":
        return estimate(CONFIG), ""
    loss_fn, optimizer, params, batch, key = gpt_j() if model == "gpt-j" else transformer(marked=True)
    options = GPT_J_MACHINE | GPT_J_PUBLISHED if model == "gpt-j" else MACHINE | PUBLISHED
    step = ipujax.train_step(loss_fn, optimizer, **options)
    return step.report(params, jax.eval_shape(step.init, params), batch, key), ""


def tuned(model: str, allow_doubtful: bool = False) -> tuple[ipujax.Report, str]:
    if model == "bert":
        tuning = tune_config(CONFIG, allow_doubtful=allow_doubtful)
    elif model == "gpt-j":
        tuning = ipujax.tune(*gpt_j(), **GPT_J_MACHINE, allow_doubtful=allow_doubtful)
    else:
        tuning = ipujax.tune(*transformer(model == "marked"), **MACHINE, allow_doubtful=allow_doubtful)
    return tuning.best.report, tuning.best.flags


def measure(run: Callable[[str], tuple[ipujax.Report, str]], model: str) -> dict[str, Any]:
    jax.random.key(0)  # JAX's own start is not part of either time
    cpu, wall = time.process_time(), time.perf_counter()
    report, flags = run(model)
    found = {"verdict": report.verdict, "rate": report.samples_per_second, "flags": flags}
    return found | {"cpu": time.process_time() - cpu, "wall": time.perf_counter() - wall}


def main(models: list[str]) -> int:
    if unknown := set(models) - set(MODELS):
        sys.exit(f"unknown model {', '.join(sorted(unknown))}; there are {', '.join(MODELS)}")
    passed = True
    for model in models or MODELS:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            vendor = pool.apply(measure, (published, model))
            print(f"{model}: published layout {vendor['rate']:,.1f} modeled samples/s, {vendor['verdict']}")
            searches = {"default": tuned}
            if vendor["verdict"] != "fits":
                searches["allow_doubtful"] = functools.partial(tuned, allow_doubtful=True)
            for name, search in searches.items():
                ours = pool.apply(measure, (search, model))
                speed, cpu = (ours[key] / vendor[key] for key in ("rate", "cpu"))
                passed &= ours["verdict"] != "does not fit" and cpu <= MOST_REPORTS
                passed &= speed >= 1 or name != list(searches)[-1]
                print(
                    f"  {name}: {ours['rate']:,.1f} modeled samples/s, {speed:.3f} x, {ours['verdict']}\n"
                    f"    measured {ours['wall']:.1f} s, and {cpu:.1f} times a report's CPU time\n"
                    f"    {ours['flags']}",
                    flush=True,
                )
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
