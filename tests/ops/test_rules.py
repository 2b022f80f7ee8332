"""Each family of rules against plain JAX, on shapes that do not divide among the tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jax import lax
from oracle import assert_matches_jax, integers, normal, spoiled, with_gradient

TILES = st.sampled_from([1, 2, 5, 7, 23, 96, 1472])
SIZE = st.sampled_from([37, 13, 1, 2, 64, 101])
SHAPES = st.lists(st.sampled_from([37, 5, 13, 1, 0, 32]), min_size=1, max_size=3).map(tuple)


@given(SHAPES, TILES)
@example((0, 5), 7)
def test_elementwise_chains_with_broadcasts(shape, tiles):
    def fn(x, row, n):
        y = jnp.where(x > row, jnp.tanh(x) * row, jnp.exp(-jnp.abs(x))) + jnp.arange(shape[-1])
        whole = jnp.clip(n // (n % 5), -9, 9) ^ (n << 2)  # the padding divides by zero too
        return y, jnp.nan_to_num(x), jax.nn.gelu(x, approximate=False), whole, (n > 0) & jnp.isnan(x)

    assert_matches_jax(fn, spoiled(normal(*shape)), normal(shape[-1]), integers(-50, 50, *shape), tiles=tiles)


@given(
    st.sampled_from(
        ["mk,kn->mn", "km,nk->nm", "bmk,bkn->bmn", "mbk,nbk->mn", "bk,bk->b", "m,n->mn", "k,kn->n"]
    ),
    st.fixed_dictionaries({"b": st.sampled_from([3, 1, 7]), "m": SIZE, "k": SIZE | st.just(777), "n": SIZE}),
    TILES,
    st.sampled_from([None, 0.0001]),
)
@example("mk,kn->mn", {"m": 5, "k": 0, "n": 3}, 7, None)
def test_products_and_their_gradients(spec, sizes, tiles, proportion):
    a, b = (normal(*map(sizes.get, axes), seed=i) for i, axes in enumerate(spec.split("->")[0].split(",")))
    fn = with_gradient(lambda a, b: jnp.einsum(spec, a, b))
    assert_matches_jax(fn, a, b, tiles=tiles, memory_proportion=proportion)


@pytest.mark.parametrize("dtype", ["int8", "bool", "bfloat16", "float16", "complex64", "float8_e4m3fnuz"])
def test_products_of_other_types(dtype):
    a, b = (jnp.asarray(integers(0, 2, *shape)).astype(dtype) for shape in [(5, 301), (301, 3)])
    assert_matches_jax(lax.dot, a, b, tiles=23, tolerance=1e-2)


@given(st.lists(st.integers(0, 6), min_size=1, max_size=4), st.integers(0, 2), TILES)
def test_ragged_products_and_their_gradients(groups, spare_rows, tiles):
    args = normal(1 + sum(groups) + spare_rows, 7), normal(len(groups), 7, 5)
    fn = with_gradient(lambda x, w: jax.lax.ragged_dot(x, w, np.int32(groups)))
    assert "ragged product at test_rules.py" in assert_matches_jax(fn, *args, tiles=tiles).notes[0]


def test_nan_in_a_product_spreads_no_further_than_in_jax():
    assert_matches_jax(
        lambda a, b: jnp.log(a) @ (1 / b), spoiled(abs(normal(9, 333))), normal(333, 5), tiles=23
    )


@given(SHAPES, st.data(), TILES)
def test_reductions(shape, data, tiles):
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))

    def fn(x, n):
        sums = (
            jnp.log(abs(x)).sum(axes),
            (1 + x / 99).prod(axes),
            n.sum(axes),
            jnp.bitwise_xor.reduce(n, axes[0]),
        )
        extremes = x.max(axes, initial=-np.inf), n.min(axes, initial=99), (n > 2).all(axes), (n > 8).any(axes)
        pair = lax.reduce(
            (n, n), (np.int32(0), np.int32(-99)), lambda a, b: (a[0] + b[0], lax.max(a[1], b[1])), axes
        )
        positions = (x.argmax(axes[0]), n.argmin(axes[0]), (n > 5).argmax(axes[0])) if shape[axes[0]] else ()
        return sums, extremes, pair, positions

    assert_matches_jax(fn, spoiled(normal(*shape)), integers(1, 10, *shape), tiles=tiles)


@given(SHAPES | st.just((1009,)), st.integers(0, 2), st.booleans(), TILES)
def test_cumulative_operations_and_sorts(shape, axis, reverse, tiles):
    axis %= len(shape)

    def fn(x, n):
        running = [op(x, axis, reverse) for op in (lax.cumsum, lax.cummax, lax.cummin)]
        running += lax.cumprod(1 + x / 99, axis, reverse), lax.cumlogsumexp(n / 3, axis, reverse)
        best = lax.top_k(n, min(3, shape[-1]))
        return running, lax.cumsum(n, axis), jnp.sort(x, axis), jnp.argsort(n, axis, stable=True), best

    assert_matches_jax(fn, spoiled(normal(*shape)), integers(0, 9, *shape), tiles=tiles)


@given(
    st.sampled_from([(11,), (9, 7), (5, 4, 5)]),
    st.sampled_from([(1, 37), (3, 2), (5, 1)]),
    st.tuples(*[st.integers(1, 2)] * 3),
    st.sampled_from([(1, 1), (0, 2), (2, -1)]),
    st.booleans(),
    TILES,
)
def test_convolutions_and_their_gradients(image, grouping, steps, padding, channels_last, tiles):
    (groups, channels), rank, letters = grouping, len(image), "HWD"[: len(image)]
    layout = f"N{letters}C" if channels_last else f"NC{letters}"
    x = normal(3, groups * channels, *image)
    strides, *dilations = ((step,) * rank for step in steps)

    def fn(x, kernel):
        numbers = layout, f"{letters}IO", layout
        return lax.conv_general_dilated(x, kernel, strides, [padding] * rank, *dilations, numbers, groups)

    x = np.moveaxis(x, 1, -1) if channels_last else x
    assert_matches_jax(with_gradient(fn), x, normal(*(2,) * rank, channels, groups * 3), tiles=tiles)


@given(SIZE, st.integers(1, 3), st.integers(1, 3), st.sampled_from(["SAME", "VALID"]), TILES)
@example(2, 3, 1, "VALID", 7)  # an empty result
def test_pooling_and_its_gradients(size, window, stride, padding, tiles):
    def pool(initial, combine):
        return lambda x: lax.reduce_window(x, initial, combine, (1, window, 2, 1), (1, stride, 1, 1), padding)

    def fn(x):
        pools = pool(-np.inf, lax.max), pool(np.inf, lax.min), pool(0.0, lax.add)
        others = pool(1.0, lax.mul)(x), jax.jvp(pools[0], (x,), (x * x,)), pools[2](jnp.log(x))
        return [with_gradient(each)(x) for each in pools], others

    assert_matches_jax(fn, normal(3, size, 5, 7), tiles=tiles)


def test_pooling_over_large_windows():
    def fn(x):
        pools = [(-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add)]
        return [lax.reduce_window(x, *pool, (1, 19, 17), (1, 19, 5), "VALID") for pool in pools]

    assert_matches_jax(fn, normal(3, 41, 20), tiles=23)


@given(SIZE, st.sampled_from([0, 1, 5, 301]), st.sampled_from(["clip", "fill", "drop"]), TILES)
def test_gathers_and_scatters_with_indices_out_of_range(rows, lookups, mode, tiles):
    def fn(table, ids, updates):
        at = table.at[ids]
        scatters = [op(updates, mode=mode) for op in (at.add, at.subtract, at.mul, at.min, at.max)]
        gathers = (
            at.get(mode=mode),
            table[ids, ids % 11],
            table[:, ids],
            jax.vmap(lambda row: row[ids])(table),
        )
        return scatters, gathers, at.set(1.5, mode=mode), with_gradient(lambda t: t[ids])(table)

    ids = integers(-2 * rows, 2 * rows, lookups)
    assert_matches_jax(fn, spoiled(normal(rows, 11)), ids, 1 + normal(lookups, 11) / 9, tiles=tiles)


@given(SIZE, st.integers(-200, 200), TILES)
def test_dynamic_slices_clamp_at_the_ends_of_the_whole_array(size, start, tiles):
    def fn(x, start):
        some = lax.dynamic_slice(x, (start, 3), (size // 2, 20))
        each = jax.vmap(lambda row, i: lax.dynamic_slice(row, (i,), (4,)))(x, start + jnp.arange(size))
        return some, each, lax.dynamic_update_slice(x, -some, (1, start)), x.at[start].set(x[start + 1])

    assert_matches_jax(fn, spoiled(normal(size, 33)), np.int32(start), tiles=tiles)


@given(SIZE | st.just(0), SIZE, TILES)
def test_views(rows, columns, tiles):
    def fn(x):
        y = 2 * x
        padded = lax.pad(y, 1.5, [(1, 2, 1), (-1, 3, 0)])
        joined = (
            jnp.concatenate([y, x[::-1], y.T.reshape(x.shape)]),
            jnp.stack([x, y], 1),
            jnp.tile(y, (2, 1)),
        )
        bits = lax.bitcast_convert_type(y, jnp.uint8)
        return (
            padded[::2] + 1,
            joined,
            jnp.split(y, [1], 1),
            y.T[None] * x.T,
            bits,
            list(y[:2]),
            y[:, None].sum(1),
        )

    assert_matches_jax(fn, spoiled(normal(rows, columns)), tiles=tiles)


@given(SHAPES, TILES, st.sampled_from(["threefry2x32", "rbg"]))
def test_random_numbers_are_jaxs_own(shape, tiles, generator):
    def fn(key):
        keys = jax.random.split(jax.random.fold_in(key, 3), 41)
        chosen = jnp.where(jnp.arange(41) % 2 == 0, keys, keys[::-1])
        draws = jax.random.normal(keys[0], shape), jax.random.bernoulli(keys[1], 0.3, shape)
        return chosen, draws, jax.vmap(lambda key: jax.random.uniform(key, (3,)))(chosen)

    assert_matches_jax(fn, jax.random.key(7, impl=generator), tiles=tiles)


def test_other_distributions():
    def fn(key):
        random = jax.random
        return random.gamma(key, 2.0, (37,)), random.randint(key, (99,), 0, 9), random.permutation(key, 50)

    assert_matches_jax(fn, jax.random.PRNGKey(1))
    assert_matches_jax(lambda rate: jax.random.poisson(jax.random.key(0), rate), abs(normal(37, 5)) * 9)
    assert_matches_jax(
        with_gradient(lambda a: jax.random.gamma(jax.random.key(0), a)), 1 + abs(normal(37, 5))
    )


def test_calls_that_only_wrap_a_function_are_opened():
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (jnp.sin(x), jnp.cos(x)), lambda cos, g: (cos * g,), optimize_remat=True)

    def fn(x):
        scaled = jax.custom_derivatives.linear_call(jnp.multiply, jnp.multiply, x, x)
        return lax.composite(jnp.tanh, "example.tanh")(x), with_gradient(sine)(x), scaled

    assert_matches_jax(fn, normal(37))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.searchsorted(jnp.sort(x), x),
        lambda x: jnp.nonzero(x > 0, size=9),
        lambda x: jnp.ldexp(*jnp.frexp(x)),
        lambda x: jax.lax.map(lambda y: jnp.digitize(y, jnp.sort(x)), x),
    ],
)
def test_functions_that_jax_traces_as_one_opaque_equation(fn):
    assert_matches_jax(fn, normal(23))


def test_the_bits_of_a_broadcast():
    def fn(x, row):
        bits = lax.bitcast_convert_type(jnp.broadcast_to(row, x.shape), jnp.int32)
        return x.T @ (bits >> 24).astype(x.dtype)

    assert_matches_jax(fn, normal(5, 37), normal(37))


def test_a_broadcast_may_transpose():
    assert_matches_jax(
        lambda x, y: lax.broadcast_in_dim(x, (3, 2, 4), (2, 0)) + y, normal(4, 3), normal(3, 2, 4)
    )


def test_many_keys_are_shared_out():
    def fn(key):
        return jax.vmap(lambda key: jax.random.normal(key, (4,)))(jax.random.split(key, 100_000))

    assert assert_matches_jax(fn, jax.random.key(0), tiles=1472).peak_bytes.max() < 30_000
