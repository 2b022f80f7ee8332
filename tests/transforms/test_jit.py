"""`jax.jit`'s habits, and transforms from outside."""

import functools
import gc
import traceback
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental import checkify
from jax.sharding import Mesh, PartitionSpec
from oracle import assert_close, assert_matches_jax, chip, normal, typed

import ipujax


def on_chip(fn, **options):
    return ipujax.jit(fn, system=chip(7), **options)


def test_static_keyword_and_default_arguments():
    def fn(x, mode, *, scale=2.0, axis=0):
        return getattr(jnp, mode)(x * scale, axis)

    step, x = on_chip(fn, static_argnames=("mode", "axis")), normal(5, 3)
    for args, kwargs in [(("sum",), {}), ((), {"mode": "max", "axis": 1, "scale": 3})]:
        assert_close(step(x, *args, **kwargs), fn(x, *args, **kwargs))
        assert step.report(typed(5, 3), *args, **kwargs).fits
    assert_close(ipujax.jit(static_argnums=-1)(fn)(x, "min"), fn(x, "min"))


def test_donation_frees_the_argument():
    x = jnp.ones(9)
    assert_close(on_chip(lambda y, x: x + y, donate_argnames="x")(1.0, x), jnp.full(9, 2.0))
    assert x.is_deleted()


def test_weak_types_survive():
    results = on_chip(lambda x, y: (x * 2, x * y))(1.5, np.ones(3, np.float16))
    assert [(x.weak_type, x.dtype) for x in results] == [(True, jnp.float32), (False, jnp.float16)]


def test_64_bit_mode_is_noted():
    with jax.enable_x64(True):
        report = assert_matches_jax(
            lambda x: (x @ x.T).argmax(0) + x.sum(), normal(3, 999, dtype=float), tolerance=1e-13
        )
    assert "narrow float64, int64" in report.notes[0]


def test_methods():
    class Scaler:
        factor = 3

        @ipujax.jit(static_argnums=0)
        def scale(self, x):
            """Multiply."""
            return self.factor * x

    assert (
        Scaler().scale(2.0) == 6 and Scaler().scale.report(2.0).fits and Scaler.scale.__doc__ == "Multiply."
    )


def test_one_trace_serves_the_report_the_call_and_rounding():
    traces = []
    step = on_chip(lambda x: traces.append(x) or x + 1)
    step.report(typed(3)), step(jnp.ones(3)), step(jnp.ones(3), rounding_key=jax.random.key(0))
    assert len(traces) == 1 and step.plan(typed(3)) is step.plan(typed(3))


def test_a_dropped_function_is_freed():
    def fn(x):
        return x + 1

    on_chip(fn)(1.0)
    fn = weakref.ref(fn)
    gc.collect()
    assert fn() is None


