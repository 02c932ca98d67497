"""The planner, which turns a snapshot and a time into a plan, and the list of schedulers."""
