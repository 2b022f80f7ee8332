"""Plain JAX as the oracle, and seeded inputs for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ipujax


def devices(count):
    """So many real devices. The tests give the CPU eight, but a GPU is often alone."""
    if jax.device_count() < count:
        assert jax.default_backend() != "cpu"
        pytest.skip(f"needs {count} devices", allow_module_level=True)
    return np.array(jax.devices()[:count])


def chip(tiles, **fields):
    """A small Bow whose overheads are so low that the planner cuts even small tensors."""
    free = dict.fromkeys(
        ("launch_cycles", "amp_block_cycles", "exchange_cycles", "sync_cycles", "split_gather_cycles"), 0
    )
    return ipujax.system("bow", tiles=tiles, exchange_bytes_per_cycle=64, **free | fields)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(low, high, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, np.int32)


def spoiled(x):
    """With a NaN and an infinity of each sign, if there is room."""
    x = x.copy()
    x.ravel()[2::17][:3] = [np.nan, np.inf, -np.inf][: x.ravel()[2::17][:3].size]
    return x


def typed(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def assert_close(got, want, tolerance=1e-4):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), path
        if jnp.issubdtype(b.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        if jnp.issubdtype(b.dtype, jnp.inexact):
            a, b = (np.asarray(x).astype(np.complex128 if jnp.iscomplexobj(x) else float) for x in (a, b))
            scale = abs(b[np.isfinite(b)]).max(initial=0.01)
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, err_msg=str(path))
        else:
            np.testing.assert_array_equal(a, b, err_msg=str(path))


def assert_matches_jax(fn, *args, tiles=7, tolerance=1e-4, **options):
    """In tiles and strictly, with no primitive left to the generic rule. Returns the report."""
    wanted = jax.jit(fn)(*args)
    for execution in ("tiles", "strict"):
        step = ipujax.jit(fn, **{"system": chip(tiles, tile_bytes=2**23), "execution": execution} | options)
        assert_close(step(*args), wanted, tolerance)
    report = step.report(*args)
    assert not report.rough_ops
    return report


def with_gradient(fn):
    """`fn`'s result, and its pullback of a cotangent that differs from element to element."""

    def both(*args):
        result, pullback = jax.vjp(fn, *args)
        return result, pullback(jnp.cos(jnp.arange(result.size, dtype=result.dtype)).reshape(result.shape))

    return both
