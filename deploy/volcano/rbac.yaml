# Rendered from the chart in deploy/helm by `make manifests`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-backstop-volcano
rules:
  # With the right to list PodGroups, the policy gpu-backstop-reconciler-pods lets it delete their pods.
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups, queues], verbs: [list, watch]}
  - {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [list, watch]}
  # To say why reclaim is blocked.
  - {apiGroups: [""], resources: [configmaps], resourceNames: ["volcano-scheduler-configmap"], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpu-backstop-volcano
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpu-backstop-volcano}
subjects:
  - {kind: ServiceAccount, name: gpu-backstop-reconciler, namespace: gpu-backstop}
