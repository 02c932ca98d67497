"""Resets and reboots, for an agent that was installed with permission to make them."""
