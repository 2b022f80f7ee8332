"""Check what passes between the sections of a plan."""

import collections
from collections.abc import Iterator

from ipujax.graph.ir import OFF_CHIP, Placement
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.pipeline.transfers import CALL
from ipujax.plan.plan import Plan
from ipujax.plan.ports import Gradient, Parameter, Port, Share, State
from ipujax.plan.sections import Role, SectionSpec
from ipujax.plan.tiles.exchanges import Direction, Exchange, Held, Kind, Level
from ipujax.plan.tiles.layout import Layout
from ipujax.plan.tiles.verify import InvalidPlan


def verify_ports(plan: Plan) -> None:
    """Check that sections that share a port on an IPU look for it on the same tiles."""
    layouts: dict[tuple[Port, Placement], Layout] = {}
    for spec, program, *_ in plan.sections:
        for value, port in (*spec.reads.items(), *zip(program.graph.outputs, spec.writes)):
            owner = port if port.category else port.like
            layout = program.layouts.get(value)
            if owner and layout and layouts.setdefault((owner, program.placements[value]), layout) != layout:
                raise InvalidPlan(f"{spec.name} has {value.name or value} on other tiles than its port")


def verify_transfers(plan: Plan, pipeline: Pipeline) -> None:
    """Check that a plan has exactly the transfers that its update, phases and host's call need."""
    made = collections.Counter[tuple[bool, Exchange]]()
    is_updated = False
    for spec, program, *_ in plan.sections:
        is_updated |= spec.role is Role.UPDATE
        if spec.role is Role.TRANSFER:
            made.update((is_updated, exchange) for step in program.supersteps for exchange in step.exchanges)
    needed = collections.Counter(_needed_transfers(pipeline, plan.update.spec) if plan.update else ())
    needed.update((False, exchange) for exchange in _needed_for_phases(pipeline))
    for ipu in set(plan.stage_ipus):
        held = Held((ipu,), (CALL,), (None,))
        needed[is_updated, Exchange(Kind.HOST_CALL, Level.HOST, Direction.BETWEEN, 0, CALL, held, held)] += 1
    for _, exchange in needed - made:
        raise InvalidPlan(f"the plan lacks the {exchange.name} of {exchange.value.name}")
    for _, exchange in made - needed:
        raise InvalidPlan(f"the plan has a needless {exchange.name} of {exchange.value.name}")


def _needed_for_phases(pipeline: Pipeline) -> Iterator[Exchange]:
    """Nothing stays on the chip from one phase to the next."""
    begun: set[Port] = set()
    for task in (task for task in pipeline.tasks if task.is_preloaded):
        for port in {*task.reads.values(), *task.writes}:
            if not isinstance(port, Parameter | Gradient):
                continue
            value = pipeline.values[port]
            chip, memory = (Held(placement, (value,), (None,)) for placement in ((task.ipu,), OFF_CHIP))
            if isinstance(port, Parameter) or port in begun:
                yield Exchange(Kind.COPY, Level.STREAMING, Direction.BETWEEN, 0, value, memory, chip)
            if isinstance(port, Gradient):
                begun.add(port)
                yield Exchange(Kind.COPY, Level.STREAMING, Direction.BETWEEN, 0, value, chip, memory)


def _needed_transfers(pipeline: Pipeline, update: SectionSpec) -> Iterator[tuple[bool, Exchange]]:
    """List the transfers around an update, each with whether it follows the update."""

    def exchange(kind: Kind, port: Port, *ipus: int) -> Exchange:
        value = pipeline.values[port]
        source, target = (Held((ipu,), (value,), (None,)) for ipu in (ipus[0], ipus[-1]))
        level = Level.LINK if kind is Kind.COPY else Level.REPLICAS
        return Exchange(kind, level, Direction.BETWEEN, 0, value, source, target)

    is_replicated = pipeline.options.replicas > 1
    is_sharded = is_replicated and pipeline.options.shard_optimizer
    users: dict[Port, set[int]] = collections.defaultdict(set)
    for task in pipeline.tasks:
        for port in (*task.reads.values(), *task.writes):
            if isinstance(port, Parameter | Gradient):
                users[port].add(task.ipu)
        if is_replicated:
            written = (port for port in task.writes if isinstance(port, State))
            yield from ((False, exchange(Kind.ALL_REDUCE, port, task.ipu)) for port in written)
    homes = pipeline.homes()
    results = zip(update.writes, update.graph.outputs)
    changed = {
        port.leaf for port, new in results if isinstance(port, Share) and update.reads.get(new) != port
    }
    for port in (port for port in users if isinstance(port, Gradient) and port.ipu != homes[port.parameter]):
        yield False, exchange(Kind.COPY, port.parameter, port.ipu, homes[port.parameter])
    for port, home in homes.items():
        kind = pipeline.parts[port.part].kind
        if is_replicated and kind == "trained":
            yield False, exchange(Kind.REDUCE_SCATTER if is_sharded else Kind.ALL_REDUCE, port, home)
        if is_sharded and port.leaf in changed:
            yield True, exchange(Kind.ALL_GATHER, port, home)
        if port.leaf in changed:
            yield from ((True, exchange(Kind.COPY, port, home, ipu)) for ipu in users[port] - {home})
