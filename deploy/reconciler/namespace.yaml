apiVersion: v1
kind: Namespace
metadata:
  name: gpu-backstop
  labels:
    # The agent is privileged; daemonset/daemonset.yaml says why.
    pod-security.kubernetes.io/enforce: privileged
