"""Describe the machines: `System`, its presets, and the routes between IPUs. No JAX is imported."""

from ipujax.hardware.presets import FITTED, PRESETS, SystemLike, system, with_more_ipus
from ipujax.hardware.spec import RATES, System

__all__ = ["FITTED", "PRESETS", "RATES", "System", "SystemLike", "system", "with_more_ipus"]
