"""Who agents are talking to, and who is talking to us."""
