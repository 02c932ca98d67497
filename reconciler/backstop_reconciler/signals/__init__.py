"""The signs that a node has lost GPUs, one module for each."""
