"""A report says what a plan means for its user: fit, time, and what to try next."""

from ipujax.report.advice import Remedy
from ipujax.report.errors import OutOfTileMemory, require_fit
from ipujax.report.report import Report

__all__ = ["OutOfTileMemory", "Remedy", "Report", "require_fit"]
