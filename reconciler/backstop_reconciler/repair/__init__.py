"""Bringing a fenced node back: wait for its jobs to leave, reset or reboot it, verify it, and return it."""
