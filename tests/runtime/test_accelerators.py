"""A GPU or a TPU gives the IPU's arithmetic. On the CPU, these tests read what one would be given."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import assert_close, chip, normal

import ipujax
from ipujax.graph import accelerators

pytestmark = pytest.mark.parametrize("execution", ["tiles", "fused", "strict"])


@pytest.fixture(autouse=True)
def as_on_an_accelerator(monkeypatch):
    """With JAX's own default, which lets a GPU multiply float32 in ten bits."""
    monkeypatch.setattr(accelerators, "is_in_use", lambda: True)
    with jax.default_matmul_precision(None):
        yield


@ipujax.kernel("ik,kj->ij", cycles=lambda i, k, j: i * k * j)
def own_product(a, b):
    return a @ b


@pytest.mark.parametrize("product", [jnp.matmul, own_product, "convolution"])
def test_float32_is_multiplied_in_all_its_bits(execution, product):
    def convolution(a, b):
        return jax.lax.conv(a[..., None], b.T[..., None], (1,), "VALID")[..., 0]

    a, b = normal(67, 131), normal(131, 61)
    step = ipujax.jit(product if callable(product) else convolution, system=chip(7), execution=execution)
    assert_close(step(a, b), (a.astype(float) @ b).astype(np.float32), 2e-6)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", step.lower(a, b).as_text())
    assert products and all("HIGHEST" in line for line in products)


def test_partial_sums_of_uneven_blocks_are_all_added(execution):
    a, b = normal(7, 1031), normal(1031, 5)
    step = ipujax.jit(jnp.matmul, system=chip(7), execution=execution)
    assert step.plan(a, b).supersteps[0].split.counts == (1, 7, 1)
    assert_close(step(a, b), (a.astype(float) @ b).astype(np.float32), 2e-6)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float8_e4m3fnuz])
def test_a_cast_that_is_undone_still_rounds(execution, dtype):
    x = normal(9, 5)
    step = ipujax.jit(lambda x: x.astype(dtype).astype(jnp.float32), system=chip(7), execution=execution)
    np.testing.assert_array_equal(step(x), x.astype(dtype).astype(np.float32))
    assert "optimization_barrier" in step.lower(x).as_text()


def test_float8_products_are_added_in_float32(execution):
    a, b = (normal(*shape).astype(jnp.float8_e4m3fnuz) for shape in ((33, 517), (517, 35)))
    step = ipujax.jit(
        lambda a, b: jnp.matmul(a, b, preferred_element_type=jnp.float32),
        system=ipujax.system("c600", tiles=3),
        execution=execution,
    )
    assert_close(step(a, b), (a.astype(float) @ b.astype(float)).astype(np.float32), 1e-6)
    products = re.findall(r"stablehlo\.dot_general.*", step.lower(a, b).as_text())
    assert products and not any("f8E4M3" in line for line in products)


def test_a_training_steps_sparse_products_are_multiplied_in_all_their_bits(execution):
    def loss(blocks, x):
        return jnp.square(ipujax.sparse_matmul(blocks, np.eye(2, dtype=bool), x.T)).mean()

    blocks, x = normal(2, 4, 4), normal(6, 8)
    step = ipujax.train_step(loss, optax.sgd(0.1), system=chip(7), execution=execution)
    products = re.findall(r"stablehlo\.dot_general.*", step.lower(blocks, step.init(blocks), x).as_text())
    assert products and all("HIGHEST" in line for line in products)
