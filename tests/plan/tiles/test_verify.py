"""Get any one field of a plan wrong, and the verifier must notice."""

import functools

import pytest
from corruptions import calls, programs, replaced, with_wrong_exchanges, wrong_numbers

from ipujax.plan.tiles import pricing
from ipujax.plan.tiles.cost import Cost
from ipujax.plan.tiles.exchanges import Exchange, Footprint, Kind, Level
from ipujax.plan.tiles.layout import Layout, Split
from ipujax.plan.tiles.verify import InvalidPlan, verify_program, verify_superstep
from ipujax.plan.verify import verify_plan
from ipujax.timing import Work

NAMES = "jit", "turns", "images", "train_step", "tile_map", "shards", "routines"


@functools.cache
def plan_of(name):
    step, args = calls()[name]
    return step.plan(*args)


def supersteps(name):
    return [(program, step) for program in programs(plan_of(name)) for step in program.supersteps]


def is_rejected(check, *args):
    try:
        check(*args)
    except InvalidPlan:
        return True
    return False


def test_the_plans_here_use_every_kind_of_exchange_and_take_serial_splits():
    steps = [step for name in NAMES for _, step in supersteps(name)]
    exchanges = [exchange for step in steps for exchange in step.exchanges]
    assert {exchange.level for exchange in exchanges} == set(Level)
    assert {exchange.kind for exchange in exchanges} == set(Kind) - {Kind.PERMUTE, Kind.REQUEST}
    assert any(step.split.serial > 1 for step in steps)


@pytest.mark.parametrize("name", NAMES)
def test_every_field_of_an_exchange(name):
    fields = set()
    for program, step in supersteps(name):
        for field, exchange, wrong in with_wrong_exchanges(step):
            fields.add(field.partition(".")[0])
            if step.nodes:
                assert is_rejected(verify_superstep, program, wrong), (step.name, exchange.name, field)
                continue
            with replaced(program.supersteps, program.supersteps.index(step), wrong):
                assert is_rejected(verify_plan, plan_of(name)), (step.name, field)
    assert fields == {"missing", *Exchange._fields}


@pytest.mark.parametrize("name", NAMES)
def test_every_field_of_a_split_and_of_work_and_the_temporaries(name):
    for program, step in supersteps(name):
        wrong = [step._replace(split=split) for f in Split._fields for split in wrong_numbers(step.split, f)]
        for field, count in zip(Work._fields, step.work):
            wrong += (step._replace(work=step.work._replace(**{field: n})) for n in {0, count + 1} - {count})
        sizes = {0, step.temporary_bytes // 2, step.temporary_bytes + 1} - {step.temporary_bytes}
        wrong += (step._replace(temporary_bytes=size) for size in sizes)
        for each in wrong:
            assert is_rejected(verify_superstep, program, each), (step.name, each.split, each.work)


@pytest.mark.parametrize("name", NAMES)
def test_every_field_of_a_layout(name):
    for program in programs(plan_of(name)):
        for step in (step for step in program.supersteps if step.nodes):
            stored = (
                root for value in (*step.operands, *step.results) for root in program.views.roots(value)
            )
            for value in (value for value in stored if value in program.layouts):
                layouts = [
                    w for field in Layout._fields for w in wrong_numbers(program.layouts[value], field)
                ]
                for wrong in layouts:
                    with replaced(program.layouts, value, wrong):
                        # A loop only passes some operands on, and leaves it to their maker to notice.
                        check = (
                            (verify_program, program) if step.bodies else (verify_superstep, program, step)
                        )
                        is_input = step.bodies and value in program.graph.inputs
                        assert is_rejected(*check) or is_input, (step.name, value, wrong)


def everywhere(program, change_layout, change_split):
    """Corrupt a whole program, in such a way that its parts still agree with each other."""

    def changed(end):
        if isinstance(end, Footprint):
            return end._replace(split=change_split(end.split))
        return end._replace(layouts=tuple(layout and change_layout(layout) for layout in end.layouts))

    for value, layout in program.layouts.items():
        program.layouts[value] = change_layout(layout)
    for index, step in enumerate(program.supersteps):
        exchanges = tuple(
            e._replace(source=changed(e.source), target=changed(e.target)) for e in step.exchanges
        )
        step = step._replace(split=change_split(step.split), exchanges=exchanges)
        program.supersteps[index] = pricing.priced(step, program.target)


def fresh_program():
    step, args = calls()["turns"]
    return step.plan(*args).sections[0].program


def test_a_plan_with_every_block_on_tile_0():
    def piled(record):
        return record._replace(strides=(0,) * len(record.strides), first=0)

    everywhere(program := fresh_program(), piled, piled)
    with pytest.raises(InvalidPlan, match="one block to a tile"):
        verify_program(program)


def test_a_product_on_a_million_tiles():
    everywhere(
        program := fresh_program(), lambda x: x, lambda _: Split((100,) * 3, (1,) * 3, (10**4, 100, 1))
    )
    with pytest.raises(InvalidPlan, match="one block to a tile"):
        verify_program(program)


def test_a_plan_whose_exchanges_are_all_local_and_priced_so():
    program = fresh_program()
    (step,) = program.supersteps
    step = step._replace(exchanges=tuple(exchange._replace(kind=Kind.LOCAL) for exchange in step.exchanges))
    with pytest.raises(InvalidPlan, match="lacks the right"):
        verify_superstep(program, pricing.priced(step, program.target))


@pytest.mark.parametrize(
    ("field", "fault"), [("exchange_bytes", "not charged"), ("exchanges", "sync"), ("temporary", "no room")]
)
def test_a_fault_in_the_formulas_themselves(monkeypatch, field, fault):
    right = pricing._kernel_cost

    def cheap(*args):
        work, temporary_bytes = right(*args)
        if field == "temporary":
            return Cost(work, temporary_bytes // 9)
        return Cost(work._replace(**{field: getattr(work, field) // 999}), temporary_bytes)

    monkeypatch.setattr(pricing, "_kernel_cost", cheap)
    with pytest.raises(InvalidPlan, match=fault):
        fresh_program()


def test_supersteps_out_of_order_or_missing():
    step, args = calls()["images"]
    program = step.plan(*args).sections[0].program
    for wrong in (program.supersteps[::-1], program.supersteps[1:], program.supersteps[:-1]):
        program.supersteps = wrong
        assert is_rejected(verify_program, program)
