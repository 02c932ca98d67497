"""The reconciler: watches fill a snapshot, a pure planner turns it into actions, one applier writes them."""
