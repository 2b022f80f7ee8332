"""Prove that a tile computes only on blocks that it holds.

The proof trusts a program's layouts, its rules and its splits, and none of the planner's reasoning
about what has to move.
"""

import collections

from ipujax import ops
from ipujax.graph.control import gives_results, wiring
from ipujax.graph.ir import OFF_CHIP, Site, Value
from ipujax.plan.partition.update import transfers
from ipujax.plan.plan import Plan
from ipujax.plan.tiles.layout import block_bytes
from ipujax.plan.tiles.program import Program, Superstep
from ipujax.plan.tiles.supersteps import between_blocks


class InvalidPlan(AssertionError):
    """A fault of ipujax's own, never of the user's."""


def require(condition: object, step: Superstep, fault: str, value: Value | None = None) -> None:
    if not condition:
        where = f" at {step.nodes[0].source}" if step.nodes else ""
        raise InvalidPlan(f"{step.name}{where} {fault}{'' if value is None else f': {value}'}")


def verify_plan(plan: Plan) -> None:
    for section in plan.sections:
        if section.program.graph.nodes:
            verify(section.program)
    if plan.pipeline and plan.pipeline.update:
        steps = (step for section in plan.sections for step in section.program.supersteps if not step.nodes)
        made = collections.Counter((e.kind, step.site[0], e.value) for step in steps for e in step.exchanges)
        needed = collections.Counter(move[:3] for phase in transfers(plan.pipeline) for move in phase)
        for kind, ipu, value in needed - made:
            raise InvalidPlan(f"the update lacks the {kind} of {value.name} on IPU {ipu}")


def verify(program: Program) -> None:
    ready = set(program.graph.inputs)
    for step in program.supersteps:
        for value in step.operands:
            for root in program.views.roots(value):
                require(root in ready or root.data is not None, step, "runs before its operand exists", root)
        ready.update(step.results)
        (_verify_control if step.bodies else _verify_kernel if step.rule else _verify_transfer)(program, step)


def _is_on(program: Program, value: Value, site: Site) -> bool:
    return all(program.sites[root] == site for root in program.views.roots(value))


def _verify_kernel(program: Program, step: Superstep) -> None:
    rule, split = step.rule, step.split
    assert rule is not None
    moved = {(exchange.phase, exchange.place): exchange for exchange in step.exchanges}
    for phase, values, tensors in (("in", step.operands, rule.operands), ("out", step.results, rule.results)):
        for index, (value, tensor) in enumerate(zip(values, tensors, strict=True)):
            exchange = moved.get((phase, index))
            site = OFF_CHIP if exchange and exchange.kind == "streaming" else step.site
            require(_is_on(program, value, site), step, "touches memory that is not its IPU's", value)
            if exchange:
                is_block = exchange.tile_bytes == block_bytes(value, tensor.counts(split.counts))
                require(exchange.value is value and is_block, step, "exchanges the wrong block", value)
            elif not value.is_literal:
                needed = split.layout(tensor)
                require(needed and needed == program.layout(value), step, "lacks an exchange", value)
    if any(split.counts[factor] > 1 for factor in rule.reduced):
        kinds = {exchange.kind for exchange in step.exchanges if exchange.phase == "out"}
        require(kinds <= {"reduce_scatter", "local"}, step, "never joins its partial results")
    require(
        not between_blocks(rule, split) or ("between", 0) in moved, step, "lacks an exchange between blocks"
    )


def _verify_transfer(program: Program, step: Superstep) -> None:
    node = step.nodes[0]
    moved = {exchange.place for exchange in step.exchanges if exchange.kind == (node.channel or "host")}
    values = (node.inputs or node.outputs) if node.name in ops.CALLBACKS else node.outputs
    require(moved == set(range(len(values))), step, "crosses the chip's edge without an exchange")


def _verify_control(program: Program, step: Superstep) -> None:
    node, wires = step.nodes[0], wiring(step.nodes[0])
    moved = {(exchange.phase, exchange.place) for exchange in step.exchanges}
    for number, (body, operands) in enumerate(zip(step.bodies, wires.operands)):
        verify(body)
        for inner, index in zip(body.graph.inputs, operands):
            outer, layout = step.operands[index], body.layouts.get(inner)
            require(_is_on(program, outer, body.sites[inner]), step, "reads another IPU's memory", outer)
            in_place = layout is None or layout == program.layout(outer)
            require(in_place or ("in", index) in moved, step, "lacks an exchange", outer)
        for index, (inner, outer) in enumerate(zip(body.graph.outputs, step.results)):
            if gives_results(node, number) and outer.size and not outer.opaque:
                is_row = node.name == "scan" and index >= len(wires.carried)
                in_place = body.layouts.get(inner) == program.layouts.get(outer)
                require(
                    ("out", index) in moved if is_row else in_place,
                    step,
                    "leaves a result on the wrong tiles",
                    outer,
                )
