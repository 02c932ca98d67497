"""The recovery of Kueue's jobs. `planner.py` calls the other modules in the order of a plan."""
