"""The PopTorch text describes the run that was tuned. It runs here on a mock, which records its calls."""

from unittest.mock import MagicMock, call

import jax
import jax.numpy as jnp
import optax
import pytest

import ipujax
from ipujax.analysis.tuning import poptorch, tune_config
from ipujax.train import RunConfig, workload

STAGES = "layer_1", "layer_2", "layer_3"
# The keywords of each class in python/optim.py of graphcore/poptorch, less those that torch alone uses.
COMMON = {"lr", "weight_decay", "loss_scaling", "accum_type"}
MOMENTS = {"betas", "eps", "first_order_momentum_accum_type", "second_order_momentum_accum_type"}
KEYWORDS = {
    "SGD": COMMON | {"momentum", "use_combined_accum", "velocity_accum_type", "max_grad_norm"},
    "Adam": COMMON | MOMENTS | {"max_grad_norm"},
    "AdamW": COMMON | MOMENTS | {"max_grad_norm", "bias_correction"},
    "LAMB": COMMON | MOMENTS | {"max_weight_norm", "bias_correction"},
}


def text_of(dtype="float32", checkpoint=False, run=None, **options):
    def layer(w, x):
        return jnp.tanh(x @ w)

    def loss(params, x):
        for name in params:
            x = (jax.checkpoint(layer) if checkpoint else layer)(params[name], x)
        return x.astype(jnp.float32).mean()

    options = {"system": ipujax.system("bow", tiles=4, ipus=256), "stages": ()} | options
    step = ipujax.train_step(loss, optax.adam(1e-3), **options)
    params = {f"layer_{i}": jax.ShapeDtypeStruct((8, 8), dtype) for i in range(4)}
    rows = options.get("replicas", 1) * options.get("micro_batches", 1)
    plan = step.plan(params, jax.eval_shape(step.init, params), jax.ShapeDtypeStruct((rows, 8), dtype))
    return poptorch.settings(plan, options, run)


def executed(text):
    names = {name: MagicMock() for name in ("poptorch", "popart", "torch", "model", "dataset")}
    for number, mode in enumerate(("NoRecompute", "Standard", "Pipeline")):
        setattr(names["popart"].RecomputationType, mode, number)
    exec(text, after := dict(names))
    return names["poptorch"], after["opts"], names["model"]


def test_a_run_carries_its_precision_optimizer_and_recomputation():
    settings = dict(
        precision="float16-sr", loss_scale=512, recompute_layers=True, optimizer="adamw", clip_norm=2
    )
    sizes = dict(batch_size=2, micro_batch_size=2, sequence_length=8, vocab_size=32, layers=1, hidden=8)
    best = tune_config("bert", keep=1, progress=False, learning_rate=0.003, **settings, **sizes).best
    library, opts, model = executed(best.poptorch)
    model.half.assert_called_once_with()
    opts.Precision.enableStochasticRounding.assert_called_once_with(True)
    assert opts._Popart.set.mock_calls == [call("autoRecomputation", 1)]
    given = library.optim.AdamW.call_args.kwargs
    assert (given["lr"], given["loss_scaling"], given["max_grad_norm"]) == (0.003, 512, 2)


@pytest.mark.parametrize("name", KEYWORDS)
def test_each_optimizer_gets_its_own_arguments(name):
    run = RunConfig(optimizer=name.lower(), clip_norm=2, layers=1, hidden=64, vocab_size=32)
    text = text_of("float16", run=run, micro_batches=2, loss_scale=8)
    given = getattr(executed(text)[0].optim, name).call_args.kwargs
    assert given.keys() <= KEYWORDS[name]
    assert "accum_type=torch.float16" in text
    assert given.get("max_grad_norm") == 2 or "# clip_norm=2" in text
    if name != "SGD":  # the first update of a gradient g is in proportion to g / (g + eps)
        optimizer, params = workload(run).optimizer, jnp.ones(2)
        gradients = jnp.array([1, given["eps"]])
        large, small = optimizer.update(gradients, optimizer.init(params), params)[0].tolist()
        assert small / large == pytest.approx(0.5, rel=1e-3)


def test_a_plain_step_gets_nothing_that_it_did_not_have():
    text = text_of()
    assert not any(word in text for word in ("half", "Round", "ecomput", "caling", "carried", "poprun"))


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"dtype": "float16"}, "\nmodel = model.half()"),
        ({"dtype": "float16"}, "# If you call the step with rounding_key"),
        ({"dtype": "bfloat16"}, "# PopTorch has no bfloat16"),
        ({"dtype": "float16"}, "accum_type=torch.float16"),
        ({}, "accum_type=torch.float32"),
        ({"loss_scale": 128}, "loss_scaling=128.0"),
        ({"loss_scale": "auto"}, "\nopts.Training.setAutomaticLossScaling(True)"),
        ({"overflow": "nan"}, "# overflow='nan'"),
        ({"weight": jnp.sum, "micro_batches": 2}, "whatever their weight"),
        ({"replicas": 3}, "reserves 4 IPUs for the 3 in use"),
        ({"replicas": 3, "stages": STAGES[:2], "micro_batches": 5}, "reserves 16 IPUs for the 9 in use"),
        ({"replicas": 3, "system": ipujax.system("bow", ipus=3)}, "more than the system has"),
        ({"replicas": 32, "stages": STAGES}, "--num-instances 2 --num-replicas 32"),
        ({"replicas": 33, "stages": STAGES[:1]}, "--num-instances 3 --num-replicas 33"),
    ],
)
def test_each_setting_is_carried_or_named(options, wanted):
    text = text_of(**options)
    executed(text)
    assert wanted in text


@pytest.mark.parametrize(
    ("schedule", "micro_batches", "is_refused"),
    [("grouped", 6, True), ("interleaved", 6, True), ("interleaved", 7, False), ("sequential", 1, False)],
)
def test_poptorch_needs_its_own_count_of_micro_batches(schedule, micro_batches, is_refused):
    text = text_of(stages=STAGES, schedule=schedule, micro_batches=micro_batches)
    assert ("at least 7 micro-batches" in text) == is_refused


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ({}, 0),
        ({"recompute": True}, 2),
        ({"checkpoint": True}, 2),
        ({"recompute": True, "schedule": "sequential"}, 1),
    ],
)
def test_a_pipeline_sets_recomputation_once(options, mode):
    _, opts, _ = executed(text_of(stages=STAGES, micro_batches=8, **options))
    assert opts._Popart.set.mock_calls == [call("autoRecomputation", mode)]


def test_an_option_without_a_counterpart_is_named():
    def loss(w, mean, x):
        return (w * x).sum(), mean + x.mean()

    one = jnp.ones(())
    best = ipujax.tune(loss, optax.sgd(0.1), one, jnp.ones(1), state=one, keep=1, progress=False).best
    assert "# has_state=True is not carried over." in best.poptorch


@pytest.mark.parametrize("is_sharded", [True, False])
def test_optimizer_sharding_and_io_tiles_are_carried_over(is_sharded):
    system = ipujax.system("bow", ipus=2, io_tiles=32)
    text = text_of(system=system, replicas=2, shard_optimizer=is_sharded)
    assert f"useReplicatedTensorSharding({is_sharded})" in text and "carried" not in text
    executed(text)[1].TensorLocations.numIOTiles.assert_called_once_with(32)
