"""Pure functions from a snapshot and a time to a plan."""
