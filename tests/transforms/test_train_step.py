"""No split, schedule or count changes an update."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType
from oracle import assert_close, chip, devices, integers, normal, typed

import ipujax
from ipujax.graph.ir import Node

SYSTEM = chip(5, ipus=16)
OPTIMIZER = optax.chain(
    optax.trace(0.5), optax.clip_by_global_norm(0.5), optax.sgd(0.1)
)  # it keeps the gradient


def plain_update(loss_fn, params, batch, micro_batches, key=None):
    def mean_loss(params):
        cut = jax.tree.map(lambda x: x.reshape(micro_batches, -1, *x.shape[1:]), batch)
        keys = (
            [] if key is None else [jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(micro_batches))]
        )
        return jax.lax.map(lambda micro_batch: loss_fn(params, *micro_batch), (cut, *keys)).mean()

    @jax.jit
    def update(params):
        loss, grads = jax.value_and_grad(mean_loss)(params)
        updates, state = OPTIMIZER.update(grads, OPTIMIZER.init(params), params)
        return optax.apply_updates(params, updates), state, loss

    return update(params)


def assert_same_update(loss_fn, params, batch, key=None, **options):
    step = ipujax.train_step(loss_fn, OPTIMIZER, **{"system": SYSTEM} | options)
    micro_batches, args = (
        options.get("replicas", 1) * options.get("micro_batches", 1),
        (params, step.init(params), batch, key),
    )
    assert_close(step(*args), plain_update(loss_fn, params, batch, micro_batches, key))
    return step.report(*args)


def tied(ipus=None):
    def loss(params, ids, key=None):
        places = map(ipujax.virtual_graph, ipus) if ipus else iter(contextlib.nullcontext, None)
        table = params["table"].astype(jnp.float32)
        with next(places):
            x = first = table[ids]
        for i, w in enumerate(params["layers"]):
            with next(places):
                x = jax.checkpoint(lambda x, w: jnp.tanh(x @ w))(x, w) + first * (i == 1)
                x = x if key is None else x * jax.random.bernoulli(jax.random.fold_in(key, i), 0.8, x.shape)
        with next(places):
            return jax.nn.logsumexp(x @ table.T, -1).mean() + 0.01 * sum(
                (w**2).sum() for w in params["layers"]
            )

    return loss


TIED = {"table": normal(19, 9), "layers": [normal(9, 9, seed=i) / 3 for i in range(2)], "unused": normal(3)}


@settings(max_examples=settings.default.max_examples * 2 // 3)
@given(
    st.lists(st.integers(0, 3), min_size=4, max_size=4),
    st.sampled_from(["grouped", "interleaved", "sequential"]),
    st.sampled_from([5, 1, 2, 9]),
    st.integers(1, 3),
    st.booleans(),
    st.sampled_from([None, "optimizer"]),
)
def test_random_splits_schedules_and_counts(ipus, schedule, micro_batches, replicas, recompute, offload):
    options = {
        "schedule": schedule,
        "micro_batches": micro_batches,
        "replicas": replicas,
        "recompute": recompute,
    }
    ids = integers(0, 19, 2 * micro_batches * replicas, 3)
    report = assert_same_update(tied(ipus), TIED, ids, jax.random.key(1), offload=offload, **options)
    assert report.stage_ipus == tuple(ipu for i, ipu in enumerate(ipus) if ipus[i - 1 : i] != [ipu])


def test_cuts_by_name_bring_a_tied_head_home():
    report = assert_same_update(
        tied(), TIED, integers(0, 19, 6, 3), stages=["layers/0", "layers/1"], micro_batches=3
    )
    assert report.stage_ipus == (0, 1, 2, 0)


def test_parameters_are_never_stashed_and_rings_have_their_depth():
    step = ipujax.train_step(tied([0, 1, 2, 0]), OPTIMIZER, system=SYSTEM, micro_batches=20)
    pipeline = step.plan(TIED, step.init(TIED), typed(40, 3, dtype=jnp.int32)).pipeline
    rings = {(ring.value.shape, ring.ipu): pipeline.depth(ring) for ring in pipeline.spans}
    assert all(shape[:2] in ((2, 3), ()) for shape, _ in rings) and max(rings.values()) == 7


def scanned(params, x, reverse=False):
    def layer(x, weights):
        w, bias = weights
        return jnp.tanh(x @ w.astype(x.dtype) + bias), x.mean()

    x, means = jax.lax.scan(
        layer, x @ params["input"], (params["layers"], jnp.arange(8.0) / 9), reverse=reverse
    )
    return (x**2).mean() + means @ jnp.arange(8.0)


@pytest.mark.parametrize(("reverse", "wrap"), [(False, jax.checkpoint), (True, lambda fn: fn)])
def test_a_scan_over_layers_is_cut_between_its_iterations(reverse, wrap):
    params = {"input": normal(4, 9), "layers": normal(8, 9, 9) / 3}
    options = {"stages": ["layers/3", "layers/5"], "micro_batches": 3}
    report = assert_same_update(wrap(lambda p, x: scanned(p, x, reverse)), params, normal(6, 4), **options)
    assert report.stage_ipus == (0, 1, 2)


def through(weights, x, reverse=False):
    return (jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights, reverse=reverse)[0] ** 2).mean()


STACKED = normal(6, 9, 9) / 3
WAYS_TO_STACK = {
    "on another axis": (STACKED.swapaxes(0, 1), lambda w, x: through(w.swapaxes(0, 1), x)),
    "scaled": (STACKED, lambda w, x: through(w.mT * jnp.arange(1.0, 7)[:, None, None] / 3, x)),
    "with a penalty": (STACKED, lambda w, x: optax.tree.norm(w) / 9 + through(w, x) + abs(w).mean()),
    "from a list": (list(STACKED), lambda w, x: through(jnp.stack(w) / 2, x)),
}


@pytest.mark.parametrize("way", WAYS_TO_STACK)
def test_each_ipu_holds_only_its_own_layers_however_they_reach_the_scan(way):
    layers, loss = WAYS_TO_STACK[way]
    options = {"stages": ["layers/1", "layers/3"], "micro_batches": 2}
    report = assert_same_update(
        lambda p, x: loss(p["layers"], x), {"layers": layers}, normal(4, 9), **options
    )
    pipeline = report.plan.pipeline
    homes = pipeline.homes()
    assert np.bincount(list(homes.values()), [pipeline.values[port].size for port in homes]).tolist() == [
        81,
        162,
        243,
    ]
    assert not any("shared" in section.name for section in report.plan.sections)


def test_a_pipeline_cut_inside_a_scan_differentiates():
    piped = ipujax.pipeline(
        lambda p, x: through(p["layers"], x), system=SYSTEM, micro_batches=1, stages=["layers/2"]
    )
    got = jax.grad(lambda w: piped({"layers": w}, normal(4, 9)).sum())(STACKED)
    assert_close(got, jax.grad(through)(STACKED, normal(4, 9)))


def test_cuts_in_a_scan_bring_a_tied_head_home():
    def loss(params, ids):
        x = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), params["table"][ids], params["layers"])[0]
        return jax.nn.logsumexp(x @ params["table"].T, -1).mean()

    params = {"table": normal(11, 9), "layers": STACKED}
    assert assert_same_update(loss, params, integers(0, 11, 4), stages=["layers/3"]).stage_ipus == (0, 1, 0)


@pytest.mark.parametrize(
    "optimizer",
    [OPTIMIZER, optax.lars(1.0), optax.apply_if_finite(OPTIMIZER, 1)],
    ids=["clip", "lars", "cond"],
)
def test_stacked_layers_train_from_streaming_memory(optimizer):
    w, x, options = normal(16, 150, 150) / 12, normal(4, 150), {"system": chip(2), "micro_batches": 2}
    state = optimizer.init(w)
    assert not ipujax.train_step(through, optimizer, **options).report(w, state, x).fits
    updates, new_state = optimizer.update(jax.grad(through)(w, x), state, w)
    step = ipujax.train_step(through, optimizer, offload="auto", **options)
    assert_close(step(w, state, x)[:2], (w + updates, new_state))


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.checkpoint, jax.jit])
def test_the_automatic_split_shares_out_stacked_layers_and_their_optimizer_state(wrap):
    params, adam = {"input": typed(4, 3300), "layers": typed(8, 3300, 3300)}, optax.adam(0.1)
    args = params, jax.eval_shape(adam.init, params), typed(4096, 4)
    one, four = (
        ipujax.train_step(wrap(scanned), adam, system=s, micro_batches=64).report(*args)
        for s in ("bow", "bow-pod4")
    )
    assert not one.fits and four.fits and four.stage_ipus == (0, 1, 2, 3)


@pytest.mark.parametrize(
    "wrap", [jax.checkpoint, jax.jit, lambda fn: lambda p, x: jax.lax.map(lambda x: fn(p, x), x).sum()]
)
def test_stages_inside_a_call_or_a_short_scan(wrap):
    report = assert_same_update(wrap(tied([0, 1, 1, 2])), TIED, integers(0, 19, 4, 3), micro_batches=2)
    assert report.stage_ipus[:3] == (0, 1, 2)


def test_layers_that_call_one_checkpoint_are_differentiated_once_and_keep_their_names():
    @jax.checkpoint
    def layer(w, x, gain, key):
        return jnp.tanh(x @ w) * gain * jax.random.bernoulli(key, 0.8, x.shape), x.argmax()

    def loss(params, x, key):
        for i, w in enumerate(params):
            with ipujax.virtual_graph(i // 3), jax.named_scope(f"layer_{i}"):
                x, largest = layer(w, x, 1.0 + i, jax.random.fold_in(key, i))
        return x.var() * (1 + largest)

    params = [normal(5, 5, seed=i) / 3 for i in range(6)]
    with mock.patch.object(Node, "apply", autospec=True, side_effect=Node.apply) as applied:
        report = assert_same_update(loss, params, normal(4, 5), jax.random.key(0), system=chip(5, ipus=2))
    assert sum(call.args[0].name == "remat2" for call in applied.call_args_list) == 1
    products = [step.nodes[0].scope.path for step in report.plan.supersteps if step.name == "dot_general"]
    assert [products.count(f"layer_{i}") for i in range(1, 6)] == [4] * 5


def test_explicit_stages_share_an_ipu():
    def loss(params, x):
        for stage, (ipu, w) in enumerate(zip([2, 2, 0], params)):
            with ipujax.virtual_graph(ipu), ipujax.pipeline_stage(10 * stage):
                x = jnp.tanh(x @ w)
        return x.sum()

    params = [normal(5, 5, seed=i) for i in range(3)]
    assert assert_same_update(loss, params, normal(4, 5), micro_batches=4).stage_ipus == (2, 2, 0)


def test_a_gnn_on_stacked_packs_over_four_replicas():
    def pack(seed):
        edges = integers(0, 7, 2, 9, seed=seed)
        graph = jraph.GraphsTuple(
            normal(7, 3, seed=seed), None, *edges, np.ones(1, np.float32), *np.int32([[7], [9]])
        )
        return jraph.pad_with_graphs(graph, 10, 12, 2)

    def loss(w, packs):
        graph = jax.tree.map(lambda x: x[0], packs)
        x = jraph.GraphConvolution(lambda x: jnp.tanh(x @ w), add_self_edges=True)(graph).nodes
        return jnp.mean(x**2, where=jraph.get_node_padding_mask(graph)[:, None])

    packs = jax.tree.map(lambda *x: np.stack(x), *map(pack, range(8)))
    assert_same_update(loss, normal(3, 4), packs, replicas=4, micro_batches=2)
    with pytest.raises(ValueError, match="stack them"):
        assert_same_update(loss, normal(3, 4), pack(0), replicas=2)


def test_replicas_on_real_devices():
    ids, mesh = integers(0, 19, 32, 3), jax.make_mesh((2, 4), ("a", "b"), devices=devices(8))
    assert_same_update(
        tied([0, 1, 1, 0]), TIED, ids, jax.random.key(0), replicas=8, micro_batches=2, mesh=mesh
    )
    step = ipujax.train_step(tied(), OPTIMIZER, system=chip(5, ipus=16), replicas=16, mesh=mesh)
    assert "all_reduce" in step.lower(TIED, step.init(TIED), ids).as_text()


def token_loss(w, micro_batch):
    return (w * micro_batch["loss"] * micro_batch["scored"]).sum() / micro_batch["scored"].sum()


@pytest.mark.parametrize("options", [{"micro_batches": 3}, {"replicas": 3}])
def test_weights_give_the_whole_batchs_loss_and_skip_empty_micro_batches(options):
    step = ipujax.train_step(
        token_loss, optax.sgd(1), system=SYSTEM, weight=lambda p: p["scored"].sum(), **options
    )
    batch = {"loss": np.float32([[9], [1], [2]]), "scored": np.arange(100) < np.array([[0], [10], [100]])}
    w, _, loss = step(1.0, step.init(1.0), batch)
    assert (loss, 1 - w) == pytest.approx((210 / 110, 210 / 110))
    w, _, loss = step(1.0, step.init(1.0), batch | {"scored": np.zeros((3, 100), bool)})
    assert (loss, w) == (0, 1)


def test_float16_gradients_of_many_micro_batches_neither_overflow_nor_vanish():
    step = ipujax.train_step(
        lambda w, x: (w * x).astype(jnp.float32).sum(), optax.trace(0), micro_batches=512
    )
    w, x = np.zeros(2, np.float16), np.tile(np.float16([3000, 1e-5]), (512, 1))
    np.testing.assert_allclose(step(w, step.init(w), x)[1].trace, x[0], rtol=0.02)


def test_the_optimizer_is_given_the_loss():
    step = ipujax.train_step(lambda w, x: (w * x).sum() ** 2, optax.polyak_sgd(), micro_batches=2)
    assert step(2.0, step.init(2.0), np.ones(2, np.float32))[0] == pytest.approx(1)


def test_an_optimizer_that_takes_other_arguments_is_not_given_the_loss():
    sam = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.5))
    step, w = ipujax.train_step(lambda w, x: (w * x).sum(), sam), jnp.ones(1)
    assert_close(step(w, sam.init(w), w)[0], w + sam.update(w, sam.init(w), w)[0])


def test_a_line_search_is_refused_with_its_remedy():
    step, w = ipujax.train_step(lambda w, x: (w * x).sum() ** 2, optax.lbfgs()), jnp.ones(1)
    with pytest.raises(TypeError, match="line search runs the loss again; use linesearch=None"):
        step(w, step.init(w), jnp.ones((2, 1)))


def test_lookahead_takes_the_gradient_of_its_fast_weights():
    step = ipujax.train_step(lambda w, x: (w.fast * x).sum(), optax.lookahead(optax.sgd(1.0), 1, 0.25))
    w = optax.LookaheadParams.init_synced(jnp.ones(1))
    assert step(w, step.init(w), np.ones(1, np.float32))[0].slow[0] == 0.75


BASE = [normal(9, 9, seed=i) / 3 for i in range(3)]


def adapted(adapters, x, base=BASE):
    for ipu, (w, a) in enumerate(zip(base, adapters)):
        with ipujax.virtual_graph(ipu):
            x = jnp.tanh(x @ w + x @ a @ a.T)
    return x.mean()


def held_once(report):
    return [b.category for b in report.plan.memory.buffers if b.value and b.value.shape == (9, 9)]


def test_closed_over_weights_are_held_once_and_get_no_gradient():
    adapters = [normal(9, 2, seed=i) for i in range(3)]
    report = assert_same_update(adapted, adapters, normal(8, 9), micro_batches=2, replicas=2)
    assert held_once(report) == ["parameters"] * 3


def test_a_gradient_that_the_optimizer_ignores_is_not_made():
    def loss(params, x):
        return adapted(params["adapters"], x, params["base"])

    params, x = {"base": BASE, "adapters": [normal(9, 2, seed=i) for i in range(3)]}, normal(8, 9)
    optimizer = optax.selective_transform(optax.sgd(1.0), freeze_mask={"base": True, "adapters": False})
    step = ipujax.train_step(loss, optimizer, system=SYSTEM, micro_batches=2)
    moved = jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, x))
    assert_close(step(params, step.init(params), x)[0], moved | {"base": BASE})
    assert held_once(step.report(params, step.init(params), x)) == ["parameters"] * 3


def test_a_loss_may_keep_a_ref():
    def loss(w, x):
        total = jax.new_ref(x * w)
        total[...] += jnp.sin(w)
        return total[...].sum()

    assert_same_update(loss, normal(3), normal(4, 3), micro_batches=2)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_arguments_that_are_sharded_over_real_devices(kind):
    mesh, w, x = (
        jax.make_mesh((8,), ("rows",), (kind,), devices=devices(8)),
        normal(6, 9, 9) / 3,
        normal(16, 9),
    )
    loss, gradient = jax.value_and_grad(through)(w, x)
    x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))
    assert_close(ipujax.pipeline(through, system=SYSTEM, micro_batches=2)(w, x).mean(), loss)
    with jax.set_mesh(mesh):
        assert_close(ipujax.jit(jax.grad(through), system=SYSTEM)(w, x), gradient)
        for options in ({"micro_batches": 2}, {"replicas": 8, "mesh": mesh}):
            step = ipujax.train_step(through, optax.sgd(1.0), system=SYSTEM, **options)
            assert_close(w - step(w, step.init(w), x)[0], gradient)


def half_loss(w, x):
    return (w.astype(jnp.float16) * x).astype(jnp.float32).sum() * 2.0**-30


def test_loss_scaling_saves_small_gradients():
    def gradient(loss_scale):
        step = ipujax.train_step(half_loss, optax.trace(0), loss_scale=loss_scale)
        return step(jnp.ones(1), step.init(jnp.ones(1)), np.ones(1, np.float16))[1].trace[0]

    assert gradient(None) == 0 and gradient(2.0**20) == 2.0**-30


def test_the_automatic_scale_rises_and_skips_an_overflow():
    step, w = ipujax.train_step(half_loss, optax.sgd(1.0), loss_scale="auto"), jnp.zeros(1)
    w, state, _ = step(w, step.init(w), np.ones(1, np.float16))
    assert (w[0], state.scale) == (-(2.0**-30), 2048)
    after, state, _ = step(w, state, np.full(1, np.inf, np.float16))
    assert (after[0], state.scale) == (w[0], 1024)


def test_pipelined_inference_joins_outputs_and_differentiates():
    def fn(params, x):
        for ipu, w in enumerate(params):
            with ipujax.virtual_graph(ipu):
                x = jnp.tanh(x @ w)
        return x

    args, piped = (
        ([normal(5, 5, seed=i) for i in range(3)], normal(12, 5)),
        ipujax.pipeline(fn, system=SYSTEM, micro_batches=3, replicas=2),
    )
    assert_close(piped(*args), fn(*args))
    assert_close(*(jax.grad(lambda p, f=f: f(p, args[1]).sum())(args[0]) for f in (piped, fn)))
    report = piped.report(*args)
    assert report.latency_seconds < report.step_seconds == pytest.approx(12 / report.samples_per_second)


def staged(*stages):
    def loss(w, x):
        for stage in stages:
            with ipujax.pipeline_stage(stage):
                x = jnp.tanh(x * w)
        return x.sum()

    return loss


def test_a_pipeline_too_short_for_real_ipus_runs_with_a_note():
    report = assert_same_update(staged(*range(8)), normal(3), normal(1, 3))
    assert "at least 15 micro-batches for 8 stages" in report.notes[0]


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (staged(0), {"micro_batches": 3}, "8 rows.*Use 6 or 9 rows, or micro_batches=2"),
        (staged(1, 0), {}, "out of order.*must be stage 1 or later"),
        (staged(0, 1, 2), {"replicas": 8}, "takes 24 IPUs, but bow has 16. Use a system .* ipus=24"),
        (staged(0, 1, 2), {"replicas": 8, "system": "bow-pod16"}, 'has 16. Use system="bow-pod32"'),
        (staged(0, 1, 2), {"system": "c2"}, "c2 has 2. Use a system of such chips with ipus=3"),
        (staged(0, 1), {"stages": ["w"]}, "markers of its own"),
        (staged(0, 1, 2), {"memory_proportion": [0.1, 0.2]}, "2 numbers, but a replica uses 3"),
        (lambda w, x: w * x, {}, "scalar"),
        (staged(0), {"has_aux": True}, r"must return \(loss, aux\)"),
        (staged(0), {"schedule": "fast"}, "'grouped', 'interleaved', 'sequential'"),
        (staged(0), {"micro_batches": 0}, "at least 1"),
        (staged(0), {"loss_scale": -1}, "positive number or 'auto'"),
    ],
)
def test_wrong_use(loss, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ipujax.train_step(loss, optax.identity(), **{"system": SYSTEM} | options).report(
            typed(3), (), typed(8, 3)
        )


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (["layer"], "names no module.*layers"),
        (["layers/1", "layers/0"], r"\['layers/0', 'layers/1'\] would work"),
    ],
)
def test_wrong_cuts(stages, message):
    step = ipujax.train_step(tied(), optax.identity(), system=SYSTEM, stages=stages)
    with pytest.raises(ValueError, match=message):
        step.report(TIED, (), integers(0, 19, 2, 3))


def test_state_that_two_stages_write_is_refused():
    def loss(w, count, x):
        for ipu in range(2):
            with ipujax.virtual_graph(ipu):
                x, count = x * w, count + x.sum()
        return x.sum(), count

    with pytest.raises(ValueError, match="state is read in stage 0 and written in stage 1"):
        ipujax.train_step(loss, optax.identity(), system=SYSTEM, has_state=True).report(
            1.0, 0.0, (), normal(2)
        )


@pytest.mark.parametrize("closed_over", [False, True])
def test_weights_stay_with_their_layers_whatever_else_reads_them(closed_over):
    data = normal(2, 9)

    def loss(params, x):
        penalty, x = sum((w**2).sum() for w in params), data if closed_over else x
        for ipu, w in enumerate(params):
            with ipujax.virtual_graph(ipu):
                x = jnp.tanh(x @ (w / jnp.linalg.norm(w)))
        return x.sum() + penalty / 99

    report = assert_same_update(loss, [normal(9, 9, seed=i) for i in range(3)], normal(6, 9), micro_batches=3)
    pipeline = report.plan.pipeline
    assert list(pipeline.homes().values())[:3] == [0, 1, 2]
    assert all(ring.value.shape != (9, 9) for ring in pipeline.spans)
    assert not any("shared" in section.name for section in report.plan.sections)


def test_64_bit_steps_are_as_exact_as_their_type():
    with jax.enable_x64(True):
        step, x = ipujax.train_step(staged(0), OPTIMIZER, micro_batches=3), normal(3, 5, dtype=float)
        assert_close(step(x[0], step.init(x[0]), x), plain_update(staged(0), x[0], x, 3), 1e-14)


def test_integers_are_not_trained_and_wrapped_optimizers_get_the_loss():
    optimizer = optax.MultiSteps(optax.chain(optax.add_decayed_weights(0.5), optax.polyak_sgd()), 1)
    step = ipujax.train_step(lambda p, x: (p["w"] * x).sum() ** 2, optimizer)
    params = {"w": jnp.float32(2), "n": jnp.array([5, 100])}
    state = step.init(jax.tree.map(jnp.float32, params))
    new, *_ = step(params, state, np.ones(1, np.float32))
    assert new["w"] < 2 and new["n"].tolist() == [5, 100]


def test_a_placement_without_a_stage_is_not_ignored():
    def loss(w, x):
        x = staged(0)(w, x)
        with ipujax.virtual_graph(2):
            return jnp.sin(x)

    with pytest.raises(ValueError, match=r"virtual_graph\(2\).*no pipeline_stage"):
        ipujax.train_step(loss, optax.identity(), system=SYSTEM).report(typed(3), (), typed(8, 3))


def test_a_module_whose_statistics_would_be_lost_is_refused():
    step = ipujax.train_step(lambda model, x: model(x).sum(), optax.identity())
    with pytest.raises(TypeError, match="has_state=True"):
        step(nnx.BatchNorm(3, rngs=nnx.Rngs(0)), (), normal(4, 3))
    predict = ipujax.pipeline(lambda model, x: model(x), micro_batches=2)
    model = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match=r"model\.eval"):
        predict(model, normal(4, 3))
    model.eval()
    assert_close(predict(model, normal(4, 3)), normal(4, 3))


def test_nnx_transforms_inside_a_loss_change_nothing():
    stack = nnx.vmap(lambda key: nnx.Linear(3, 3, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 2))
    graphdef, params = nnx.split(stack)
    layer = nnx.remat(lambda x, linear: jnp.tanh(linear(x)))

    def loss(params, x):
        return nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
            x, nnx.merge(graphdef, params)
        ).sum()

    step, x = ipujax.train_step(loss, optax.identity()), normal(2, 3)
    assert_close(step(params, (), x)[2], loss(params, x))


def test_a_step_inside_a_call_is_refused():
    step = ipujax.train_step(staged(0), optax.identity())
    with pytest.raises(TypeError, match=r"put jax\.jit around it"):
        ipujax.jit(lambda w, x: step(w, (), x))(normal(3), normal(2, 3))


def test_a_static_scale_with_a_guarded_optimizer_in_float16():
    optimizer, w = optax.apply_if_finite(optax.sgd(0.5, 0.9), 3), jnp.ones(1, jnp.float16)
    step = ipujax.train_step(lambda w, x: (w * x).sum(), optimizer, loss_scale=128)
    assert [step(w, step.init(w), np.float16([x]))[0][0] for x in (1, 1000)] == [0.5, 1]


@pytest.mark.parametrize(
    "wrap", [lambda tx: optax.MultiSteps(tx, 2), lambda tx: optax.apply_if_finite(tx, 2)]
)
def test_an_update_inside_a_cond_stays_beside_its_parameters(wrap):
    def loss(params, x):
        for ipu, w in enumerate(params):
            with ipujax.virtual_graph(ipu):
                x = x @ w
        return x.sum()

    step, params = ipujax.train_step(loss, wrap(optax.adam(0.1)), system="bow-pod4"), [typed(2048, 2048)] * 4
    peaks = step.report(params, jax.eval_shape(step.init, params), typed(2, 2048)).peak_bytes.max(1)
    assert peaks.max() < 1.5 * peaks.min()


@pytest.mark.parametrize(
    "wrap", [lambda tx: optax.MultiSteps(tx, 1), lambda tx: optax.apply_if_finite(tx, 2)]
)
def test_an_update_inside_a_cond_streams_its_state(wrap):
    def loss(params, x):
        return sum(jnp.tanh(x @ w).mean() for w in params)

    optimizer, x = wrap(optax.adam(0.1, eps=1e-3)), normal(2, 90)
    params = [normal(90, 90, seed=i) / 9 for i in range(10)]
    state, step = (
        optimizer.init(params),
        ipujax.train_step(loss, optimizer, system=chip(2), offload="optimizer"),
    )
    updates, new_state = optimizer.update(jax.grad(loss)(params, x), state, params)
    assert_close(step(params, state, x)[:2], (optax.apply_updates(params, updates), new_state))
    assert not ipujax.train_step(loss, optimizer, system=chip(2)).report(params, state, x).fits


def test_state_that_would_be_copied_stale_is_refused():
    def loss(w, state, x):
        for ipu in range(2):
            with ipujax.virtual_graph(ipu):
                x = x * w + state[1 - ipu]
        return x.sum(), state[::-1]

    step = ipujax.train_step(loss, optax.identity(), system=SYSTEM, has_state=True)
    with pytest.raises(ValueError, match="stale"):
        step.report(1.0, (2.0, 3.0), (), normal(2))


def test_python_scalars_stay_weak():
    assert (
        ipujax.pipeline(lambda p, x: x * p, micro_batches=2)(2.0, np.ones(2, np.float16)).dtype == np.float16
    )


def test_an_optimizer_with_a_constant_table_runs_on_replicas():
    rates = jnp.linspace(0.5, 0, 100)
    optimizer = optax.sgd(lambda count: rates[count], momentum=0.9)
    params = {name: jnp.ones(size) for name, size in (("a", 200), ("b", 90), ("c", 50))}
    system = ipujax.system("bow", tiles=8, ipus=4)
    step = ipujax.train_step(
        lambda p, x: sum(w.sum() for w in p.values()) * x[0], optimizer, system=system, replicas=4
    )
    moved, _, _ = step(params, step.init(params), jnp.ones(4))
    assert all((leaf == 0.5).all() for leaf in moved.values())


@pytest.mark.parametrize("name", ["layer.1", "layer/1", "layer.1.weight"])
def test_dots_part_the_components_of_a_module_name(name):
    params = {f"layer.{i}.weight": jnp.ones((8, 8)) for i in (0, 1, 10)}

    def loss(params, x):
        return (x @ params["layer.0.weight"] @ params["layer.10.weight"] @ params["layer.1.weight"]).mean()

    step = ipujax.train_step(loss, optax.sgd(1.0), system="bow-pod4", micro_batches=4, stages=[name])
    homes = step.plan(params, step.init(params), jnp.ones((8, 8))).pipeline.homes()
    assert list(homes.values()) == [0, 1, 0]
