"""Small reports, planned once for all the tests here. Nothing is compiled."""

import functools

import jax
import jax.numpy as jnp
import optax

import ipujax
from ipujax.train import RunConfig, estimate

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"><a href='#x'>&amp;${x}%{y}$data\x1b[2J é"


def shape(*sizes):
    return jax.ShapeDtypeStruct(sizes, jnp.float32)


def chips(ipus=1, **fields):
    return ipujax.system("bow", ipus=ipus, tiles=48, **fields)


def layers(params, x):
    """Three stages, the last of them back on the first IPU."""
    for name, ipu in zip(sorted(params), (0, 1, 0)):
        with ipujax.virtual_graph(ipu), jax.named_scope(name):
            x = jnp.tanh(x @ params[name])
    return x


def weights(prefix="layer_"):
    return {f"{prefix}0": shape(64, 128), f"{prefix}1": shape(128, 256), f"{prefix}2": shape(256, 8)}


@functools.cache
def training(micro_batches=6, schedule="grouped", replicas=1):
    optimizer, params = optax.sgd(0.1, 0.9), weights()
    step = ipujax.train_step(
        lambda params, x: layers(params, x).mean(),
        optimizer,
        system=chips(2 * replicas, host_call_seconds=1e-6),  # or the call would dwarf so small a schedule
        micro_batches=micro_batches,
        schedule=schedule,
        replicas=replicas,
    )
    batch = shape(16 * micro_batches * replicas, 64)
    return step.report(params, jax.eval_shape(optimizer.init, params), batch)


@functools.cache
def inference(micro_batches=4, schedule="grouped"):
    predict = ipujax.pipeline(layers, system=chips(2), micro_batches=micro_batches, schedule=schedule)
    return predict.report(weights(), shape(8 * micro_batches, 64))


@functools.cache
def sharded():
    def loss(params, x):
        return functools.reduce(lambda x, name: jnp.tanh(x @ params[name]), sorted(params), x).mean()

    optimizer, params = optax.sgd(0.1, 0.9), weights()
    options = {"shards": 2, "micro_batches": 3, "schedule": "phased"}
    step = ipujax.train_step(loss, optimizer, system=chips(2, host_call_seconds=1e-6), **options)
    return step.report(params, jax.eval_shape(optimizer.init, params), shape(48, 64))


@functools.cache
def placed():
    return ipujax.jit(layers, system=chips(2)).report(weights(), shape(16, 64))


@functools.cache
def looped():
    def fn(w, x):
        def inner(x):
            return jax.lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=5)[0]

        x = jax.lax.scan(lambda x, _: (inner(x) + 1, None), x, length=3)[0]
        return jax.lax.cond(x.sum() > 0, lambda: x @ w, lambda: -x)

    return ipujax.jit(fn, system=chips()).report(shape(32, 32), shape(8, 32))


@functools.cache
def too_large():
    return ipujax.jit(jnp.matmul, system=chips()).report(shape(2048, 2048), shape(2048, 2048))


@functools.cache
def host_bound(is_pipelined=True):
    system = chips(2, host_server_bytes_per_second=1e6)
    if is_pipelined:
        return ipujax.pipeline(layers, system=system, micro_batches=4).report(weights(), shape(32, 64))
    return ipujax.jit(layers, system=system, host_argnums=1).report(weights(), shape(32, 64))


@functools.cache
def streamed_too_much():
    optimizer, params = optax.adam(0.1), weights()
    options = {"system": chips(2, streaming_bytes=2**16), "offload": "optimizer"}
    step = ipujax.train_step(lambda params, x: layers(params, x).mean(), optimizer, **options)
    return step.report(params, jax.eval_shape(step.init, params), shape(16, 64))


@functools.cache
def recomputed():
    """Three like layers, each recomputed. The last two share a stage."""

    def layer(w, x):
        for name in "attention", "mlp":
            with jax.named_scope(name):
                x = jnp.tanh(x @ w[name])
        return x

    def loss(params, x):
        for i, w in enumerate(params):
            with ipujax.virtual_graph(min(i, 1)), jax.named_scope("model"), jax.named_scope(f"layer_{i}"):
                x = jax.checkpoint(layer)(w, x)
        return x.mean()

    optimizer, params = optax.sgd(0.1), [{"attention": shape(64, 256), "mlp": shape(256, 64)}] * 3
    step = ipujax.train_step(loss, optimizer, system=chips(2, host_call_seconds=1e-6), micro_batches=4)
    return step.report(params, jax.eval_shape(step.init, params), shape(64, 64))


@functools.cache
def even(count=12, cuts=(3, 6, 9), **fields):
    """Like layers in stages of one length, of which the first and the last also copy with the host."""

    def predict(params, x):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), params, x)

    system = chips(len(cuts) + 1, **fields)
    step = ipujax.pipeline(predict, system=system, micro_batches=16, stages=list(map(str, cuts)))
    return step.report([shape(64, 64)] * count, shape(128, 64))


@functools.cache
def doubtful():
    def report(**fields):
        product = ipujax.jit(jnp.matmul, system=chips(**fields), memory_proportion=0.9)
        return product.report(shape(1024, 1024), shape(1024, 1024))

    return report(tile_bytes=int(report().peak_bytes.max()) // 8 * 8 + 4096)


@functools.cache
def transformer(model="bert", **changes):
    sizes = {"layers": 2, "hidden": 32, "heads": 2, "vocab_size": 64, "sequence_length": 8}
    return estimate(RunConfig(model=model, **sizes, **changes))


@functools.cache
def empty():
    return ipujax.jit(lambda: None, system=chips()).report()


@functools.cache
def hostile():
    """The system, the parameters, the modules and the source file all have the hostile name."""
    found = {"jax": jax, "jnp": jnp}
    source = "def fn(p, x):\n for k in p:\n  with jax.named_scope(k): x = jnp.tanh(x @ p[k])\n return x"
    exec(compile(source, HOSTILE.replace("/", "") + ".py", "exec"), found)
    step = ipujax.jit(found["fn"], system=chips().replace(name=HOSTILE))
    return step.report(weights(HOSTILE), shape(16, 64))


EVERY_KIND = {
    "grouped": training,
    "interleaved": lambda: training(schedule="interleaved"),
    "sequential": lambda: training(schedule="sequential"),
    "one micro-batch": lambda: training(1),
    "replicas": lambda: training(replicas=2),
    "inference": inference,
    "continuous": lambda: inference(5, "continuous"),
    "continuous with gaps": lambda: inference(2, "continuous"),
    "phased over shards": sharded,
    "placed": placed,
    "looped": looped,
    "too large": too_large,
    "empty": empty,
}
