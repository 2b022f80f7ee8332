"""The emulator's own speed and memory, measured on this machine as ratios taken in one run.

Steps that are already compiled alternate in one process. A first call, a plan or a peak of memory gets
a process for each side of its ratio, so that neither finds what the other left in a cache.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import ipujax
from ipujax.analysis.bench import host
from ipujax.analysis.bench.table import ResultTable, chosen, progress
from ipujax.train import RunConfig, Workload, decoding, workload


class Sizes(NamedTuple):
    """The workloads. The defaults are the benchmark; smaller ones only check that it runs."""

    # Two layers of BERT-Base on 4 x 128 tokens.
    bert: RunConfig = RunConfig(model="bert-base", layers=2, vocab_size=8192, batch_size=4)
    gcn: RunConfig = RunConfig(
        model="gcn", layers=3, hidden=128, outputs=16, dropout=0, node_features=256,
        pack_graphs=1, pack_nodes=20_000, pack_edges=100_000,
    )  # fmt: skip
    # Four layers of width 256, for the figures that compare two ways to run one model.
    staged: RunConfig = RunConfig(model="bert-mini", vocab_size=1024, micro_batch_size=2, micro_batches=8)
    planned: RunConfig = RunConfig(
        model="bert-large", precision="float16", optimizer="lamb", recompute_layers=True,
        system="bow-pod16", stages=("layer_3", "layer_10", "layer_17"), offload="optimizer",
        micro_batch_size=8, micro_batches=512, replicas=4,
    )  # fmt: skip
    decoder: RunConfig = RunConfig(model="gpt2", cache_length=256)
    deep: RunConfig = RunConfig(
        model="gpt2-xl", layers=96, precision="float16", system="bow-pod16",
        micro_batch_size=1, micro_batches=64,
    )  # fmt: skip
    arrays: int = 10_000
    layers: int = 24  # against ten times as many
    rounds: int = 9


class _Training(NamedTuple):
    step: Any
    args: tuple[Any, ...]
    update: Callable[..., Any]  # the same step in plain JAX
    micro_batch: tuple[Any, ...]  # with any key


def _arrays(config: RunConfig) -> tuple[Workload, tuple[Any, ...]]:
    """Return a workload, and `(params, opt_state, batch, key)` for it."""
    work = workload(config)
    params = host.random_arrays(work.params)
    labels, nodes = config.vocab_size or config.need("outputs"), config.pack_nodes or 1
    bounds = dict(tokens=labels, labels=labels, masked_positions=8, senders=nodes, receivers=nodes)
    batch = host.random_arrays(work.batch(work.batch_size), **bounds)
    return work, jax.block_until_ready((params, work.optimizer.init(params), batch, jax.random.key(0)))


def _plain_update(loss_fn: Callable[..., Any], optimizer: Any) -> Callable[..., Any]:
    """Return one training step as a user would write it."""

    def update(params: Any, opt_state: Any, *batch: Any) -> Any:
        loss, gradients = jax.value_and_grad(loss_fn)(params, *batch)
        changes, opt_state = optimizer.update(gradients, opt_state, params)
        return optax.apply_updates(params, changes), opt_state, loss

    return update


def _updates(config: RunConfig) -> dict[str, Callable[..., Any]]:
    """Return a training step under `jax.jit`, and in each mode of `ipujax.jit`."""
    work, args = _arrays(config)
    update = _plain_update(work.loss_fn, work.optimizer)
    steps = {mode: ipujax.jit(update, execution=mode) for mode in ("tiles", "fused", "strict")}
    return {mode: functools.partial(step, *args) for mode, step in (steps | {"jax": jax.jit(update)}).items()}


def _in_four_stages(config: RunConfig, **changes: Any) -> RunConfig:
    cuts = tuple(f"layer_{i * (config.layers or 4) // 4}" for i in (1, 2, 3))
    return config.replace(**{"system": "bow-pod4", "stages": cuts} | changes)


def _step(model: str, mode: str, sizes: Sizes) -> list[float]:
    updates = _updates(getattr(sizes, model))
    return host.warm_seconds(updates[mode], updates["jax"], rounds=sizes.rounds)


def _first_call(mode: str, sizes: Sizes) -> float:
    return host.seconds(_updates(sizes.bert)[mode])


def _memory(model: str, mode: str, sizes: Sizes) -> float:
    imported = host.peak_bytes()
    host.warm_seconds(_updates(getattr(sizes, model))[mode], rounds=2)
    return (host.peak_bytes() - imported) / 2**20


def _tiny_call(sizes: Sizes) -> list[float]:
    x, calls = jnp.ones(8), 1000

    def repeatedly(transform: Any) -> Callable[[], Any]:
        fn = transform(lambda x: 2 * x + 1)
        return lambda: [fn(x) for _ in range(calls)][-1]

    times = host.warm_seconds(repeatedly(ipujax.jit), repeatedly(jax.jit), rounds=sizes.rounds)
    return [1e6 * time / calls for time in times]


def _training(config: RunConfig) -> _Training:
    work = workload(config)
    step = work.step()
    args = work.arguments(step)
    return _Training(step, args, _plain_update(work.loss_fn, work.optimizer), (work.batch(1), args[-1]))


def _report_seconds(case: _Training) -> float:
    return host.seconds(lambda: case.step.report(*case.args).step_seconds)


def _planning(sizes: Sizes, **changes: Any) -> float:
    config = sizes.planned.replace(micro_batch_size=sizes.planned.micro_batch_size, **changes)
    return _report_seconds(_training(config))


def _tracing(sizes: Sizes) -> float:
    work = workload(sizes.planned.replace(recompute_layers=False))
    args = work.params, work.batch(sizes.planned.need("micro_batch_size")), jax.random.key(0)
    return host.seconds(lambda: jax.make_jaxpr(jax.grad(work.loss_fn))(*args))


def _deep(sizes: Sizes) -> _Training:
    return _training(sizes.deep)


def _many_arrays(sizes: Sizes) -> _Training:
    def loss(layers: Any, x: jax.Array) -> jax.Array:
        for weights, bias in layers:
            x = jnp.tanh(x @ weights + bias)
        return x.mean()

    weights, bias, x = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((32, 32), (32,), (8, 32)))
    params = [(weights, bias)] * (sizes.arrays // 2)
    optimizer = optax.adam(1e-3)
    step = ipujax.train_step(loss, optimizer)
    return _Training(
        step, (params, jax.eval_shape(step.init, params), x), _plain_update(loss, optimizer), (x,)
    )


def _reporting(make: Callable[[Sizes], _Training], sizes: Sizes) -> float:
    return _report_seconds(make(sizes))


def _tracing_update(make: Callable[[Sizes], _Training], sizes: Sizes) -> float:
    case = make(sizes)
    return host.seconds(lambda: jax.make_jaxpr(case.update)(*case.args[:2], *case.micro_batch))


def _planning_per_layer(sizes: Sizes, **changes: Any) -> list[float]:
    def per_layer(layers: int) -> float:
        config = sizes.staged.replace(layers=layers, precision="float16", recompute_layers=True)
        # Both depths must fit, since a plan that does not is tried again in other ways.
        large = {"base": "bow-pod4", "tile_bytes": 2**23}
        return 1e3 * _report_seconds(_training(_in_four_stages(config, system=large, **changes))) / layers

    per_layer(4)  # pays for the searches of splits, a fixed cost that would flatter the deeper model
    shallow = per_layer(sizes.layers)
    return [per_layer(10 * sizes.layers), shallow]


def _compiling(sizes: Sizes, **changes: Any) -> float:
    rows = sizes.staged.micro_batch_size
    case = _training(_in_four_stages(sizes.staged, system="bow-pod64", micro_batch_size=rows, **changes))
    return host.seconds(lambda: case.step.lower(*case.args).compile())


def _pipelined(sizes: Sizes) -> list[float]:
    work, args = _arrays(sizes.staged)
    steps = workload(_in_four_stages(sizes.staged)).step(), work.step()
    return host.warm_seconds(*(functools.partial(step, *args) for step in steps), rounds=sizes.rounds)


def _sharded(sizes: Sizes) -> list[float]:
    work, args = _arrays(sizes.bert)
    steps = work.step(system="bow-pod4", shards=4), work.step()
    return host.warm_seconds(*(functools.partial(step, *args) for step in steps), rounds=sizes.rounds)


def _stochastic(sizes: Sizes) -> list[float]:
    nearest = _updates(sizes.bert.replace(precision="float16", optimizer="sgd"))["tiles"]
    stochastic = functools.partial(nearest, rounding_key=jax.random.key(1))
    return host.warm_seconds(stochastic, nearest, rounds=sizes.rounds)


def _numerics(model: str, sizes: Sizes) -> list[float]:
    work, (params, _, *batch) = _arrays(getattr(sizes, model).replace(precision="float16"))
    step = work.step()
    calls = (functools.partial(fn, params, step.init(params), *batch) for fn in (step.numerics, step))
    return host.warm_seconds(*calls, rounds=sizes.rounds)


def _token(sizes: Sizes) -> list[float]:
    """Return one call of the step that `generate` repeats, in the middle of its cache."""
    work = decoding(sizes.decoder)
    params, state, batch = host.random_arrays(work.arguments(), tokens=work.module.config.vocab_size)
    batch |= {name: batch[name] + work.cache_length // 2 for name in ("positions", "slot")}
    steps = ipujax.pipeline(work.fn, has_state=True, **work.options), jax.jit(work.fn)
    calls = (functools.partial(step, params, state, batch) for step in steps)
    return [1e3 * time for time in host.warm_seconds(*calls, rounds=3 * sizes.rounds)]


class _Figure(NamedTuple):
    what: str
    unit: str
    sides: Sequence[Callable[[Sizes], Any]]  # one that gives both numbers, or one for each


_with = functools.partial


def _over_tracing(what: str, make: Callable[[Sizes], _Training]) -> _Figure:
    sides = _with(_reporting, make), _with(_tracing_update, make)
    return _Figure(f"report of {what}, over tracing the update", "s", sides)


FIGURES = {
    **{
        f"{model}-{mode}": _Figure(f"step, {mode}, over jax.jit", "s", [_with(_step, model, mode)])
        for mode in ("tiles", "fused", "strict")
        for model in ("bert", "gcn")
    },
    "bert-compile": _Figure(
        "first call, tiles, over jax.jit", "s", [_with(_first_call, mode) for mode in ("tiles", "jax")]
    ),
    **{
        f"{model}-memory": _Figure(
            "peak memory, tiles, over jax.jit", "MiB", [_with(_memory, model, m) for m in ("tiles", "jax")]
        )
        for model in ("bert", "gcn")
    },
    "call": _Figure("call of a tiny function over jax.jit", "us", [_tiny_call]),
    "planning": _Figure("BERT-Large report over tracing its gradient", "s", [_planning, _tracing]),
    "planning-deep": _over_tracing("96 layers that do not fit", _deep),
    "planning-arrays": _over_tracing("10,000 parameter arrays", _many_arrays),
    "planning-layers": _Figure("report per layer, 240 layers over 24", "ms", [_planning_per_layer]),
    "planning-layers-auto": _Figure(
        "the same with the automatic split", "ms", [_with(_planning_per_layer, stages="auto")]
    ),
    **{
        f"{name}-{count.replace('_', '-')}": _Figure(
            f"{what}, {many} {count.replace('_', '-')} over {few}",
            "s",
            [_with(measure, **fixed, **{count: n}) for n in (many, few)],
        )
        for name, what, measure, fixed in (
            ("planning", "BERT-Large report", _planning, {"system": "bow-pod64"}),
            ("compile", "compiling four stages", _compiling, {}),
        )
        for count, many, few in (("micro_batches", 1024, 8), ("replicas", 16, 2))
    },
    "pipeline": _Figure("step on four IPUs over one", "s", [_pipelined]),
    "shards": _Figure("step over four shards over one IPU", "s", [_sharded]),
    "generate": _Figure("a token of GPT-2, tiles, over jax.jit", "ms", [_token]),
    "stochastic-rounding": _Figure("float16 step, stochastic over nearest", "s", [_stochastic]),
    **{
        f"{model}-numerics": _Figure("step.numerics over a float16 step", "s", [_with(_numerics, model)])
        for model in ("bert", "gcn")
    },
}


def run(parts: Sequence[str] = (), sizes: Sizes | None = None) -> list[ResultTable]:
    """Measure each figure in fresh processes. The `parts` are names of `FIGURES`."""
    rows = []
    for name in progress(chosen(parts, FIGURES), "emulator"):
        what, unit, sides = FIGURES[name]
        results = [host.in_fresh_process(side, sizes or Sizes()) for side in sides]
        value, baseline = results if len(results) == 2 else results[0]
        rows.append(
            dict(figure=name, what=what, value=value, baseline=baseline, unit=unit, ratio=value / baseline)
        )
    note = (
        "Steps and calls are medians after the first; reports and compilations are single runs. "
        "Memory is the peak resident size beyond that after imports, with arguments and compilation."
    )
    return [ResultTable("emulator", f"The emulator, measured on {host.machine()}", rows, note)]
