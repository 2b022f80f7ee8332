import collections
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from plans import BY_NAME, SMALL, THREE_LAYERS, mlp, training

import ipujax
from ipujax import schedules
from ipujax.report import files
from ipujax.report.timeline import PICOSECONDS, ReportTimeline
from ipujax.train import RunConfig

TRAINING = [name for name, schedule in schedules.SCHEDULES.items() if schedule.trains]


@pytest.fixture
def gpipe():
    @schedules.register()
    def gpipe(stages, micro_batches):
        """Run every forward pass, and then every backward pass."""
        drained = stages + micro_batches - 1
        return schedules.Starts(range(stages), [drained + stages - 1 - stage for stage in range(stages)])

    yield gpipe
    schedules.SCHEDULES.pop("gpipe", None)


@pytest.mark.parametrize("name", [*TRAINING, "gpipe"])
@pytest.mark.parametrize("stages", [1, 2, 5])
@pytest.mark.parametrize("micro_batches", [1, 3, 40])
def test_closed_forms_agree_with_walking_through_the_ticks(gpipe, name, stages, micro_batches):
    timetable = schedules.SCHEDULES[name].timetable(stages, micro_batches, is_training=True)
    ticks = collections.defaultdict(set)
    for task, start in enumerate(timetable.starts):
        for micro_batch in range(micro_batches):
            ticks[start + micro_batch * timetable.period].add(task)
    kinds = {frozenset(row.nonzero()[0]): count for row, count in zip(*timetable.tick_kinds())}
    assert kinds == collections.Counter(map(frozenset, ticks.values()))
    assert len(ticks) == timetable.ticks

    for stage in range(stages):
        alive = most = 0
        for tick in sorted(ticks):
            alive += stage in ticks[tick]
            most = max(most, alive)
            alive -= timetable.backward_task(stage) in ticks[tick]
        assert most == timetable.depth(stage, timetable.backward_task(stage))


@pytest.mark.parametrize(
    ("name", "depths", "least"),
    [("grouped", [7, 5, 3, 1], 7), ("interleaved", [4, 3, 2, 1], 4), ("sequential", [1, 1, 1, 1], 1)],
)
def test_stash_depths_and_least_micro_batches_are_the_vendors(name, depths, least):
    timetable = schedules.SCHEDULES[name].timetable(4, 99, is_training=True)
    assert [timetable.depth(stage, timetable.backward_task(stage)) for stage in range(4)] == depths
    assert schedules.SCHEDULES[name].least_micro_batches(4, is_training=True) == least


@pytest.mark.parametrize(("micro_batches", "ticks"), [(2, 5), (4, 5), (9, 9)])
def test_a_cyclic_timetable_gives_each_task_each_micro_batch_once(micro_batches, ticks):
    is_working, counts = schedules.continuous.timetable(4, micro_batches, is_training=False).tick_kinds()
    assert counts.sum() == ticks and (counts @ is_working == micro_batches).all()


def test_a_further_schedule_is_planned(gpipe):
    grouped, own = (
        training(mlp, *THREE_LAYERS, micro_batches=16, **BY_NAME, schedule=name)
        for name in ("grouped", "gpipe")
    )

    def stashed_bytes(plan):
        return sum(b.tile_bytes * b.tiles for b in plan.memory.buffers if b.category == "stashes")

    assert stashed_bytes(own) > 3 * stashed_bytes(grouped)
    assert own.repeats.sum() - grouped.repeats.sum() == 2 * (16 + 2) - (16 + 4)
    assert len(training(mlp, *THREE_LAYERS, micro_batches=16, schedule="gpipe").stage_ipus) >= 1


@pytest.mark.parametrize("execution", ["tiles", "strict"])
def test_a_further_schedule_gives_plain_gradients(gpipe, execution):
    rng = np.random.default_rng(0)
    params, x = jax.tree.map(lambda t: jnp.asarray(rng.normal(0, 0.05, t.shape), t.dtype), THREE_LAYERS)
    options = {"system": SMALL, "micro_batches": 4, "schedule": "gpipe", "execution": execution, **BY_NAME}
    step = ipujax.train_step(mlp, optax.sgd(1.0), **options)
    moved, _, loss = step(params, step.init(params), x)
    expected, gradients = jax.value_and_grad(lambda params: mlp(params, x) / 4)(params)
    assert float(loss) == pytest.approx(float(expected), rel=1e-5)
    for name in params:
        np.testing.assert_allclose(params[name] - moved[name], gradients[name], rtol=1e-3, atol=1e-3)


def test_a_further_schedule_is_drawn_where_it_is_not_registered(gpipe, tmp_path):
    report = ipujax.Report(training(mlp, *THREE_LAYERS, micro_batches=4, **BY_NAME, schedule="gpipe"))
    report.save(tmp_path / "report.json")
    step_seconds = report.step_seconds
    del schedules.SCHEDULES["gpipe"]

    timeline = ReportTimeline(files.read(tmp_path / "report.json"))
    forward, backward = (
        [run for run in timeline.runs if run.section in tasks] for tasks in (range(3), range(3, 6))
    )
    assert len(forward) == len(backward) == 3 * 4
    assert max(run.stop_ps for run in forward) <= min(run.start_ps for run in backward)
    assert timeline.working_ps / PICOSECONDS == pytest.approx(step_seconds, rel=1e-4)


@pytest.mark.parametrize("starts", [([0, 1], [1, 2]), ([1, 2], [4, 3]), ([0, 1], [3]), ([0, 1], [3, 2], 0)])
def test_an_impossible_schedule_is_refused(starts):
    schedule = schedules.Schedule("odd", lambda *_: schedules.Starts(*starts), True, False, False, False)
    with pytest.raises(ValueError, match="schedule 'odd' must"):
        schedule.timetable(2, 4, is_training=True)


def test_a_period_may_be_longer_than_a_short_pipeline():
    schedule = schedules.Schedule("slow", lambda *_: schedules.Starts([0], [1], 3), True, False, False, False)
    assert schedule.timetable(1, 4, is_training=True).tick_kinds()[1].tolist() == [4, 4]


@pytest.mark.parametrize(
    "finds",
    [
        lambda: RunConfig(schedule="gpipe"),
        lambda: ipujax.train_step(sum, optax.sgd(1), schedule="gpipe"),
        lambda: ipujax.tune(
            lambda w, x: (w * x).sum(), optax.sgd(1), jnp.ones(1), jnp.ones(1), progress=False
        ),
    ],
)
def test_an_installed_package_can_register_a_schedule(gpipe, tmp_path, monkeypatch, finds):
    del schedules.SCHEDULES["gpipe"]
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    (tmp_path / "plugin-1.dist-info/entry_points.txt").write_text("[ipujax.plugins]\ngpipe = a_schedule\n")
    (tmp_path / "a_schedule.py").write_text(
        "from ipujax import schedules\n"
        "@schedules.register()\n"
        "def gpipe(stages, micro_batches): return schedules.grouped.starts(stages, micro_batches)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    finds()
    assert schedules.SCHEDULES["gpipe"].starts.__module__ == sys.modules.pop("a_schedule").__name__
