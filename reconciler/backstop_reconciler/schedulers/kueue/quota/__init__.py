"""Kueue's own arithmetic: who uses which quota, what it admits, and whom it preempts."""
