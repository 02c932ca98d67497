# Rendered from the chart in deploy/helm by `make manifests`.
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
  # The taint and the health annotation. The admission policy narrows this to our fields on its own Node.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  # The two conditions.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # On OpenShift, a privileged pod needs this.
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpu-backstop-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpu-backstop-agent}
subjects:
  - {kind: ServiceAccount, name: gpu-backstop-agent, namespace: gpu-backstop}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpu-backstop-agent
  # Events about Nodes live here.
  namespace: default
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpu-backstop-agent
  namespace: gpu-backstop
rules:
  # A mounted ConfigMap can lag by a minute, and a pause must not.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [gpu-backstop-pause]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpu-backstop-agent
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpu-backstop-agent}
subjects:
  - {kind: ServiceAccount, name: gpu-backstop-agent, namespace: gpu-backstop}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpu-backstop-agent
  namespace: gpu-backstop
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpu-backstop-agent}
subjects:
  - {kind: ServiceAccount, name: gpu-backstop-agent, namespace: gpu-backstop}
