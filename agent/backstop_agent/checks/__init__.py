"""Pure functions from readings to findings."""
