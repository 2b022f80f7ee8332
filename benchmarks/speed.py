"""Time each feature on a small and a large input, as a ratio to a reference from the same run.

    python benchmarks/speed.py [ROW ...] [--size small|large] [--out FOLDER]

`python` is a call in a fresh process that has done its imports and compiled nothing. `command` is a whole
command, which finds the programs that the call compiled. `step` is a compiled step, over plain JAX or a
simpler step. This needs the extras `transformers` and `rdkit`, and fetches four small models.
"""

import argparse
import contextlib
import importlib
import io
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import speed_inputs as inputs

import ipujax
from ipujax.analysis.bench import emulator, host, table
from ipujax.analysis.tuning import tune_config, tune_inference_config
from ipujax.data import Tokenizer
from ipujax.models.weights import Weights
from ipujax.train import RunConfig, check_numerics, estimate, generate, predict, train

SIZES = "small", "large"
TINY = "google/bert_uncased_L-2_H-128_A-2"
SCORER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
DECODER = "openai-community/gpt2"
PEERS = Path(__file__).resolve().with_name("speed_peers.py")
# These runs take few steps of a small model, so a large input shows what reading and scoring it cost.
BRIEF = {"steps": 10}
BRIEF_TEXT = BRIEF | {"layers": 1, "hidden": 64, "vocab_size": 2000}


class Timing(NamedTuple):
    """The measured seconds of one way to use a feature, and of its reference."""

    through: str
    seconds: float
    reference: str
    reference_seconds: float


class Job(NamedTuple):
    """The same work as a call and as a command, and perhaps as the arguments of `speed_peers.py`."""

    call: Callable[[], Any] | None
    command: list[Any]
    peer: list[Any] | None = None
    imports: tuple[str, ...] = ()  # further libraries, which the call's time leaves out as the peer's does


class Row(NamedTuple):
    """A feature's `measure` takes one of its two inputs."""

    measure: Callable[[Any], Iterator[Timing]]
    small: Any
    large: Any


def in_process(fn: Callable[..., Any], *args: Any) -> Any:
    """Call `fn` in a process that has this file's imports and nothing else, but for a cache to fill."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_quietly, fn, *args).result()


def _quietly(fn: Callable[..., Any], *args: Any) -> Any:
    jax.config.update("jax_compilation_cache_dir", os.path.abspath("cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    with contextlib.redirect_stderr(io.StringIO()):
        return fn(*args)


def run_python(*arguments: Any) -> tuple[float, str]:
    """Return the seconds of a whole Python process, and what it printed."""
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": os.path.abspath("cache")}
    run = partial(subprocess.run, capture_output=True, text=True, env=environment)
    done = []
    seconds = host.seconds(lambda: done.append(run([sys.executable, *map(str, arguments)])))
    if done[0].returncode:
        raise RuntimeError(f"{' '.join(map(str, arguments))} failed:\n{done[0].stdout}{done[0].stderr}")
    return seconds, done[0].stdout


def importing_seconds() -> float:
    """Time the reference anew for each row, since a shared machine's speed drifts."""
    return statistics.median(run_python("-c", "import jax, flax.linen, optax")[0] for _ in range(3))


def _seconds_of_call(job: Job) -> float:
    for module in job.imports:
        importlib.import_module(module)
    return host.seconds(job.call)


def jobs(make: Callable[[Any], Job], small: Any, large: Any) -> Row:
    """Return a row of calls and commands."""

    def measure(amount: Any) -> Iterator[Timing]:
        job = make(amount)
        if job.peer:
            whole, printed = run_python(PEERS, *job.peer)
            reference, after_imports = "transformers", float(printed.split()[-1])
        else:
            whole = after_imports = importing_seconds()
            reference = "importing JAX"
        if job.call:
            yield Timing("python", in_process(_seconds_of_call, job), reference, after_imports)
        yield Timing("command", run_python("-m", "ipujax", *job.command)[0], reference, whole)

    return Row(measure, small, large)


def flags(keys: dict[str, Any]) -> list[str]:
    return [f"--{key.replace('_', '-')}={value}" for key, value in keys.items()]


def fetched(name: str) -> str:
    """Download a model, so that neither side waits for it."""
    Weights(name), Tokenizer.load(name)
    return name


def training(model: str, write: Callable[[int], str], count: int, **keys: Any) -> Job:
    keys["data"] = write(count)
    call = partial(train, RunConfig.named(model).replace(**keys), "run", progress=False)
    return Job(call, ["train", model, *flags(keys)])


def runs(model: str, write: Callable[[int], str], small: int, large: int, **keys: Any) -> Row:
    return jobs(partial(training, model, write, **keys), small, large)


def fine_tuning(count: int) -> Job:
    job = training(fetched(TINY), inputs.labelled_texts, count, epochs=1, batch_size=32)
    return job._replace(peer=["train", TINY, inputs.labelled_texts(count)])


