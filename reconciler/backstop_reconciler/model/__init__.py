"""The cluster as the planner sees it: small frozen values."""
