"""The agent's writes to its own Node."""