def predicting(peer: str, name: str, count: int) -> Job:
    file = inputs.messages(count)
    return Job(partial(predict, fetched(name), file), ["predict", name, file], [peer, name, file])


def predicting_in_float8(count: int) -> Job:
    file, keys = inputs.messages(count), {"precision": "float8", "system": "c600"}
    call = partial(predict, fetched(SCORER), file, **keys)
    return Job(call, ["predict", SCORER, file, *flags(keys)])


def generating(new_tokens: int) -> Job:
    prompt = "The harbour was empty when the first boats"
    call = partial(generate, fetched(DECODER), prompt, new_tokens=new_tokens)
    command = ["generate", DECODER, "--text", prompt, "--new-tokens", new_tokens]
    return Job(call, command, ["generate", DECODER, prompt, new_tokens])


def _save_report(target: str, file: str, **keys: Any) -> None:
    estimate(target, **keys).save(file)


def estimating(target: str, **keys: Any) -> Job:
    call = partial(_save_report, target, "page.html", **keys)
    return Job(call, ["estimate", target, "--save=page.html", *flags(keys)])


def importing(layers: int) -> Job:
    folder = inputs.vision_transformer(layers)
    job = estimating(folder, system="bow-pod4", precision="float16")
    return job._replace(peer=["export", folder], imports=("torch", "transformers.models.auto.modeling_auto"))


def checking_numerics(layers: int) -> Job:
    keys = {"data": inputs.graph(2000), "layers": layers, "precision": "float16"}
    call = partial(check_numerics, RunConfig.named("gcn").replace(**keys))
    return Job(call, ["train", "gcn", "--check-numerics", *flags(keys)])


def comparing(model: str) -> Job:
    in_process(partial(_save_report, model, "a.json", batch_size=2))
    return Job(None, ["compare", "a.json", "a.json", "--save=both.html"])


def sweeping(sizes: list[int]) -> Job:
    over = {"hidden": sizes, "system.tiles": [736, 1472]}
    grid = [f"--over={key}={','.join(map(str, values))}" for key, values in over.items()]
    return Job(partial(ipujax.sweep, "decoder", over), ["sweep", "decoder", *grid])


def tuning(tune: Callable[..., Any], more: list[str], model: str, **keys: Any) -> Job:
    keys |= {"system": "bow-pod4", "precision": "float16"}
    return Job(partial(tune, model, **keys), ["tune", model, *more, *flags(keys)])


LARGE_STEPS = emulator.Sizes(decoder=RunConfig(model="gpt2", layers=4, cache_length=256), rounds=3)
SMALL_STEPS = LARGE_STEPS._replace(
    bert=RunConfig(model="bert-mini", layers=1, vocab_size=1024, sequence_length=32, batch_size=4),
    gcn=LARGE_STEPS.gcn.replace(pack_nodes=1000, pack_edges=5000),
    staged=LARGE_STEPS.staged.replace(hidden=64, sequence_length=32),
    decoder=RunConfig(model="decoder", cache_length=32),
    rounds=15,
)


def figure(name: str, reference: str, large: emulator.Sizes = LARGE_STEPS) -> Row:
    """Return a row that is a figure of `ipujax bench emulator`."""

    def measure(sizes: emulator.Sizes) -> Iterator[Timing]:
        (sides,), unit = emulator.FIGURES[name].sides, {"s": 1, "ms": 1e-3}[emulator.FIGURES[name].unit]
        ours, theirs = in_process(sides, sizes)
        yield Timing("step", ours * unit, reference, theirs * unit)

    return Row(measure, SMALL_STEPS, large)


def _over_plain_jax(fn: Callable[..., Any], side: int, options: dict[str, Any]) -> list[float]:
    x = host.random_arrays(jax.ShapeDtypeStruct((side, side), jnp.float32))
    return host.warm_seconds(partial(ipujax.jit(fn, **options), x), partial(jax.jit(fn), x), rounds=5)


def function(fn: Callable[..., Any], small: int, large: int, **options: Any) -> Row:
    """Return a row for a function of a square matrix."""

    def measure(side: int) -> Iterator[Timing]:
        ours, plain = in_process(_over_plain_jax, fn, side, options)
        yield Timing("step", ours, "jax.jit", plain)

    return Row(measure, small, large)


def perceptron(x: jax.Array) -> jax.Array:
    return jnp.tanh(x @ x) @ x


def autocast_perceptron(x: jax.Array) -> jax.Array:
    return ipujax.autocast(perceptron)(x)


def own_kernel(x: jax.Array) -> jax.Array:
    @ipujax.kernel("qd,nd->qn", cycles=lambda q, n, d: 20 + q * n * d / 2)
    def distances(queries: jax.Array, keys: jax.Array) -> jax.Array:
        return abs(queries[:, None] - keys).sum(-1)

    return distances(x[:, :32], x[:, 32:64])


