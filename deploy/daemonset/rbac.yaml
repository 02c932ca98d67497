apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-backstop-agent
  namespace: gpu-backstop
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-backstop-agent
rules:
  # The taint and the health annotation.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  # The two conditions.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpu-backstop-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpu-backstop-agent}
subjects:
  - {kind: ServiceAccount, name: gpu-backstop-agent, namespace: gpu-backstop}
