"""What each kind of operation costs alone, against a twin or against a count worked out by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from oracle import assert_matches_jax, typed, with_gradient

import ipujax
from ipujax.ops.convolution import DirectConvolution
from ipujax.timing import Work

BOW = ipujax.system("bow")


def half(*shape):
    return typed(*shape, dtype="float16")


def cycles(fn, *args, **options):
    return ipujax.jit(fn, **options).report(*args).step_seconds * BOW.clock_hz


def steps(fn, *args, **options):
    (section,) = ipujax.jit(fn, **options).plan(*args).sections
    return [step for step, _ in section.program.walk()]


def total(fn, *args):
    return functools.reduce(Work.plus, (step.work for step in steps(fn, *args)))


def convolve(x, kernel, stride=1, padding="SAME", groups=1):
    axes = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, axes, groups)


def gradient(fn, position):
    return jax.grad(lambda *args: fn(*args).sum(), position)


def random(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_a_window_slides_directly_but_is_expanded_for_its_own_gradient():
    args = half(4, 32, 32, 64), half(3, 3, 64, 64)
    assert isinstance(steps(convolve, *args)[-1].rule, DirectConvolution)
    update = steps(gradient(convolve, 1), *args)[-1]
    assert update.rule.is_expanded
    assert update.work.rearranged_bytes * BOW.tiles > 9 * 4 * 32 * 32 * 64 * 2


def test_a_window_is_slower_than_a_product_of_as_many_channels():
    windowed = total(convolve, half(4, 14, 14, 256), half(3, 3, 256, 256))
    plain = total(convolve, half(4, 14, 14, 9 * 256), half(1, 1, 9 * 256, 256))
    assert windowed.load_slots / windowed.amp_blocks > 3 * plain.load_slots / plain.amp_blocks


def test_a_stride_skips_its_gaps_in_both_directions():
    strided = functools.partial(convolve, stride=2)
    small, large, kernel = half(4, 28, 28, 128), half(4, 56, 56, 128), half(1, 1, 128, 128)
    assert total(strided, large, kernel).exchange_bytes == total(convolve, small, kernel).exchange_bytes
    backward = total(gradient(strided, 0), large, half(3, 3, 128, 128))
    assert backward.mixed_macs * BOW.tiles < 0.4 * 4 * 56 * 56 * 9 * 128 * 128


@pytest.mark.parametrize("width", [96, 97, 99])
def test_the_gradient_of_a_window_as_wide_as_its_input_skips_the_padding(width):
    layer = functools.partial(convolve, padding="VALID")
    args = half(512, 16, width, 1), half(3, 96, 1, 64)
    assert cycles(gradient(layer, 0), *args) < 3 * cycles(layer, *args)


def test_a_window_as_wide_as_its_input_gives_jaxs_values():
    layer = functools.partial(convolve, padding="VALID")
    assert_matches_jax(with_gradient(layer), random(3, 5, 9, 2), random(2, 8, 2, 3))


def test_depthwise_channels_share_the_matrix_unit():
    work = total(functools.partial(convolve, groups=256), half(8, 56, 56, 256), half(3, 3, 1, 256))
    assert work.mixed_macs > 0 == work.amp_blocks


def test_pooling_pays_for_each_element_of_its_window_however_small_the_image():
    def pool(side):
        return lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, side, side, 1), (1,) * 4, "SAME")

    extra = cycles(pool(5), half(1, 8, 8, 16)) - cycles(pool(3), half(1, 8, 8, 16))
    assert extra == pytest.approx((25 - 9) * BOW.workers * (25 + 4 + 3), rel=0.1)


def test_a_loops_weights_stream_where_they_lie():
    def recur(w, x):
        return lax.fori_loop(0, 8, lambda _, h: jnp.tanh(h @ w), x)

    (product,) = (
        step for step in steps(recur, typed(2048, 2048), typed(8, 2048)) if step.name == "dot_general"
    )
    assert product.rule.streamed == 1
    assert product.work.exchange_bytes < 2048 * 2048 * 4 / BOW.tiles / 2


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_product_is_added_where_it_is_made(in_a_loop):
    def add(total, a, b):
        return total + 0.5 * (a @ b)

    def add_all(total, a, b):
        return lax.scan(lambda total, a: (add(total, a, b), None), total, a)[0]

    fn, rows = (add_all, half(3, 1024, 32)) if in_a_loop else (add, half(1024, 32))
    addition = steps(fn, half(1024, 8192), rows, half(32, 8192))[-1]
    assert "add" in addition.name and not addition.exchanges


def test_an_update_runs_where_its_donated_weights_lie():
    update = steps(
        lambda w, x, d: w - x.T @ d, half(512, 2048), half(64, 512), half(64, 2048), donate_argnums=0
    )
    assert len(update[-1].exchanges) <= 1


def test_cholesky_takes_a_worker_for_a_small_matrix_and_no_longer_for_a_batch():
    factorise = functools.partial(lax.linalg.cholesky, symmetrize_input=False)
    alone = cycles(factorise, typed(8, 8))
    assert alone == pytest.approx(BOW.workers * (8**3 + 102 * 8**2 + 101 * 8 + 102), rel=0.1)
    assert cycles(factorise, typed(1000, 8, 8)) < 1.05 * alone


def test_back_substitution_is_the_same_from_either_side():
    def solve(**options):
        b = typed(48, 1) if options["left_side"] else typed(1, 48)
        return cycles(functools.partial(lax.linalg.triangular_solve, **options), typed(48, 48), b)

    backward = solve(left_side=True, lower=False)
    assert solve(left_side=False, lower=True) == pytest.approx(backward, rel=0.01)
    assert solve(left_side=True, lower=True, transpose_a=True) == backward
    assert solve(left_side=True, lower=True) < 0.6 * backward


@pytest.mark.parametrize("fn", [lax.linalg.lu, lax.linalg.qr, lax.linalg.eigh, lax.linalg.svd])
def test_a_factorisation_waits_for_each_column_and_has_code_for_one(fn):
    assert total(fn, typed(256, 256)).exchanges > 3 * 256
    assert ipujax.jit(fn).report(typed(2048, 2048)).fits


def test_solvers_and_transforms_give_jaxs_values():
    def fn(a, b):
        factor = jnp.linalg.cholesky(a @ a.mT + jnp.eye(6))
        solved = lax.linalg.triangular_solve(factor, b, left_side=True, lower=True)
        return solved, lax.linalg.lu(a), jnp.linalg.qr(b), jnp.fft.irfft2(jnp.fft.rfft2(a))

    assert_matches_jax(fn, random(3, 6, 6), random(3, 6, 2))


def test_a_transform_follows_its_lengths_factors_and_exchanges_only_if_it_is_cut():
    def signals(*shape):
        return typed(*shape, dtype="complex64")

    smooth = total(jnp.fft.fft, signals(1472, 1024))
    assert smooth.vector_slots == pytest.approx(1024 * 10 * 4, rel=0.01) and smooth.exchanges <= 1
    assert 5 < total(jnp.fft.fft, signals(1472, 1021)).vector_slots / smooth.vector_slots < 10
    assert total(jnp.fft.fft, signals(2**20)).exchanges >= 2


def test_several_tiles_sum_float16_updates_in_float32():
    def summed(x, ids):
        return jax.ops.segment_sum(x, ids, 64)

    ids = typed(50_000, dtype="int32")
    assert cycles(summed, half(50_000, 64), ids) > 0.95 * cycles(summed, typed(50_000, 64), ids)


def test_skewed_indices_slow_a_scatter_in_either_pass_and_change_no_value():
    def look_up(share):
        def fn(table, ids):
            with ipujax.skewed_indices(share):
                return table[ids]

        return fn

    args = typed(2000, 256), typed(40_000, dtype="int32")
    uniform, skewed = (cycles(gradient(look_up(share), 0), *args) for share in (0, 0.5))
    assert uniform == cycles(gradient(lambda table, ids: table[ids], 0), *args)
    assert skewed > 1.2 * uniform
    assert_matches_jax(gradient(look_up(0.5), 0), random(9, 4), np.array([0, 0, 0, 5, 8, 0]))


@pytest.mark.parametrize(("share", "error"), [(1.5, ValueError), (np.nan, ValueError), ("half", TypeError)])
def test_a_skew_is_a_share(share, error):
    with pytest.raises(error, match="skewed_indices takes"):
        ipujax.skewed_indices(share)


def test_a_loops_weights_stay_though_they_are_cast_for_it():
    def recur(w, x):
        return lax.fori_loop(0, 8, lambda _, h: jnp.tanh(h @ w.astype(h.dtype)), x)

    products = (
        [step for step in steps(recur, w, half(16, 2048)) if step.name == "dot_general"]
        for w in (typed(2048, 2048), half(2048, 2048))
    )
    (cast,), (given,) = products
    assert cast.work == given.work
    assert_matches_jax(recur, random(24, 24), random(2, 24).astype("float16"), tolerance=0.05)


def test_a_biass_gradient_is_one_reduction():
    names = [
        step.name for step in steps(jax.grad(lambda b, x: jnp.sin(x + b).sum()), typed(96), typed(64, 96))
    ]
    assert names.count("reduce_sum") == 1


@pytest.mark.parametrize("square", [jnp.square, lambda x: x * x, lambda x: x**2])
def test_a_float32_sum_squares_its_own_terms(square):
    def power(x):
        return square(x.astype("float32")).sum(0)

    assert [step.name for step in steps(power, half(512, 768))] == ["reduce_sum"]
    assert_matches_jax(power, (300 * random(101, 3)).astype("float16"))
    assert_matches_jax(lambda x: (square(x).sum(), square(x).sum(1), square(x)), random(101, 3))


def test_a_power_costs_its_products_and_a_division_by_a_number_is_one():
    def slots(fn):
        return total(fn, typed(4096, 1024)).vector_slots

    assert slots(lambda x: x**2) < slots(lambda x: x**7) < slots(lambda x: x**-2)
    assert slots(lambda x: x / 3) == slots(lambda x: x * 3)


def test_a_reshape_of_axes_that_are_not_cut_needs_no_exchange():
    def grouped(x):
        return jnp.tanh(jnp.exp(x).reshape(len(x), 4, -1)).reshape(x.shape) + x

    assert not any(step.exchanges for step in steps(grouped, half(1472 * 4, 64)))
    assert any(step.exchanges for step in steps(grouped, half(3, 40_000)))
    for shape in ((70, 8), (2, 400)):
        assert_matches_jax(grouped, random(*shape))


def test_a_stated_skew_reaches_the_plan_of_a_training_step():
    def step_seconds(share):
        def loss(w, ids):
            with ipujax.skewed_indices(share):
                return jnp.square(jax.ops.segment_sum(w, ids, 3000)).sum()

        w, ids = jax.ShapeDtypeStruct((40_000, 64), "float32"), jax.ShapeDtypeStruct((40_000,), "int32")
        step = ipujax.train_step(loss, optax.sgd(1.0), batch_on_chip=True, device_iterations=1000)
        return step.report(w, step.init(()), ids).step_seconds

    assert step_seconds(0.5) > 1.3 * step_seconds(0)


def test_a_sparse_product_has_no_fixed_cost_for_its_copies():
    mask = np.eye(8, dtype=bool)
    work = total(lambda blocks, x: ipujax.sparse_matmul(blocks, mask, x), half(8, 16, 16), half(128, 32))
    assert work.rearranged_elements > 0 == work.rearrangements
