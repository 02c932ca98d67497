apiVersion: v1
kind: ConfigMap
metadata:
  name: gpu-backstop
  namespace: gpu-backstop
data:
  # Both services reload this while they run. docs/settings.md lists every key.
  config.yaml: |
    mode: enforce            # observe: report what would be done, change nothing that affects scheduling
    detection:
      pollInterval: 5s
      confirmPolls: 3        # for soft signs; a fatal Xid needs none
      clearAfter: 2m         # healthy time after evidence of repair; doubles for a repeat offender
      xids: {}               # overrides, such as {109: failed}
    fence: node              # device: lift the taint while the device plugin withholds the bad GPU
    recovery:
      withdrawnFor: 60s      # allocatable below capacity this long, unexplained, counts as lost
      trustAllocatable: false
      maxRequeuesPerHour: 3  # for one Workload
      parkBorrowers: true
    breaker: {nodes: 3, percent: 15, window: 5m}
