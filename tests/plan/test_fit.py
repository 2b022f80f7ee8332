"""The automatic split, against trying every split."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import assert_close, chip, normal, typed

import ipujax

ADAM = optax.adam(1e-3)


def mlp(params, x):
    for name in sorted(params):
        x = jnp.tanh(x @ params[name]["w"])
    return (x**2).mean()


class Case:
    """A seeded model, with tiles so small that memory often decides the split."""

    def __init__(self, seed):
        draw = np.random.default_rng(seed)
        widths = draw.choice([64, 256, 512, 1024], draw.integers(5, 7)).tolist()
        self.params = {f"l{i}": {"w": typed(*shape)} for i, shape in enumerate(itertools.pairwise(widths))}
        self.is_call = seed % 4 == 3
        self.options = {}
        if not self.is_call:
            self.options = {
                "micro_batches": int(draw.choice([2, 8, 32])),
                "schedule": str(draw.choice(["grouped", "grouped", "interleaved", "sequential"])),
                "recompute": bool(draw.integers(2)),
                "offload": [None, None, "optimizer"][draw.integers(3)],
            }
        self.batch = typed(int(draw.choice([8, 64])) * self.options.get("micro_batches", 1), widths[0])
        weight_bytes = sum(4 * a * b for a, b in itertools.pairwise(widths))
        held_bytes = weight_bytes * (2 if self.is_call else 4)
        self.tile_bytes = 16_000 + int(held_bytes / 32 * draw.choice([0.6, 0.8, 1.2, 3]))

    def report(self, ipus, **options):
        options |= {"system": ipujax.system("bow", tiles=32, tile_bytes=self.tile_bytes, ipus=ipus)}
        if self.is_call:
            return ipujax.jit(jax.grad(mlp), **options).report(self.params, self.batch)
        step = ipujax.train_step(mlp, ADAM, **self.options, **options)
        return step.report(self.params, jax.eval_shape(ADAM.init, self.params), self.batch)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(8), 45])
def test_the_automatic_split_is_within_a_tenth_of_the_best(seed):
    case = Case(seed)
    layers = sorted(case.params)[1:]
    every = (
        case.report(3, stages=cuts) for count in range(3) for cuts in itertools.combinations(layers, count)
    )
    fitting = [report for report in every if report.fits]
    if case.is_call and fitting and len(fitting[0].stage_ipus) == 1:  # a call takes one IPU if that is enough
        fitting = fitting[:1]
    auto = case.report(3)
    assert auto.fits >= bool(fitting)
    assert auto.step_seconds <= 1.1 * min((report.step_seconds for report in fitting), default=np.inf)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_more_ipus_never_lose_a_fit_or_time(seed):
    reports = [Case(seed).report(ipus) for ipus in (1, 2, 3, 4, 8)]
    for fewer, more in itertools.pairwise(reports):
        assert not fewer.fits or (more.fits and more.step_seconds <= fewer.step_seconds * (1 + 1e-9))


def test_the_update_counts():
    """Two light layers in front of a heavy update: only the update gains from a second IPU."""
    params = {f"l{i}": {"w": typed(2048, 2048)} for i in range(2)}
    step = ipujax.train_step(mlp, optax.lamb(1e-3), system="bow-pod4")
    assert step.report(params, jax.eval_shape(step.init, params), typed(1, 2048)).stage_ipus == (0, 1)


def scanned(layers, x):
    def layer(x, weights):
        x = jnp.tanh(x @ weights["w"] + weights["b"])
        return x, x.sum(1)

    x, sums = jax.lax.scan(layer, x, layers)
    return (x**2).mean() + sums.mean()


LAYERS = {"w": normal(6, 128, 128) / 11, "b": normal(6, 128)}


@pytest.mark.parametrize("execution", ["tiles", "strict"])
@pytest.mark.parametrize("stages", ["auto", ["layers/2", "layers/5"]])
def test_jit_cuts_a_scan_with_its_gradient_and_its_update(stages, execution):
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1, 0.9))

    def train(params, opt_state, x):
        updates, opt_state = optimizer.update(jax.grad(scanned)(params["layers"], x), opt_state)
        return {"layers": optax.apply_updates(params["layers"], updates)}, opt_state

    args = {"layers": LAYERS}, optimizer.init(LAYERS), normal(4, 128)
    system = chip(4, tile_bytes=250_000, ipus=4)
    assert not ipujax.jit(train, system=system, donate_argnums=(0, 1), stages=[]).report(*args).fits
    step = ipujax.jit(train, system=system, donate_argnums=(0, 1), stages=stages, execution=execution)
    report = step.report(*args)
    copies = [each for each in report.plan.supersteps if each.name == "link copy"]
    assert report.fits and max(each.results[0].size for each in copies) <= 4 * 128  # no weight moves
    wanted = jax.jit(train)(*args)
    assert_close(step(*args), wanted)


def test_jit_cuts_a_scan_over_weights_that_it_closes_over():
    step = ipujax.jit(lambda x: scanned(LAYERS, x), system=chip(2, tile_bytes=130_000, ipus=4))
    assert len(step.report(normal(4, 128)).stage_ipus) > 1
    assert_close(step(normal(4, 128)), scanned(LAYERS, normal(4, 128)))


def test_jit_shares_out_the_weights_inside_a_loop():
    params = {f"l{i}": {"w": normal(128, 128, seed=i) / 11} for i in range(6)}

    def fn(params, x):
        return jax.lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + mlp(params, s[1])), (0, x))[
            1
        ]

    system = chip(2, tile_bytes=130_000, ipus=4)
    assert ipujax.jit(fn, system=system, stages=["l2", "l4"]).report(params, normal(4, 128)).fits
    assert_close(ipujax.jit(fn, system=system)(params, normal(4, 128)), fn(params, normal(4, 128)))


def test_a_streamed_scan_fits_where_the_same_layers_unrolled_do():
    def layer(x, w):
        return x + jnp.tanh(x @ w["up"]) @ w["down"], None

    def unrolled(layers, x):
        for w in layers:
            x, _ = jax.checkpoint(layer)(x, w)
        return x.mean()

    def looped(layers, x):
        return jax.lax.scan(jax.checkpoint(layer), x, layers)[0].mean()

    one = {"up": typed(256, 1024), "down": typed(1024, 256)}
    stack = jax.tree.map(lambda w: typed(8, *w.shape), one)
    system = ipujax.system("bow", tiles=16, tile_bytes=300_000, ipus=2)
    for loss, params in ((unrolled, [one] * 8), (looped, stack)):
        step = ipujax.train_step(loss, optax.sgd(0.1), system=system, offload="auto", micro_batches=4)
        assert step.report(params, jax.eval_shape(step.init, params), typed(16, 256)).fits


def test_a_margin_is_kept_and_the_room_beside_it_is_used():
    args = typed(8, 256, 256), typed(512, 256)

    def layers(weights, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0].mean()

    def report(**options):
        system = ipujax.system("bow", tiles=64, tile_bytes=128 * 1024)
        step = ipujax.train_step(layers, ADAM, system=system, schedule="phased", recompute=True, **options)
        return step.report(args[0], jax.eval_shape(step.init, args[0]), args[1])

    kept = report(memory_margin=0.1)
    assert (report().verdict, kept.verdict) == ("doubtful", "fits")
    assert kept.step_seconds <= report(memory_proportion=0.15).step_seconds
    assert report(memory_margin=0.9).fits, "a margin that cannot be kept must not cost the fit"
