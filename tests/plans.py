"""Small plans of every kind, from operations that each supported JAX traces alike."""

import itertools

import jax
import jax.numpy as jnp
import optax
from jax import lax
from oracle import typed

import ipujax

SMALL = ipujax.system("bow", tiles=24, ipus=4)
MOMENTUM = optax.sgd(0.1, 0.9)


def layers(*widths):
    return {f"l{i}": typed(*shape) for i, shape in enumerate(itertools.pairwise(widths))}


def mlp(params, x):
    for name in sorted(params):
        x = lax.exp(x @ params[name])
    return x.sum()


def scanned(weights, x):
    return lax.scan(lambda x, w: (lax.exp(x @ w), None), x, weights)[0].sum()


def tied(params, ids):
    with ipujax.virtual_graph(0):
        x = params["table"].at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)
    with ipujax.virtual_graph(1):
        x = lax.exp(x @ params["w"])
    with ipujax.virtual_graph(0):
        return (x @ params["table"].T).sum()


def pooled(kernel, image):
    image = lax.conv_general_dilated(image, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
    return lax.reduce_window(image, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME").sum()


def branching(x, trips):
    x = lax.while_loop(lambda state: state[1] < trips, lambda s: (s[0].T * 2, s[1] + 1), (x, 0))[0]
    return lax.cond(trips > 2, lambda x: lax.cumsum(x, 0), lambda x: x @ x, x)


def training(loss, params, batch, **options):
    step = ipujax.train_step(loss, MOMENTUM, **{"system": SMALL} | options)
    return step.plan(params, jax.eval_shape(step.init, params), batch)


def calling(fn, *args, **options):
    return ipujax.jit(fn, **{"system": SMALL} | options).plan(*args)


TIED = {"table": typed(301, 64), "w": typed(64, 64)}, typed(64, dtype=jnp.int32)
THREE_LAYERS = layers(64, 96, 64, 32), typed(32, 64)
BY_NAME = {"stages": ["l1", "l2"]}
PLANS = {
    "product": lambda: calling(lambda x, w: lax.tanh(x @ w), typed(512, 768), typed(768, 3072), system="bow"),
    "turns": lambda: calling(jnp.matmul, typed(512, 640), typed(640, 768), memory_proportion=0.03),
    "gradient": lambda: calling(jax.grad(mlp), layers(96, 200, 8), typed(50, 96), donate_argnums=0),
    "markers": lambda: calling(jax.grad(tied), *TIED, host_argnums=1),
    "streamed": lambda: calling(
        mlp, layers(*[1200] * 4), typed(4, 1200), system=SMALL.replace(ipus=1), offload="auto"
    ),
    "images": lambda: calling(jax.grad(pooled), typed(3, 3, 8, 16), typed(2, 30, 30, 8)),
    "loops": lambda: calling(branching, typed(70, 70), typed(dtype=jnp.int32)),
    "tied": lambda: training(tied, *TIED, micro_batches=2, replicas=2, offload="optimizer"),
    "automatic": lambda: training(mlp, layers(256, 512, 256, 512), typed(1024, 256), micro_batches=16),
    "stacked": lambda: training(scanned, typed(4, 64, 64), typed(32, 64), micro_batches=4, recompute=True),
    "inference": lambda: ipujax.pipeline(mlp, system=SMALL, micro_batches=4, stages=["l1"]).plan(
        layers(64, 96, 32), typed(32, 64)
    ),
    "interleaved": lambda: training(mlp, *THREE_LAYERS, micro_batches=8, **BY_NAME, schedule="interleaved"),
    "sequential": lambda: training(mlp, *THREE_LAYERS, micro_batches=2, **BY_NAME, schedule="sequential"),
    "phased": lambda: training(mlp, *THREE_LAYERS, micro_batches=4, replicas=2, **BY_NAME, schedule="phased"),
    "continuous": lambda: ipujax.pipeline(
        mlp, system=SMALL, micro_batches=4, **BY_NAME, schedule="continuous"
    ).plan(*THREE_LAYERS),
    "sharded": lambda: training(
        mlp, layers(256, 512, 256), typed(32, 256), micro_batches=2, replicas=2, shards=2
    ),
    "collectives": lambda: ipujax.tile_map(
        lambda x: lax.psum(x, "tile") + lax.all_gather(x, "tile"), system=SMALL
    ).plan(typed(5, 9)),
}
