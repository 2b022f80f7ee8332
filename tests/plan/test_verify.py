"""What passes between the sections of a plan."""

import dataclasses

import numpy as np
import pytest
from corruptions import calls, replaced
from plans import PLANS

from ipujax.plan.ports import Gradient, Parameter, Stash
from ipujax.plan.sections import Role
from ipujax.plan.tiles.peaks import Memory
from ipujax.plan.tiles.verify import InvalidPlan
from ipujax.plan.verify import verify_plan
from ipujax.runtime.strict.stores import Undelivered
from ipujax.runtime.strict.transfers import require_transfers
from ipujax.timing import Work


@pytest.fixture(scope="module")
def plan():
    step, args = calls()["train_step"]
    return step.plan(*args)


@pytest.mark.parametrize("kind", [Parameter, Stash, Gradient])
def test_sections_that_disagree_about_a_ports_tiles(plan, kind):
    """Each program is still right by itself, since it never hears of the other ports."""
    sections = list(plan.sections)
    index, value, port = next(
        (index, value, port)
        for index, section in reversed(list(enumerate(plan.tasks)))
        for value, port in section.spec.reads.items()
        if isinstance(port, kind)
    )
    spec, layouts = sections[index].spec, sections[index].program.layouts
    other = next(p for v, p in spec.reads.items() if p.category and layouts[v] != layouts[value])
    swapped = {other: port, port: other}
    reads = {each: swapped.get(its, its) for each, its in spec.reads.items()}
    sections[index] = sections[index]._replace(spec=dataclasses.replace(spec, reads=reads))
    with pytest.raises(InvalidPlan, match="other tiles than its port"):
        verify_plan(dataclasses.replace(plan, sections=tuple(sections)))


def test_a_transfer_on_the_wrong_side_of_the_update(plan):
    sections = (*plan.tasks, *reversed(plan.sections[len(plan.tasks) :]))
    with pytest.raises(InvalidPlan, match="the plan lacks"):
        verify_plan(dataclasses.replace(plan, sections=sections))


def test_strict_execution_stops_without_a_transfer(plan):
    require_transfers(plan, plan.pipeline)
    programs = [section.program for section in plan.sections if section.spec.role is Role.TRANSFER]
    assert len(programs) == 5  # the last is the host's call, which moves no data
    for steps in (program.supersteps for program in programs[:-1]):
        with (
            replaced(steps, 0, steps[0]._replace(exchanges=steps[0].exchanges[1:])),
            pytest.raises(Undelivered),
        ):
            require_transfers(plan, plan.pipeline)


def with_buffers(plan, buffers):
    return dataclasses.replace(plan, memory=Memory(buffers, plan.memory.ipus, plan.memory.tiles))


@pytest.mark.parametrize("category", ["parameters", "gradients", "stashes", "optimizer state", "code"])
def test_memory_that_lacks_a_category(category):
    plan = PLANS["interleaved"]()
    others = [buffer for buffer in plan.memory.buffers if buffer.category != category]
    with pytest.raises(InvalidPlan, match="memory has no room"):
        verify_plan(with_buffers(plan, others))


@pytest.mark.parametrize("category", ["arguments", "temporaries"])
def test_memory_that_lacks_what_a_kernel_works_on(category):
    plan = PLANS["product"]()
    others = [buffer for buffer in plan.memory.buffers if buffer.category != category]
    with pytest.raises(InvalidPlan, match="memory has no room"):
        verify_plan(with_buffers(plan, others))


def test_streaming_memory_that_has_been_emptied():
    with pytest.raises(InvalidPlan, match="Streaming Memory"):
        verify_plan(dataclasses.replace(PLANS["phased"](), streamed_bytes={}))


@pytest.mark.parametrize(
    "change",
    [
        lambda plan: {"counts": 0 * plan.counts},
        lambda plan: {"counts": plan.counts[:, ::-1]},
        lambda plan: {"counts": plan.counts * (np.array(Work._fields) != "link_bytes")},
        lambda plan: {"repeats": 2 * plan.repeats},
        lambda plan: {"counts": plan.counts[1:], "repeats": plan.repeats[1:]},
        lambda plan: {"counts": np.tensordot(plan.repeats, plan.counts, 1)[None], "repeats": np.ones(1)},
    ],
    ids=["emptied", "on other IPUs", "free links", "doubled", "a tick short", "no bubble"],
)
def test_a_wrong_timeline(plan, change):
    with pytest.raises(InvalidPlan, match="the timeline"):
        verify_plan(dataclasses.replace(plan, **change(plan)))
