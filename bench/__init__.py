"""Measurements of speed, scale and endurance. docs/performance.md gives the method of each."""
