"""A real Kubernetes control plane and real Kueue on loopback, with simulated GPU machines."""
