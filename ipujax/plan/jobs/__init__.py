"""A job is what a transform asks the planner for. This package has one for each kind of transform."""
