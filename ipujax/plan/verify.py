"""Check a plan before anything believes it."""

import collections

from ipujax.plan.partition.update import exchange_program, transfers
from ipujax.plan.plan import Plan
from ipujax.plan.tiles.verify import InvalidPlan, verify_program


def verify_plan(plan: Plan) -> None:
    for section in plan.sections:
        verify_program(section.program)
    if plan.pipeline and plan.pipeline.update:
        steps = (step for section in plan.sections for step in section.program.supersteps if not step.nodes)
        made = collections.Counter(exchange for step in steps for exchange in step.exchanges)
        target = plan.sections[0].program.target
        programs = (exchange_program(phase, target) for phase in transfers(plan.pipeline))
        needed = collections.Counter(e for p in programs for step in p.supersteps for e in step.exchanges)
        for exchange in needed - made:
            raise InvalidPlan(f"the update lacks the {exchange.name} of {exchange.value.name}")
