"""Print programs, and log what each pass gives."""

import logging
from collections.abc import Iterator
from typing import TypeVar

from ipujax.graph.ir import Value
from ipujax.hardware import System
from ipujax.ops.rule import lanes
from ipujax.plan.tiles.exchanges import Direction, Exchange, Footprint
from ipujax.plan.tiles.program import Program, Superstep
from ipujax.timing import ceil_div

_log = logging.getLogger("ipujax.plan")
Given = TypeVar("Given")


def shown(name: str, given: Given) -> Given:
    """Log what a pass has given, and return it."""
    if _log.isEnabledFor(logging.DEBUG):
        text = "\n".join(lines(given, given.target.system)) if isinstance(given, Program) else given
        _log.debug("after %s:\n%s", name, text)
    return given


def lines(program: Program, system: System, indent: str = "  ") -> Iterator[str]:
    """Yield the lines that describe a program's supersteps and their exchanges."""

    def described(value: Value) -> str:
        layout = program.layouts.get(value)
        return " ".join(filter(None, (value.name, repr(value), layout and str(layout))))

    first_calls: dict[Program, int] = {}
    for number, step in enumerate(program.supersteps):
        source = step.nodes[-1].source if step.nodes else ""
        yield f"{indent}{number}: {step.name} on IPU {','.join(map(str, step.placement))}  {source}".rstrip()
        if step.is_call:
            first_call = first_calls.setdefault(step.bodies[0], number)
            yield f"{indent}    of {', '.join(map(described, step.operands))}"
            if first_call == number:
                yield f"{indent}    body, whose tiles count from {step.split.first}:"
                yield from lines(step.bodies[0], system, indent + "      ")
            else:
                yield f"{indent}    the body of {first_call}, whose tiles count from {step.split.first}"
            continue
        moves = [
            (e.direction, f"{indent}    {e.name} {described(e.value)}{_size(e)}") for e in step.exchanges
        ]
        yield from (line for direction, line in moves if direction is Direction.IN)
        if step.rule:
            yield f"{indent}    compute {_split(step, system)} -> {', '.join(map(described, step.results))}"
        for body, trips in zip(step.bodies, step.trips):
            yield f"{indent}    body, charged {trips} times:"
            yield from lines(body, system, indent + "      ")
        yield from (line for direction, line in moves if direction is not Direction.IN)


def _size(exchange: Exchange) -> str:
    """Give the size of a block that a kernel receives or sends."""
    blocks = exchange.target if exchange.direction is Direction.IN else exchange.source
    if exchange.direction is Direction.BETWEEN or not isinstance(blocks, Footprint):
        return ""
    split, tensor = blocks
    halos = " with halos" if tensor.halos else ""
    return f", {tensor.block_elements(split.counts) * tensor.itemsize} B a tile{halos}"


def _split(step: Superstep, system: System) -> str:
    assert step.rule is not None
    split, tensors = step.split, (*step.rule.operands, *step.rule.results)
    vectors = (ceil_div(t.block_elements(split.counts), lanes(t.itemsize)) for t in tensors)
    workers = min(system.workers, max(vectors, default=1))
    serial_splits = f" in {split.serial} serial splits" if split.serial > 1 else ""
    blocks = "x".join(map(str, split.counts)) or 1
    return f"{blocks} blocks on {split.tiles} tiles{serial_splits}, {workers} workers each"
