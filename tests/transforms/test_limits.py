"""Absurd sizes are refused at once, and a change inside JAX breaks only what needs it."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest

import ipujax
from ipujax.graph.source import source_line
from ipujax.hardware.spec import COUNTS


def report(rows, **options):
    step = ipujax.train_step(lambda w, x: (w * x).sum(), optax.sgd(0.1), **options)
    return step.report(1.0, step.init(1.0), jax.ShapeDtypeStruct((rows,), "float32"))


@pytest.mark.parametrize("name", COUNTS)
def test_every_count_of_a_system_has_a_limit(name):
    with pytest.raises(ValueError, match=f"{name} must be at most"):
        ipujax.system("bow", **{name: 1e30})


def test_the_tiles_of_all_ipus_have_a_limit():
    assert ipujax.system("bow", ipus=16_384).ipus == 16_384
    with pytest.raises(ValueError, match="ipus x tiles must be at most"):
        ipujax.system("bow", ipus=16_384, tiles=65_536)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (64, {"micro_batches": 10**9}, "do not divide.*micro_batches=64"),
        (64, {"micro_batches": 10**12}, "micro_batches must be at most"),
        (64, {"replicas": 10**9}, "do not divide"),
        (10**9, {"replicas": 10**9}, "IPUs"),
        (10**18, {}, "a batch has at most"),
    ],
)
def test_absurd_batches(rows, options, message):
    with pytest.raises(ValueError, match=message):
        report(rows, **options)


def test_the_tuner_refuses_an_absurd_batch():
    with pytest.raises(ValueError, match="batch_size must be at most"):
        ipujax.tune(lambda w, x: (w * x).sum(), optax.sgd(0.1), 1.0, jnp.ones(4), batch_size=10**18)


def test_a_traceback_of_another_kind_only_loses_its_line():
    assert source_line(object()) == ""


@pytest.mark.slow
def test_private_parts_of_jax_may_move():
    code = """
import jax, pytest
from jax._src import checkify
from jax._src.interpreters import pxla
from jax.interpreters import batching
del checkify.error_checks, pxla._discharge_internal_refs, batching.fancy_primitive_batchers
import ipujax
assert jax.grad(ipujax.jit(lambda x: x * x))(3.0) == 6
with pytest.raises(NotImplementedError, match="makes a jax.Ref"):
    ipujax.jit(lambda x: jax.new_ref(x)[...])(3.0)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "checkify cannot look inside" in done.stderr
