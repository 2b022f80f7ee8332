"""The tasks of graph networks."""
