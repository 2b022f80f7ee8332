"""What passes between the sections of a plan."""

import dataclasses

import pytest
from corruptions import calls, replaced

from ipujax.plan.ports import Gradient, Parameter, Stash
from ipujax.plan.sections import Role
from ipujax.plan.tiles.verify import InvalidPlan
from ipujax.plan.verify import verify_plan
from ipujax.runtime.strict.stores import Undelivered
from ipujax.runtime.strict.transfers import require_transfers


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
