"""Each of JAX's ways to say how a value is sharded, on virtual meshes and on eight real devices."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from oracle import assert_close, chip, devices, normal

import ipujax

SYSTEM = chip(5, ipus=8, tile_bytes=2**23)
AUTO = (AxisType.Auto,) * 2
VIRTUAL = AbstractMesh((2, 4), ("data", "model"), AUTO)
ARGS = normal(8, 12), normal(12, 16), normal(16, 12)
SPECS = P("data"), P(None, "model"), P("model")
SGD = optax.sgd(0.1, 0.9)


def real(types=AUTO):
    return jax.make_mesh((2, 4), ("data", "model"), types, devices=devices(8))


def mlp(x, up, down):
    return jnp.tanh(x @ up) @ down


def collectives(report):
    steps = (step for section in report.plan.sections for step, _ in section.program.walk())
    return [step.name.removeprefix("shards ") for step in steps if step.name.startswith("shards ")]


def assert_cut_like_megatron(report):
    assert report.shards == 4
    assert np.count_nonzero(report.peak_bytes.any(1)) == 8
    assert collectives(report) == ["all_reduce"]


def test_in_shardings_need_no_real_devices():
    step = ipujax.jit(mlp, system=SYSTEM, in_shardings=[NamedSharding(VIRTUAL, spec) for spec in SPECS])
    assert_close(step(*ARGS), mlp(*ARGS))
    assert_cut_like_megatron(step.report(*ARGS))


def test_shapes_carry_shardings():
    shapes = (
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(VIRTUAL, s))
        for x, s in zip(ARGS, SPECS)
    )
    assert_cut_like_megatron(ipujax.jit(mlp, system=SYSTEM).report(*shapes))


def test_arrays_on_real_devices_are_followed_and_plain_ones_are_not():
    placed = [jax.device_put(x, NamedSharding(real(), spec)) for x, spec in zip(ARGS, SPECS)]
    step = ipujax.jit(mlp, system=SYSTEM)
    assert_close(step(*placed), mlp(*ARGS))
    assert_cut_like_megatron(step.report(*placed))
    assert step.report(*ARGS).shards == 1


def test_explicit_axes_keep_their_types():
    def fn(x, up, down):
        return jnp.matmul(jnp.tanh(x @ up), down, out_sharding=P("data"))

    with jax.set_mesh(real((AxisType.Explicit,) * 2)):
        placed = [jax.device_put(x, spec) for x, spec in zip(ARGS, SPECS)]
        step = ipujax.jit(fn, system=SYSTEM)
        got = step(*placed)
        assert jax.typeof(got) == jax.typeof(jax.jit(fn)(*placed))
        assert_cut_like_megatron(step.report(*placed))
    assert_close(np.asarray(got), mlp(*ARGS))


def test_an_axis_that_cuts_only_the_batch_is_data_parallelism():
    def loss(weights, x):
        x = lax.with_sharding_constraint(x, NamedSharding(VIRTUAL, P(("data", "model"))))
        return mlp(x, *weights).mean()

    x, *weights = ARGS
    step = ipujax.train_step(loss, SGD, system=SYSTEM)
    wanted = ipujax.train_step(lambda weights, x: mlp(x, *weights).mean(), SGD)
    assert_close(step(weights, SGD.init(weights), x), wanted(weights, SGD.init(weights), x))
    report = step.report(weights, SGD.init(weights), x)
    assert report.shards == 1
    assert report.peak_bytes.any(1).all()
    assert report.seconds["links"] > 0


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        init = nn.initializers.lecun_normal()
        x = nn.Dense(16, use_bias=False, kernel_init=nn.with_partitioning(init, (None, "model")))(x)
        return nn.Dense(12, use_bias=False, kernel_init=nn.with_partitioning(init, ("model", None)))(
            jnp.tanh(x)
        )


@pytest.mark.parametrize("is_real", [False, True])
def test_linens_partitioning(is_real):
    params = Linen().init(jax.random.key(0), ARGS[0])
    wanted = Linen().apply(params, ARGS[0])
    with jax.set_mesh(real()) if is_real else jax.sharding.use_abstract_mesh(VIRTUAL):
        step = ipujax.jit(Linen().apply, system=SYSTEM)
        report = step.report(params, ARGS[0])
        got = step(params, ARGS[0])
    assert_close(got, wanted)
    assert (report.shards, collectives(report)) == (4, ["all_reduce"])


class Modern(nnx.Module):
    def __init__(self, rngs):
        def layer(rows, columns, names):
            init = nnx.with_partitioning(nnx.initializers.lecun_normal(), names)
            return nnx.Linear(rows, columns, use_bias=False, kernel_init=init, rngs=rngs)

        self.up = layer(12, 16, (None, "model"))
        self.down = layer(16, 12, ("model", None))

    def __call__(self, x):
        return self.down(jnp.tanh(self.up(x)))


def test_nnx_trains_a_partitioned_model():
    def train(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.square(model(x)).mean())(model))

    def trained(step):
        model = Modern(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, SGD, wrt=nnx.Param)
        for _ in range(2):
            step(model, optimizer, ARGS[0])
        return model, optimizer

    with jax.set_mesh(real()):
        step = ipujax.jit(train, system=SYSTEM)
        model, optimizer = trained(step)
        assert_close(nnx.state(model), nnx.state(trained(nnx.jit(train))[0]))
        assert step.report(model, optimizer, ARGS[0]).shards == 4


BODIES = {
    "all_reduce": lambda x: x * lax.pmax(lax.stop_gradient(x), "model") + lax.pmean(x, "model"),
    "all_gather": lambda x: x + lax.all_gather(x, "model").prod(0),
    "permute": lambda x: x * lax.ppermute(x, "model", [(0, 1), (1, 2), (2, 3)]),
    "all_to_all": lambda x: lax.all_to_all(x, "model", 1, 1, tiled=True) + lax.axis_index("model"),
    "reduce_scatter": lambda x: x * lax.psum_scatter(x, "model", scatter_dimension=1, tiled=True).sum(),
}


@pytest.mark.parametrize("kind", BODIES)
def test_shard_maps_collectives_are_in_the_plan(kind):
    def on(mesh):
        mapped = jax.shard_map(BODIES[kind], mesh=mesh, in_specs=P("model"), out_specs=P("model"))
        return jax.value_and_grad(lambda x: jnp.sin(mapped(x)).sum())

    step = ipujax.jit(on(VIRTUAL), system=SYSTEM)
    assert_close(step(ARGS[0]), jax.jit(on(real()))(ARGS[0]))
    assert kind in collectives(step.report(ARGS[0]))


def test_pmap():
    def fn(x, w):
        return jax.pmap(lambda x: lax.psum(jnp.tanh(x @ w), "i") * x[:1], "i", devices=list(devices(8)))(x)

    step = ipujax.jit(fn, system=SYSTEM)
    assert_close(step(*ARGS[:2]), fn(*ARGS[:2]))
    report = step.report(*ARGS[:2])
    assert report.peak_bytes.any(1).all()
    assert "all_reduce" in collectives(report)


def test_a_script_for_eight_devices_trains_unchanged():
    def loss(weights, x):
        return jnp.square(mlp(x, *weights)).mean()

    def update(weights, state, x):
        changes, state = SGD.update(jax.grad(loss)(weights, x), state)
        return optax.apply_updates(weights, changes), state

    def trained(step):
        x, *weights = (jax.device_put(x, NamedSharding(real(), spec)) for x, spec in zip(ARGS, SPECS))
        state = SGD.init(weights)
        for _ in range(2):
            weights, state = step(weights, state, x)[:2]
        return weights, state, x

    wanted = trained(jax.jit(update))
    for step in ipujax.jit(update, system=SYSTEM), ipujax.train_step(loss, SGD, system=SYSTEM):
        got = trained(step)
        assert_close(got, wanted)
        assert step.report(*got).shards == 4


def test_shards_must_agree_with_the_functions_own_mesh():
    step = ipujax.jit(mlp, system=SYSTEM, shards=2, in_shardings=[NamedSharding(VIRTUAL, s) for s in SPECS])
    with pytest.raises(ValueError, match=r"shards=2, but .* over 4 IPUs \(model=4\)"):
        step(*ARGS)
