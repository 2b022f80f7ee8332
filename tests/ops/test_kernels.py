"""`ipujax.kernel`, against the plain function that it decorates."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import assert_close, assert_matches_jax, chip, devices, integers, normal, typed, with_gradient

import ipujax


def kernel(signature, **options):
    return ipujax.kernel(
        signature,
        **{"cycles": lambda **sizes: 1e3 * np.prod(np.broadcast_arrays(*sizes.values()), 0)} | options,
    )


def gaps(x, w):
    return jnp.sqrt(((x[:, None] - w) ** 2).sum(-1) + 1)


GAPS = kernel("bd,nd->bn")(gaps)


def kernel_steps(plan):
    steps = (step for section in plan.sections for step, _ in section.program.walk())
    return [step for step in steps if step.name == "kernel"]


def softmax(x):
    return jax.nn.softmax(x, -1)


CASES = {
    "two results": ("nd->n,nd", lambda x: (x.argmax(1), x - x.max(1, keepdims=True)), [normal(13, 5)]),
    "an axis of its own": ("nd->nk", lambda x: jnp.sort(x, 1)[:, :2], [normal(13, 5)]),
    "nothing to cut": ("n->", lambda x: x.std(), [normal(13)]),
    "a scalar": ("n,->n", lambda x, scale: x * scale, [normal(13, dtype=np.float16), 2.0]),
    "batch axes": ("...d,d->...", lambda x, w: (x * w).max(-1), [normal(3, 5, 4), normal(4)]),
    "labels": ("nc,n->n", lambda x, y: x[jnp.arange(len(x)), y], [normal(13, 5), integers(0, 5, 13)]),
    "a table": ("n->n", lambda x: jnp.asarray(normal(5))[x], [integers(0, 5, 13)]),
    "a sum along a result's axis": ("nd->nd", softmax, [normal(2, 40)]),
    "a shift along a result's axis": ("nd->nd", lambda x: x[:, ::-1].cumsum(1), [normal(2, 40)]),
    "no rows": ("nd->n", lambda x: x.sum(1), [normal(0, 4)]),
}


@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_plain_functions_results(name):
    signature, fn, args = CASES[name]
    own = kernel(signature)(fn)
    assert_close(own(*args), fn(*map(jnp.asarray, args)))
    assert_matches_jax(own, *args)


def test_strict_execution_calls_it_on_blocks_with_whole_rows():
    seen = []

    def watched(x, w):
        seen.append((x.shape, w.shape))
        return gaps(x, w)

    step = ipujax.jit(kernel("bd,nd->bn")(watched), system=chip(6), execution="strict")
    args = normal(12, 5), normal(18, 5)
    assert_close(step(*args), gaps(*args))
    (rows, width), (columns, other_width) = seen[-1]
    assert (rows * columns, width, other_width) == (12 * 18 / 6, 5, 5)


TRANSFORMS = {
    "grad": lambda fn: lambda x, w: with_gradient(fn)(x[0], w),
    "jvp": lambda fn: lambda x, w: jax.jvp(lambda w: fn(x[0], w), (w,), (w,)),
    "vmap": lambda fn: lambda x, w: jax.vmap(fn, (1, None))(x, w),
    "vmap twice": lambda fn: lambda x, w: jax.vmap(jax.vmap(fn, (0, None)), (None, 0))(x, jnp.stack([w, -w])),
    "scan": lambda fn: with_gradient(lambda x, w: jax.lax.map(lambda row: fn(row, w), x)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_stays_one_operation_under_a_transform(name):
    args = normal(3, 5, 4), normal(6, 4)
    step = ipujax.jit(TRANSFORMS[name](GAPS), system=chip(7), execution="strict")
    assert_close(step(*args), jax.jit(TRANSFORMS[name](gaps))(*args))
    assert len(kernel_steps(step.plan(*args))) == 1


def test_a_linear_kernel_transposes():
    double = kernel("n->n")(lambda x: 2 * x)
    assert_close(jax.linear_transpose(double, normal(4))(jnp.ones(4)), (jnp.full(4, 2.0),))


def test_a_custom_vjp_gives_the_backward_pass_kernels_too():
    def pull(x, w, cotangent):
        return jax.vjp(lambda w: gaps(x, w), w)[1](cotangent)[0]

    backward = kernel("bd,nd,bn->ne")(pull)
    fn = jax.custom_vjp(GAPS)
    fn.defvjp(lambda x, w: (GAPS(x, w), (x, w)), lambda saved, g: (None, backward(*saved, g)))

    def gradient(fn):
        return jax.grad(lambda w, x: jnp.sin(fn(x, w)).sum())

    args = normal(6, 4), normal(5, 4)
    step = ipujax.jit(gradient(fn), system=chip(7), execution="strict")
    assert_close(step(*args), gradient(gaps)(*args))
    assert len(kernel_steps(step.plan(*args))) == 2
    assert ipujax.jit(gradient(fn)).report(typed(2048, 32), typed(2048, 32)).fits


@pytest.mark.parametrize("execution", ["tiles", "strict"])
def test_shards_cut_it_with_its_weight(execution):
    step = ipujax.jit(GAPS, system=chip(4, ipus=2), shards=2, execution=execution)
    args = normal(3, 4), normal(64, 4)
    assert_close(step(*args), gaps(*args))
    (own,) = kernel_steps(step.plan(*args))
    assert own.results[0].shape == (3, 32)


def test_it_runs_inside_a_shard_map():
    mesh = jax.sharding.Mesh(devices(2), ("a",))
    mapped = jax.shard_map(GAPS, mesh=mesh, in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a"))
    args = normal(6, 4), normal(5, 4)
    assert_close(ipujax.jit(with_gradient(mapped))(*args), with_gradient(gaps)(*args))


def test_it_trains_in_a_pipeline():
    def loss_with(fn):
        def loss(weights, x):
            for ipu, w in enumerate(weights):
                with ipujax.virtual_graph(ipu):
                    x = fn(x, w)
            return x.mean()

        return loss

    weights, x = [normal(6, 4), normal(3, 6)], normal(8, 4)
    step = ipujax.train_step(loss_with(GAPS), optax.sgd(1.0), system=chip(4, ipus=2), micro_batches=4)
    new, *_ = step(weights, step.init(weights), x)
    assert_close(new, jax.tree.map(jnp.subtract, weights, jax.grad(loss_with(gaps))(weights, x)))


def test_float16_overflows_as_the_options_say():
    x = np.float16([1, 60000, np.inf])
    step = ipujax.jit(
        kernel("n->n")(lambda x: x + x), system=chip(3), overflow="saturate", execution="strict"
    )
    np.testing.assert_array_equal(step(x), np.float16([2, 65504, np.inf]))


def test_each_element_of_a_batch_is_charged_its_cycles():
    fn = ipujax.kernel("d->", cycles=lambda d: 1000 * d)(jnp.sum)
    report = ipujax.jit(jax.vmap(fn)).report(typed(3 * 1472, 100))
    assert report.seconds["compute"] * ipujax.system("bow").clock_hz == pytest.approx(3e5, rel=0.01)


def test_temporary_bytes_take_room_and_make_a_tile_take_smaller_blocks():
    def planned(rate):
        fn = kernel("bd,nd->bn", temporary_bytes=lambda b, n, d: rate * b * n * d)(gaps)
        (step,) = kernel_steps(ipujax.jit(fn).plan(typed(2048, 64), typed(2048, 64)))
        return step

    plain, small, large = map(planned, (0, 1, 16))
    assert small.temporary_bytes > plain.temporary_bytes + 2048 * 2048 * 64 / 1472 / 2
    assert plain.split.serial == 1 < large.split.serial
    assert not ipujax.jit(kernel("n->n", temporary_bytes=lambda: 2**20)(jnp.sin)).report(typed(8)).fits


@pytest.mark.parametrize(
    ("signature", "shapes", "message"),
    [
        ("bd,nd", [], "is no signature"),
        ("b1->b", [], "is no signature"),
        ("dd->d", [], "twice"),
        ("...d,nd->n", [], "every result must begin"),
        ("bd->b", [(2, 3), (4, 3)], "takes 1 arrays, not 2"),
        ("bd,nd->bn", [(2, 3), (3,)], "operand 1 .* names 2 axes"),
        ("bd,nd->bn", [(2, 3), (4, 1)], "d is 3 elsewhere"),
        ("bd,nd->nb", [(2, 3), (4, 3)], "result 0 .* n is 4 elsewhere"),
        ("bd,nd->bn,b", [(2, 3), (4, 3)], "has 2 result"),
        ("...bd,...nd->...bn", [(5, 2, 3), (6, 4, 3)], "different shapes"),
    ],
)
def test_a_wrong_signature_is_named(signature, shapes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kernel(signature)(gaps)(*(normal(*shape) for shape in shapes))


@pytest.mark.parametrize(
    ("cycles", "message"),
    [
        (100, "must be a function of the sizes b, d, n"),
        (lambda rows: rows, "rows"),
        (lambda b, n: max(b, n), "np.maximum"),
        (lambda b: b - 4, "not negative"),
    ],
)
def test_wrong_cycles_are_named(cycles, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ipujax.jit(kernel("bd,nd->bn", cycles=cycles)(gaps)).report(typed(64, 4), typed(64, 4))


def test_closing_over_a_traced_array_is_refused():
    with pytest.raises(TypeError, match="Make that an operand"):
        jax.jit(lambda x, w: kernel("bd->bn")(lambda x: gaps(x, w))(x))(normal(2, 3), normal(4, 3))
