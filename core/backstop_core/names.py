"""The names that we write on objects. They are public and never change."""

NAMESPACE = "gpu-backstop"
FIELD_MANAGER = "gpu-backstop"

TAINT = "gpu-backstop/unhealthy"
HEALTH_ANNOTATION = "gpu-backstop/health"
RECOVERY_ANNOTATION = "gpu-backstop/recovery"
UNFIT_ANNOTATION = "gpu-backstop/unfit"
DRILL_ANNOTATION = "gpu-backstop/drill"
WHEN_UNSURE_ANNOTATION = "gpu-backstop/when-unsure"
NODE_FIT = "gpu-backstop/node-fit"
HOLD_LABEL = "gpu-backstop/hold"
IGNORE_LABEL = "gpu-backstop/ignore"
EXPECTED_GPUS_LABEL = "gpu-backstop/expected-gpus"

GPU_CONDITION = "GPUUnhealthy"
NIC_CONDITION = "NICUnhealthy"

RECONCILER = "gpu-backstop-reconciler"
SERVER_NAME = f"{RECONCILER}.{NAMESPACE}.svc"
AUDIENCE = "gpu-backstop"
PROBE_POD = "gpu-backstop-probe"
TLS_SECRET = "gpu-backstop-tls"
PUBLISHED_CONFIGMAP = "gpu-backstop-published"

OUT_OF_SYNC = "volcano.sh/controller-out-of-sync"
"""Volcano's own. From v1.14 its job controller replaces a pod with this annotation, and consults no policy."""
