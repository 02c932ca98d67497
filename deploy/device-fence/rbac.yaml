# Rendered from the chart in deploy/helm by `make manifests`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-backstop-device-fence
rules:
  # The policy gpu-backstop-reconciler allows only rules of our own, which evict no one.
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpu-backstop-device-fence
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpu-backstop-device-fence}
subjects:
  - {kind: ServiceAccount, name: gpu-backstop-reconciler, namespace: gpu-backstop}
