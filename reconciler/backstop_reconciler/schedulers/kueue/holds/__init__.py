"""Holds: how much quota to take out of use for lost GPUs, and where."""
