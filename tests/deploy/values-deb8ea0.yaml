image:
  # Where you pushed the two images, such as registry.example.com/infra.
  registry: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The ConfigMap gpu-backstop. docs/settings.md lists every key.
settings:
  mode: enforce
  detection:
    pollInterval: 5s
    confirmPolls: 3
    clearAfter: 2m
    xids: {}
  fence: node
  recovery:
    withdrawnFor: 60s
    trustAllocatable: false
    maxRequeuesPerHour: 3
    parkBorrowers: true
  breaker: {nodes: 3, percent: 15, window: 5m}

agent:
  # Labels of GPU nodes; a node needs any one. Default: those of the GPU Operator, Node Feature Discovery and GKE.
  nodeLabels:
    - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
    - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
    - {key: cloud.google.com/gke-accelerator, operator: Exists}
  # Used instead of nodeLabels, if set.
  nodeSelector: {}
  # Besides our own taint and nvidia.com/gpu.
  tolerations: []
  # Another host folder with libnvidia-ml.so.1 in it or in its lib64, such as /home/kubernetes/bin/nvidia on GKE.
  driverRoot: ""
  kubeletRoot: /var/lib/kubelet
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 20m, memory: 128Mi}
    limits: {memory: 256Mi}

reconciler:
  replicas: 2
  nodeSelector: {}
  tolerations: []
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 200m, memory: 256Mi}
    limits: {memory: 2Gi}
  # A Secret with your own tls.crt, tls.key and ca.crt. Default: the reconciler makes and renews them.
  tlsSecret: ""
  # More kinds of job that it may read, for recovery.restartableKinds: {apiGroups: [...], resources: [...]}.
  ownerKinds: []

kueue:
  enabled: true
  # The right to answer the admission check gpu-backstop/node-fit.
  nodeFit: true

volcano:
  # The rights to watch Volcano's objects and to delete the pods of a PodGroup.
  enabled: false
  # Its scheduler's ConfigMap: <release>-scheduler-configmap, if Helm installed it.
  configMap: volcano-scheduler-configmap

networkPolicy:
  enabled: true
  # Who may scrape metrics, as NetworkPolicy peers. Default: anyone.
  metricsFrom: []

monitoring:
  # A PodMonitor and a PrometheusRule, for the Prometheus Operator.
  prometheusOperator: false
  # A ConfigMap that Grafana's sidecar picks up.
  dashboard: false
  labels: {}
