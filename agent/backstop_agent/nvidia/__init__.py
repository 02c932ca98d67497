"""All that is particular to NVIDIA GPUs: NVML, and what each Xid means."""
