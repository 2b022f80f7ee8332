import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import assert_close, chip, integers, normal

import ipujax

KEY = jax.random.key(0)
HALF = np.float16


@pytest.mark.parametrize("x", [1.0003, -777.7, 2.0**-14 * 0.9871, 2.0**-24 * 3.3, -(2.0**-24) * 0.2, 65500.0])
def test_stochastic_rounding_picks_a_neighbour_and_keeps_the_mean(x):
    x = np.float32(x)
    got = np.asarray(ipujax.jit(lambda x: x.astype(HALF))(np.full(100_000, x), rounding_key=KEY), float)
    nearest = HALF(x)
    other = np.nextafter(nearest, HALF(np.inf if x > nearest else -np.inf))
    assert set(got) == {float(nearest), float(other)}
    assert got.mean() == pytest.approx(float(x), abs=0.006 * abs(float(nearest) - float(other)), rel=0)


def test_exact_values_and_moved_data_never_round():
    every = np.arange(2**16, dtype=np.uint16).view(HALF)
    step = ipujax.jit(lambda x: (x * 1, x[::-1], jnp.where(x > 0, x, -x)), overflow="saturate")
    want = every, every[::-1], np.where(every > 0, every, -every)
    for got, expected in zip(step(every, rounding_key=KEY), want):
        np.testing.assert_array_equal(got, expected)


def test_the_bits_do_not_depend_on_tiles_or_execution():
    def fn(x, y):
        return jnp.tanh(x * y + 0.1) / 3

    args = normal(37, 101, dtype=HALF), normal(101, dtype=HALF)
    first, *others = (
        ipujax.jit(fn, system=chip(tiles), execution=execution)(*args, rounding_key=KEY)
        for tiles, execution in [(7, "tiles"), (96, "tiles"), (7, "fused")]
    )
    assert all((other == first).all() for other in others) and (first != jax.jit(fn)(*args)).any()


ARITHMETIC = {
    "sum": lambda x: jax.lax.reduce_sum(x, (0,)),
    "matmul": lambda x: jnp.ones((1, 300), HALF) @ x,
    "cumsum": lambda x: jax.lax.cumsum(x)[-1],
    "scatter": lambda x: jax.ops.segment_sum(x, jnp.zeros(300, int), 1),
    "convolution": lambda x: jax.lax.conv(x[None], jnp.ones((1, 300, 1), HALF), (1,), "VALID"),
    "pooling": lambda x: jax.lax.reduce_window(x, HALF(0), jax.lax.add, (300, 1), (1, 1), "VALID"),
    "product": lambda x: jax.lax.reduce_prod(x, (0,)),
    "combiner": lambda x: jax.lax.reduce(x, HALF(0), lambda a, b: b + a, (0,)),
    "exp": lambda x: jnp.exp(x[0]),
    "cast": lambda x: (x[0].astype(int) * 300).astype(HALF),
}


@pytest.mark.parametrize("execution", ["tiles", "fused"])
@pytest.mark.parametrize(("overflow", "want"), [("saturate", 65504), ("nan", np.nan)])
def test_every_kind_of_arithmetic_overflows_as_the_hardware_does(overflow, want, execution):
    def fn(x):
        return {name: op(x) for name, op in ARITHMETIC.items()}

    got = ipujax.jit(fn, system=chip(7), overflow=overflow, execution=execution)(np.full((300, 5), 300, HALF))
    for name, result in got.items():
        np.testing.assert_array_equal(result.ravel(), np.full(5, want, HALF), name)


def test_masks_of_minus_infinity_are_not_overflows():
    def fn(x):
        return jax.nn.softmax(x + jnp.where(x > 0, 0, -jnp.inf).astype(HALF))

    x = normal(9, 33, dtype=HALF)
    assert_close(ipujax.jit(fn, overflow="nan")(x), fn(x), 2e-3)


@pytest.mark.parametrize("execution", ["tiles", "fused"])
def test_float16_partials_round_every_16_products(execution):
    a, b = integers(0, 99, 3, 100).astype(HALF), integers(0, 9, 100, 4).astype(HALF)
    want = np.zeros((3, 4), HALF)
    for k in range(0, 100, 16):
        want = (want + a[:, k : k + 16].astype(float) @ b[k : k + 16].astype(float)).astype(HALF)
    options = {"system": chip(1), "partials": "float16", "execution": execution}
    np.testing.assert_array_equal(ipujax.jit(jnp.matmul, **options)(a, b), want)
    as_convolution = ipujax.jit(
        lambda a, b: jax.lax.conv(a[..., None], b.T[..., None], (1,), "VALID"), **options
    )
    np.testing.assert_array_equal(as_convolution(a, b)[..., 0], want)
    assert (want != (a.astype(float) @ b.astype(float)).astype(HALF)).any()


