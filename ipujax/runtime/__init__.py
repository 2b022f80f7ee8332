"""Run a plan. Everything here is traced by `jax.jit`, and nothing assumes a kind of device."""

from ipujax.runtime.mode import Mode
from ipujax.runtime.program import run_call, run_program
from ipujax.runtime.rounding import Rounding

__all__ = ["Mode", "Rounding", "run_call", "run_program"]
