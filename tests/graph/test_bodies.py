"""Every primitive that holds a body is opened, or else charged for it."""

import importlib

import jax
import jax.numpy as jnp
import pytest
from jax._src import compute_on
from jax._src.state.discharge import run_state
from jax.experimental import pallas
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend import core
from jax.interpreters import mlir
from oracle import assert_close, assert_matches_jax, devices, normal, typed

import ipujax


def attend(x):
    return jax.nn.softmax(x @ x.T) @ x


def partitioned(fn):
    wrapped = custom_partitioning(fn)
    wrapped.def_partition(lambda *_: None, sharding_rule="i j -> i j")
    return wrapped


def with_metadata(fn):
    module = "xla_metadata" if jax.__version_info__ >= (0, 12) else "scheduling_groups"
    return importlib.import_module(f"jax.experimental.{module}").xla_metadata_call(fn, group="1")


def on_the_host(fn):
    wrap = getattr(compute_on, "compute_on2", compute_on.compute_on)
    return wrap(fn, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)


def in_place(fn):
    def update(ref):
        ref[...] = fn(ref[...])

    return run_state(update)


def as_kernel(fn, rows=None, **given):
    def kernel(x_ref, out_ref):
        out_ref[...] = fn(x_ref[...])

    def call(x):
        block = pallas.BlockSpec((rows or len(x), x.shape[1]), lambda i: (i, 0))
        options = {"grid": (len(x) // (rows or len(x)),), "in_specs": [block], "out_specs": block}
        return pallas.pallas_call(kernel, typed(*x.shape), interpret=True, **options, **given)(x)

    return call


@pytest.mark.parametrize("wrap", [partitioned, with_metadata, on_the_host, in_place])
def test_a_call_costs_what_its_body_does(wrap):
    x = normal(8, 4)
    assert_close(ipujax.jit(wrap(attend))(x), attend(x))
    plain, report = (ipujax.jit(fn).report(typed(32768, 64)) for fn in (attend, wrap(attend)))
    assert not report.rough_ops and not report.fits
    assert (report.flops, report.peak_bytes.max()) == (plain.flops, plain.peak_bytes.max())


def test_a_combiner_is_not_a_body():
    def fn(x):
        return jax.lax.reduce(x, 0.0, lambda a, b: a + b, (0,)), x.at[jnp.array([1])].mul(2.0)

    assert_matches_jax(fn, normal(4, 3))


def test_a_kernel_runs_and_is_charged_for_its_whole_grid():
    x = normal(16, 4)
    assert_close(ipujax.jit(as_kernel(attend, 8))(x), as_kernel(attend, 8)(x))
    report = ipujax.jit(as_kernel(attend, 512)).report(typed(32768, 64))
    assert report.rough_ops == ("pallas_call",) and report.fits
    assert report.flops == pytest.approx(64 * ipujax.jit(attend).report(typed(512, 64)).flops, rel=0.01)


@pytest.mark.parametrize("field", ["flops", "transcendentals", "bytes_accessed"])
def test_a_kernels_cost_estimate_prices_it(field):
    def report(count):
        estimate = pallas.CostEstimate(
            **{"flops": 0, "transcendentals": 0, "bytes_accessed": 0, field: count}
        )
        return ipujax.jit(as_kernel(attend, 512, cost_estimate=estimate)).report(typed(32768, 64))

    once, twice = report(10**11), report(2 * 10**11)
    assert twice.seconds["compute"] == pytest.approx(2 * once.seconds["compute"], rel=0.01)
    assert once.flops == (10**11 if field == "flops" else 0)


def test_a_kernel_needs_room_for_its_largest_value():
    assert not ipujax.jit(as_kernel(attend)).report(typed(32768, 64)).fits


def test_a_kernels_loop_is_charged_for_each_trip():
    def flops(trips):
        kernel = as_kernel(lambda x: jax.lax.fori_loop(0, trips, lambda _, x: x @ x, x))
        return ipujax.jit(kernel).report(typed(64, 64)).flops

    assert flops(10) == 10 * 2 * 64**3


def test_a_kernel_inside_a_map():
    mesh = jax.sharding.Mesh(devices(2), ("a",))
    fn = jax.shard_map(
        as_kernel(attend), mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"), check_vma=False
    )
    assert_close(ipujax.jit(fn)(normal(8, 4)), as_kernel(attend, 4)(normal(8, 4)))
    assert ipujax.jit(fn).report(typed(8, 4)).flops >= 2 * 4 * 4**3


def test_another_librarys_primitive_is_not_taken_for_a_call():
    def run(x, *, jaxpr):
        return core.jaxpr_as_fun(jaxpr)(*core.jaxpr_as_fun(jaxpr)(x))[0]

    twice = core.Primitive("twice")
    twice.def_abstract_eval(lambda x, *, jaxpr: x)
    mlir.register_lowering(twice, mlir.lower_fun(run, multiple_results=False))
    step = ipujax.jit(lambda x: twice.bind(x, jaxpr=jax.make_jaxpr(attend)(x)))
    assert_close(step(normal(8, 4)), attend(attend(normal(8, 4))))
    report = step.report(typed(32768, 64))
    assert report.rough_ops == ("twice",) and not report.fits and report.flops > 4 * 32768**2 * 64


def test_an_exported_function_is_charged_for_its_body():
    def exported(*shape, platforms=None):
        return ipujax.jit(jax.export.export(jax.jit(attend), platforms=platforms)(typed(*shape)).call)

    assert_close(exported(8, 4)(normal(8, 4)), attend(normal(8, 4)))
    for platforms in None, ["tpu"], ["cuda", "tpu"]:
        report = exported(32768, 64, platforms=platforms).report(typed(32768, 64))
        assert not report.fits and report.flops == pytest.approx(4 * 32768**2 * 64, rel=0.05)
