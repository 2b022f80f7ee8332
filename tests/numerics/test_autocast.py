"""`ipujax.autocast`, against the function in float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import assert_close, chip, integers, normal

import ipujax
from ipujax.graph.build import build_graph

X, W = normal(6, 8), normal(8, 8) / 3


def types_of(fn, *args):
    """The types of the float results of each operation."""
    found = {}
    for node in build_graph(jax.make_jaxpr(fn)(*args)).walk():
        if node.outputs and jnp.issubdtype(node.outputs[0].dtype, jnp.floating):
            found.setdefault(node.name, set()).add(node.outputs[0].dtype.name)
    return found


@jax.custom_vjp
def doubled_gradient(x, w, count):
    return x @ w * count


doubled_gradient.defvjp(
    lambda x, w, count: (x @ w * count, (x, w)), lambda kept, g: (2 * g @ kept[1].T, 2 * kept[0].T @ g, None)
)


@jax.custom_jvp
def straight_through(x, w):
    return jnp.tanh(x @ w), jnp.argmax(x)


@straight_through.defjvp
def _(primals, tangents):
    (x, w), (dx, dw) = primals, tangents
    return straight_through(x, w), (dx @ w + x @ dw, np.zeros((), jax.dtypes.float0))


def counted_up(x, w):
    return jax.lax.while_loop(lambda s: s[0] < x[0, 0], lambda s: (s[0] + 1, s[1] @ w), (-2.0, x))[1]


DIFFERENTIABLE = {
    "jit": jax.jit(lambda x, w: jax.nn.gelu(x @ w)),
    "scan": lambda x, w: jax.lax.scan(lambda x, w: (x @ w, jnp.tanh(x @ w)), x, jnp.stack([w, w.T]))[1],
    "cond": lambda x, w: jax.lax.cond(x[0, 0] < 9, lambda: x @ w, lambda: jnp.exp(x)),
    "checkpoint": jax.checkpoint(lambda x, w: jnp.sin(x @ w)),
    "custom_vjp": lambda x, w: doubled_gradient(x, w, 3),
    "custom_jvp": lambda x, w: straight_through(x, w)[0],
    "rules in a loop": lambda x, w: jax.lax.fori_loop(
        0, 2, jax.checkpoint(lambda i, x: doubled_gradient(straight_through(x, w)[0], w, i + 1)), x
    ),
    "on the IPU": ipujax.jit(lambda x, w: x @ w),
    "segments": lambda x, w: jax.ops.segment_sum((x @ w)[integers(0, 6, 9)], integers(0, 3, 9), 3),
    "convolution": lambda x, w: nn.max_pool(
        jax.lax.conv(x[None, None], w[None, None, :3, :3], (1, 1), "SAME").transpose(0, 2, 3, 1), (2, 2)
    ),
    "solve": lambda x, w: jnp.linalg.solve(w @ w.T + jnp.eye(8), x[0]),
    "complex": lambda x, w: abs(jnp.fft.fft(x @ w)),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_products_are_narrow_and_derivatives_are_kept(name):
    def loss(x, w):
        return jnp.sin(DIFFERENTIABLE[name](x, w) / 4).sum()

    cast = jax.value_and_grad(ipujax.autocast(loss), (0, 1))
    assert_close(jax.jit(cast)(X, W), jax.jit(jax.value_and_grad(loss, (0, 1)))(X, W), 2e-2)
    found = types_of(cast, X, W)
    assert "float16" in found.get("dot_general", found.get("conv_general_dilated"))
    assert name == "solve" or found.get("dot_general", {"float16"}) == {"float16"}


@pytest.mark.parametrize("fn", [counted_up, lambda x, w: jax.vmap(counted_up, (0, None))(x[:, None], w)])
def test_while_loops_run_their_own_trips(fn):
    assert_close(jax.jit(ipujax.autocast(fn))(X, W), fn(X, W), 1e-2)
    assert types_of(ipujax.autocast(fn), X, W)["dot_general"] == {"float16"}


def test_a_checkpoint_still_recomputes():
    gradient = jax.grad(ipujax.autocast(jax.checkpoint(lambda w: jnp.sin(X @ w).sum())))
    assert any(node.scope.recomputed for node in build_graph(jax.make_jaxpr(gradient)(W)).walk())


def test_cheap_work_follows_its_operands_and_the_rest_is_wide():
    def fn(x, w):
        y = jnp.where(x > 0, jax.nn.relu(x @ w).T.T / 2, 0)
        return jnp.exp(y), y * y, y.sum(), x - y, y + 1e-9, jnp.vdot(y, y)

    found = types_of(ipujax.autocast(fn), X, W)
    narrow = {name for name in found if found[name] == {"float16"}}
    assert narrow >= {"max", "transpose", "div", "select_n"}
    assert all(found[name] == {"float32"} for name in ("exp", "mul", "reduce_sum", "sub", "add"))
    assert found["dot_general"] == {"float16", "float32"}


def test_a_large_mask_stays_finite():
    def fn(x, w):
        return jax.nn.softmax(jnp.where(jnp.zeros(8, bool), x @ w, -1e9))

    assert_close(ipujax.autocast(fn)(X, W), fn(X, W))


def test_bits_are_read_in_the_type_that_was_written():
    def fn(x, w):
        return jax.lax.bitcast_convert_type(x @ w, jnp.int32)

    eye = np.eye(4, dtype=np.float32)
    assert_close(ipujax.autocast(fn)(eye, eye), fn(eye, eye))


def test_flags_stay_pythons_and_bfloat16_is_offered():
    def fn(x, *, twice, w):
        return {"y": x @ w @ w if twice else x @ w, "count": len(x), "none": None}

    cast = ipujax.autocast(fn, "bfloat16")
    assert cast(X, twice=True, w=W)["y"].dtype == jnp.float32
    assert types_of(lambda x: cast(x, twice=False, w=W), X)["dot_general"] == {"bfloat16"}


def test_weights_may_be_stored_narrow_for_a_function_that_expects_float32():
    def fn(w, x):
        return jax.lax.mul(x @ w, w[:6])  # it refuses operands of two types

    cast = ipujax.autocast(fn, narrow_params=True)
    assert_close(cast(W.astype(np.float16), X), fn(W, X), 1e-2)
    assert jax.grad(lambda w: cast(w, X).sum())(jnp.float16(W)).dtype == jnp.float16


def test_modules_lines_and_stages_survive():
    def loss(params, x):
        for name, w in params.items():
            with jax.named_scope("net"), jax.named_scope(name):
                x = jax.nn.relu(x @ w)
        return x.mean()

    params = {"layer_1": W, "layer_10": W}
    step = ipujax.train_step(
        ipujax.autocast(loss, keep="net.layer_1"), optax.sgd(1), system="bow-pod4", stages=["layer_10"]
    )
    found = step.numerics(params, step.init(params), X)
    products = {(t.module, t.source) for t in found.tensors if t.operation == "dot_general"}
    assert products == {("net/layer_10", f"test_autocast.py:{loss.__code__.co_firstlineno + 3}")}
    with pytest.raises(ValueError, match="no such module or line; did you mean 'layer_10'"):
        ipujax.autocast(loss, keep=["layer10"])(params, X)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [((3,), TypeError), ((abs, "int8"), ValueError), ((abs, "float16", [1]), TypeError)],
)
def test_bad_arguments_are_refused(arguments, error):
    with pytest.raises(error, match="must be"):
        ipujax.autocast(*arguments)


def test_a_function_of_ipujax_jit_stays_on_its_ipu():
    def on(system):
        return ipujax.autocast(ipujax.jit(jnp.matmul, system=system))

    result = on(chip(7))(X, W, rounding_key=jax.random.key(0))
    assert_close(result, X @ W, 1e-2)
    assert result.dtype == jnp.float32 and (result == result.astype(jnp.float16)).all()
    with pytest.raises(ipujax.OutOfTileMemory):
        on(chip(1))(np.ones((1024, 1024), "float32"), np.ones((1024, 1024), "float32"))


def test_a_module_is_told_from_an_outer_one_whose_name_ends_alike():
    def fn(x, w):
        with jax.named_scope("pre_norm"):
            return jax.checkpoint(jax.named_scope("norm")(jnp.matmul))(x, w)

    assert types_of(ipujax.autocast(fn, keep="pre_norm/norm"), X, W)["dot_general"] == {"float32"}
