"""Volcano: its objects, a model of its reclaim, gang restarts, and the doctor's checks."""
