"""Thin adapters that read the machine. They judge nothing."""
