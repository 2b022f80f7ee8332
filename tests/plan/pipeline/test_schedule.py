import collections

import pytest

from ipujax.plan.pipeline.schedules import SCHEDULES, Batching, Schedule


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("stages", [1, 2, 5])
@pytest.mark.parametrize("pieces", [1, 3, 40])
def test_closed_forms_agree_with_walking_through_the_ticks(name, stages, pieces):
    schedule = Schedule.of(Batching(1, pieces, 1, True, name), stages)
    ticks = collections.defaultdict(set)
    for slot in range(schedule.slots):
        for piece in range(pieces):
            tick = slot * pieces + piece if name == "phased" else slot + piece * schedule.period
            ticks[tick].add(slot)
    phases = {frozenset(row.nonzero()[0]): n for row, n in zip(*schedule.phases())}
    assert phases == collections.Counter(map(frozenset, ticks.values())) and len(ticks) == schedule.ticks

    for stage in range(stages - (name == "phased")):  # the last phase runs both ways, and parks nothing
        alive = most = 0
        for tick in sorted(ticks):
            alive += stage in ticks[tick]
            most = max(most, alive)
            alive -= schedule.backward_slot(stage) in ticks[tick]
        assert most == schedule.depth(stage, schedule.backward_slot(stage))


@pytest.mark.parametrize(("name", "depths"), [*zip(SCHEDULES, ([7, 5, 3, 1], [4, 3, 2, 1], [1, 1, 1, 1]))])
def test_stash_depths_are_the_vendors(name, depths):
    schedule = Schedule.of(Batching(1, 99, 1, True, name), 4)
    assert [schedule.depth(stage, schedule.backward_slot(stage)) for stage in range(4)] == depths
