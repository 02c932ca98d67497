"""Kueue: its objects, a model of its admission, and how its jobs are recovered."""
