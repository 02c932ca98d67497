apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-backstop-agent
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-backstop-agent
  {{- include "commonLabels" $ }}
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
{{ include "binding" (list "ClusterRole" "" "gpu-backstop-agent" "agent" $) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpu-backstop-agent
  {{- include "commonLabels" $ }}
  # Events about Nodes live here.
  namespace: default
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
{{ include "binding" (list "Role" "default" "gpu-backstop-agent" "agent" $) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpu-backstop-agent
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
rules:
  # A mounted ConfigMap can lag by a minute, and a pause must not.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [gpu-backstop-pause]
    verbs: [list, watch]
---
{{ include "binding" (list "Role" "gpu-backstop" "gpu-backstop-agent" "agent" $) }}
