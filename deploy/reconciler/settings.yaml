# Rendered from the chart in deploy/helm by `make manifests`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpu-backstop
  namespace: gpu-backstop
data:
  # Both services reload this while they run. docs/reference/settings.md lists every key.
  config.yaml: |
    breaker:
      nodes: 3
      percent: 15
      window: 5m
    detection:
      clearAfter: 2m
      confirmPolls: 3
      pollInterval: 5s
      xids: {}
    fence: node
    mode: observe
    recovery:
      maxRequeuesPerHour: 3
      parkBorrowers: true
      trustAllocatable: false
      withdrawnFor: 60s
