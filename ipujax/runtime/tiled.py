"""The fast equivalents of strict execution: on mosaics, or with every count 1 if `"fused"`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from ipujax import ops
from ipujax.graph.control import run_control
from ipujax.graph.ir import Shape, Value
from ipujax.ops import pointwise
from ipujax.plan.tiles.exchanges import Phase
from ipujax.plan.tiles.program import Program, Superstep
from ipujax.runtime.blocks import Blocks, mosaic_shape
from ipujax.runtime.mode import Mode, constant, transfer

_LARGE = 4096  # elements: below this, how XLA pads a value does not matter


def run(program: Program, inputs: Sequence[Any], mode: Mode) -> list[Any]:
    mosaics = _Mosaics(program, inputs, mode)
    for step in program.supersteps:
        mosaics.run(step)
    return [mosaics.held(value).whole() for value in program.graph.outputs]


class _Mosaics:
    """The values of a running program."""

    def __init__(self, program: Program, inputs: Sequence[Any], mode: Mode) -> None:
        self.program = program
        self.mode = mode
        self._is_cut = mode.execution != "fused"
        self._arrays = dict(zip(program.graph.inputs, inputs, strict=True))
        self._held: dict[Value, Blocks] = {}
        self._outputs = set(program.graph.outputs)
        self._from_chains: set[Value] = set()

    def held(self, value: Value) -> Blocks:
        """A value in its layout. Inputs and views are cut when they are first read."""
        if value not in self._held:
            if value not in self._arrays and (view := self.program.views.nodes.get(value)):
                results = view.apply(*(self.held(operand).whole() for operand in view.inputs))
                self._arrays.update(zip(view.outputs, results))
            array = self._arrays[value] if value.data is None else constant(value)
            self._held[value] = Blocks.cut(array, value.shape, self._counts(value))
        return self._held[value]

    def run(self, step: Superstep) -> None:
        if step.rule:
            self._kernel(step, step.rule)
            return

        def run_body(number: int, trip: jax.Array | None, inputs: list[Any]) -> list[Any]:
            return run(step.bodies[number], inputs, self.mode.fold(trip))

        node = step.nodes[0]
        operands = [self.held(value).whole() for value in step.operands]
        results = (
            run_control(node, operands, run_body) if step.bodies else transfer(node, operands, self.mode)
        )
        for value, array in zip(step.results, results):
            self._held[value] = Blocks.cut(array, value.shape, self._counts(value))

    def _counts(self, value: Value) -> Shape:
        layout = self.program.layout(value) if self._is_cut else None
        return layout.counts if layout else (1,) * len(value.shape)

    def _kernel(self, step: Superstep, rule: ops.Rule) -> None:
        counts = step.split.counts if self._is_cut else (1,) * len(rule.sizes)
        if not rule.on_mosaics:
            results = self._compute(step, rule, [self.held(value).whole() for value in step.operands], counts)
        elif isinstance(rule, pointwise.Pointwise):
            results = self._chain(step, self._received(step, rule, counts), rule.sizes, counts)
        else:
            arrays = [
                blocks.unpadded([axis for axis, factor in enumerate(tensor.axes) if factor in rule.coupled])
                for blocks, tensor in zip(self._received(step, rule, counts), rule.operands)
            ]
            results = self._compute(step, rule, arrays, counts)
        for value, tensor, array in zip(step.results, rule.results, results):
            computed = tensor.counts(counts) if rule.on_mosaics else self._counts(value)
            self._held[value] = Blocks.cut(array, value.shape, computed).exchanged(self._counts(value))

    def _received(self, step: Superstep, rule: ops.Rule, counts: Shape) -> list[Blocks]:
        """Each operand as the step's tiles see it. Only an exchange of the plan changes a value's blocks."""
        exchanged = {exchange.place for exchange in step.exchanges if exchange.phase is Phase.IN}
        operands = []
        for place, (value, tensor) in enumerate(zip(step.operands, rule.operands)):
            blocks = self.held(value)
            cuts = tensor.counts(counts) if place in exchanged else blocks.counts
            is_read = any(f in rule.reduced and n % cut for f, n, cut in zip(tensor.axes, value.shape, cuts))
            fill = rule.fill(step.nodes[0], place) if is_read else None
            roots = self.program.views.roots(value)
            is_costly = value.size >= _LARGE and not self._from_chains.isdisjoint(roots)
            operands.append(blocks.exchanged(cuts, fill, is_costly))
        return operands

    def _compute(self, step: Superstep, rule: ops.Rule, arrays: list[Any], counts: Shape) -> list[Any]:
        node = step.nodes[0]
        rounding = self.mode.rounding
        compute = functools.partial(rule.compute, counts=counts, narrow=rounding.of_partial_sums(node))
        return rounding.apply(node, arrays, compute)

    def _chain(self, step: Superstep, operands: Sequence[Blocks], shape: Shape, counts: Shape) -> list[Any]:
        """A fused kernel. Its intermediates are never held."""
        self._from_chains.update(step.results)
        if self._outputs.isdisjoint(step.results):
            arrays = [blocks.mosaic for blocks in operands]
            shape = mosaic_shape(shape, counts)
        else:  # outputs leave without padding, so the last blocks run short, and XLA can update in place
            arrays = [blocks.whole() for blocks in operands]
        registers = dict(zip(step.operands, arrays))
        for node in step.nodes:
            arrays = [constant(value) if value.is_literal else registers[value] for value in node.inputs]
            if node.name in pointwise.SOURCES:
                results = [Blocks.cut(x, shape, (1,) * len(shape)).mosaic for x in node.apply(*arrays)]
            else:
                compute = functools.partial(pointwise.apply_to_mosaics, shape=shape)
                results = self.mode.rounding.apply(node, arrays, compute)
            registers.update(zip(node.outputs, results))
        return [registers[value] for value in step.results]