def sparse_product(x: jax.Array) -> jax.Array:
    mask = np.random.default_rng(0).random((len(x) // 16,) * 2) < 1 / 8
    return ipujax.sparse_matmul(x.reshape(-1, 16, 16)[: mask.sum()], mask, x)


ROWS = {
    "predict": jobs(partial(predicting, "predict", SCORER), 10, 1500),
    "embed": jobs(partial(predicting, "embed", EMBEDDER), 10, 1500),
    "generate": jobs(generating, 8, 64),
    "train": jobs(fine_tuning, 200, 3000),
    "float8": jobs(predicting_in_float8, 10, 100),
    "adapters": runs(TINY, inputs.labelled_texts, 200, 20_000, lora_rank=8, **BRIEF),
    "mlm": runs("bert", inputs.documents, 200, 10_000, **BRIEF_TEXT),
    "multilabel": runs("bert", inputs.label_sets, 200, 20_000, **BRIEF_TEXT),
    "tagging": runs("bert", inputs.tagged_sentences, 200, 10_000, **BRIEF_TEXT),
    "span": runs("bert", inputs.questions, 200, 10_000, **BRIEF_TEXT),
    "embedding": runs("bert", inputs.text_pairs, 200, 10_000, task="embedding", **BRIEF_TEXT),
    "chat": runs("decoder", inputs.conversations, 200, 10_000, **BRIEF_TEXT),
    "graph": runs("gcn", inputs.graph, 500, 20_000, **BRIEF),
    "sampling": runs("sage", inputs.graph, 500, 50_000, fanout="10,5", **BRIEF),
    "links": runs("gcn", inputs.graph, 500, 10_000, task="link", **BRIEF),
    "tgn": runs("tgn", inputs.events, 1000, 20_000, **BRIEF),
    "triples": runs("complex", inputs.triples, 1000, 30_000, **BRIEF),
    "molecules": runs("gin", inputs.molecules, 200, 5000, **BRIEF),
    "estimate": jobs(
        lambda model: estimating(model, system="bow-pod16", precision="float16", micro_batches=16),
        "decoder",
        "gpt2-medium",
    ),
    "onnx": jobs(lambda layers: estimating(inputs.onnx_perceptron(layers), batch_size=8), 4, 200),
    "torch": jobs(importing, 1, 12),
    "check-numerics": jobs(checking_numerics, 2, 12),
    "compare": jobs(comparing, "bert-tiny", "bert-base"),
    "sweep": jobs(sweeping, [128], [128, 256, 384, 512, 640, 768]),
    "tune": jobs(partial(tuning, tune_config, [], batch_size=256), "bert-tiny", "bert-medium"),
    "tune-inference": jobs(
        partial(tuning, tune_inference_config, ["--inference"]), "bert-tiny", "bert-medium"
    ),
    "jit": figure("bert-tiles", "jax.jit"),
    "messages": figure("gcn-tiles", "jax.jit"),
    "token": figure("generate", "jax.jit"),
    "pipeline": figure("pipeline", "one IPU", SMALL_STEPS._replace(staged=LARGE_STEPS.staged, rounds=3)),
    "shards": figure("shards", "one IPU"),
    "rounding": figure("stochastic-rounding", "to nearest"),
    "numerics": figure("gcn-numerics", "no watch"),
    "strict": function(perceptron, 128, 1024, execution="strict"),
    "autocast": function(autocast_perceptron, 128, 1024),
    "kernel": function(own_kernel, 128, 2048),
    "sparse": function(sparse_product, 256, 2048),
}


def timings(name: str, size: str) -> Iterator[Timing]:
    """Measure a row at one size, in an empty folder."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield from ROWS[name].measure(getattr(ROWS[name], size))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"by default all: {', '.join(ROWS)}")
    parser.add_argument("--size", choices=SIZES, help="by default both")
    parser.add_argument("--out", type=Path, default="results", metavar="FOLDER", help="for speed.csv")
    args = parser.parse_args()
    if unknown := [name for name in args.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; the rows are {', '.join(ROWS)}")
    multiprocessing.set_forkserver_preload(["ipujax.train.loop.runs", "ipujax.analysis.tuning"])

    title = f"Measured on {host.machine()}"
    print(f"{title}\n{'row':15}{'size':7}{'through':8}{'ratio':>7}{'seconds':>10}  over", flush=True)
    results, has_failed = [], False
    for name in args.rows or ROWS:
        for size in [args.size] if args.size else SIZES:
            try:
                for each in timings(name, size):
                    ratio = each.seconds / each.reference_seconds
                    results.append({"row": name, "size": size, "ratio": ratio} | each._asdict())
                    figures = (
                        f"{ratio:7.2f}{each.seconds:10.3g}  {each.reference}, {each.reference_seconds:.3g}"
                    )
                    print(f"{name:15}{size:7}{each.through:8}{figures}", flush=True)
            except Exception:  # The other rows are still worth their minutes.
                print(f"{name:15}{size:7}failed\n{traceback.format_exc()}", flush=True)
                has_failed = True
    if results:
        table.save([table.ResultTable("speed", title, results)], args.out)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
