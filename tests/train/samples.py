"""Small data sets that a tiny model can learn, and ways to look into a run."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorstore as ts

from ipujax.train import RunConfig, train
from ipujax.train.loop.trainer import Trainer

SMALL = {"system": {"base": "bow", "tiles": 8}, "execution": "fused"}
TINY_BERT = SMALL | {"layers": 1, "hidden": 16, "vocab_size": 96, "learning_rate": 0.01}


def small_system(ipus):
    return SMALL["system"] | {"ipus": ipus}


def write_graphs(path, count=30, seed=0):
    """Paths of 3 to 7 nodes. A graph's class shifts its features."""
    rng = np.random.default_rng(seed)
    sizes, labels = rng.integers(3, 8, count), np.arange(count) % 2
    node_graph = np.repeat(np.arange(count), sizes)
    senders = np.flatnonzero(node_graph[:-1] == node_graph[1:])
    features = rng.normal(size=(len(node_graph), 3)) + 2.0 * labels[node_graph, None] - 1
    np.savez(
        path, features=features, senders=senders, receivers=senders + 1, node_graph=node_graph, labels=labels
    )
    return path


def graph_config(path, **changes):
    """With dropout, and four steps an epoch, so that random keys and data order both matter."""
    sizes = {"layers": 1, "hidden": 4, "dropout": 0.2, "pack_graphs": 2, "batch_size": 4, "holdout": 0}
    config = RunConfig(model="gcn", data=path, steps=6, decay="constant", **sizes, **SMALL)
    return config.replace(**changes)


def logged(run, key="loss"):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line[key]) for line in lines if key in line]


def saved_steps(run):
    return sorted(int(path.name) for path in (run / "checkpoints").glob("*") if path.name.isdecimal())


def saved_arrays(run):
    """Every array of the last checkpoint, read by TensorStore and not by the code under test."""
    arrays = {}
    for item in ("params", "optimizer"):
        for file in (run / "checkpoints" / str(saved_steps(run)[-1]) / item).glob("*/.zarray"):
            spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(file.parent)}}
            arrays[f"{item}/{file.parent.name}"] = ts.open(spec).result().read().result()
    assert {name.split("/")[0] for name in arrays} == {"params", "optimizer"}
    return arrays


def assert_same_run(run, other, tolerance=0.0):
    got, want = saved_arrays(run), saved_arrays(other)
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_allclose(got[name], want[name], tolerance, tolerance / 100, err_msg=name)
    np.testing.assert_allclose(logged(run), logged(other), tolerance)


def assert_resumes_exactly(result):
    """Take a copy of a finished run back to its last checkpoint but one, and let it finish again."""
    run = result.directory
    copy = shutil.copytree(
        run, run.with_name("resumed"), ignore=shutil.ignore_patterns("export", "result.json")
    )
    earlier, last = saved_steps(copy)
    shutil.rmtree(copy / "checkpoints" / str(last))
    assert train(result.config, copy, resume=True, progress=False).metrics["measured_steps"] == last - earlier
    assert_same_run(copy, run)


@contextlib.contextmanager
def killed_at(step):
    """End the run inside as it begins a step, with no chance to save."""
    update = Trainer._update

    def dying(self, call):
        if call.number == step:
            raise SystemExit
        return update(self, call)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Trainer, "_update", dying)
        yield


def start(*args, cwd, **environment):
    """Python in a process of its own, with a compilation cache that is not the user's."""
    env = os.environ | {"XDG_CACHE_HOME": str(cwd / "cache"), "JAX_PLATFORMS": "cpu"} | environment
    command = [sys.executable, *map(str, args)]
    return subprocess.Popen(
        command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process, timeout=200):
    """Its exit code, output and errors."""
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return process.returncode, out, err
