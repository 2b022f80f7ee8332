"""What each transform asks the planner for."""