def test_tracing_errors_point_at_the_users_line():
    def fn(x, y):
        return x + y * y.item()

    with pytest.raises(jax.errors.ConcretizationTypeError, match="argument y") as error:
        on_chip(fn)(1.0, 2.0)
    assert "return x + y * y.item()" in [frame.line for frame in traceback.extract_tb(error.tb)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sytem": "bow"}, "did you mean 'system'"),
        ({"execution": "fast"}, "execution must be one of 'tiles', 'fused'"),
        ({"memory_proportion": 2}, "from 0 to 1"),
        ({"stages": "layer_1"}, "list of module names"),
        ({"offload": "optimizer"}, "train_step"),
        ({"host_argnums": 3}, "has 1 arguments"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ipujax.jit(jnp.tanh, **options)(1.0)


def test_callbacks_fire_once_and_in_order(capsys):
    seen = []

    def fn(x):
        jax.debug.print("total {}", x.sum(), ordered=True)
        lax.fori_loop(0, 2, lambda i, _: jax.debug.callback(seen.append, i, ordered=True), None)
        jax.debug.print("done", ordered=True)
        return jax.pure_callback(np.flip, typed(999), 2 * x).sum()

    assert on_chip(fn)(jnp.ones(999)) == 1998
    jax.effects_barrier()
    assert seen == [0, 1] and capsys.readouterr().out == "total 999.0\ndone\n"


def test_control_flow_and_its_assumptions():
    def fn(x, n):
        a, b = lax.fori_loop(0, n, lambda _, pair: (pair[1], pair[0] @ x), (x, x.T))
        count = jax.vmap(lambda k: lax.while_loop(lambda k: k < 50, lambda k: 2 * k + 1, k))(jnp.arange(99))
        backwards = lax.scan(lambda c, row: (c + row, (c, 1.0)), x[0], x, reverse=True)
        return lax.cond(n > 2, lambda: (a, a), lambda: (b @ b, x)), count, backwards, jnp.diag(x)

    notes = " ".join(assert_matches_jax(fn, normal(37, 37) / 6, 3).notes)
    assert "priced for 1 trip" in notes and "slowest branch, 0" in notes


def test_refs_and_iterative_solvers():
    def fn(a, b):
        total = jax.new_ref(b)
        lax.fori_loop(0, 3, lambda i, _: total.__setitem__(i, total[i + 1] * 2), None)
        return jax.scipy.sparse.linalg.cg(a @ a.T + 99 * jnp.eye(37), total[...])[0]

    args = normal(37, 37), normal(37)
    for execution in ("tiles", "strict"):
        assert_close(on_chip(fn, execution=execution)(*args), jax.jit(fn)(*args))


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


def loss(w, x):
    return jnp.mean(jax.nn.relu(jax.checkpoint(lambda x: jnp.sin(x @ w))(x)) ** 2)


OUTSIDE = {
    "grad": lambda jit: jax.value_and_grad(jit(loss), (0, 1)),
    "jvp": lambda jit: lambda w, x: jax.jvp(jit(loss), (w, x), (w, x)),
    "hessian": lambda jit: jax.hessian(jit(loss), 1),
    "vmap of grad": lambda jit: jax.vmap(jax.grad(jit(loss)), (None, 0)),
    "checkpoint": lambda jit: jax.grad(jax.checkpoint(jit(loss))),
    "scan": lambda jit: jax.grad(lambda w, x: lax.map(lambda row: jit(loss)(w, row), x).sum()),
    "closed-over tracer": lambda jit: jax.grad(lambda w, x: jit(lambda x: loss(w, x))(x)),
    "custom rule": lambda jit: jax.grad(jit(lambda w, x: loss(reversed_gradient(w), x))),
    "integer results": lambda jit: jax.grad(jit(lambda w, x: (loss(w, x), x.argmax())), has_aux=True),
    "named axis": lambda jit: jax.vmap(
        jit(lambda w, x: lax.pmean(x @ w, "rows")), (None, 0), axis_name="rows"
    ),
    "nested": lambda jit: jit(jax.grad(jit(loss))),
    "shard_map": lambda jit: jax.shard_map(
        jit(lambda w, x: lax.pmean(jax.grad(loss)(w, x), "rows")),
        mesh=Mesh(jax.devices()[:2], "rows"),
        in_specs=(PartitionSpec(), PartitionSpec("rows")),
        out_specs=PartitionSpec(),
    ),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_transforms_from_outside(name):
    args = normal(70, 9), normal(2, 70)
    assert_close(jax.jit(OUTSIDE[name](on_chip))(*args), jax.jit(OUTSIDE[name](jax.jit))(*args))


@pytest.mark.parametrize("name", ["vmap of grad", "named axis", "shard_map"])
def test_transforms_from_outside_of_strict_execution(name):
    args = normal(70, 9), normal(2, 70)
    strictly = OUTSIDE[name](lambda fn: on_chip(fn, execution="strict"))
    assert_close(jax.jit(strictly)(*args), jax.jit(OUTSIDE[name](jax.jit))(*args))


def test_it_works_with_jit_disabled():
    with jax.disable_jit():
        assert_close(on_chip(loss)(normal(70, 9), normal(2, 70)), loss(normal(70, 9), normal(2, 70)))


def test_equinox_modules_are_arguments():
    model = eqx.nn.Sequential([eqx.nn.Conv1d(2, 3, 3, key=jax.random.key(0)), eqx.nn.GroupNorm(1, 3)])
    assert_matches_jax(jax.grad(lambda model, x: jnp.sin(model(x)).sum()), model, normal(2, 37))


def test_nnx_objects_are_updated_wherever_they_are_passed():
    def step(pair, x, *, metrics, rate):
        model, optimizer = pair
        value, grads = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2) * rate)(model)
        optimizer.update(model, grads)
        metrics.update(values=value)
        model.last_loss = nnx.Intermediate(value)
        return model

    def train(jit):
        rngs, metrics = nnx.Rngs(0), nnx.metrics.Average()
        model = nnx.Sequential(nnx.Linear(6, 5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        pair, jitted = (
            (model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)),
            jit(step, static_argnames="rate"),
        )
        assert all(jitted(pair, normal(8, 6), metrics=metrics, rate=2) is model for _ in range(3))
        return nnx.state((pair, metrics))

    assert_close(train(on_chip), train(nnx.jit))


def test_a_state_is_plain_data_unless_its_new_parameters_would_be_lost():
    graphdef, state = nnx.split(nnx.Linear(2, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0)))

    def halve(state):
        model = nnx.merge(graphdef, state)
        model.kernel[...] /= 2
        return nnx.state(model)

    assert (ipujax.jit(halve)(state)["kernel"][0, 0], state["kernel"][0, 0]) == (0.5, 1)
    for expected, jit in ((0.5, nnx.jit), (0.25, ipujax.jit)):
        jit(lambda state: halve(state)["bias"].sum())(state)
        assert state["kernel"][0, 0] == expected


def test_a_report_on_nnx_objects_names_parameters_and_changes_nothing():
    def step(model, x):
        model.kernel[...] += 1
        return model(x)

    model = nnx.Linear(700, 700, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    names = {buffer.name for buffer in on_chip(step).plan(model, typed(700)).memory.buffers}
    assert on_chip(step).eval_shape(model, typed(700)).shape == (700,)
    assert "model/kernel" in names and not model.kernel[...].any()


def test_checkify_from_outside():
    def fn(x):
        checkify.check(x.sum() < 9, "too large")
        return jnp.log(x)

    checked = checkify.checkify(on_chip(fn), checkify.user_checks | checkify.float_checks)
    errors = [checked(jnp.full(3, x))[0].get() for x in (1.0, 5.0, -1.0)]
    assert errors[0] is None and "too large" in errors[1] and "nan" in errors[2]


def test_placement_of_constants_and_of_a_gradient():
    def fn(x):
        with ipujax.virtual_graph(0):
            a, b = jnp.split(jnp.ones(8), 2)
            x = jnp.sin(x + a)
        with ipujax.virtual_graph(1):
            x = jnp.sin(x * b)
        with ipujax.virtual_graph(0):
            return jnp.sin(x).sum()

    assert assert_matches_jax(jax.grad(fn), normal(4), system=chip(2, ipus=2)).stage_ipus == (0, 1, 0)


def test_a_module_made_inside_keeps_its_shared_parts():
    def create():
        layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        return nnx.Sequential(layer, layer)

    first, second = on_chip(create)().layers
    assert first is second and on_chip(create).report().fits


@pytest.mark.parametrize("transform", [ipujax.jit, functools.partial(ipujax.pipeline, micro_batches=2)])
def test_the_gradient_of_a_function_cut_by_name(transform):
    def fn(params, x):
        return jnp.tanh(x @ params["a"] * params["scale"]) @ params["b"]

    params, x = {"a": normal(3, 4), "scale": normal(4), "b": normal(4, 2)}, normal(2, 3)
    cut = transform(fn, system=chip(2, ipus=2), stages=["scale"])
    assert_close(*(jax.grad(lambda p, f=f: f(p, x).sum())(params) for f in (cut, fn)))


def test_a_scalar_can_be_transposed():
    assert ipujax.jit(lambda x: jax.lax.transpose_p.bind(x, permutation=()) + 1)(jnp.float32(1)) == 2
