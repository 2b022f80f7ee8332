"""Plans that use every kind of exchange, and every way to get one field of them wrong."""

import contextlib

import jax
import jax.numpy as jnp
import optax
from oracle import chip, integers, normal

import ipujax
from ipujax.graph.mesh import Axis
from ipujax.plan.tiles.exchanges import Direction, Footprint, Kind, Level


def network(params, ids):
    with ipujax.virtual_graph(0):
        x = jax.nn.softmax(params["table"][ids] @ params["w"])
    with ipujax.virtual_graph(1):
        x, rows = jax.lax.scan(lambda x, row: (jnp.tanh(x.T @ x) * row, x[0]), x.T @ x, x[:3])
        x = jax.lax.cond(ids[0] > 0, jnp.cumsum, lambda x: jnp.sort(x.ravel()), x) + rows.sum()
        return (x.reshape(37, 37) @ params["table"].T).mean()


def images(kernel, image):
    image = jax.lax.conv(image, kernel, (2, 1), "SAME")
    return jax.lax.reduce_window(image, -jnp.inf, jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME").sum()


def calls(**options):
    """By name: a transformed function, and arguments for it."""
    options["system"] = chip(23, ipus=4)
    params, ids = {"table": normal(301, 37), "w": normal(37, 37)}, integers(1, 301, 64)
    step = ipujax.train_step(
        network, optax.sgd(0.1, 0.9), micro_batches=2, replicas=2, offload="optimizer", **options
    )
    collectives = ipujax.tile_map(
        lambda x: jax.lax.psum(x, "tile") + jax.lax.all_gather(x, "tile"), **options
    )
    phased = ipujax.train_step(
        lambda w, x: (jnp.tanh(x @ w[0]) @ w[1]).sum(), optax.sgd(0.1), shards=2, schedule="phased", **options
    )
    weights = [normal(9, 40), normal(40, 9)]
    repeated = ipujax.train_step(lambda w, x: (x * w[0] + w[1]).sum(), optax.lamb(0.1), **options)
    rows = [normal(70), normal(70, seed=1)]
    return {
        "routines": (repeated, (rows, repeated.init(rows), normal(3, 70))),
        "shards": (phased, (weights, phased.init(weights), normal(6, 9))),
        "jit": (ipujax.jit(jax.grad(network), host_argnums=1, **options), (params, ids)),
        "turns": (
            ipujax.jit(jnp.matmul, memory_proportion=0.002, **options),
            (normal(90, 80), normal(80, 70)),
        ),
        "images": (ipujax.jit(jax.grad(images, 1), **options), (normal(4, 3, 3, 3), normal(1, 3, 30, 20))),
        "train_step": (step, (params, step.init(params), ids)),
        "tile_map": (collectives, (normal(5, 9),)),
    }


def programs(plan):
    def within(program):
        yield program
        for step in program.supersteps:
            for body in step.bodies:
                yield from within(body)

    return [inner for section in plan.sections for inner in within(section.program)]


@contextlib.contextmanager
def replaced(container, key, wrong):
    right, container[key] = container[key], wrong
    try:
        yield
    finally:
        container[key] = right


def wrong_numbers(record, name):
    """A layout or a split with one number of one field changed."""
    given = getattr(record, name)
    if isinstance(given, int):
        return [record._replace(**{name: given + 1}), record._replace(**{name: given + 10**6})]
    # The stride of an axis that is not cut places nothing.
    counts = record.parallel if hasattr(record, "parallel") else record.counts
    axes = [axis for axis in range(len(given)) if name != "strides" or counts[axis] > 1]
    changes = [(axis, wrong) for axis in axes for wrong in (given[axis] + 1, given[axis] - 1) if wrong]
    changes += [(axis, 0) for axis in axes if name == "strides"]
    return [record._replace(**{name: (*given[:axis], wrong, *given[axis + 1 :])}) for axis, wrong in changes]


def wrong_ends(end):
    if isinstance(end, Footprint):
        for name in end.split._fields:
            yield from (
                (f"split.{name}", end._replace(split=split)) for split in wrong_numbers(end.split, name)
            )
        cut = [axis for axis, count in enumerate(end.tensor.counts(end.split.counts)) if count > 1]
        for axis in cut:
            axes = (*end.tensor.axes[:axis], None, *end.tensor.axes[axis + 1 :])
            yield "tensor.axes", end._replace(tensor=end.tensor._replace(axes=axes))
        for axis in (axis for axis, halo in enumerate(end.tensor.halos) if halo):
            halos = list(end.tensor.halos)
            halos[axis] = halos[axis]._replace(padding=halos[axis].padding + 1)
            yield "tensor.halos", end._replace(tensor=end.tensor._replace(halos=tuple(halos)))
        return
    if end.values:
        yield "placement", end._replace(placement=(3,))
    for layout in filter(None, end.layouts[:1]):
        for name in layout._fields:
            for wrong in wrong_numbers(layout, name):
                yield f"layout.{name}", end._replace(layouts=(wrong, *end.layouts[1:]))


def wrong_exchanges(exchange):
    """(the field, the exchange with it wrong); None for one that is left out."""
    yield "missing", None
    for name, kinds in (("kind", Kind), ("level", Level), ("direction", Direction)):
        yield from ((name, exchange._replace(**{name: k})) for k in kinds if k != getattr(exchange, name))
    yield "position", exchange._replace(position=exchange.position + 1)
    yield "axes", exchange._replace(axes=() if exchange.axes else (Axis("other", 2),))
    yield "value", exchange._replace(value=exchange.value.another())
    for name in ("source", "target"):
        for field, end in wrong_ends(getattr(exchange, name)):
            yield f"{name}.{field}", exchange._replace(**{name: end})


def with_wrong_exchanges(step):
    """(the field, the right exchange, the superstep with it wrong)"""
    for index, exchange in enumerate(step.exchanges):
        for field, wrong in wrong_exchanges(exchange):
            exchanges = (*step.exchanges[:index], *filter(None, [wrong]), *step.exchanges[index + 1 :])
            yield field, exchange, step._replace(exchanges=exchanges)
