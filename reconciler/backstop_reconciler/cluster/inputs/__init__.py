"""One look at a cluster, or at files that describe one, for the commands that only read."""
