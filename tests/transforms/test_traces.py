"""A step is traced again whenever `jax.jit` would trace its function again."""

import jax
import jax.numpy as jnp
import optax
import pytest

import ipujax
from ipujax.transforms.trace_cache import shared_traces

WEIGHT, BATCH = jnp.ones(()), jnp.ones(2)
SGD = optax.sgd(1.0)


class Model:
    """A loss that reads an attribute, and counts its traces."""

    def __init__(self):
        self.factor, self.traces = 1.0, 0
        self.loss = self._loss  # one object, as a function would be

    def _loss(self, w, x):
        self.traces += 1
        return self.factor * (w * x).mean()


def loss_of(step):
    return float(step(WEIGHT, step.init(WEIGHT), BATCH)[2])


def test_a_new_step_sees_the_model_as_it_is_now():
    model = Model()
    assert loss_of(ipujax.train_step(model.loss, SGD)) == 1
    model.factor = 3.0
    assert loss_of(ipujax.train_step(model.loss, SGD)) == 3


def test_a_new_step_sees_the_optimizer_as_it_is_now():
    rate = [1.0]
    optimizer = optax.sgd(lambda _: rate[0])
    for rate[0] in 1.0, 0.25:
        step = ipujax.train_step(Model().loss, optimizer)
        assert step(WEIGHT, step.init(WEIGHT), BATCH)[0] == 1 - rate[0]


@pytest.mark.parametrize(
    "clear", [lambda step: step.clear_cache(), lambda _: jax.clear_caches()], ids=["own", "all"]
)
@pytest.mark.parametrize("transform", ["train_step", "jit", "pipeline"])
def test_clearing_a_cache_forgets_the_trace(clear, transform):
    model = Model()
    if transform == "train_step":
        step, run = ipujax.train_step(model.loss, SGD), loss_of
    else:
        step, run = getattr(ipujax, transform)(model.loss), lambda step: float(step(WEIGHT, BATCH).sum())
    assert run(step) == 1
    model.factor = 3.0
    clear(step)
    assert run(step) == 3


def test_a_report_follows_a_flag_of_jax():
    step = ipujax.train_step(lambda w, x: (x @ w).mean(), SGD)
    w, x = jnp.ones((4, 4)), jnp.ones((2, 4))
    before = step.plan(w, step.init(w), x)
    with jax.default_matmul_precision("high"):
        assert step.plan(w, step.init(w), x) is not before
    assert step.plan(w, step.init(w), x) is before


def test_a_report_and_a_call_share_one_trace():
    model = Model()
    step = ipujax.train_step(model.loss, SGD)
    step.report(WEIGHT, step.init(WEIGHT), BATCH)
    loss_of(step)
    assert model.traces == 1


def test_steps_share_traces_only_while_their_owner_says_so():
    model = Model()

    def plan(**options):
        step = ipujax.train_step(model.loss, SGD, **options)
        step.plan(WEIGHT, step.init(WEIGHT), BATCH)

    with shared_traces():
        plan()
        plan(system="gc200")
    assert model.traces == 1
    plan()
    assert model.traces == 2
