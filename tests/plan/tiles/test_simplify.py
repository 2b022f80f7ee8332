"""Simplifying removes repeated work, and changes no result."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracle import assert_close, assert_matches_jax, chip, normal, typed, with_gradient

import ipujax


def counts(fn, *args, **options):
    """How often a call is charged for each primitive."""
    found = collections.Counter()
    for section in ipujax.jit(fn, **options).plan(*args).sections:
        for step, runs in section.program.walk():
            for node in step.nodes:
                found[node.name] += runs
    return found


def assert_same_bits(fn, *args, tolerance=1e-6):
    wanted = jax.jit(fn)(*args)
    for execution in ("tiles", "strict"):
        got = ipujax.jit(fn, system=chip(3), execution=execution)(*args)
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
            assert a.dtype == b.dtype
            np.testing.assert_allclose(a, b, rtol=tolerance)
            np.testing.assert_array_equal(np.signbit(a) & ~np.isnan(a), np.signbit(b) & ~np.isnan(b))


def layers(x, w, table):
    for _ in range(4):
        x = (x * table()) @ w
    return x


def test_dear_work_is_done_once_however_far_apart_it_is_spelt():
    def fn(x, w):
        return layers(x, w, lambda: jnp.sin(x * 2)), x @ w, x @ w

    assert_matches_jax(fn, normal(5, 5), normal(5, 5))
    found = counts(fn, typed(512, 512), typed(512, 512))
    assert (found["sin"], found["dot_general"]) == (1, 5)


def test_a_large_cheap_value_is_made_again_rather_than_kept():
    def fn(x, w):
        return (((x + 1) @ w) @ w) @ (x + 1), (x[0] - 1) @ w @ w * (x[0] - 1)

    found = counts(fn, typed(512, 512), typed(512, 512))
    assert (found["add"], found["sub"]) == (2, 1)


def test_neighbouring_products_share_a_cast():
    def fn(x, weights):
        return [x.astype("float16") @ w for w in weights]

    assert counts(fn, typed(512, 512), [typed(512, 512, dtype="float16")] * 3)["convert_element_type"] == 1


def test_what_differs_only_in_a_sign_or_a_parameter_stays_apart():
    def fn(x):
        return x * 0.0, x * -0.0, x.cumsum(0), x.cumsum(1), -x.cumsum(1)

    assert_same_bits(fn, normal(3, 3), tolerance=1e-5)


def test_effects_and_different_draws_are_not_merged():
    seen = []

    def fn(key):
        for _ in range(2):
            jax.debug.callback(seen.append, 1.0)
        keys = *jax.random.split(key), key, key
        return jnp.stack([jax.random.normal(own, (4,)) for own in keys])

    got = ipujax.jit(fn)(jax.random.key(0))
    jax.effects_barrier()
    assert len(seen) == 2
    assert_close(got, fn(jax.random.key(0)))
    assert (
        counts(lambda x: lax.rng_uniform(x, x, (4,)) - lax.rng_uniform(x, x, (4,)), 1.0)["rng_uniform"] == 2
    )


def test_a_checkpoint_still_recomputes_even_what_its_loop_does_not_change():
    def fn(w, x):
        return jax.checkpoint(lambda w: jnp.tanh(jnp.tanh(x @ w) @ w))(w).sum()

    args = typed(64, 64), typed(64, 64)
    assert counts(jax.value_and_grad(fn), *args)["tanh"] == 4

    def looped(w, x):
        step = jax.checkpoint(lambda x, _: (jnp.tanh(x @ w), None))
        return lax.scan(step, x, length=5)[0].sum()

    assert counts(jax.value_and_grad(looped), *args)["tanh"] == 10


def test_a_dear_chain_is_not_run_again_for_each_late_reader():
    def runs(make, name):
        def fn(x, w):
            table = make(x)
            return layers(x @ w, w, lambda: table)

        return counts(fn, typed(512, 512), typed(512, 512))[name]

    assert (runs(jnp.sin, "sin"), runs(lax.erf, "erf"), runs(jnp.abs, "abs")) == (1, 1, 4)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_constant_powers_keep_zeros_infinities_and_nans(dtype):
    def powers(x):
        return [x**exponent for exponent in (0.0, 1.0, 2.0, 3.0, -1.0, -2.0, 0.5, -0.5, 1.5, -1.5, 0.3)]

    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -2, 0.3, 300], dtype)
    assert_same_bits(powers, x, tolerance=1e-6 if dtype == "float32" else 1e-3)
    assert counts(powers, x)["pow"] == (1 if dtype == "float32" else 3)


def test_a_power_is_cheap_in_a_gradient_and_with_a_broadcast_exponent():
    def fn(x):
        return (x**0.5 + x ** jnp.full(x.shape, 2.0) + x**-0.5).sum()

    assert_matches_jax(jax.value_and_grad(fn), abs(normal(9)) + 1)
    assert not counts(jax.value_and_grad(fn), typed(9))["pow"]


def test_a_constant_table_costs_room_and_no_time():
    def fn(x):
        angles = lax.iota("float32", len(x))[:, None] / 10 ** (lax.iota("float32", 8) / 8)
        return x * jnp.sin(angles) / jnp.sqrt(8.0)

    assert_matches_jax(fn, normal(5, 8))
    assert set(counts(fn, typed(512, 8))) == {"mul", "div"}
    assert "constant" in str(ipujax.jit(fn).plan(typed(5, 8)).sections[0].program.graph)
    assert counts(fn, typed(2**16, 8))["sin"] == 1  # too large to keep for good


def test_constant_float16_arithmetic_still_overflows_as_the_options_say():
    def fn(x):
        return x + jnp.float16(60000) * jnp.float16(2) + jnp.full(2, 1e6).astype("float16") * 0

    assert ipujax.jit(fn, overflow="saturate")(np.zeros(2, "float16")).tolist() == [65504] * 2


def test_loops_do_once_what_no_trip_changes():
    def fn(x, w):
        def inner(y):
            return lax.fori_loop(0, 3, lambda _, y: jnp.tanh(y @ jnp.sin(w @ w)), y)

        def outer(state):
            return state[0] + 1, inner(state[1])

        with ipujax.expected_trips(10):
            _, x = lax.while_loop(lambda state: state[0] < jnp.cos(w).max() + 1, outer, (0, x))
        return lax.scan(lambda x, _: (jnp.exp(w), x), x, length=2)

    args = normal(4, 4), normal(4, 4, seed=1)
    assert_matches_jax(fn, *args)
    found = counts(fn, *args)
    assert [found[name] for name in ("sin", "cos", "exp", "tanh", "dot_general")] == [1, 1, 1, 30, 31]


@pytest.mark.parametrize("execution", ["tiles", "strict"])
def test_the_rewrites_hold_across_ipus(execution):
    def fn(weights, x):
        with ipujax.virtual_graph(0):
            table = jnp.sin(lax.iota("float32", 4)) * (jnp.float32(2) + 1)
            x = lax.fori_loop(0, 3, lambda i, x: jnp.tanh(x @ weights[i] @ (weights[0] @ weights[1])), x)
        with ipujax.virtual_graph(1):
            return x @ weights[0] @ weights[2] * table

    args = normal(3, 4, 4), normal(2, 4)
    step = ipujax.jit(with_gradient(fn), system=chip(3, ipus=2), execution=execution)
    assert_close(step(*args), jax.jit(with_gradient(fn))(*args))
    assert counts(fn, *args, system="bow-pod4")["dot_general"] == 3 * 2 + 1 + 2


def test_a_large_cheap_value_stays_in_its_loop():
    def fn(x, row):
        return lax.fori_loop(0, 3, lambda _, x: x @ (row[:, None] - row), x)

    assert counts(fn, typed(64, 64), typed(64))["sub"] == 3


INDICES = {
    "all rows": (0, 5, lambda i: i),
    "some rows": (1, 4, lambda i: i),
    "backwards": (0, 5, lambda i: 4 - i),
    "from the end": (0, 3, lambda i: -1 - i),
    "every other row": (0, 3, lambda i: 2 * i),
    "past the end": (3, 7, lambda i: i),
    "no run": (0, 3, lambda i: i * i),
}


@pytest.mark.parametrize("name", INDICES)
def test_rows_that_a_loop_indexes_by_its_counter_are_sliced(name):
    start, stop, index = INDICES[name]

    def fn(weights, x):
        return lax.fori_loop(start, stop, lambda i, x: jnp.tanh(x @ weights[index(i)]), x)

    args = normal(5, 4, 4), normal(3, 4)
    assert_close(ipujax.jit(with_gradient(fn), system=chip(5))(*args), jax.jit(with_gradient(fn))(*args))
    assert bool(counts(fn, *args)["dynamic_slice"]) == (name in ("past the end", "no run"))


@pytest.mark.parametrize("reverse", [False, True])
def test_the_gradient_of_an_indexing_loop_is_that_of_a_scan(reverse):
    def indexed(weights, x):
        rows = jnp.arange(len(weights))
        return lax.scan(lambda x, i: (jnp.tanh(x @ weights[i]), None), x, rows, reverse=reverse)[0]

    def scanned(weights, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights, reverse=reverse)[0]

    assert_matches_jax(with_gradient(indexed), normal(3, 4, 4), normal(3, 4))
    args = typed(24, 256, 256), typed(32, 256)
    got, wanted = (ipujax.jit(with_gradient(fn)).report(*args) for fn in (indexed, scanned))
    assert got.step_seconds < 1.15 * wanted.step_seconds
    assert got.peak_bytes.max() < 1.15 * wanted.peak_bytes.max()


@pytest.mark.parametrize("parts", [[(0, 2), (2, 6)], [(4, 5), (1, 2), (2, 3)], [(0, 3), (2, 4), (5, 6)]])
def test_the_gradient_of_slices_is_exact_with_gaps_and_overlaps(parts):
    def fn(x, scale):
        return sum((x[:, start:stop] * scale).sum() for start, stop in parts)

    assert_same_bits(jax.grad(fn), normal(4, 6), np.float32([[-0.0], [np.nan], [2], [-np.inf]]))


def test_the_gradient_of_a_sliced_stack_takes_no_room_for_each_slice():
    def fn(weights, x):
        for i in range(24):
            x = jnp.tanh(x @ weights[i])
        return x.sum()

    x = typed(32, 256, dtype="float16")
    apart, stacked = (
        ipujax.jit(jax.grad(fn)).report(weights, x).peak_bytes.max()
        for weights in ([typed(256, 256, dtype="float16")] * 24, typed(24, 256, 256, dtype="float16"))
    )
    assert stacked < 1.4 * apart


@pytest.mark.parametrize(("trips", "charged"), [((4,), 4), ((4, 5), 20), ((4, 5, 6), 20), ((0, 5), 0)])
def test_each_number_of_expected_trips_prices_one_level(trips, charged):
    def fn(x):
        def inner(x):
            return lax.while_loop(lambda x: x.min() > 2, jnp.tanh, x)

        with ipujax.expected_trips(*trips):
            return lax.while_loop(lambda x: x.max() > 1, jax.jit(inner), x)

    assert counts(fn, typed(8))["tanh"] == counts(jax.vmap(fn), typed(2, 8))["tanh"] == charged
    notes = ipujax.jit(fn).report(typed(8)).notes
    assert any("1 trip" in note for note in notes) == (len(trips) == 1)
