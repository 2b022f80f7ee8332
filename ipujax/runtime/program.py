"""Run a program in any mode. Strict execution keeps values in stores; the other modes, in arrays."""

from collections.abc import Sequence
from typing import Any

from ipujax.graph.ir import Value
from ipujax.plan.tiles.program import Program
from ipujax.runtime import tiled
from ipujax.runtime.mode import Mode
from ipujax.runtime.strict import stores, supersteps


def run_program(program: Program, inputs: Sequence[Any], mode: Mode) -> list[Any]:
    """The outputs, as the host reads them."""
    return [stores.unloaded(output) for output in run_on_chip(program, inputs, mode)]


def run_on_chip(program: Program, inputs: Sequence[Any], mode: Mode) -> list[Any]:
    """The outputs, left where they are for another program. Inputs may be arrays, or such outputs."""
    run = supersteps.run if mode.execution == "strict" else tiled.run
    return run(program, inputs, mode)


def loaded(program: Program, value: Value, array: Any, mode: Mode) -> Any:
    """An array in the form in which `run_on_chip` gives that value of a program."""
    return stores.loaded(program, value, array) if mode.execution == "strict" else array