def test_float16_partials_with_batches_and_several_contracted_axes():
    def fn(a, b):
        return jnp.einsum("ibmj,bjin->bnm", a, b)

    args = normal(5, 2, 3, 41, dtype=HALF), normal(2, 41, 5, 4, dtype=HALF)
    assert_close(
        ipujax.jit(fn, system=chip(23), partials="float16")(*args, rounding_key=KEY), fn(*args), 5e-3
    )


def test_a_pipeline_rounds_alike_under_every_schedule():
    def loss(params, x):
        for ipu, w in enumerate(params):
            with ipujax.virtual_graph(ipu):
                x = jnp.tanh(x * w)
        return x.astype(jnp.float32).sum()

    params, x, sgd = (
        [normal(64, seed=i, dtype=HALF) for i in range(2)],
        normal(4, 64, dtype=HALF),
        optax.sgd(0.01),
    )

    def update(**options):
        step = ipujax.train_step(loss, sgd, system=chip(4, ipus=2), micro_batches=4, **options)
        return np.stack(step(params, step.init(params), x, rounding_key=KEY)[0])

    np.testing.assert_array_equal(update(), update(schedule="interleaved", recompute=True))


FLOAT8S = [jnp.float8_e4m3fnuz, jnp.float8_e5m2fnuz]


@pytest.mark.parametrize("execution", ["tiles", "fused", "strict"])
@pytest.mark.parametrize("dtype", FLOAT8S)
def test_float8_rounds_to_a_neighbour_keeps_the_mean_and_saturates(dtype, execution):
    every = np.sort(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32))[:-1]  # without the NaN
    between = 0.7 * every[:-1] + 0.3 * every[1:]
    beyond = np.float32([-np.inf, -1e9, 1.01 * every[-1], np.inf, np.nan])
    step = ipujax.jit(
        lambda *xs: [x.astype(dtype) for x in xs], system=chip(23), overflow="saturate", execution=execution
    )
    given = np.tile(between, (4000, 1)), np.tile(every, (9, 1)), beyond
    got, exact, saturated = (np.float32(x) for x in step(*given, rounding_key=KEY))
    assert ((got == every[:-1]) | (got == every[1:])).all() and (exact == every).all()
    np.testing.assert_allclose((got == every[1:]).mean(0), 0.3, atol=0.035)
    np.testing.assert_array_equal(saturated, np.clip(beyond, every[0], every[-1]))


@pytest.mark.parametrize("execution", ["tiles", "fused", "strict"])
@pytest.mark.parametrize(("overflow", "want"), [("saturate", 240), ("nan", np.nan)])
def test_float8_arithmetic_overflows_as_the_hardware_does(overflow, want, execution):
    def fn(x):
        return (
            jax.lax.reduce_sum(x, (0,)),
            x[:, 0] @ x,
            jax.ops.segment_sum(x, jnp.zeros(len(x), int), 1)[0],
            jax.lax.cumsum(x)[-1],
            x[0] * x[1],
        )

    step = ipujax.jit(fn, system=chip(7), overflow=overflow, execution=execution)
    np.testing.assert_array_equal(np.float32(step(jnp.full((30, 5), 16, FLOAT8S[0]))), np.full((5, 5), want))


@pytest.mark.parametrize("execution", ["tiles", "fused", "strict"])
def test_float8_partials_round_every_32_products_on_a_c600(execution):
    a, b = integers(0, 16, 3, 400), integers(0, 16, 400, 4)
    want = np.zeros((3, 4), HALF)
    for k in range(0, 400, 32):
        want = (want + (a[:, k : k + 32] @ b[k : k + 32]).astype(float)).astype(HALF)

    def fn(a, b):
        a, b = a.astype(FLOAT8S[0]), b.astype(FLOAT8S[0])
        convolved = jax.lax.conv(a[..., None], b.T[..., None], (1,), "VALID", preferred_element_type=HALF)
        return jnp.matmul(a, b, preferred_element_type=HALF), convolved[..., 0]

    options = {"system": ipujax.system("c600", tiles=1), "execution": execution}
    np.testing.assert_array_equal(ipujax.jit(fn, partials="float16", **options)(a, b), [want, want])
    np.testing.assert_array_equal(ipujax.jit(fn, **options)(a, b), [(a @ b).astype(HALF)] * 2)
    assert (want != (a @ b).astype(HALF)).any()
