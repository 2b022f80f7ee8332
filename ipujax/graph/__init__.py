"""This package turns a jaxpr into the graph that the planner reads. It imports nothing else of ipujax."""
