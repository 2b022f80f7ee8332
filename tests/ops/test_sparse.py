"""Sparse and ragged products against dense JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import sparse
from oracle import assert_close, assert_matches_jax, chip, integers, normal, typed, with_gradient

import ipujax
from ipujax.graph import block_sparse, sparse_formats
from ipujax.graph.pattern import Pattern
from ipujax.ops import dealing


def random_mask(rows, columns, density, seed=0):
    return np.random.default_rng(seed).random((rows, columns)) < density


def dense_matmul(blocks, mask, x):
    side = blocks.shape[-1]
    matrix = jnp.zeros((*mask.shape, side, side), blocks.dtype).at[mask].set(blocks)
    return matrix.swapaxes(1, 2).reshape(len(mask) * side, mask.shape[1] * side) @ x


def masked(product, mask):
    return lambda blocks, x: product(blocks, mask, x)


def arguments(mask, side, *width):
    return normal(int(mask.sum()), side, side), normal(mask.shape[1] * side, *width)


def splits(report):
    return [step.split for step in report.plan.supersteps if step.name.endswith("_matmul")]


ARROW = np.eye(9, 11, dtype=bool) | (np.arange(9) == 0)[:, None] | (np.arange(11) == 10)
ARROW[4] = False


@pytest.mark.parametrize(
    ("mask", "side", "width", "tiles", "proportion"),
    [(ARROW, 3, 13, 23, None), (random_mask(3, 41, 0.6), 1, 2, 96, None), (ARROW, 4, 37, 5, 0.0001)],
)
def test_blocks_and_their_gradients(mask, side, width, tiles, proportion):
    fn = with_gradient(masked(ipujax.sparse_matmul, mask))
    args = arguments(mask, side, width)
    assert_close(jax.jit(fn)(*args), jax.jit(with_gradient(masked(dense_matmul, mask)))(*args))
    report = assert_matches_jax(fn, *args, tiles=tiles, memory_proportion=proportion)
    assert all(split.tiles > 1 for split in splits(report))
    assert any(split.serial > 1 for split in splits(report)) == bool(proportion)


def test_a_nan_reaches_only_the_rows_that_have_a_block_for_it():
    blocks, x = arguments(ARROW, 2, 5)
    x[2, 0] = np.nan
    for execution in ("tiles", "strict"):
        y = ipujax.jit(masked(ipujax.sparse_matmul, ARROW), system=chip(23), execution=execution)(blocks, x)
        np.testing.assert_array_equal(np.isnan(y).any(1), ARROW[:, 1].repeat(2))


@pytest.mark.parametrize("execution", ["tiles", "strict"])
def test_float16_partial_sums_are_rounded_on_each_tile(execution):
    """Once a sum is 2,048, it takes no notice of a run of products that adds a half."""
    terms = np.float16([2048, *[0] * 15, *[1 / 32] * 512])
    mask = np.ones((1, len(terms)), bool)

    def fn(terms):
        ones = jnp.ones_like(terms)
        product = ipujax.sparse_matmul(terms[:, None, None], mask, ones)
        _, pullback = jax.vjp(
            lambda block: ipujax.sparse_matmul(block, mask[:, :1], terms[None]), ones[:1, None, None]
        )
        return product[0], pullback(ones[None])[0].squeeze()

    def sums(tiles, partials):
        return np.float32(ipujax.jit(fn, system=chip(tiles), partials=partials, execution=execution)(terms))

    assert (sums(1, "float32") == 2064).all() and (sums(1, "float16") == 2048).all()
    assert (sums(7, "float16") > 2054).all()


TRANSFORMS = {
    "a vector": lambda fn, blocks, x: fn(blocks, x[:, 0]),
    "a stack": lambda fn, blocks, x: fn(blocks, jnp.stack([x, x**2])),
    "mapped x": lambda fn, blocks, x: jax.vmap(fn, (None, 1))(blocks, x),
    "gradients by example": lambda fn, blocks, x: jax.vmap(
        jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1)), (None, 1)
    )(blocks, x),
    "second derivatives": lambda fn, *args: jax.grad(
        lambda *args: sum((g**2).sum() for g in jax.grad(lambda *xs: jnp.sin(fn(*xs)).sum(), (0, 1))(*args)),
        (0, 1),
    )(*args),
    "mixed types": lambda fn, blocks, x: fn(blocks.astype(jnp.int8), x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_is_an_ordinary_function(name, monkeypatch):
    monkeypatch.setattr(block_sparse, "_RUN_ELEMENTS", 42)  # so that entries are taken in several runs
    got, want = (
        jax.jit(functools.partial(TRANSFORMS[name], masked(product, ARROW)))(*arguments(ARROW, 2, 3))
        for product in (ipujax.sparse_matmul, dense_matmul)
    )
    assert_close(got, want)


def test_shared_blocks_under_shard_map():
    def gradient(product):
        mesh = jax.sharding.AbstractMesh((2,), ("columns",), (jax.sharding.AxisType.Auto,))
        spec = jax.P(None, "columns")
        fn = jax.shard_map(masked(product, ARROW), mesh=mesh, in_specs=(jax.P(), spec), out_specs=spec)
        return jax.grad(lambda *args: jnp.sin(fn(*args)).sum())

    args = arguments(ARROW, 2, 4)
    want = jax.jit(jax.grad(lambda *args: jnp.sin(masked(dense_matmul, ARROW)(*args)).sum()))(*args)
    assert_close(ipujax.jit(gradient(ipujax.sparse_matmul), system=chip(7, ipus=2))(*args), want)


def test_an_empty_mask_gives_zeros():
    mask = np.zeros((3, 2), bool)
    fn = with_gradient(masked(ipujax.sparse_matmul, mask))
    y, (blocks, x) = ipujax.jit(fn, execution="strict")(*arguments(mask, 2, 5))
    assert (y.shape, blocks.shape, x.shape) == ((6, 5), (0, 2, 2), (4, 5)) and not y.any() and not x.any()


def test_two_sparse_layers_train_in_a_pipeline():
    mask = random_mask(4, 4, 0.5)
    blocks, _ = arguments(mask, 2, 1)

    def loss(product, params, batch):
        for stage, layer in enumerate(params):
            with ipujax.pipeline_stage(stage), ipujax.virtual_graph(stage):
                batch = jnp.tanh(product(layer, mask, batch.T).T)
        return (batch**2).mean()

    params, batch, optimizer = [blocks, -blocks], normal(6, 8), optax.sgd(1.0)
    sparse_loss = functools.partial(loss, ipujax.sparse_matmul)
    step = ipujax.train_step(sparse_loss, optimizer, micro_batches=3, system=chip(7, ipus=2))
    gradients = jax.jit(jax.grad(functools.partial(loss, dense_matmul)))(params, batch)
    want = jax.tree.map(jnp.subtract, params, gradients)
    assert_close(step(params, optimizer.init(params), batch)[0], want)


@pytest.mark.parametrize(
    ("blocks", "mask", "x", "error", "message"),
    [
        ((2, 4, 4), np.eye(3, dtype=bool), (12, 5), ValueError, r"shape \(3, side, side\)"),
        ((3, 4, 2), np.eye(3, dtype=bool), (6, 5), ValueError, "a square block"),
        ((3, 4, 4), np.eye(3, dtype=bool), (5, 12), ValueError, "must have 12 rows"),
        ((3, 4, 4), np.eye(3), (12, 5), TypeError, "booleans"),
    ],
)
def test_wrong_arguments_are_named(blocks, mask, x, error, message):
    with pytest.raises(error, match=message):
        ipujax.sparse_matmul(np.ones(blocks), mask, np.ones(x))


def test_a_traced_mask_is_refused():
    with pytest.raises(TypeError, match="known when tracing"):
        jax.jit(ipujax.sparse_matmul)(np.ones((3, 1, 1)), np.eye(3, dtype=bool), np.ones(3))


@pytest.mark.parametrize(("height", "shares"), [(1, 1), (4, 3), (9, 11), (2, 7)])
def test_a_deal_gives_each_entry_to_one_tile_and_a_bands_tiles_equal_numbers(height, shares):
    pattern = Pattern.of(ARROW)
    deal = dealing.deal(pattern, height, shares)
    is_filled = deal.entries < ARROW.sum()
    bands = np.nonzero(is_filled)[0]
    columns = np.take_along_axis(deal.columns, deal.places * is_filled, 2)[is_filled]
    found = np.stack([bands * height + deal.rows[is_filled], columns], 1)
    np.testing.assert_array_equal(found[deal.entries[is_filled].argsort()], np.argwhere(ARROW))
    assert np.ptp(is_filled.sum(2), axis=1).max() <= 1
    assert dealing.load(pattern, height, shares) == (deal.entries.shape[2], deal.columns.shape[2])


def block_report(mask, side, width=256):
    blocks = typed(int(mask.sum()), side, side, dtype=jnp.float16)
    x = typed(mask.shape[1] * side, width, dtype=jnp.float16)
    return ipujax.jit(masked(ipujax.sparse_matmul, mask), partials="float16").report(blocks, x)


def test_large_blocks_beat_a_dense_product_and_single_elements_do_not():
    shapes = typed(4096, 4096, dtype=jnp.float16), typed(4096, 256, dtype=jnp.float16)
    dense = ipujax.jit(jnp.matmul, partials="float16").report(*shapes)
    elements, blocks = (
        block_report(random_mask(4096 // side, 4096 // side, 1 / 8), side) for side in (1, 16)
    )
    assert 1.5 * blocks.step_seconds < dense.step_seconds < elements.step_seconds / 1.5
    assert elements.flops == pytest.approx(dense.flops / 8, rel=0.01)
    assert (
        blocks.step_seconds_range[1] / blocks.step_seconds
        > 1.1 * dense.step_seconds_range[1] / dense.step_seconds
    )
    offset_bytes = 2 * 4096**2 / 8
    code = sum(b.tiles * b.tile_bytes for b in elements.plan.memory.buffers if b.category == "code")
    assert code > offset_bytes + sum(
        b.tiles * b.tile_bytes for b in dense.plan.memory.buffers if b.category == "code"
    )


def test_a_band_costs_no_more_than_as_many_blocks_at_random():
    band = abs(np.subtract.outer(np.arange(512), np.arange(512))) < 8
    scattered = np.random.default_rng(0).permutation(band.ravel()).reshape(band.shape)
    assert block_report(band, 16).step_seconds < block_report(scattered, 16).step_seconds


def thinned(*shape):
    return normal(*shape) * (integers(0, 3, *shape) == 0)


MATRIX = (((1,), (0,)), ((), ()))
FORMATS = {
    "BCOO": (sparse.BCOO, {}, (13, 9), (9, 5), MATRIX),
    "BCSR": (sparse.BCSR, {}, (13, 9), (9, 5), MATRIX),
    "transposed, by a vector": (sparse.BCOO, {}, (13, 9), (13,), (((0,), (0,)), ((), ()))),
    "a batch": (sparse.BCSR, {"n_batch": 1}, (3, 7, 5), (5, 3, 2), (((2,), (0,)), ((0,), (1,)))),
    "dense blocks": (
        sparse.BCOO,
        {"n_batch": 1, "n_dense": 1},
        (3, 7, 2),
        (7, 3, 4),
        (((0, 1), (1, 0)), ((), ())),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_the_formats_of_jax_and_their_gradients(name, monkeypatch):
    monkeypatch.setattr(sparse_formats, "_RUN_ELEMENTS", 200)
    kind, options, shape, dense_shape, numbers = FORMATS[name]
    matrix, x = thinned(*shape), normal(*dense_shape)
    stored = jax.jit(functools.partial(kind.fromdense, nse=50, **options))(matrix)
    leaves, tree = jax.tree.flatten(stored)
    product = sparse.bcoo_dot_general if kind is sparse.BCOO else sparse.bcsr_dot_general

    def fn(data, x):
        return product(tree.unflatten([data, *leaves[1:]]), x, dimension_numbers=numbers)

    assert_close(ipujax.jit(fn, system=chip(7))(stored.data, x), jax.lax.dot_general(matrix, x, numbers))
    if name in ("BCOO", "a batch"):
        assert_matches_jax(with_gradient(fn), stored.data, x)


def test_conversions_of_the_formats_have_rules_too():
    def fn(matrix):
        stored = sparse.BCOO.fromdense(matrix, nse=12)
        return (stored @ stored.T).todense(), sparse.BCSR.fromdense(matrix, nse=12).todense()

    step = ipujax.jit(fn, system=chip(7))
    matrix = thinned(4, 5)
    assert_close(step(matrix), (matrix @ matrix.T, matrix))
    assert not step.report(matrix).rough_ops


@pytest.mark.parametrize("kind", [sparse.COO, sparse.CSR])
def test_the_older_formats_have_rules_too(kind):
    def fn(stored, x):
        y, pullback = jax.vjp(lambda x: stored @ x, x)
        return y, stored @ x[:, 0], *pullback(y)

    step = ipujax.jit(fn, system=chip(7))
    matrix, x = thinned(4, 5), normal(5, 3)
    stored = kind.fromdense(matrix, nse=12)
    assert_close(step(stored, x), fn(matrix, x))
    report = step.report(stored, x)
    assert not report.rough_ops and report.flops >= 2 * 12 * 4


def test_the_rows_of_all_edges_need_not_have_budget_at_once():
    def product(values, indices, x):
        return sparse.BCOO((values, indices), shape=(100_000, 100_000)) @ x

    edges = 5_000_000  # their rows take 1.3 GB
    report = ipujax.jit(product).report(typed(edges), typed(edges, 2, dtype=jnp.int32), typed(100_000, 64))
    assert report.fits and report.flops == pytest.approx(2 * edges * 64, rel=0.01)


@pytest.mark.parametrize(
    ("left", "right", "dot", "ragged", "group"),
    [
        ((2, 23, 5), (2, 23, 3), (((1,), (1,)), ((0,), (0,))), 1, []),
        ((5, 2, 23), (2, 5, 3, 4), (((0,), (1,)), ((1,), (0,))), 2, [2]),
        ((23, 2, 5), (23, 5, 3), (((2,), (1,)), ((0,), (0,))), 0, []),
    ],
)
def test_each_kind_of_ragged_axis(left, right, dot, ragged, group):
    if group and jax.default_backend() == "gpu":
        pytest.skip("XLA cannot compile this ragged product for a GPU, even under jax.jit")
    sizes = np.int32([9, 0, 14])
    numbers = jax.lax.RaggedDotDimensionNumbers(dot, [ragged], group)
    fn = functools.partial(jax.lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers)
    assert_matches_jax(fn, normal(*left), normal(*right), sizes, tiles=23)


def test_a_ragged_product_is_priced_for_its_rows():
    x = typed(8192, 1024, dtype=jnp.float16)
    one = ipujax.jit(with_gradient(jnp.matmul)).report(x, typed(1024, 1024, dtype=jnp.float16))

    def experts(x, weights, sizes):
        return with_gradient(lambda x, weights: jax.lax.ragged_dot(x, weights, sizes))(x, weights)

    many = ipujax.jit(experts).report(x, typed(16, 1024, 1024, dtype=jnp.float16), typed(16, dtype=jnp.int32))
    assert many.flops == one.flops
    assert one.step_seconds < many.step_seconds < 3 * one.step_seconds
