"""Estimate a grid of configurations. This file imports nothing, so a bad grid is refused before JAX loads."""
