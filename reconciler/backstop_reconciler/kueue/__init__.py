"""Kueue's objects: how we read them, and how we write holds and requeues."""
