"""Everything that writes to the agent's Node."""
