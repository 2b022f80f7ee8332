"""Check what passes between IPUs around an update, and to and from Streaming Memory around a phase.

The emulator keeps one copy of each weight for all of them, so these moves are sums and slices of whole
arrays. Strict execution makes one only if the plan has its exchange.
"""

from ipujax.plan import Plan
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.pipeline.transfers import after_update, around_phases, before_update
from ipujax.plan.sections import Role
from ipujax.runtime.strict.stores import Undelivered


def require_transfers(plan: Plan, pipeline: Pipeline) -> None:
    """Stop unless a plan has every exchange that its update and its phases need."""
    sections = (section for section in plan.sections if section.spec.role is Role.TRANSFER)
    planned = {
        exchange for section in sections for step in section.program.supersteps for exchange in step.exchanges
    }
    around_update = (
        (*before_update(pipeline), *after_update(pipeline, plan.update.spec.graph)) if plan.update else ()
    )
    for spec in (*around_phases(pipeline), *around_update):
        for exchange in spec.transfers:
            if exchange not in planned:
                raise Undelivered(f"the {spec.name} has no {exchange.name} for {exchange.value.name}")
