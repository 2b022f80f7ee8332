"""The roofline models against sums worked by hand, on a device with round numbers."""

import jax
import jax.numpy as jnp
import pytest

from ipujax.analysis.bench.roofline import roofline
from ipujax.hardware.devices import A100, Device

GPU = Device("gpu", 1e6, 1e5, 1e4, off_chip_bytes_per_second=1e3, launch_seconds=1.0, dataflow=False)
DATAFLOW = GPU._replace(dataflow=True)
UNCHECKED = dict(mode="promise_in_bounds", wrap_negative_indices=False)


def shape(*dims, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(dims, dtype)


@pytest.mark.parametrize(("dtype", "rate"), [(jnp.float16, 312e12), (jnp.float32, 156e12)])
def test_a_large_matmul_runs_at_the_peak_of_its_type(dtype, rate):
    x = shape(8192, 8192, dtype=dtype)
    assert roofline(jnp.matmul, x, x, device=A100).seconds == pytest.approx(2.26e-6 + 2 * 8192**3 / rate)


def test_a_matrix_times_a_vector_waits_for_memory():
    moved = 4 * (100 * 50 + 50 + 100)
    assert roofline(jnp.matmul, shape(100, 50), shape(50), device=GPU) == (1 + moved / 1e3, 1, moved)


def test_fusion_keeps_a_chains_intermediates_on_the_chip():
    def chain(x):
        return jnp.tanh(2 * x) + 1

    assert roofline(chain, shape(250), device=GPU, fused=False) == (3 * (1 + 2), 3, 6000)
    assert roofline(chain, shape(250), device=GPU) == (1 + 2, 1, 2000)


def test_only_a_dataflow_device_fuses_across_matmuls():
    def two(x, w):
        return x @ w @ w

    x, size = shape(10, 10), 400
    assert roofline(two, x, x, device=GPU)[1:] == (2, 6 * size)
    assert roofline(two, x, x, device=DATAFLOW, fused=False)[1:] == (2, 6 * size)
    assert roofline(two, x, x, device=DATAFLOW)[1:] == (1, 3 * size)
    quick_memory = DATAFLOW._replace(off_chip_bytes_per_second=1e30)
    assert roofline(two, x, x, device=quick_memory).seconds == pytest.approx(1 + 2 * 2000 / 1e5)


def test_views_and_lookups_read_only_what_they_need():
    assert roofline(lambda x, b: x.T + b, shape(8, 16), shape(8), device=GPU)[1:] == (1, 4 * (2 * 128 + 8))
    assert roofline(lambda x: -x[:2], shape(100, 8), device=GPU)[1:] == (1, 4 * 2 * 16)
    lookup = lambda table, ids: table.at[ids].get(**UNCHECKED)  # noqa: E731
    for device in (GPU, DATAFLOW):
        estimate = roofline(lookup, shape(10**6, 8), shape(5, dtype=jnp.int32), device=device)
        assert estimate[1:] == (1, 4 * (5 + 2 * 40))


def test_an_update_of_a_slice_is_in_place():
    def update(cache, row):
        return jax.lax.dynamic_update_slice(cache, row, (3, 0))

    assert roofline(update, shape(1000, 8), shape(1, 8), device=GPU).off_chip_bytes == 2 * 32


def test_a_loop_costs_what_its_unrolled_form_does():
    def looped(x, ws):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, ws)[0]

    def unrolled(x, ws):
        for w in ws:
            x = jnp.tanh(x @ w)
        return x

    for device in (GPU, DATAFLOW):
        loop = roofline(looped, shape(4, 8), shape(5, 8, 8), device=device)
        assert loop == pytest.approx(roofline(unrolled, shape(4, 8), [shape(8, 8)] * 5, device=device))
    assert loop.off_chip_bytes == 4 * (2 * 32 + 5 * 64)


def test_a_branch_costs_its_slower_side():
    def slow(x):
        return x @ x @ x

    def branch(index, x):
        return jax.lax.switch(index, [jnp.negative, slow], x)

    clamp = 1 + 8 / 1e3  # of the index
    seconds = roofline(branch, shape(dtype=jnp.int32), shape(8, 8), device=GPU).seconds
    assert seconds == pytest.approx(clamp + roofline(slow, shape(8, 8), device=GPU).seconds)


def test_a_name_is_not_a_device():
    with pytest.raises(TypeError, match="device must be a Device"):
        roofline(jnp.negative, shape(4), device="A100")
