"""Two pipeline checks that are too large for the tests: python benchmarks/pipeline.py [split] [update]

split   BERT-Large with Adam is refused on one Bow. On a Bow Pod16, the automatic split reaches 95% of the
        modeled throughput of the vendor's layout of 3, 7, 7 and 7 layers.
update  One real update of BERT-Base over four virtual IPUs takes under 12 GB and matches plain JAX.

The exit code is 1 if a check fails.
"""

import argparse
import sys
import time
from typing import Any

import jax
import optax

import ipujax
from ipujax.analysis.bench import host
from ipujax.train import RunConfig, workload

LARGE = RunConfig(
    model="bert-large",
    optimizer="adam",
    precision="float16",
    recompute_layers=True,
    micro_batch_size=2,
    micro_batches=64,
)
VENDOR_CUTS = ("layer_3", "layer_10", "layer_17")
BASE = RunConfig(
    model="bert-base",
    optimizer="adam",
    warmup=0,  # or the first update would have a rate of 0
    vocab_size=30522,
    recompute_layers=True,
    system="bow-pod4",
    stages=("layer_1", "layer_5", "layer_9"),
    micro_batch_size=1,
    micro_batches=8,
)


def split(config: RunConfig = LARGE, cuts: tuple[str, ...] = VENDOR_CUTS) -> bool:
    work = workload(config)
    step = work.step()
    try:
        step.eval_shape(*work.arguments(step))
        refusal = ""
    except ipujax.OutOfTileMemory as error:
        refusal = str(error).splitlines()[0]
    print(f"one IPU: {refusal or 'not refused'}")

    pod = config.replace(system="bow-pod16", replicas=4)
    automatic, listed = (workload(pod.replace(stages=stages)).report() for stages in ("auto", cuts))
    for name, report in (("automatic split", automatic), (f"cuts at {', '.join(cuts)}", listed)):
        print(
            f"{name}: {'fits' if report.fits else 'does not fit'} on IPUs {report.stage_ipus}, "
            f"fullest tile {report.peak_bytes.max():,} B, {report.samples_per_second:,.0f} samples/s modeled"
        )
    share = listed.step_seconds / automatic.step_seconds
    print(f"automatic over listed throughput: {share:.1%}")
    return bool(refusal) and automatic.fits and share >= 0.95


def update(config: RunConfig = BASE) -> bool:
    work = workload(config)
    step, vocabulary = work.step(), config.need("vocab_size")
    params, key = host.random_arrays(work.params), jax.random.key(0)
    batch = host.random_arrays(
        work.batch(work.batch_size), tokens=vocabulary, labels=vocabulary, masked_positions=8
    )
    args = params, step.init(params), batch, key
    ipus = step.report(*args).stage_ipus
    start = time.perf_counter()
    new_params, opt_state, loss = jax.block_until_ready(step(*args))
    seconds, peak_bytes = time.perf_counter() - start, host.peak_bytes()
    print(f"update on IPUs {ipus}: {seconds:.0f} s with compilation, peak {peak_bytes / 1e9:.2f} GB")
    print(f"  measured on {host.machine()}")

    # The same in plain JAX. Every micro-batch has equal weight.
    micro_batches, gradient = config.need("micro_batches"), jax.jit(jax.value_and_grad(work.loss_fn))
    stacked = jax.tree.map(lambda x: x.reshape(micro_batches, -1, *x.shape[1:]), batch)
    mean = 0.0, optax.tree.zeros_like(params)
    for i in range(micro_batches):
        micro_batch = jax.tree.map(lambda x, i=i: x[i], stacked)
        mean = optax.tree.add_scale(
            mean, 1 / micro_batches, gradient(params, micro_batch, jax.random.fold_in(key, i))
        )
    changes, plain_state = jax.jit(work.optimizer.update)(mean[1], args[1], params)

    # Adam's first step is nearly the gradient's sign, which rounding can flip where the gradient is tiny.
    errors = {
        "loss": (_error(loss, mean[0]), 1e-5),
        "gradient": (_error(*(optax.tree.get(state, "mu") for state in (opt_state, plain_state))), 1e-4),
        "change of parameters": (_error(optax.tree.sub(new_params, params), changes), 1e-2),
    }
    for name, (error, limit) in errors.items():
        print(f"  {name}: relative error {error:.1e} against plain JAX (limit {limit:.0e})")
    return len(set(ipus)) == 4 and peak_bytes < 12e9 and all(e <= limit for e, limit in errors.values())


def _error(ours: Any, plain: Any) -> float:
    return float(optax.tree.norm(optax.tree.sub(ours, plain)) / optax.tree.norm(plain))


if __name__ == "__main__":
    checks = {"update": update, "split": split}  # in this order, so that the peak is the update's own
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", metavar="CHECK", nargs="*", help="split or update; by default both")
    names = parser.parse_args().names or checks
    if not set(names) <= checks.keys():
        parser.error("a check is split or update")
    failed = [name for name, check in checks.items() if name in names and not check()]
    print(f"failed: {', '.join(failed)}" if failed else "passed")
    sys.exit(bool(failed))
