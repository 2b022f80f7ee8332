"""Give strict execution's results quickly. A value is one array: its blocks, side by side.

A kernel runs on all its tiles' blocks at once, and keeps their partial results apart, so that rounding
follows the split. With `"fused"` every count is 1.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from ipujax import ops
from ipujax.graph import accelerators
from ipujax.graph.control import run_control
from ipujax.graph.ir import Value, constant
from ipujax.ops import matmul, pointwise
from ipujax.ops.views import permutation
from ipujax.plan.tiles.program import Program, Superstep
from ipujax.runtime.mode import Mode, transfer


def run(program: Program, inputs: Sequence[Any], mode: Mode) -> list[Any]:
    """Run a program's supersteps on whole arrays, and return its outputs."""
    running = _Running(program, inputs, mode)
    for step in program.supersteps:
        running.run(step)
    return list(map(running.read, program.graph.outputs))


class _Running:
    def __init__(self, program: Program, inputs: Sequence[Any], mode: Mode) -> None:
        self.program = program
        self.mode = mode
        self._arrays = dict(zip(program.graph.inputs, inputs, strict=True))
        orders = ((view, permutation(view)) for view in program.views.nodes.values())
        self._minor_axes = {view.inputs[0]: order[-1] for view, order in orders if order}

    def read(self, value: Value) -> Any:
        """Return a value's array. A view is taken when it is first read."""
        if value.data is not None:
            return constant(value)
        if value not in self._arrays:
            view = self.program.views.nodes[value]
            self._arrays.update(zip(view.outputs, view.apply(*map(self.read, view.inputs))))
        return self._arrays[value]

    def run(self, step: Superstep) -> None:
        def run_body(number: int, trip: jax.Array | None, inputs: list[Any], is_taken: Any) -> list[Any]:
            return run(step.bodies[number], inputs, self.mode.in_body(step.nodes[0], trip, is_taken))

        operands = list(map(self.read, step.operands))
        if isinstance(step.rule, pointwise.Pointwise):
            results = self._chain(step, step.rule, operands)
        elif step.rule:
            results = self._kernel(step, step.rule, operands)
        elif step.is_call:
            results = run(step.bodies[0], operands, self.mode.inside(step.nodes[0]))
        elif step.bodies:
            results = run_control(step.nodes[0], operands, run_body)
        else:
            results = transfer(step.nodes[0], operands, self.mode)
        self._arrays.update(zip(step.results, map(accelerators.rounded, results)))

    def _kernel(self, step: Superstep, rule: ops.Rule, operands: list[Any]) -> list[Any]:
        node = step.nodes[0]
        rounding = self.mode.rounding
        counts = (1,) * len(rule.sizes) if self.mode.execution == "fused" else step.split.counts
        if isinstance(rule, matmul.Matmul) and step.results[0] in self._minor_axes:
            rule = dataclasses.replace(rule, result_minor_axis=self._minor_axes[step.results[0]])
        compute = functools.partial(rule.compute, counts=counts, narrow=rounding.of_partial_sums(node))
        return rounding.apply(node, operands, compute)

    def _chain(self, step: Superstep, rule: ops.Rule, operands: list[Any]) -> list[Any]:
        """Run a fused kernel, whose intermediates are never held."""
        registers = dict(zip(step.operands, operands))
        compute = functools.partial(pointwise.apply_in_chain, shape=rule.sizes)
        for node in step.nodes:
            arrays = [constant(value) if value.is_literal else registers[value] for value in node.inputs]
            is_source = ops.traits(node).is_positional
            results = node.apply(*arrays) if is_source else self.mode.rounding.apply(node, arrays, compute)
            registers.update(zip(node.outputs, results))
        return [registers[value] for value in step.results]
