"""Where the modules of earlier releases went. `backstop_core._aliases` explains the rows."""

MOVED = {
    "checks.gpus": "nvidia.gpus",
    "checks.kernel_log": "kernel_log",
    "checks.xids": "nvidia.xids",
    "clearing": "node.clearing",
    "drilling": "node.drilling",
    "node_patch": "node.node_patch",
    "node_writer": "node.node_writer",
    "sources.nvml": "nvidia.nvml",
    "sources.nvml_child": "nvidia.nvml_child",
}
