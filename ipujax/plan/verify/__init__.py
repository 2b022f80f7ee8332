"""Check a plan before anything believes it. Each check works out for itself what the plan must hold."""

from ipujax.plan.plan import Plan
from ipujax.plan.ports import HostResult, Returned, State
from ipujax.plan.sharding.verify import verify_shards, verify_whole
from ipujax.plan.tiles.verify import verify_program
from ipujax.plan.verify.memory import verify_memory
from ipujax.plan.verify.sections import verify_ports, verify_transfers
from ipujax.plan.verify.timeline import verify_timeline


def verify_plan(plan: Plan) -> None:
    """Raise `InvalidPlan` if a plan's programs, shards, ports, memory or timeline are wrong."""
    for spec, program, *_ in plan.sections:
        verify_program(program)
        if plan.meshing.mesh:
            verify_shards(spec.graph)
            verify_whole(
                value for port, value, _ in spec.outputs() if isinstance(port, HostResult | Returned | State)
            )
    verify_ports(plan)
    if plan.pipeline:
        verify_transfers(plan, plan.pipeline)
    verify_memory(plan)
    verify_timeline(plan)
