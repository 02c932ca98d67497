"""What the agent, the reconciler and the tools share: faults, settings and the way to Kubernetes."""
