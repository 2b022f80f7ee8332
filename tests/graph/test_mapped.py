"""`shard_map` and `pmap` are planned as the whole computation, and give what real devices give."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType, Mesh
from oracle import assert_close, assert_matches_jax, chip, devices, normal, typed, with_gradient

import ipujax
from ipujax.graph.build import build_graph

GRID = Mesh(devices(8).reshape(4, 2), ("a", "b"))
ONE = Mesh(devices(1).reshape(1, 1), ("a", "b"))
GROUPS = [[3, 0], [1, 2]]
BOTH = P("a", "b")


def mapped(fn, in_specs=BOTH, out_specs=BOTH, mesh=GRID, **options):
    return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)


@jax.custom_vjp
def summed_with_own_rule(x):
    return x * lax.psum(x, "a")


summed_with_own_rule.defvjp(lambda x: (summed_with_own_rule(x), x), lambda x, g: (g * lax.psum(x, "b"),))


def ring(x):
    def step(carry, _):
        moved = lax.ppermute(carry, "a", [(i, (i + 1) % 4) for i in range(4)])
        return jnp.sin(moved) + x, lax.psum(moved.sum(), "b")

    last, sums = lax.scan(step, x, length=3)
    return last * sums.sum()


LINEAR = {
    "psum": lambda x: x * lax.psum(x, "a") + lax.pmean(x, ("b", "a")),
    "all_gather": lambda x: (
        lax.all_gather(x, ("b", "a"), axis=1, tiled=True) + lax.all_gather(x, "a")[1, 0, 0]
    ),
    "psum_scatter": lambda x: (
        lax.psum_scatter(x, ("b", "a"), scatter_dimension=1, tiled=True) + lax.psum_scatter(x, "a")
    ),
    "all_to_all": lambda x: (
        lax.all_to_all(x, ("b", "a"), 1, 0, tiled=True) + lax.all_to_all(x, "a", 0, 0)[0, 0]
    ),
    "ppermute": lambda x: (
        lax.ppermute(x, "a", [(0, 2), (3, 0)]) + lax.ppermute(x, ("a", "b"), [(1, 6), (2, 1)])
    ),
    "axis_index": lambda x: x * lax.axis_index(("b", "a")) + lax.axis_index("a"),
    "product": lambda x: x @ lax.psum((x.T @ jnp.sin(x)).T, "a"),
    "scan": ring,
    "branch": lambda x: lax.cond(lax.axis_index("a") > 1, lambda: x * lax.psum(x, "b"), lambda: jnp.cos(x)),
    "custom_vjp": jax.checkpoint(summed_with_own_rule),
    "indexing": lambda x: x.at[jnp.array([1, 1])].add(x[lax.axis_index("a")]),
}


@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.parametrize("check_vma", [True, False])
def test_values_and_gradients(name, check_vma):
    assert_matches_jax(with_gradient(mapped(LINEAR[name], check_vma=check_vma)), normal(16, 16))


def doubled_until(limit, x):
    return lax.while_loop(lambda x: abs(x).sum() < limit, lambda x: 2 * x, x)


def random_bits(impl, x):
    key = jax.random.fold_in(jax.random.key(0, impl=impl), lax.axis_index("a"))
    return x + jax.random.uniform(key, x.shape)


OTHERS = {
    "extremes": lambda x: lax.pmax(x, "a") - lax.pmin(x, ("a", "b")) + x,
    "sum in groups": lambda x: lax.psum(x, "a", axis_index_groups=GROUPS),
    "gather in groups": lambda x: lax.all_gather(x, "a", axis_index_groups=GROUPS, tiled=True),
    "scatter in groups": lambda x: lax.psum_scatter(x, "a", axis_index_groups=GROUPS, tiled=True),
    "swap in groups": lambda x: lax.all_to_all(x, "a", 0, 1, axis_index_groups=GROUPS, tiled=True),
    "while": lambda x: doubled_until(100.0 * lax.axis_index("a"), x),
    "mapped while": lambda x: jax.vmap(lambda row: doubled_until(lax.psum(abs(row).sum(), "a"), row))(x),
    "index in a loop": lambda x: x + lax.scan(lambda c, _: (c, lax.axis_index("a")), 0, length=2)[1].sum(),
    "vmap": lambda x: jax.vmap(lambda row: row * lax.psum(lax.psum(row, "rows"), "a"), axis_name="rows")(x),
    "threefry": functools.partial(random_bits, "threefry2x32"),
    "rbg": functools.partial(random_bits, "rbg"),
    "callback": lambda x: x + jax.pure_callback(lambda x: np.sort(x, 0), typed(*x.shape), x),
}


@pytest.mark.parametrize("name", OTHERS)
def test_values(name):
    assert_matches_jax(
        mapped(OTHERS[name], check_vma="groups" not in name and name != "vmap"), normal(16, 16)
    )


def test_collectives_that_the_cpu_lacks():
    x = normal(8, 2)
    sent = mapped(lambda x: lax.pbroadcast(x, "a", 2), P("a"), P("a"), check_vma=False)
    assert_close(ipujax.jit(sent)(x), np.tile(x[4:6], (4, 1)))

    def ragged(x, output, *numbers):
        return lax.ragged_all_to_all(x, output, *numbers, axis_name="b")

    numbers = np.int32([[0, 1, 0, 1], [1, 2, 1, 1], [0, 0, 1, 2], [1, 1, 2, 1]])
    got = ipujax.jit(mapped(ragged, P("b"), P("b")))(np.arange(1, 7), np.full(8, -1), *numbers)
    np.testing.assert_array_equal(got, [1, 4, -1, -1, 2, 3, 5, -1])


def inner_map(x):
    inner = jax.shard_map(
        lambda x: x * lax.psum(x, ("a", "b")), in_specs=P(None, "b"), out_specs=P(None, "b"), axis_names={"b"}
    )
    return inner(jnp.sin(x))


WRAPPED = {
    "two axes on a dimension": mapped(lambda x: x - x.mean(), P(("b", "a")), P(None, ("a", "b"))),
    "replicated": mapped(lambda x: lax.psum(x * x, "a"), P("a"), P()),
    "partly manual": mapped(lambda x: x - x.mean(), P("a"), P("a"), axis_names={"a"}),
    "one device": mapped(lambda x: lax.psum(x @ x, "a") + lax.axis_index("b") * x, mesh=ONE),
    "under vmap": jax.vmap(mapped(lambda x: x * lax.psum(x, "a"), P("a"), P("a"))),
    "in a scan": lambda x: lax.scan(lambda x, _: (mapped(LINEAR["psum"])(jnp.sin(x)), None), x, length=2)[0],
    "pmap": jax.pmap(lambda x: x * lax.psum(x, "i"), "i"),
    "nested pmap": lambda x: jax.pmap(jax.vmap(lambda x: x * lax.psum(x, "i")), "i", in_axes=1)(
        x.reshape(8, 4, 4)
    ),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_meshes_and_specs(name):
    assert_matches_jax(with_gradient(WRAPPED[name]), normal(8, 16) if name != "one device" else normal(4, 4))


def test_explicit_axes_and_unreduced_results():
    mesh = jax.make_mesh((4, 2), ("a", "b"), (AxisType.Explicit,) * 2)

    def fn(x):
        terms = mapped(lambda x: lax.pcast(x * x, "a", to="unreduced"), P("a"), P(unreduced={"a"}), mesh)(x)
        return mapped(lambda x: lax.psum(x, "a"), P(unreduced={"a"}), P(), mesh)(terms)

    with jax.set_mesh(mesh):
        assert_matches_jax(with_gradient(fn), jax.device_put(normal(8, 4), P("a")))


def test_an_abstract_mesh_needs_no_devices():
    mesh = AbstractMesh((16,), ("a",), (AxisType.Auto,))
    fn = mapped(lambda x: lax.psum(x, "a"), P("a"), P(), mesh)
    assert_close(ipujax.jit(fn)(normal(16, 3)), normal(16, 3).sum(0, keepdims=True))


def test_nested_maps():
    """XLA cannot run their gradient, so the oracle is one map over both axes."""
    x = normal(8, 4)
    flat = mapped(lambda x: jnp.sin(x) * lax.psum(jnp.sin(x), ("a", "b")))
    outer = functools.partial(mapped, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    assert_close(ipujax.jit(with_gradient(outer(inner_map)))(x), jax.jit(with_gradient(flat))(x))
    call_between = outer(ipujax.jit(jax.grad(lambda x: inner_map(x).sum())))
    assert_close(jax.jit(call_between)(x), jax.jit(jax.grad(lambda x: flat(x).sum()))(x))


def attend(x):
    return jax.nn.softmax(x @ x.swapaxes(-1, -2)) @ x


@pytest.mark.parametrize("mesh", [ONE, GRID], ids=["one", "eight"])
@pytest.mark.parametrize("length", [512, 32768])
def test_a_wrapper_changes_neither_flops_nor_memory(mesh, length):
    x = typed(8, length, 64)
    plain = ipujax.jit(attend).report(x)
    for fn in mapped(attend, P("a"), P("a"), mesh), jax.pmap(attend):
        report = ipujax.jit(fn).report(x)
        assert (report.flops, report.fits) == (plain.flops, length == 512)
        assert report.peak_bytes.max() == pytest.approx(plain.peak_bytes.max(), rel=0.02)


def loss(params, x):
    return jnp.cos(jnp.tanh(x @ params["up"]) @ params["down"]).mean()


parallel_loss = mapped(lambda params, x: lax.pmean(loss(params, x), ("a", "b")), (P(), P(("a", "b"))), P())


def test_devices_share_one_gradient_of_what_they_share():
    args = {"up": typed(1024, 4096), "down": typed(4096, 1024)}, typed(64, 1024)
    plain, report = (ipujax.jit(jax.grad(fn)).report(*args) for fn in (loss, parallel_loss))
    assert report.flops == pytest.approx(plain.flops, rel=1e-4)
    assert report.peak_bytes.max() == pytest.approx(plain.peak_bytes.max(), rel=0.05)


def staged_loss(params, x):
    with ipujax.pipeline_stage(0):
        x = mapped(lambda w, x: jnp.tanh(x @ w), (P(), P("a")), P("a"))(params["up"], x)
    with ipujax.pipeline_stage(1):
        return mapped(lambda w, x: jnp.cos(lax.psum(x @ w, "a")), (P("a"), P(None, "a")), P())(
            params["down"], x
        ).mean()


@pytest.mark.parametrize("fn", [parallel_loss, staged_loss])
def test_in_a_training_step(fn):
    params, x = {"up": normal(4, 8), "down": normal(8, 4)}, normal(16, 4)
    step = ipujax.train_step(fn, optax.sgd(1.0), system=chip(7, ipus=2), micro_batches=2)
    got = step(params, step.init(params), x)[0]
    assert_close(got, jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, x)))
    assert_close(
        ipujax.pipeline(fn, system=chip(7, ipus=2), micro_batches=1)(params, x).sum(), loss(params, x)
    )


def test_scopes_and_source_lines_are_kept():
    def step(x, _):
        with jax.named_scope("layer"), ipujax.virtual_graph(1):
            return jnp.sin(x), None

    def body(x):
        with jax.named_scope("stack"):
            return lax.scan(step, x, length=2)[0]

    fn = jax.named_scope("model")(mapped(body))
    (sine,) = (node for node in build_graph(jax.make_jaxpr(fn)(typed(4, 2))).walk() if node.name == "sin")
    assert (sine.scope.path, sine.scope.ipu) == ("model/stack/layer", 1)
    assert sine.source == f"test_mapped.py:{inspect.getsourcelines(step)[1] + 2}"


def test_a_training_step_on_explicit_axes():
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Explicit,))
    params, x = {"up": normal(4, 8), "down": normal(8, 4)}, normal(16, 4)

    def fn(params, x):
        on_each = mapped(lambda params, x: lax.pmean(loss(params, x), "a"), (P(), P("a")), P(), mesh)
        return on_each(params, jax.reshard(x, P("a")))

    with jax.set_mesh(mesh):
        step = ipujax.train_step(fn, optax.sgd(1.0), micro_batches=2)
        got = step(params, step.init(params), x)[0]
    assert_close(got, jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, x)))


def test_opaque_equations_may_hold_collectives():
    before = jax.config.values["jax_remat3"]
    jax.config.update("jax_remat3", True)
    try:
        assert_matches_jax(mapped(jax.checkpoint(LINEAR["psum"])), normal(8, 4))
    finally:
        jax.config.update("jax_remat3", before)
