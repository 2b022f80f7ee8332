"""Sampled training on a generated graph of a million nodes, ten million edges and 64 features, on one Bow.

    python benchmarks/large_graph.py [--model gnn] [--nodes 1000000] [--steps 300]

Each run is `ipujax train MODEL --fanout 15,10` on an `.npz`, in a process of its own, with its
evaluation and export. Times and memory are measured on this host, so use a quiet one with two cores or more.
The exit code is 1 if a condition is missed. The step of `sage` is so short that on two cores its sampling
is at the limit.

    memory     the process peaks under 4 GB
    edges      test accuracy is above that of the same run on the same nodes without edges
    sampling   a step with sampling takes at most 1.25 times as long as one whose batch was made beforehand
    step       at a tenth of the size, a step takes the same time, within 15%
    growth     at a tenth of the size, the graph takes at most 15% as much memory: what reading it and drawing
               a first tree add to the peak. The rest is JAX's, and varies by more than that from run to run
"""

import argparse
import contextlib
import itertools
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from ipujax.train import RunConfig

CLASSES = 8
FEATURES = 64
EDGES_PER_NODE = 10
TURNS = 15
TURN_STEPS = 10


def generate(path: str, nodes: int, edges: int) -> None:
    """Draw a graph with a few hubs. Features only hint at a class, and 60% of the edges stay within one."""
    rng = np.random.default_rng(0)
    labels = np.arange(nodes, dtype=np.int32) % CLASSES
    centres = rng.standard_normal((CLASSES, FEATURES), np.float32) / FEATURES**0.5
    features = rng.standard_normal((nodes, FEATURES), np.float32) + centres[labels]
    order = rng.permutation(nodes).astype(np.int32)
    senders = order[(nodes * rng.random(edges) ** 2).astype(np.int32)]
    classes = np.where(rng.random(edges) < 0.6, labels[senders], rng.integers(CLASSES, size=edges))
    receivers = (CLASSES * rng.integers(nodes // CLASSES, size=edges) + classes).astype(np.int32)
    train, test = np.split(rng.permutation(nodes), [nodes * 9 // 10])
    np.savez(path, x=features, y=labels, senders=senders, receivers=receivers, train=train, test=test)


def whole_run(config: RunConfig) -> dict[str, float]:
    from ipujax.train import train

    with tempfile.TemporaryDirectory() as out:
        metrics = train(config, out, progress=False).metrics
    return metrics | {"peak_bytes": peak_bytes()}


def graph_bytes(config: RunConfig) -> int:
    from ipujax.train.loading import load

    before = peak_bytes()
    dataset = load(config.replace(batch_size=1))[0]
    dataset.epoch(0).share(0)
    return peak_bytes() - before


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def step_seconds(large: RunConfig, small: RunConfig) -> dict[str, float]:
    """Return medians over alternating runs. A step lasts from one update's end to the next's."""
    import jax

    from ipujax.train import workload
    from ipujax.train.loading import load
    from ipujax.train.loop.devices import ReplicaDevices
    from ipujax.train.tasks.datasets import one_ahead

    datasets = [load(config)[0] for config in (large, small)]
    work = workload(datasets[0].config)
    step = work.step()
    devices = ReplicaDevices(1)
    key = jax.random.key(0)
    params = jax.tree.map(lambda x: 0.1 * jax.random.normal(key, x.shape), work.params)
    opt_state = step.init(params)

    def batches(dataset: Any) -> Iterator[Any]:
        for epoch in itertools.count():
            yield from dataset.epoch(epoch)

    def timed(source: Iterator[Any]) -> float:
        ends = []
        for batch in itertools.islice(source, 1 + TURN_STEPS):
            jax.block_until_ready(step(params, opt_state, devices.feed(batch), key))
            ends.append(time.perf_counter())
        return (ends[-1] - ends[0]) / TURN_STEPS

    def overlapped(source: Iterator[Any]) -> float:
        with contextlib.closing(one_ahead(source)) as ahead:
            return timed(ahead)

    from_large, from_small = map(batches, datasets)
    ready = list(itertools.islice(from_large, 1 + TURN_STEPS))
    ways: dict[str, Callable[[], float]] = {
        "ready": lambda: timed(iter(ready)),
        "sampled": lambda: overlapped(from_large),
        "tenth": lambda: overlapped(from_small),
        "in turn": lambda: timed(from_large),
    }
    turns = [{name: way() for name, way in ways.items()} for _ in range(TURNS)]
    return {name: statistics.median(turn[name] for turn in turns) for name in ways}


def apart(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function in a new process, which has a peak of memory of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def conditions(config: RunConfig, folder: Path, nodes: int) -> Iterator[tuple[str, bool, str]]:
    sizes = {"large": nodes, "tenth": nodes // 10, "no edges": nodes}
    configs = {name: config.replace(data=folder / f"{name}.npz") for name in sizes}
    runs = {}
    for name, count in sizes.items():
        apart(generate, configs[name].data, count, 0 if name == "no edges" else EDGES_PER_NODE * count)
        runs[name] = apart(whole_run, configs[name])
    large, tenth = (runs[name]["peak_bytes"] / 1e9 for name in ("large", "tenth"))
    yield "memory", large < 4, f"{large:.2f} GB at the peak, and {tenth:.2f} GB at a tenth"
    accuracy, blind = (runs[name]["test_accuracy"] for name in ("large", "no edges"))
    yield "edges", accuracy > blind, f"test accuracy {accuracy:.1%}, and {blind:.1%} without edges"
    large, tenth = (apart(graph_bytes, configs[name]) / 1e6 for name in ("large", "tenth"))
    yield "growth", tenth <= 0.15 * large, f"{large:.0f} MB for the graph, and {tenth:.0f} MB for a tenth"

    seconds = apart(step_seconds, configs["large"], configs["tenth"])
    ms = {name: 1e3 * value for name, value in seconds.items()}
    ratio = ms["sampled"] / ms["ready"]
    times = f"{ms['sampled']:.1f} ms against {ms['ready']:.1f} ms, {ratio:.2f} times"
    yield "sampling", ratio <= 1.25, f"{times}; {ms['in turn']:.1f} ms without the overlap"
    ratio = ms["sampled"] / ms["tenth"]
    yield (
        "step",
        abs(ratio - 1) <= 0.15,
        f"{ms['tenth']:.1f} ms at a tenth; the whole takes {ratio:.2f} times that",
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=("gnn", "gcn", "gat", "gin", "sage"), default="gnn")
    parser.add_argument("--nodes", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    if args.nodes < 100_000:
        parser.error("--nodes must be at least 100000, for the graph's memory to show beside JAX's")
    config = RunConfig(model=args.model, fanout=(15, 10), steps=args.steps, system="bow")
    misses = 0
    with tempfile.TemporaryDirectory() as folder:
        for name, is_met, measured in conditions(config, Path(folder), args.nodes):
            print(f"{name:9}{'met' if is_met else 'MISSED':7}measured {measured}", flush=True)
            misses += not is_met
    return int(misses > 0)


if __name__ == "__main__":
    raise SystemExit(main())
