image:
  # Where you pushed the two images, such as registry.example.com/infra.
  registry: ""
  # What `make -s tag` prints, which changes with the code. Default: the chart's appVersion.
  tag: ""
  # Such as sha256:..., to pin each image.
  digests: {agent: "", reconciler: ""}
  pullPolicy: IfNotPresent
  pullSecrets: []

# On every object and pod.
commonLabels: {}
# On the pods of both services. Each service has the same three keys for itself.
podLabels: {}
podAnnotations: {}
extraEnv: []

# Puts the uninstall hook in the output of `helm template` too. Only for a tool that runs post-delete hooks, such as
# Argo CD 2.10 or later. kubectl would run it at once.
renderUninstallHook: false

# The ConfigMap gpu-backstop. docs/reference/settings.md lists every key.
settings:
  # observe or enforce. A first install must state it. An upgrade that does not keeps the mode in force.
  mode: ""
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
  # Labels of GPU nodes; a node needs any one. Default: those of the GPU Operator, Node Feature Discovery, GKE,
  # AKS and Karpenter on AWS.
  nodeLabels:
    - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
    - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
    - {key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}
    - {key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}
    - {key: cloud.google.com/gke-accelerator, operator: Exists}
    - {key: kubernetes.azure.com/accelerator, operator: In, values: [nvidia]}
    - {key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}
  # Either of these is used instead of nodeLabels, if set.
  nodeSelector: {}
  affinity: {}
  # Besides our own taint, nvidia.com/gpu and that of medik8s's self node remediation.
  tolerations: []
  # Another host folder with libnvidia-ml.so.1 in it or in its lib64, such as /home/kubernetes/bin/nvidia on GKE.
  driverRoot: ""
  kubeletRoot: /var/lib/kubelet
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 20m, memory: 128Mi}
    limits: {memory: 256Mi}
  podLabels: {}
  podAnnotations: {}
  extraEnv: []
  # Lets the agent reset GPUs and reboot its node, once settings.repair.mode is auto. See docs/operate/repair.md.
  allowRepair: false

reconciler:
  replicas: 2
  nodeSelector: {}
  tolerations: []
  # Default: the replicas prefer different nodes.
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  extraEnv: []
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 200m, memory: 256Mi}
    limits: {memory: 2Gi}
  # A Secret with your own tls.crt, tls.key and ca.crt. Default: the reconciler makes and renews them.
  tlsSecret: ""
  # More kinds of job that it may read, for recovery.restartableKinds: {apiGroups: [...], resources: [...]}.
  ownerKinds: []
  # gke or hyperpod. With settings.repair.mode request, it may then set that cloud's Node label that asks for a reboot.
  rebootBy: ""

# A test that a repaired node must pass before its fence lifts. Set dcgmImage or podTemplate to turn it on.
verification:
  # An image with nv-hostengine, dcgmi and sh, such as nvidia/cloud-native/dcgm:4.6.0-1-ubuntu24.04 in NVIDIA's catalog.
  # The image of DCGM's exporter has no sh.
  dcgmImage: ""
  # Of dcgmi diag. 2 takes about 2 minutes and 3 about 15.
  dcgmLevel: 2
  # Needed only if the driver is in none of the folders that the agent mounts. It is then nvidia.
  runtimeClassName: ""
  # Your own, as {metadata: ..., spec: ...}. docs/operate/repair.md says how it gives its verdict.
  podTemplate: {}

kueue:
  enabled: true
  # The right to answer the admission check gpu-backstop/node-fit.
  nodeFit: true

volcano:
  # The rights to watch Volcano's objects and to delete the pods of a PodGroup.
  enabled: false
  # Its scheduler's ConfigMap: <release>-scheduler-configmap, if Helm installed it.
  configMap: volcano-scheduler-configmap
  # Where its scheduler and that ConfigMap are. Empty means volcano-system, or the only namespace that has them.
  namespace: ""

networkPolicy:
  enabled: true
  # Who may scrape metrics, as NetworkPolicy peers. Default: anyone, but with UIDs in place of job names.
  metricsFrom: []

monitoring:
  # A PodMonitor and a PrometheusRule, for the Prometheus Operator.
  prometheusOperator: false
  # A ConfigMap that Grafana's sidecar picks up.
  dashboard: false
  # Where your copy of docs/runbook.md can be read. Each alert's runbook_url links to its section there.
  runbookUrl: ""
  labels: {}
