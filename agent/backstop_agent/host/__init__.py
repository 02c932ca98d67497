"""The machine around the GPUs: its memory, its drives and the file systems that Kubernetes needs."""
