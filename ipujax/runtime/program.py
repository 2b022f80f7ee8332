"""Run a program in any mode. Strict execution keeps values in stores; the other modes, in arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ipujax.graph.ir import Value
from ipujax.graph.top_level import Part
from ipujax.plan.plan import Plan, Section
from ipujax.plan.ports import Argument, Returned
from ipujax.plan.tiles.program import Program
from ipujax.runtime import shards, tiled
from ipujax.runtime.mode import Mode
from ipujax.runtime.strict import stores, supersteps


def run_program(program: Program, inputs: Sequence[Any], mode: Mode) -> list[Any]:
    """Run a program, and return its outputs as the host reads them."""
    return [stores.unloaded(output) for output in run_on_chip(program, inputs, mode)]


def run_on_chip(program: Program, inputs: Sequence[Any], mode: Mode) -> list[Any]:
    """Run a program, and leave its outputs for another. Inputs may be arrays, or such outputs."""
    run = supersteps.run if mode.execution == "strict" else tiled.run
    return run(program, inputs, mode)


def loaded(program: Program, value: Value, array: Any, mode: Mode) -> Any:
    """Hold an array as `run_on_chip` would give that value of a program."""
    return stores.loaded(program, value, array) if mode.execution == "strict" else array


def run_call(plan: Plan, operands: Sequence[Any], mode: Mode) -> list[Any]:
    """Run the plan of `jit` or `tile_map`, and join the results that it leaves in parts or shards."""
    (section,) = plan.sections
    meshing = plan.meshing

    def on_one_ipu() -> list[Any]:
        results = _joined_parts(section, shards.shards(operands, meshing.inputs), mode)
        return list(map(shards.joined, results, meshing.outputs or [None] * len(results)))

    return shards.apart(meshing.mesh, on_one_ipu)


def _joined_parts(section: Section, operands: Sequence[Any], mode: Mode) -> list[Any]:
    parts: dict[int, list[Any]] = {}
    axes = {}
    outputs = run_program(section.program, call_inputs(section, operands), mode)
    for port, output in zip(section.spec.writes, outputs):
        assert isinstance(port, Returned)
        parts.setdefault(port.part.leaf, []).append(output)
        axes[port.part.leaf] = port.part.axis
    return [some[0] if len(some) == 1 else jnp.concatenate(some, axes[leaf]) for leaf, some in parts.items()]


def call_inputs(section: Section, operands: Sequence[Any]) -> list[Any]:
    """Take each input of a call's program from the operands, or from what the call closes over."""
    inputs = []
    for value in section.program.graph.inputs:
        port = section.spec.reads[value]
        assert isinstance(port, Argument)
        leaf = operands[port.part.leaf] if port.constant is None else port.constant.data
        inputs.append(part_of(leaf, port.part))
    return inputs


def part_of(leaf: Any, part: Part) -> Any:
    """Return the rows of a leaf that a part stands for."""
    return jax.lax.slice_in_dim(leaf, part.rows.start, part.rows.stop, axis=part.axis) if part.rows else leaf
