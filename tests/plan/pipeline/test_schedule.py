import collections

import pytest

from ipujax.plan.pipeline.schedules import SCHEDULES, Batching, Schedule


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("stages", [1, 2, 5])
@pytest.mark.parametrize("micro_batches", [1, 3, 40])
def test_closed_forms_agree_with_walking_through_the_ticks(name, stages, micro_batches):
    schedule = Schedule.of(Batching(1, micro_batches, 1, True, name), stages)
    ticks = collections.defaultdict(set)
    for task in range(schedule.tasks):
        for micro_batch in range(micro_batches):
            tick = (
                task * micro_batches + micro_batch
                if name == "phased"
                else task + micro_batch * schedule.period
            )
            ticks[tick].add(task)
    phases = {frozenset(row.nonzero()[0]): n for row, n in zip(*schedule.phases())}
    assert phases == collections.Counter(map(frozenset, ticks.values())) and len(ticks) == schedule.ticks

    for stage in range(stages - (name == "phased")):  # the last phase runs both ways, and parks nothing
        alive = most = 0
        for tick in sorted(ticks):
            alive += stage in ticks[tick]
            most = max(most, alive)
            alive -= schedule.backward_task(stage) in ticks[tick]
        assert most == schedule.depth(stage, schedule.backward_task(stage))


@pytest.mark.parametrize(("name", "depths"), [*zip(SCHEDULES, ([7, 5, 3, 1], [4, 3, 2, 1], [1, 1, 1, 1]))])
def test_stash_depths_are_the_vendors(name, depths):
    schedule = Schedule.of(Batching(1, 99, 1, True, name), 4)
    assert [schedule.depth(stage, schedule.backward_task(stage)) for stage in range(4)] == depths
