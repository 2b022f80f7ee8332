import jax
import jax.numpy as jnp
import optax
import pytest
from oracle import typed

import ipujax
from ipujax.hardware import RATES


def train_report(system, replicas=32):
    def loss(params, batch):
        with ipujax.virtual_graph(0):
            x = params["table"][batch["ids"]] + batch["noise"]
        with ipujax.virtual_graph(3):
            return jax.nn.softmax(x @ params["w"]).var()

    params, adam = {"table": typed(30_000, 256), "w": typed(256, 256)}, optax.adam(0.1)
    batch = {"ids": typed(2**16, dtype=jnp.int32), "noise": typed(2**16, 256)}
    step = ipujax.train_step(
        loss, adam, system=system, replicas=replicas, micro_batches=8, offload="optimizer"
    )
    return step.report(params, jax.eval_shape(adam.init, params), batch)


def test_the_gradient_in_every_rate_matches_finite_differences():
    report = train_report("bow-pod128")
    system = report.plan.system

    def seconds(factors):
        return report.plan.step_seconds(
            system.replace(**{n: f * getattr(system, n) for n, f in factors.items()})
        )

    slopes = jax.grad(seconds)(dict.fromkeys(RATES, 1.0))
    assert len(report.sensitivity) > 18
    for name in RATES:
        assert slopes[name] / report.step_seconds == pytest.approx(
            report.sensitivity.get(name, 0), 2e-3, 1e-7
        ), name


def test_other_sizes_need_a_new_plan():
    plan = ipujax.jit(jnp.tanh).plan(typed(64))
    with pytest.raises(ValueError, match="tiles=1472; tiles=8 needs a new plan"):
        plan.step_seconds(ipujax.system("bow", tiles=8))


def test_hosts_bound_the_input_of_a_pod():
    """The batch is 64 MiB, and the IPUs would be done with it sooner than one host or two."""
    systems = [ipujax.system("bow-pod64", hosts=n, host_server_bytes_per_second=1e8) for n in (1, 2)]
    one, two = (train_report(system, 16) for system in systems)
    assert one.step_seconds == pytest.approx(2 * two.step_seconds) == pytest.approx(2**26 / 1e8, rel=0.01)
    assert one.seconds["host"] > 0.9 * one.step_seconds


@pytest.mark.parametrize(
    ("dtype", "partials", "peak"),
    [("float32", "float32", 87.1), ("float16", "float32", 174.3), ("float16", "float16", 348.6)],
)
def test_a_large_matmul_comes_near_the_peak_but_not_past_it(dtype, partials, peak):
    report = ipujax.jit(jnp.matmul, partials=partials).report(*[typed(4096, 4096, dtype=dtype)] * 2)
    assert 0.55 < report.flops / report.step_seconds / 1e12 / peak < 1


def test_dropout_is_priced_as_the_hardware_generator():
    def seconds(fn):
        return ipujax.jit(fn).report(typed(4096, 4096), jax.random.key(0)).step_seconds

    assert seconds(lambda x, key: x * jax.random.bernoulli(key, 0.9, x.shape)) < 3 * seconds(
        lambda x, key: x * x
    )


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.at[1:-1, 1:-1].set(x[2:, 2:]),
        lambda x: jax.lax.dynamic_slice(x, (x.argmax(0)[0], 0), (1024, 2000)),
        lambda x: jax.lax.reduce_window(x, 0.0, jax.lax.add, x.shape, x.shape, "VALID"),
    ],
)
def test_one_window_costs_about_a_pass_over_the_array(fn):
    one_pass, window = (ipujax.jit(f).report(typed(2048, 2048)).step_seconds for f in (lambda x: x[::-1], fn))
    assert window < 5 * one_pass


@pytest.mark.parametrize("change", [{"topology": "line"}, {"ipus_per_rack": 4}, {"ipus_per_machine": 2}])
def test_other_routes_need_a_new_plan(change):
    system = ipujax.system("bow-pod8")
    plan = ipujax.jit(jnp.sin, system=system).plan(jnp.ones(4))
    with pytest.raises(ValueError, match=f"{next(iter(change))}=.* needs a new plan"):
        plan.step_seconds(system.replace(**change))


def test_a_float8_unit_needs_a_new_plan_only_for_float8_products():
    faster = ipujax.system("bow", float8_macs_per_cycle=128)
    narrow, wide = (
        ipujax.jit(jnp.matmul).plan(*[jax.ShapeDtypeStruct((64, 64), dtype)] * 2)
        for dtype in (jnp.float8_e4m3fnuz, jnp.float16)
    )
    assert wide.step_seconds(faster) == wide.step_seconds()
    with pytest.raises(ValueError, match="has_float8"):
        narrow.step_seconds(faster)
