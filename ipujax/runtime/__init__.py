"""Run a plan. Everything here is traced by `jax.jit`, and nothing assumes a kind of device."""

from ipujax.runtime.program import Mode, run_program
from ipujax.runtime.rounding import Rounding

__all__ = ["Mode", "Rounding", "run_program"]
