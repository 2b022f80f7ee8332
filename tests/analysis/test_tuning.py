"""The tuner against trying every configuration, on chips small enough that memory decides."""

import itertools
import json
import shlex

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipujax
from ipujax.analysis.tuning import budget, load_options, tune_config
from ipujax.cli import main
from ipujax.train import RunConfig, estimate

WIDTH, LAYERS, ROWS = 128, 4, 64
ADAM = optax.adam(1e-3)
# Weights and gradients take 64 KiB a tile, and Adam as much again.
SMALL = ipujax.system("bow", ipus=4, tiles=8, tile_bytes=60 * 1024)


def shape(*dims, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(dims, dtype)


PARAMS = {f"layer_{i}": {"w": shape(WIDTH, WIDTH)} for i in range(LAYERS)}
BATCH = shape(ROWS, WIDTH)


def loss_fn(params, x):
    for i in range(LAYERS):
        x = jnp.tanh(x @ params[f"layer_{i}"]["w"])
    return (x * x).mean()


def tune(loss=loss_fn, params=PARAMS, batch=BATCH, *key, **options):
    return ipujax.tune(loss, ADAM, params, batch, *key, **{"system": SMALL, "progress": False} | options)


def report(loss=loss_fn, params=PARAMS, batch=BATCH, **options):
    step = ipujax.train_step(loss, ADAM, **options)
    return step.report(params, jax.eval_shape(step.init, params), batch)


def assert_same(one, other):
    assert one.fits and other.fits
    assert (one.step_seconds, one.stage_ipus) == (other.step_seconds, other.stage_ipus)
    np.testing.assert_array_equal(one.peak_bytes, other.peak_bytes)


def every_report(system, sizes, schedules=("grouped",), recomputes=(False,), batch=BATCH):
    cuts = [f"layer_{i}" for i in range(1, LAYERS)]
    for replicas, size, offload in itertools.product((1, 2, 4), sizes, (None, "optimizer")):
        for count in range(system.ipus // replicas if replicas * size <= batch.shape[0] else 0):
            for stages, schedule, recompute in itertools.product(
                itertools.combinations(cuts, count), schedules, recomputes
            ):
                yield report(
                    batch=batch,
                    system=system,
                    replicas=replicas,
                    micro_batches=batch.shape[0] // size // replicas,
                    stages=stages,
                    offload=offload,
                    schedule=schedule,
                    recompute=recompute,
                )


@pytest.fixture(scope="module")
def tuning():
    return tune()


@pytest.mark.slow
def test_the_best_is_as_fast_as_trying_everything(tuning):
    reports = list(every_report(SMALL, (4, 8, 16)))
    # The tuner always leaves a few bytes free.
    fastest = min(found.step_seconds for found in reports if found.peak_bytes.max() < SMALL.tile_bytes - 200)
    assert min(found.step_seconds for found in reports) < 0.9 * fastest, "memory should decide"
    assert tune(allow_doubtful=True).best.report.step_seconds <= 1.02 * fastest
    safest = min(found.step_seconds for found in reports if found.verdict == "fits")
    assert tuning.best.report.step_seconds <= 1.02 * safest
    assert {found.report.verdict for found in tuning.configurations} == {"fits"}


@pytest.mark.slow
@pytest.mark.parametrize(("kib", "rows"), [(44, 256), (90, 1024), (200, 16)])
def test_the_best_is_as_fast_as_trying_everything_with_other_room(kib, rows):
    system, batch = SMALL.replace(tile_bytes=kib * 1024), shape(rows, WIDTH)
    reports = every_report(system, (2, 4, 8, 16, 32, 64, 128), batch=batch)
    fastest = min(found.step_seconds for found in reports if found.fits)
    assert tune(system=system, batch=batch, allow_doubtful=True).best.report.step_seconds <= 1.02 * fastest


def test_a_doubtful_plan_wins_only_if_allowed_or_alone():
    fixed = {"micro_batch_size": 4, "memory_proportion": 0.03}
    resident = report(system=SMALL.replace(ipus=1), micro_batches=ROWS // 4, memory_proportion=0.03)
    tight = SMALL.replace(ipus=1, tile_bytes=int(1.05 * resident.peak_bytes.max()))

    cautious = tune(system=tight, **fixed)
    assert (cautious.best.report.verdict, cautious.best.options["offload"]) == ("fits", "optimizer")
    assert "allow_doubtful=True" in str(cautious)

    bold = tune(system=tight, allow_doubtful=True, **fixed)
    assert (bold.best.report.verdict, bold.best.options["offload"]) == ("doubtful", None)
    assert bold.best.samples_per_second > cautious.best.samples_per_second and not bold.notes

    alone = tune(system=tight, offload=None, **fixed)
    assert alone.best.report.verdict == "doubtful" and "beyond doubt" in alone.notes[0]


def test_each_configuration_gives_its_report_again(tuning, tmp_path):
    assert len(tuning.configurations) == 3
    for found in tuning.configurations:
        assert_same(report(**found.options), found.report)
        found.save(tmp_path / "options.yaml")
        assert_same(report(**load_options(tmp_path / "options.yaml")), found.report)
        assert found.micro_batch_size * found.options["micro_batches"] * found.options["replicas"] == ROWS
        busy_ipus = (found.report.peak_bytes.max(1) > 0).sum()
        assert found.ipu_seconds_per_sample == pytest.approx(busy_ipus * found.report.step_seconds / ROWS)
    rates = [found.samples_per_second for found in tuning.configurations]
    assert rates == sorted(rates, reverse=True)
    assert len({(c.micro_batch_size, c.options["replicas"]) for c in tuning.configurations}) == 3
    data = json.loads(json.dumps(tuning.to_dict()))
    assert [found["samples_per_second"] for found in data["configurations"]] == rates


def test_the_tuned_step_trains_as_plain_jax_does(tuning):
    random = np.random.default_rng(0)
    params, batch = jax.tree.map(lambda x: random.normal(0, 0.1, x.shape).astype("float32"), (PARAMS, BATCH))
    step = ipujax.train_step(loss_fn, ADAM, **tuning.best.options, execution="fused")
    np.testing.assert_allclose(step(params, step.init(params), batch)[2], loss_fn(params, batch), rtol=1e-4)


def test_given_options_are_held_fixed():
    fixed = dict(replicas=1, schedule="interleaved", recompute=True, offload=None, memory_proportion=0.1)
    stages = ("layer_1", "layer_2", "layer_3")
    tuning = tune(micro_batch_size=4, stages=stages, **fixed)
    (found,) = tuning.configurations
    assert fixed.items() <= found.options.items()
    assert (found.micro_batch_size, found.options["stages"]) == (4, stages)
    assert not any("batch statistics" in note for note in tuning.notes)

    lines = found.poptorch.splitlines()
    compile(found.poptorch, "settings", "exec")
    assert "opts.Training.gradientAccumulation(16)" in lines
    assert "poptorch.BeginBlock(model.get_submodule('layer_2'), ipu_id=2)" in lines
    assert 'opts.setAvailableMemoryProportion({"IPU0": 0.1, "IPU1": 0.1, "IPU2": 0.1, "IPU3": 0.1})' in lines
    assert "RecomputationType.Pipeline" in found.poptorch and "no interleaved schedule" in found.poptorch
    assert lines[-1].endswith("batch_size=4)")


def test_options_that_are_not_searched_are_carried_saved_and_translated(tmp_path):
    given = dict(device_iterations=8, batch_on_chip=True, shard_optimizer=False, memory_margin=0.3)
    roomy = SMALL.replace(ipus=2, tile_bytes=2**18)
    best = tune(system=roomy, micro_batch_size=8, keep=1, **given).best
    best.save(tmp_path / "options.yaml")
    saved = load_options(tmp_path / "options.yaml")
    assert given.items() <= saved.items()
    assert_same(report(**saved), best.report)
    assert best.report.peak_bytes.max() <= 0.7 * roomy.tile_bytes
    assert "opts.deviceIterations(8)" in best.poptorch and "register_buffer" in best.poptorch


def test_a_loss_may_name_the_replicas():
    def synchronised(w, x):
        return jnp.square(x @ w - jax.lax.pmean((x @ w).mean(), "batch")).mean()

    args = synchronised, shape(8, 8), shape(4, 8)
    best = tune(*args, axis_name="batch", micro_batch_size=2, keep=1).best
    assert_same(report(*args, **best.options), best.report)


def test_a_margin_that_cannot_be_kept_is_noted():
    tuning = tune(lambda w, x: (x @ w).mean(), shape(8, 8), shape(1, 8), memory_margin=0.999, keep=1)
    assert tuning.best.report.fits and "keeps memory_margin=0.999" in tuning.notes[0]


def test_stashes_that_overflow_are_recomputed_or_interleaved():
    def widening(params, x):
        for i in range(LAYERS):
            x = jnp.sin(jnp.sin(jnp.sin(jnp.sin(x @ params[f"layer_{i}"]["w"]))))
        return x.mean()

    batch, options = shape(1024, WIDTH), dict(system=SMALL, replicas=1, micro_batches=32)
    assert not report(widening, batch=batch, offload="optimizer", **options).fits
    best = tune(widening, batch=batch, keep=1, **options).best
    assert best.options["recompute"] or best.options["schedule"] == "interleaved"
    assert best.options["schedule"] != "sequential"


def test_markers_are_kept():
    def marked(params, x):
        for i in range(LAYERS):
            with ipujax.virtual_graph(i // 2):
                x = jnp.tanh(x @ params[f"layer_{i}"]["w"])
        return x.mean()

    tuning = tune(marked, keep=1, shards=1)
    assert tuning.best.report.stage_ipus == (0, 1)
    assert any("markers" in note for note in tuning.notes)
    assert "Nothing fits" in tune(marked, system=SMALL.replace(tile_bytes=8 * 1024), shards=1).obstacle
    with pytest.raises(ValueError, match="takes 2 IPUs"):
        tune(marked, system=SMALL.replace(ipus=1))


def test_a_scan_over_layers_with_a_tied_table_is_split():
    def scanned(params, tokens):
        x, _ = jax.lax.scan(
            lambda x, w: (jnp.tanh(x @ w), None), params["table"][tokens], params["layers"]["w"]
        )
        return (x @ params["table"].T).mean()

    params = {"table": shape(WIDTH, WIDTH), "layers": {"w": shape(6, WIDTH, WIDTH)}}
    batch = shape(ROWS, dtype=jnp.int32)
    system = SMALL.replace(tile_bytes=2**17)
    best = tune(scanned, params, batch, micro_batch_size=2, replicas=1, keep=1, system=system).best
    assert best.options["stages"][-1] in {f"layers/{layer}" for layer in range(1, 6)}
    assert_same(report(scanned, params, batch, **best.options), best.report)


def test_a_tied_head_returns_to_the_first_ipu():
    def tied(params, tokens):
        x = params["table"][tokens]
        for i in range(LAYERS):
            x = jax.checkpoint(lambda w, x: jnp.tanh(x @ w))(params[f"layer_{i}"]["w"], x)
        return (x @ params["table"].T).mean()

    params, batch = PARAMS | {"table": shape(WIDTH, WIDTH)}, shape(ROWS, dtype=jnp.int32)
    best = tune(tied, params, batch, micro_batch_size=2, keep=1, system=SMALL.replace(tile_bytes=80_000)).best
    assert len(best.report.stage_ipus) > 2 and best.report.stage_ipus[-1] == 0
    assert "with ipu_id=0" in best.poptorch and "recomputationCheckpoint" in best.poptorch
    assert_same(report(tied, params, batch, **best.options), best.report)


def test_state_key_and_an_odd_batch():
    def normed(params, mean, x, key):
        x = x @ params["w"] + jax.random.normal(key, x.shape)
        return jnp.square(x - x.mean(0)).mean(), 0.9 * mean + 0.1 * x.mean(0)

    params, key = {"w": shape(8, 8)}, jax.random.key(0)
    tuning = tune(normed, params, shape(1, 8), key, state=shape(8), batch_size=21, keep=1)
    best = tuning.best
    assert best.micro_batch_size * best.options["micro_batches"] * best.options["replicas"] == 21
    assert any("batch statistics" in note and "has state" in note for note in tuning.notes)
    step = ipujax.train_step(normed, ADAM, **best.options)
    assert_same(
        step.report(params, shape(8), jax.eval_shape(step.init, params), shape(21, 8), key), best.report
    )


@pytest.mark.slow
def test_the_smallest_system_fits_and_half_of_it_does_not():
    tuning = tune(smallest=True, keep=1, system=SMALL.replace(ipus=1, tile_bytes=44 * 1024))
    assert tuning.system.ipus == 4 and tuning.best.report.fits
    assert not any(found.fits for found in every_report(tuning.system.replace(ipus=2), (1,), ["sequential"]))


def test_weights_are_streamed_as_a_last_resort():
    deep = {f"layer_{i}": {"w": shape(64, 64)} for i in range(16)}

    def loss(params, x):
        for layer in params.values():
            x = jnp.tanh(x @ layer["w"])
        return x.mean()

    best = tune(loss, deep, shape(16, 64), system=SMALL.replace(ipus=1), keep=1).best
    assert best.options["offload"] == "auto" and best.micro_batch_size > 1
    assert_same(report(loss, deep, shape(16, 64), **best.options), best.report)


def test_when_nothing_fits_it_says_what_is_in_the_way():
    tuning = tune(system=SMALL.replace(ipus=1), offload=None)
    assert not tuning.configurations
    for words in (
        "Nothing fits",
        "optimizer state",
        "params/layer_",
        "let the tuner choose offload",
    ):
        assert words in str(tuning)
    assert "smaller micro-batches" not in str(tuning)
    with pytest.raises(ValueError, match="Nothing fits"):
        _ = tuning.best


def test_more_ipus_are_not_advised_for_one_huge_tensor():
    tuning = tune(lambda w, x: (x @ w).mean(), shape(WIDTH, 4096), shape(1, WIDTH))
    assert "must be cut over more IPUs" in tuning.obstacle and "a split over" not in tuning.obstacle


def test_a_table_larger_than_an_ipu_gets_shards():
    def lookup(params, ids):
        return jnp.tanh(params["table"][ids] @ params["w"]).mean()

    args = lookup, {"table": shape(2304, 32), "w": shape(32, 32)}, shape(ROWS, dtype=jnp.int32)
    best = tune(*args, keep=1).best
    assert best.options["shards"] == best.report.shards == best.ipus == 4
    assert best.options["schedule"] != "phased"
    assert_same(best.report, report(*args, **best.options))


@pytest.mark.slow
def test_streamed_weights_get_the_best_phased_layout():
    def deep(weights, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0].mean()

    args = deep, shape(32, WIDTH, WIDTH), shape(16, WIDTH)
    best = tune(*args).best
    phased = {"system": SMALL, "schedule": "phased", "recompute": True}
    layouts = ({"shards": 4 // r, "replicas": r, "micro_batches": n} for r in (1, 2, 4) for n in (1, 4))
    times = [each.step_seconds for layout in layouts if (each := report(*args, **phased, **layout)).fits]
    assert best.report.step_seconds <= 1.02 * min(times)
    assert_same(best.report, report(*args, **best.options))


def test_a_doubtful_phased_layout_is_tightened_and_not_dropped():
    def deep(weights, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0].mean()

    args = deep, shape(8, 256, 256), shape(512, 256)
    phased = {"schedule": "phased", "recompute": True, "micro_batches": 1}
    tight = SMALL.replace(ipus=1, tiles=64, tile_bytes=128 * 1024)
    assert report(*args, system=tight, **phased).verdict == "doubtful"
    best = tune(*args, system=tight, **phased).best
    assert best.report.verdict == "fits" and best.options["memory_proportion"] < 0.6


def test_a_functions_own_mesh_is_kept():
    mesh = jax.sharding.AbstractMesh((2,), ("model",), (jax.sharding.AxisType.Auto,))
    by_columns = jax.NamedSharding(mesh, jax.P(None, "model"))
    best = tune(lambda p, x: loss_fn(jax.lax.with_sharding_constraint(p, by_columns), x), keep=1).best
    assert (best.report.shards, best.options["shards"]) == (2, 1)


@pytest.mark.parametrize("seconds", [1, 25, 45])
def test_the_budget_is_honoured(monkeypatch, capsys, seconds):
    """On a clock that only the search's own steps advance."""
    now, spending = [0.0], budget.SearchBudget.spending

    def costly(self, step):
        with spending(self, step):
            yield
            now[0] += {"TRACE": 5, "REPORT": 6, "AUTOMATIC_SPLIT": 15}[step.name]

    monkeypatch.setattr(budget, "monotonic", lambda: now[0])
    monkeypatch.setattr(budget.SearchBudget, "spending", budget.contextlib.contextmanager(costly))
    tuning = tune(budget_seconds=seconds, progress=True)
    assert tuning.search_seconds <= max(seconds, 5), "nothing can predict the first step"
    assert bool(tuning.configurations) == (seconds > 1)
    assert f"budget of {seconds} s" in str(tuning)
    assert f"of {seconds} s] trace" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (dict(micro_batch_size=7), ValueError, "no layout .* has batch_size=64, micro_batch_size=7"),
        (dict(replicas=8), ValueError, "on the 4 IPUs"),
        (dict(replicas=1.5), TypeError, "replicas must be a whole number"),
        (dict(batch_size=0), ValueError, "batch_size must be at least 1"),
        (dict(budget_seconds=-1), ValueError, "budget_seconds must be above 0"),
        (dict(keep=0), ValueError, "keep must be at least 1"),
        (dict(schedule="1f1b"), ValueError, "schedule must be one of"),
        (dict(sytem="bow"), TypeError, "did you mean 'system'"),
        (dict(stages=["nowhere"]), ValueError, "names no module"),
        (dict(has_state=True, offload="all"), ValueError, "offload must be one of"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        tune(**options)


@pytest.mark.slow
def test_a_run_configuration_is_saved_whole(tmp_path):
    sizes = dict(pack_nodes=64, pack_edges=128, pack_graphs=4, node_features=8, outputs=2, layers=2)
    config = RunConfig(
        model="gcn", task="graph", system="bow-pod4", micro_batch_size=1, micro_batches=8, **sizes
    )
    best = tune_config(config, keep=1, progress=False).best
    best.save(tmp_path / "tuned.yaml")
    assert_same(estimate(str(tmp_path / "tuned.yaml")), best.report)
    assert RunConfig.load(tmp_path / "tuned.yaml").batch_size == 8
    assert best.samples_per_second > estimate(config).samples_per_second


@pytest.mark.slow
def test_a_tuned_bert_is_estimated_alike(tmp_path, capsys):
    sizes = "--layers 2 --hidden 64 --sequence-length 16 --batch-size 8 --steps 1 --execution fused"
    system, saved = "{base: bow, ipus: 2}", str(tmp_path / "tuned.yaml")
    arguments = ["--system", system, "--micro-batch-size", "2", "--replicas", "1", "--save", saved]
    assert main(["tune", "bert", *sizes.split(), "--vocab-size", "256", *arguments, "--json"]) == 0
    best = json.loads(capsys.readouterr().out)["configurations"][0]
    assert estimate(saved).step_seconds == best["step_seconds"]
    assert RunConfig.load(saved).to_dict() == best["run_config"]


def test_the_command_on_a_users_function(tmp_path, capsys):
    (tmp_path / "model.py").write_text(
        "import jax, optax\n"
        "def build():\n"
        "    w, x = (jax.ShapeDtypeStruct((n, 256), 'float32') for n in (256, 16))\n"
        "    return (lambda w, x: (x @ w).mean()), optax.sgd(0.1), w, x\n"
    )
    target = f"{tmp_path / 'model.py'}:build"
    assert main(["tune", target, "--system", "bow-pod4", "--replicas", "4", "--quiet", "--keep", "1"]) == 0
    out, err = capsys.readouterr()
    assert not err and "IPU-seconds a sample" in out
    flags = next(line for line in out.splitlines() if "--replicas 4" in line)
    assert main(["estimate", target, *shlex.split(flags), "--json"]) == 0
    assert f"{json.loads(capsys.readouterr().out)['samples_per_second']:,.0f} samples/s" in out

    assert main(["tune", target, "--system", "{base: gc2, tiles: 1}", "--json", "--quiet"]) == 1
    assert "Nothing fits" in json.loads(capsys.readouterr().out)["obstacle"]
    assert main(["tune", target, "--save", str(tmp_path / "no" / "such.yaml")]) == 1
    assert "must be a file in a directory that exists" in capsys.readouterr().err
    assert main(["tune", target, "--layers", "3"]) == 1
    assert "layers cannot apply" in capsys.readouterr().err
