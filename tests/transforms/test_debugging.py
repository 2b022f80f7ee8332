"""JAX's own debugging aids, and the planner's log."""

import logging

import jax
import jax.numpy as jnp
import optax
import pytest
from plans import PLANS

import ipujax

SMALL = ipujax.system("bow", tiles=8, ipus=2)
X = jnp.array([-1.0, 0.0])


def logarithm(w, x):
    return jnp.log(w * x).sum()


CALLS = {
    "jit": lambda x: ipujax.jit(logarithm, system=SMALL)(1.0, x),
    "pipeline": lambda x: ipujax.pipeline(logarithm, system=SMALL)(1.0, x),
    "train_step": lambda x: ipujax.train_step(logarithm, optax.identity(), system=SMALL)(1.0, (), x),
}


@pytest.mark.parametrize("name", CALLS)
def test_debug_nans_raises_for_a_nan_alone(name):
    with jax.debug_nans(True):
        CALLS[name](X + 2)
        with pytest.raises(FloatingPointError, match="nan"):
            CALLS[name](X)


def test_debug_infs_names_the_operation_and_its_line():
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match=r"\(inf\).* log at test_debugging.py"):
        CALLS["jit"](X + 1)


@pytest.mark.parametrize("name", ["markers", "tied", "sharded", "phased"])
def test_each_pass_logs_its_form(name, caplog):
    with caplog.at_level(logging.DEBUG, "ipujax.plan"):
        PLANS[name]()
    passes = list(dict.fromkeys(record.args[0] for record in caplog.records))
    assert passes[:3] == ["shard", "assign stages", "cut into sections"]
    assert passes[3:] == ["offload", "simplify", "fuse", "map to tiles", "allocate memory", "schedule"]
    assert not any(" object at 0x" in record.getMessage() for record in caplog.records)
