"""Watches, and the reading of Kubernetes objects into the model."""
