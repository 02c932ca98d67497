"""Will reclaim work, and if not, why? Pure, on the planner's own model."""
