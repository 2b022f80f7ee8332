"""Across IPUs: which stage does what, when, and what passes between them."""
