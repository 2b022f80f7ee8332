"""Outlining an update changes neither its results, nor its random bits, nor its cost."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import assert_close, chip, normal, typed

import ipujax
from ipujax.plan.pipeline import update

LAYERS = 4


def loss(params, x):
    for number, layer in enumerate(params):
        with ipujax.virtual_graph(number // 2):
            x = jnp.tanh(x @ layer["w"] + layer["b"]) * layer["gain"] + layer["extra"].sum()
    return x.astype(jnp.float32).var()


def parameters(make, gain=(), extra=(0,)):
    shapes = {"w": (72, 72), "b": (72,), "gain": gain, "extra": extra}
    return [{name: make(shape, layer) for name, shape in shapes.items()} for layer in range(LAYERS)]


def arrays(dtype):
    return parameters(lambda shape, seed: jnp.asarray(0.2 * normal(*shape, seed=seed), dtype))


def calls(plan):
    return [step for step in plan.update.program.supersteps if step.is_call]


def by_layer(scales):
    def scaled(updates, _):
        return [jax.tree.map(lambda x, s=s: s * x, layer) for s, layer in zip(scales, updates)]

    return optax.stateless(scaled)


def with_total():
    """Its state reads the last of every parameter's work."""

    def counted(updates, state, params=None):
        updates = jax.tree.map(jnp.negative, updates)
        return updates, optax.tree.sum(updates)

    return optax.GradientTransformation(lambda params: jnp.float32(0), counted)


OPTIMIZERS = {
    "clipped lamb": optax.chain(optax.clip_by_global_norm(0.01), optax.lamb(0.1, eps=1e-3)),
    "a rate for each layer": by_layer([-1.0, -2.0, -1.0, -3.0]),
    "a total in the state": with_total(),
}
CALLS = {"clipped lamb": 3 * LAYERS, "a rate for each layer": 3 * 2, "a total in the state": 0}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("clipped lamb", {"execution": "strict"}),
        ("clipped lamb", {"execution": "strict", "replicas": 2, "offload": "optimizer"}),
        ("a rate for each layer", {}),
        ("a total in the state", {}),
    ],
)
def test_the_update_is_optaxs(name, options):
    optimizer, params, x = OPTIMIZERS[name], arrays(jnp.float32), normal(4, 72)
    x = np.concatenate([x] * options.get("replicas", 1))

    @jax.jit
    def plain(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    step = ipujax.train_step(loss, optimizer, system=chip(11, ipus=4), **options)
    state = step.init(params)
    assert_close(step(params, state, x)[:2], plain(params, state))
    called = calls(step.plan(params, state, x))
    assert len(called) == CALLS[name]
    assert not called or any(call.split.first for call in called)


@pytest.fixture
def flat_and_with_outlined_functions(monkeypatch):
    def both(make):
        with monkeypatch.context() as patched:
            patched.setattr(update, "with_outlined_functions", lambda graph, leaves: graph)
            flat = make()
        return flat, make()

    return both


def test_each_parameter_rounds_by_its_own_bits(flat_and_with_outlined_functions):
    params, x = arrays(jnp.float16), normal(4, 72, dtype=np.float16)

    def updated():
        step = ipujax.train_step(loss, optax.sgd(0.1), system=chip(11, ipus=2))
        return step(params, step.init(params), x, rounding_key=jax.random.key(0))[0]

    jax.tree.map(np.testing.assert_array_equal, *flat_and_with_outlined_functions(updated))


@pytest.mark.parametrize("options", [{}, {"replicas": 2, "offload": "optimizer"}, {"shards": 2}])
def test_calls_cost_what_their_work_would(flat_and_with_outlined_functions, options):
    params = parameters(lambda shape, _: typed(*shape, dtype=jnp.float16), gain=(1, 72), extra=(2, 72))

    def planned():
        step = ipujax.train_step(loss, optax.lamb(0.1), system="bow-pod4", **options)
        return step.plan(params, jax.eval_shape(step.init, params), typed(4, 72, dtype=jnp.float16))

    flat, plan = flat_and_with_outlined_functions(planned)
    assert not calls(flat) and len(calls(plan)) == 4 * LAYERS
    assert sorted(step.name for step in plan.supersteps) == sorted(step.name for step in flat.supersteps)
    assert plan.flops == flat.flops
    assert plan.step_seconds() == pytest.approx(flat.step_seconds(), rel=0.01)
    for category in ("code", "activations", "optimizer state"):
        assert total_bytes(plan, category) == total_bytes(flat, category), category


def total_bytes(plan, category):
    return sum(b.tiles * b.tile_bytes for b in plan.memory.buffers if b.category == category)


@pytest.mark.parametrize("options", [{}, {"replicas": 2}, {"offload": "optimizer"}])
def test_equal_parameters_are_planned_once_and_lie_apart(options):
    params = [typed(256, dtype=jnp.float16)] * 100
    step = ipujax.train_step(lambda p, x: (x * sum(p)).sum(), optax.adam(0.1), system="bow-pod4", **options)
    plan = step.plan(params, jax.eval_shape(step.init, params), typed(2, 256, dtype=jnp.float16))
    assert len({call.bodies for call in calls(plan)}) == 1
    assert len({call.split.first for call in calls(plan)}) == len(params)
    start = sum(s.program.length for s in plan.sections[: plan.sections.index(plan.update)])
    temporaries = [b for b in plan.memory.buffers if b.category == "temporaries" and b.start >= start]
    assert len({b.start for b in temporaries}) >= len(params) <= len({b.first for b in temporaries})
    assert str(plan).count("the body of") == len(params) - 1


def test_scalars_of_the_state_do_not_pile_up():
    params = [typed(256)] * 20
    step = ipujax.train_step(lambda p, x: (x * sum(p)).sum(), optax.novograd(0.1))
    plan = step.plan(params, jax.eval_shape(step.init, params), typed(2, 256))
    scalars = [b for b in plan.memory.buffers if b.category == "optimizer state" and b.value.size == 1]
    assert len(calls(plan)) == len(params) < len({b.first for b in scalars})


def test_work_that_differs_by_the_sign_of_a_zero_is_not_alike():
    params = [typed(8)] * 4
    optimizer = by_layer([0.0, -0.0, 0.0, -0.0])
    plan = ipujax.train_step(lambda p, x: (x * sum(p)).sum(), optimizer).plan(
        params, optimizer.init(params), typed(2, 8)
    )
    assert len({call.bodies for call in calls(plan)}) == 2
