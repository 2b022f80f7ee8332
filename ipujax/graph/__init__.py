"""From a jaxpr to the graph that the planner reads. Imports nothing else of ipujax."""
