"""Resets and reboots, for an agent that was installed with leave to make them."""
