"""Cutting a function into stages, and placing them on IPUs."""
