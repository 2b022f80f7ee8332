"""A program as text."""

from collections.abc import Iterator

from ipujax.graph.ir import Value
from ipujax.hardware import System
from ipujax.ops.rule import lanes
from ipujax.plan.tiles.layout import block_elements
from ipujax.plan.tiles.program import Program, Superstep
from ipujax.timing import ceil_div


def lines(program: Program, system: System, indent: str = "  ") -> Iterator[str]:
    def shown(value: Value) -> str:
        layout = program.layouts.get(value)
        return " ".join(filter(None, (value.name, repr(value), layout and str(layout))))

    for number, step in enumerate(program.supersteps):
        source = step.nodes[-1].source if step.nodes else ""
        yield f"{indent}{number}: {step.name} on IPU {','.join(map(str, step.site))}  {source}".rstrip()
        moves = [
            (
                e.phase,
                f"{indent}    {e.kind} {shown(e.value)}" + f", {e.tile_bytes} B a tile" * bool(e.tile_bytes),
            )
            for e in step.exchanges
        ]
        yield from (line for phase, line in moves if phase == "in")
        if step.rule:
            yield f"{indent}    compute {_split(step, system)} -> {', '.join(map(shown, step.results))}"
        for body, trips in zip(step.bodies, step.trips):
            yield f"{indent}    body, charged {trips} times:"
            yield from lines(body, system, indent + "      ")
        yield from (line for phase, line in moves if phase != "in")


def _split(step: Superstep, system: System) -> str:
    assert step.rule is not None
    split, tensors = step.split, (*step.rule.operands, *step.rule.results)
    vectors = (ceil_div(block_elements(t.shape, t.counts(split.counts)), lanes(t.itemsize)) for t in tensors)
    workers = min(system.workers, max(vectors, default=1))
    turns = f" in {split.serial} turns" * (split.serial > 1)
    blocks = "x".join(map(str, split.counts)) or 1
    return f"{blocks} blocks on {split.tiles} tiles{turns}, {workers} workers each"
