import jax
import jax.numpy as jnp
import pytest
from jax import lax
from oracle import assert_close, chip, normal, typed

import ipujax

COLLECTIVES = {
    "psum": lambda x: lax.psum(x, "tile"),
    "pmax": lambda x: lax.pmax(x, "tile"),
    "all_gather": lambda x: lax.all_gather(x, "tile"),
    "psum_scatter": lambda x: lax.psum_scatter(x, "tile"),
    "all_to_all": lambda x: lax.all_to_all(x, "tile", 0, 1),
    "ppermute": lambda x: lax.ppermute(x, "tile", [(i, (i + 2) % 5) for i in range(5)]),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_each_collective_is_an_exchange(name):
    def fn(x):
        return COLLECTIVES[name](x * lax.axis_index("tile"))

    step, x = ipujax.tile_map(fn, system="bow"), normal(5, 5, 3)
    assert_close(step(x), jax.vmap(fn, axis_name="tile")(x))
    assert step.report(x).seconds["exchange"] > 0 and not step.report(x).rough_ops


def test_local_work_exchanges_nothing_and_fills_only_its_tiles():
    report = ipujax.tile_map(lambda x: x.T @ x, system="bow").report(typed(5, 64, 64))
    assert report.seconds["exchange"] == 0 and report.flops == 5 * 2 * 64**3
    assert report.peak_bytes[0, :5].min() > 2 * 4 * 64 * 64 and not report.peak_bytes[0, 5:].any()


def test_it_differentiates():
    def fn(x):
        return jnp.sin(x) * lax.psum(x * jnp.arange(3), "tile")

    gradient = lambda mapped: jax.grad(lambda x: mapped(x).sum())(normal(4, 3))  # noqa: E731
    assert_close(gradient(ipujax.tile_map(fn, system=chip(4))), gradient(jax.vmap(fn, axis_name="tile")))


def test_what_a_tile_gathers_must_fit():
    with pytest.raises(ipujax.OutOfTileMemory):
        ipujax.tile_map(COLLECTIVES["all_gather"], system="bow")(normal(100, 2000))


@pytest.mark.parametrize("shapes", [[(5, 2)], [(3, 2), (4, 2)], [()]])
def test_rows_must_match_tiles(shapes):
    with pytest.raises(ValueError, match="one row for each of 1 to 4 tiles"):
        ipujax.tile_map(lambda *rows: rows, system=chip(4))(*(normal(*shape) for shape in shapes))


def test_a_tile_that_is_sent_nothing_gets_zeros():
    def fn(x):
        return lax.fori_loop(0, 2, lambda _, x: lax.ppermute(x, "tile", [(0, 1), (1, 2), (2, 3)]), x)

    x = normal(4, 3)
    assert_close(ipujax.tile_map(fn, system="bow")(x), jnp.concatenate([jnp.zeros((2, 3)), x[:2]]))
