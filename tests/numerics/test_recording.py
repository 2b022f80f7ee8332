"""What `step.numerics` counts, against NumPy on the same numbers."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import chip, devices, integers, typed

import ipujax
from ipujax.numerics.recording import Tally

MODES = ["tiles", "fused", "strict"]


def powers(*shape, seed=0, low=-14, high=12):
    """Powers of two, whose products are exact."""
    return (2.0 ** integers(low, high, *shape, seed=seed)).astype(np.float16)


def expected(wide):
    wide = np.asarray(wide, np.float64)
    with np.errstate(over="ignore"):
        narrowed = wide.astype(np.float16)
    return wide.size, np.isinf(narrowed).sum(), ((wide != 0) & (narrowed == 0)).sum(), abs(wide).max()


def counts(tensor):
    return tensor.size, tensor.overflows, tensor.underflows, pytest.approx(tensor.largest, rel=1e-5)


def only(found, operation, phase="forward"):
    (tensor,) = (t for t in found.tensors if (t.operation, t.phase) == (operation, phase))
    return tensor


@pytest.mark.parametrize("execution", MODES)
@pytest.mark.parametrize("overflow", ["inf", "saturate"])
def test_counts_leave_out_the_padding_of_blocks(execution, overflow):
    x, y, w = powers(13, 11), powers(13, 11, seed=1), powers(11, 9, high=7)
    step = ipujax.jit(lambda x, y, w: (x * y, x @ w), system=chip(7), execution=execution, overflow=overflow)
    found = step.numerics(x, y, w)
    product = x.astype(float) * y
    assert counts(only(found, "mul")) == expected(product)
    assert counts(only(found, "dot_general")) == expected(x.astype(float) @ w)
    assert only(found, "mul").histogram == collections.Counter(np.log2(product).ravel())
    assert min(expected(product)) > 0 and only(found, "dot_general").overflows


@pytest.mark.parametrize("execution", MODES)
def test_only_the_branches_and_trips_that_run_are_counted(execution):
    def fn(x):
        x = jax.lax.while_loop(lambda x: x[0] < 1000, lambda x: x * 10, x)
        return jax.lax.cond(x[0] > 0, lambda: x + 1, lambda: x * x)

    found = ipujax.jit(fn, execution=execution).numerics(np.float16([1, 100, 0]))
    totals = {(t.operation, t.size, t.overflows) for t in found.tensors}
    assert totals == {("mul", 9, 1), ("add", 3, 0), ("mul", 0, 0)}


def test_tiles_that_take_other_ways_count_only_their_own():
    def fn(x):
        x = jax.lax.while_loop(lambda x: x[0] < 1000, lambda x: x * 10, x)
        return jax.lax.cond(x[0] > 2000, lambda: x + 1, lambda: x / 2)

    found = ipujax.tile_map(fn).numerics(np.float16([[1], [500], [60_000]]))
    assert [(only(found, name).size) for name in ("mul", "add", "div")] == [4, 2, 1]
    assert found.first_overflow is None


def layers(params, x):
    for name, w in params.items():
        with jax.named_scope(name):
            x = x @ w
    return x


def loss(params, x):
    return layers(params, x).astype(jnp.float32).sum()


@pytest.mark.parametrize(
    "layout",
    [
        dict(),
        dict(micro_batches=4, stages=["b"], recompute=True, replicas=2),
        dict(micro_batches=2, shards=2),
        pytest.param(dict(micro_batches=2, stages=["b"], execution="strict"), marks=pytest.mark.slow),
        pytest.param(dict(replicas=2, mesh=2), marks=pytest.mark.slow),
        pytest.param(dict(micro_batches=2, stages=["b"], schedule="phased"), marks=pytest.mark.slow),
    ],
)
def test_a_step_counts_each_value_once_in_any_layout(layout):
    params = {"a": powers(6, 7, high=7), "b": powers(7, 5, high=-8)}
    x = powers(8, 6)
    if "mesh" in layout:
        layout = layout | {"mesh": jax.make_mesh((2,), ("r",), devices=devices(2))}
    step = ipujax.train_step(loss, optax.sgd(0.1), system="bow-pod4", **layout)
    found = step.numerics(params, step.init(params), x)
    first = found.first_overflow
    assert (first.module, first.phase) == ("a", "forward")
    assert counts(first) == expected(x.astype(float) @ params["a"])
    forward = [t for t in found.tensors if t.phase == "forward"]
    assert [t.size for t in forward] == [8 * 7, 8 * 5]
    assert {t.module: t.size for t in found.tensors if t.phase == "update"} == {
        "params/a": 42,
        "params/b": 35,
    }
    assert any(t.phase == "backward" and t.module == "b" for t in found.tensors)


def test_uneven_shards_and_their_copies_count_once():
    mesh = jax.sharding.AbstractMesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)

    def fn(x):
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P("a")))[:5] * 1000

    x = powers(6, 3)
    found = ipujax.jit(fn, system="bow-pod4").numerics(x)
    assert counts(only(found, "mul")) == expected(x[:5].astype(float) * 1000)


def test_equal_parameters_are_named_apart_in_the_update():
    params = {name: np.full((4, 4), size, np.float16) for name, size in dict(a=1, b=65_000, c=1).items()}
    step = ipujax.train_step(
        lambda p, x: -sum((x @ w.astype(x.dtype)).sum() for w in p.values()), optax.sgd(1e3)
    )
    found = step.numerics(params, step.init(params), np.ones((2, 4), np.float32))
    assert [(t.module, t.phase, t.overflows) for t in found.tensors if t.overflows] == [
        ("params/b", "update", 16)
    ]


def test_an_inference_pipeline_adds_up_its_micro_batches():
    params, x = {"a": powers(6, 7, high=7), "b": powers(7, 5)}, powers(8, 6)
    found = ipujax.pipeline(layers, system="bow-pod4", micro_batches=4, stages=["b"]).numerics(params, x)
    assert counts(found.tensors[0]) == expected(x.astype(float) @ params["a"]) and found.loss_scale is None


@pytest.mark.parametrize("execution", ["tiles", "strict"])
def test_a_running_sum_that_saturates_is_found_though_the_result_is_small(execution):
    x, w = np.repeat(np.float16([[100, -100]]), 32, 1).repeat(16, 0), np.full((64, 16), 100, np.float16)
    step = ipujax.jit(
        jnp.matmul, system=chip(1), partials="float16", overflow="saturate", execution=execution
    )
    found = step.numerics(x, w)
    assert "partial sums" in found.first_overflow.operation
    assert found.remedies[0].options == {"partials": "float32"}


def test_float8_counts_against_its_own_range():
    x = np.float32([1, 240, 250, 1e-5])
    found = ipujax.jit(lambda x: x.astype(jnp.float8_e4m3fnuz), system="c600").numerics(x)
    assert counts(found.first_overflow) == (4, 1, 1, 250)


def test_an_input_beyond_the_sample_of_quantize_is_an_overflow():
    params, x = {"w": np.ones((32, 8), np.float32) / 64}, np.ones((4, 32), np.float32)
    small = ipujax.quantize(layers, params, x)
    step = ipujax.jit(small.wrap(layers), system="c600")
    assert step.numerics(small.params, x).first_overflow is None
    assert step.numerics(small.params, 100 * x).first_overflow.dtype == "float8_e4m3fnuz"


def test_a_nan_from_finite_operands_is_named_and_a_given_one_is_not():
    step = ipujax.jit(lambda x: x * x / (x * x))
    assert step.numerics(np.float16([np.nan, np.inf, 1])).first_failure is None
    found = step.numerics(np.float16([1e-5, 1]))
    assert (found.first_failure.operation, found.first_failure.invalid) == ("div", 1)
    assert found.first_overflow is None and "NaN" in found.headline


def test_arguments_are_as_in_a_call_and_are_left_alone():
    x = jnp.full(3, 300, jnp.float16)
    step = ipujax.jit(lambda x, power: x**power, static_argnames="power", donate_argnums=0)
    assert step.numerics(x, power=2, rounding_key=jax.random.key(0)).first_overflow.overflows == 3
    assert not x.is_deleted()
    with pytest.raises(TypeError, match="needs arrays"):
        step.numerics(typed(3, dtype=jnp.float16), power=2)

    norm = nnx.BatchNorm(3, dtype=jnp.float16, rngs=nnx.Rngs(0))
    assert ipujax.jit(lambda norm, x: norm(x)).numerics(norm, x[None]).tensors
    assert not norm.mean[...].any()


def test_a_call_that_is_not_watched_has_no_marks_and_a_watched_one_no_callbacks():
    step, x = ipujax.jit(lambda x: x * x), np.float16([300])
    before = step.lower(x).as_text()
    assert step.numerics(x).first_overflow
    assert step.lower(x).as_text() == before and "reduce" not in before
    assert "callback" not in step._recorder.trace(x).lower().as_text()


def test_counts_go_beyond_an_int32():
    total = Tally.zeros(1)
    large = total._replace(low=total.low + (2**31 - 1))
    for _ in range(3):
        total = total.plus(np.array([0]), large)
    assert total.counts()[0, 0] == 3 * (2**31 - 1)
