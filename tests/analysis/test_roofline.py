"""The roofline models against sums worked by hand, on a device with round numbers."""

import jax
import jax.numpy as jnp
import pytest

import ipujax
from ipujax.analysis.roofline import roofline
from ipujax.hardware.devices import A100, Device

GPU = Device("gpu", 1e6, 1e5, 1e4, off_chip_bytes_per_second=1e3, launch_seconds=1.0, dataflow=False)
DATAFLOW = GPU._replace(dataflow=True)
UNCHECKED = dict(mode="promise_in_bounds", wrap_negative_indices=False)


def shape(*dims, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(dims, dtype)


@pytest.mark.parametrize(("dtype", "rate"), [(jnp.float16, 312e12), (jnp.float32, 156e12)])
def test_a_large_aligned_matmul_runs_at_a_share_of_its_types_peak(dtype, rate):
    x, w = shape(108 * 128, 8192, dtype=dtype), shape(8192, 8192, dtype=dtype)
    busy_seconds = 2 * x.size * 8192 / rate / A100.product_efficiency
    assert ipujax.seconds_on("A100", jnp.matmul, x, w) == pytest.approx(2.26e-6 + busy_seconds)


@pytest.mark.parametrize(("width", "further_loads"), [(64, 0), (68, 3), (66, 3), (65, 7)])
def test_rows_of_odd_lengths_need_narrow_loads(width, further_loads):
    device = GPU._replace(narrow_load_cost=0.5, off_chip_bytes_per_second=1e30, launch_seconds=0)
    x, w = shape(8, 16, dtype=jnp.float16), shape(16, width, dtype=jnp.float16)
    at_peak = 2 * 8 * 16 * width / 1e6
    assert roofline(jnp.matmul, x, w, device=device).seconds == pytest.approx(
        at_peak * (1 + further_loads / 2)
    )


def test_a_last_wave_takes_as_long_as_a_full_one():
    device = GPU._replace(wave_elements=64, off_chip_bytes_per_second=1e30)
    some, all_ = (roofline(jnp.matmul, shape(rows, 8), shape(8, 8), device=device) for rows in (9, 16))
    assert some.seconds == pytest.approx(all_.seconds)


def test_indexing_by_columns_reads_whole_sectors_and_updates_alone():
    device = GPU._replace(sector_bytes=32, scatter_element_seconds=1, lone_scatter_element_seconds=2)
    table, ids = shape(64, 64), shape(2, dtype=jnp.int32)
    columns = roofline(lambda x, ids: x.at[:, ids].get(**UNCHECKED), table, ids, device=device)
    assert columns.off_chip_bytes == 8 + 128 * (32 + 4)
    by_rows = roofline(lambda x, i, y: x.at[i].add(y, **UNCHECKED), table, ids, shape(2, 64), device=device)
    by_columns = roofline(
        lambda x, i, y: x.at[:, i].add(y, **UNCHECKED), table, ids, shape(64, 2), device=device
    )
    assert by_columns.seconds - by_rows.seconds == pytest.approx(2 * 128)


def test_an_unknown_device_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match="'a100' or 'rdu', not 'bow'"):
        ipujax.seconds_on("bow", jnp.negative, shape(4))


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
