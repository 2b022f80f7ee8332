"""`quantize`, against the same arithmetic in NumPy."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from oracle import assert_close, chip, normal, typed

import ipujax

FLOAT8 = jnp.float8_e4m3fnuz
C600 = ipujax.system("c600", tiles=7)


def rounded(x, scale):
    """As a float8 of this scale holds it."""
    return np.clip(np.float64(x) / 2.0**scale, -240, 240).astype(FLOAT8).astype(float) * 2.0**scale


def dense(params, x):
    return x @ params["w"]


def convolved(params, x):
    return jax.lax.conv(x[..., None], params["w"].T[..., None], (1,), "VALID")[..., 0]


def converted(quantized):
    narrow = [x for x in jax.tree.leaves(quantized.params) if x.dtype == FLOAT8]
    assert len(narrow) == len(quantized.scales)
    return set(quantized.scales)


def relative_error(got, want):
    return np.linalg.norm(np.float64(got) - want) / np.linalg.norm(want)


@pytest.mark.parametrize("execution", ["tiles", "fused", "strict"])
@pytest.mark.parametrize("fn", [dense, convolved])
def test_a_product_is_that_of_its_rounded_operands(fn, execution):
    """Unscaled, the weights would vanish, the inputs would saturate, and the partial sums would overflow."""
    params, x = {"w": 1e-5 * abs(normal(100, 5))}, 1e3 * abs(normal(3, 100, seed=1))
    quantized = ipujax.quantize(fn, params, x)
    scales = quantized.scales["w"]
    assert 120 < params["w"].max() / 2.0**scales.weight <= 240 and 30 < x.max() / 2.0**scales.input <= 60
    want = rounded(x, scales.input) @ rounded(params["w"], scales.weight)
    step = ipujax.jit(quantized.wrap(fn), system=C600, partials="float16", execution=execution)
    got = step(quantized.params, x)
    assert got.dtype == x.dtype
    np.testing.assert_allclose(got, want, rtol=1.5e-3)
    assert relative_error(want, x @ params["w"]) > 2e-3


def test_it_is_an_ordinary_function_and_saturates_beyond_its_sample():
    params, x = {"w": normal(40, 5)}, normal(3, 40, seed=1)
    quantized = ipujax.quantize(dense, params, x)
    scales = quantized.scales["w"]
    w = rounded(params["w"], scales.weight)

    def fn(x):
        return quantized.wrap(dense)(quantized.params, x)

    for each in fn, jax.jit(jax.vmap(fn)):
        np.testing.assert_allclose(each(100 * x), rounded(100 * x, scales.input) @ w, rtol=1e-3)
    assert relative_error(jax.grad(lambda x: fn(x).sum())(x)[0], w.sum(1)) < 0.1


def test_scales_cost_nothing_and_float8_gains_on_a_c600():
    params = {"w": normal(1024, 1024, dtype=np.float16)}
    quantized = ipujax.quantize(dense, params, normal(1, 1024, dtype=np.float16))

    def seconds(fn, params):
        step = ipujax.jit(fn, system="c600", partials="float16")
        return step.report(params, typed(4096, 1024, dtype=jnp.float16)).step_seconds

    def unscaled(params, x):
        return jnp.matmul(x.astype(FLOAT8), params["w"], preferred_element_type=jnp.float16)

    in_float8 = seconds(quantized.wrap(dense), quantized.params)
    assert in_float8 == seconds(unscaled, quantized.params) < seconds(dense, params) / 1.1


def test_only_weights_that_meet_nothing_but_wide_products_are_converted():
    def fn(params, ids):
        x = params["tied"][ids] + params["places"]
        x = jax.checkpoint(lambda x, w: x @ w.astype(jnp.float16).reshape(32, 32).T)(x, params["viewed"])
        x = x @ params["kept"] + x[:, :16] @ params["thin"] + x @ (params["low"] @ params["rank"])
        return x @ params["tied"].T

    shapes = dict(
        tied=(9, 32), places=(4, 32), viewed=(2, 512), kept=(32, 32), thin=(16, 32), unused=(32, 32)
    )
    params = {name: normal(*shape) for name, shape in (shapes | dict(low=(32, 32), rank=(32, 32))).items()}
    assert converted(ipujax.quantize(fn, params, np.arange(4), keep=["kept"])) == {"viewed"}


def test_weights_are_followed_into_loops_and_branches_and_serve_other_functions():
    def layers(params, x):
        return jax.lax.scan(lambda x, w: (4 * x @ w, None), x, params["stack"])[0]

    def fn(params, x):
        def trip(state):
            x = jax.lax.cond(state[0] == 0, lambda x: x @ params["branch"], jnp.tanh, state[1])
            return state[0] + 1, layers(params, x)

        return jax.lax.while_loop(lambda state: state[0] < 2, trip, (0, x))[1]

    params = {"stack": normal(3, 32, 32) / 6, "branch": normal(32, 32, seed=1) / 60}
    x = normal(5, 32, seed=2)
    quantized = ipujax.quantize(fn, params, x)
    assert converted(quantized) == {"stack", "branch"}
    step = ipujax.jit(quantized.wrap(fn), system=C600)
    assert 0.01 < relative_error(step(quantized.params, x), fn(params, x)) < 0.3
    assert relative_error(quantized.wrap(layers)(quantized.params, x[0] / 9), layers(params, x[0] / 9)) < 0.15
    plainly = quantized.wrap(lambda params, name: params[name] + 0)(quantized.params, name="branch")
    np.testing.assert_array_equal(plainly, rounded(params["branch"], quantized.scales["branch"].weight))


def test_a_linen_model_keeps_its_modules_for_a_pipeline():
    model = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(3)])
    x = normal(4, 32)
    params = model.init(jax.random.key(0), x)
    quantized = ipujax.quantize(model.apply, params, x)
    assert converted(quantized) == {"params/layers_0/kernel", "params/layers_2/kernel"}
    fn = quantized.wrap(model.apply)
    step = ipujax.pipeline(fn, micro_batches=2, system=chip(7, ipus=2), stages=["layers_2"])
    assert_close(step(quantized.params, x), fn(quantized.params, x), 2e-3)
    assert step.report(quantized.params, x).stage_ipus == (0, 1)


def test_an_nnx_model_is_its_own_params():
    def call(model, x):
        return model(x)

    model, x = nnx.Linear(32, 3, rngs=nnx.Rngs(0)), normal(4, 32)
    quantized = ipujax.quantize(call, model, x)
    assert len(converted(quantized)) == 1 and model.kernel.dtype == jnp.float32
    got = ipujax.jit(quantized.wrap(call), system=C600)(quantized.params, x)
    assert relative_error(got, model(x)) < 0.1


W, X = np.ones((32, 2), np.float32), np.ones((1, 32), np.float32)


@pytest.mark.parametrize(
    ("w", "x", "keep", "error", "message"),
    [
        (W, typed(1, 32), (), TypeError, "real values"),
        (W * np.inf, X, (), ValueError, "the weight w is not finite"),
        (W, X * np.nan, (), ValueError, "the input of w is not finite"),
        (W, X, ["head"], ValueError, "keep has 'head'"),
        (W, X, ["w"], ValueError, "no weight can be float8"),
    ],
)
def test_what_has_no_scale_is_named(w, x, keep, error, message):
    with pytest.raises(error, match=message):
        ipujax.quantize(dense, {"w": w}, x, keep=keep)


def test_the_original_weights_are_refused():
    with pytest.raises(TypeError, match="no float8 weight w"):
        ipujax.quantize(dense, {"w": W}, X).wrap(dense)({"w": W}, X)


@pytest.mark.parametrize("execution", ["tiles", "strict"])
def test_partial_sums_of_shards_are_joined_before_they_become_float8(execution):
    def whole(params, x):
        return x @ params["first"] @ params["second"]

    def fn(params, x):
        mesh = jax.sharding.AbstractMesh((4,), ("depth",), (jax.sharding.AxisType.Auto,))
        x = jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(None, "depth")))
        return whole(params, x)

    params = {"first": normal(256, 32) / 16, "second": normal(32, 3, seed=1)}
    x = normal(2, 256, seed=2)
    quantized = ipujax.quantize(whole, params, x)
    step = ipujax.jit(quantized.wrap(fn), system=C600.replace(ipus=4), execution=execution)
    # The shards' float16 sums may tip a value that is close to halfway between two float8 numbers.
    assert relative_error(step(quantized.params, x), quantized.wrap(whole)(quantized.params, x)) < 0.03


def test_a_function_of_ipujax_jit_is_sampled_in_plain_jax_and_converted_on_its_ipu():
    params, x = {"w": normal(1600, 1000)}, normal(2, 1600, seed=1)  # only in float8 does it fit
    on_ipu = ipujax.jit(dense, system=C600)
    quantized = ipujax.quantize(on_ipu, params, x)
    assert relative_error(quantized.wrap(on_ipu)(quantized.params, x), dense(params, x)) < 0.1
    with pytest.raises(ipujax.OutOfTileMemory):
        quantized.wrap(ipujax.jit(dense, system=chip(1)))(quantized.params, x)
