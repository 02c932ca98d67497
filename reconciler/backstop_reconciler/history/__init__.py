"""The history of incidents. It is made from snapshots and plans, and no plan ever reads it."""
