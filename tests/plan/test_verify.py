"""Delete any one exchange, and the verifier must notice."""

import jax
import jax.numpy as jnp
import optax
import pytest
from oracle import chip, typed

import ipujax
from ipujax.plan.verify import InvalidPlan, verify_plan


def network(params, ids):
    with ipujax.virtual_graph(0):
        x = jax.nn.softmax(params["table"][ids] @ params["w"])
    with ipujax.virtual_graph(1):
        x, rows = jax.lax.scan(lambda x, row: (jnp.tanh(x.T @ x) * row, x[0]), x.T @ x, x[:3])
        x = jax.lax.cond(ids[0] > 0, jnp.cumsum, lambda x: jnp.sort(x.ravel()), x) + rows.sum()
        return (x.reshape(37, 37) @ params["table"].T).mean()


def plans():
    params, system = {"table": typed(301, 37), "w": typed(37, 37)}, chip(23, ipus=4)
    ids, adam = typed(64, dtype=jnp.int32), optax.adam(0.1)
    step = ipujax.train_step(network, adam, system=system, micro_batches=2, replicas=2, offload="optimizer")
    collectives = ipujax.tile_map(
        lambda x: jax.lax.psum(x, "tile") + jax.lax.all_gather(x, "tile"), system=system
    )
    return {
        "jit": lambda: ipujax.jit(jax.grad(network), system=system, host_argnums=1).plan(params, ids),
        "train_step": lambda: step.plan(params, jax.eval_shape(adam.init, params), ids),
        "tile_map": lambda: collectives.plan(typed(5, 9)),
    }


def programs(program):
    yield program
    for step in program.supersteps:
        for body in step.bodies:
            yield from programs(body)


KINDS = {
    "jit": {"all_to_all", "multicast", "reduce_scatter", "link", "host"},
    "train_step": {"multicast", "reduce_scatter", "all_gather", "link", "host", "streaming"},
    "tile_map": {"all_reduce", "multicast"},
}


@pytest.mark.parametrize("name", KINDS)
def test_a_plan_without_any_one_exchange_is_rejected(name):
    plan, removed = plans()[name](), set()
    for program in (inner for section in plan.sections for inner in programs(section.program)):
        for index, step in enumerate(program.supersteps):
            for exchange in step.exchanges:
                others = tuple(other for other in step.exchanges if other is not exchange)
                program.supersteps[index] = step._replace(exchanges=others)
                with pytest.raises(InvalidPlan):
                    verify_plan(plan)
                removed.add(exchange.kind)
            program.supersteps[index] = step
    verify_plan(plan)
    assert removed >= KINDS[name]


def test_a_plan_out_of_order_is_rejected():
    plan = plans()["jit"]()
    plan.sections[0].program.supersteps.reverse()
    with pytest.raises(InvalidPlan):
        verify_plan(plan)
