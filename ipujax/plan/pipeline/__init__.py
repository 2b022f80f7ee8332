"""This package turns stages into the tasks of a pipeline, followed by the optimizer's update."""
