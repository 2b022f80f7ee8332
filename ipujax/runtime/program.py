"""Run a program's supersteps on blocks: exchange, compute, exchange."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipujax import ops
from ipujax.graph.control import run_control
from ipujax.graph.ir import Node, Shape, Value
from ipujax.ops import pointwise
from ipujax.plan.tiles.program import Program, Superstep
from ipujax.runtime.blocks import Blocks, mosaic_shape
from ipujax.runtime.rounding import Rounding

_LARGE = 4096  # elements: below this, how XLA pads a value does not matter


class Mode(NamedTuple):
    tiled: bool = True  # if not, every split is 1
    rounding: Rounding = Rounding()

    def fold(self, number: Any) -> "Mode":
        return self._replace(rounding=self.rounding.fold(number))


def run_program(program: Program, inputs: Sequence[Any], mode: Mode) -> list[Any]:
    tiles = Tiles(program, inputs, mode)
    for step in program.supersteps:
        tiles.run(step)
    return [tiles.held(value).whole() for value in program.graph.outputs]


class Tiles:
    """What the tiles hold while a program runs."""

    def __init__(self, program: Program, inputs: Sequence[Any], mode: Mode) -> None:
        self.program, self.mode = program, mode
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
            array = self._arrays[value] if value.data is None else _constant(value)
            self._held[value] = Blocks.cut(array, value.shape, self._counts(value))
        return self._held[value]

    def run(self, step: Superstep) -> None:
        if step.rule:
            self._kernel(step, step.rule)
            return
        operands = [self.held(value).whole() for value in step.operands]
        results = _control(step, operands, self.mode) if step.bodies else step.nodes[0].apply(*operands)
        for value, array in zip(step.results, results):
            self._held[value] = Blocks.cut(array, value.shape, self._counts(value))

    def _counts(self, value: Value) -> Shape:
        layout = self.program.layout(value) if self.mode.tiled else None
        return layout.counts if layout else (1,) * len(value.shape)

    def receive(self, step: Superstep, rule: ops.Rule, counts: Shape) -> list[Blocks]:
        """Each operand as the step's tiles see it. Only an exchange of the plan changes a value's blocks."""
        exchanged = {exchange.place for exchange in step.exchanges if exchange.phase == "in"}
        operands = []
        for index, (value, tensor) in enumerate(zip(step.operands, rule.operands)):
            blocks, fill = self.held(value), rule.fill(step.nodes[0], index)
            cuts = tensor.counts(counts) if index in exchanged and not value.opaque else blocks.counts
            is_read = any(f in rule.reduced and n % cut for f, n, cut in zip(tensor.axes, value.shape, cuts))
            is_costly = value.size >= _LARGE and not self._from_chains.isdisjoint(
                self.program.views.roots(value)
            )
            operands.append(blocks.exchanged(cuts, fill if is_read else None, is_costly))
        return operands

    def _kernel(self, step: Superstep, rule: ops.Rule) -> None:
        counts = step.split.counts if self.mode.tiled else (1,) * len(rule.sizes)
        operands = self.receive(step, rule, counts)
        if isinstance(rule, pointwise.Pointwise):
            results = self._chain(step, operands, rule.sizes, counts)
        else:
            arrays = [
                blocks.unpadded(
                    [axis for axis, f in enumerate(tensor.axes) if f in rule.coupled or not rule.on_mosaics]
                )
                for blocks, tensor in zip(operands, rule.operands)
            ]
            node, rounding = step.nodes[0], self.mode.rounding.fold(step.nodes[0].uid)

            def narrow(x: jax.Array, number: Any) -> jax.Array:
                return rounding.fold(number).narrow(x, node.outputs[0].shape)

            compute = functools.partial(rule.compute, counts=counts, narrow=narrow)
            results = _rounded(node, arrays, self.mode.rounding, compute)
        for value, tensor, array in zip(step.results, rule.results, results):
            blocks = Blocks.cut(
                array, value.shape, self._counts(value) if value.opaque else tensor.counts(counts)
            )
            self._held[value] = blocks.exchanged(self._counts(value))

    def _chain(self, step: Superstep, operands: Sequence[Blocks], shape: Shape, counts: Shape) -> list[Any]:
        """A fused kernel. Its intermediates are never held."""
        self._from_chains.update(step.results)
        if self._outputs.isdisjoint(step.results):
            arrays, shape = [blocks.mosaic for blocks in operands], mosaic_shape(shape, counts)
        else:  # outputs leave without padding, so the last blocks run short, and XLA can update in place
            arrays = [blocks.whole() for blocks in operands]
        registers = dict(zip(step.operands, arrays))
        for node in step.nodes:
            arrays = [_constant(value) if value.is_literal else registers[value] for value in node.inputs]
            if node.name in pointwise.SOURCES:
                results = [Blocks.cut(x, shape, (1,) * len(shape)).mosaic for x in node.apply(*arrays)]
            else:
                compute = functools.partial(pointwise.apply_to_mosaics, shape=shape)
                results = _rounded(node, arrays, self.mode.rounding, compute)
            registers.update(zip(node.outputs, results))
        return [registers[value] for value in step.results]


def _constant(value: Value) -> Any:
    return (
        np.asarray(value.data, value.dtype)
        if isinstance(value.data, bool | int | float | complex)
        else value.data
    )


def _rounded(
    node: Node, operands: list[Any], rounding: Rounding, compute: Callable[[Node, list[Any]], list[Any]]
) -> list[Any]:
    """Arithmetic with a float16 result, as the IPU does it: in float32, narrowed once."""
    is_half = not rounding.is_jax and node.outputs and node.outputs[0].dtype == jnp.float16
    if not is_half or not (ops.rounds(node) or ops.combines(node)):
        return compute(node, operands)
    shape, wide = node.outputs[0].shape, jnp.dtype(jnp.float32)
    finite = (jnp.isfinite(x) if ops.is_pointwise(node) else jnp.isfinite(x).all() for x in operands)
    from_finite = rounding.overflow != "inf" and functools.reduce(jnp.logical_and, finite)
    if ops.rounds(node):
        operands = [
            jnp.asarray(x, wide) if v.dtype == jnp.float16 else x for x, v in zip(operands, node.inputs)
        ]
        params = {key: wide if isinstance(given, np.dtype) else given for key, given in node.params.items()}
        node = node._replace(params=params, outputs=(Value(shape, wide),))
    result, *others = compute(node, operands)
    return [rounding.fold(node.uid).narrow(result, shape, from_finite), *others]


def _control(step: Superstep, operands: list[Any], mode: Mode) -> Sequence[Any]:
    def run_body(body_index: int, trip: jax.Array | None, inputs: list[Any]) -> list[Any]:
        return run_program(step.bodies[body_index], inputs, mode if trip is None else mode.fold(trip))

    return run_control(step.nodes[0], operands, run_body)
