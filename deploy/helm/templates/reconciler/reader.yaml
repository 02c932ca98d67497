# For the people who run doctor, status, explain and history. Bind both roles to them; nothing is bound here.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-backstop-reader
  {{- include "commonLabels" $ }}
rules:
  - apiGroups: [""]
    resources: [nodes, pods, namespaces, events, persistentvolumes, persistentvolumeclaims, resourcequotas, limitranges]
    verbs: [get, list]
  - apiGroups:
      - history.gpu-backstop
      - kueue.x-k8s.io
      - scheduling.volcano.sh
      - batch.volcano.sh
      - resource.k8s.io
      - policy
      - batch
      - apps
      - jobset.x-k8s.io
      - leaderworkerset.x-k8s.io
      - kubeflow.org
      - trainer.kubeflow.org
      - ray.io
      - workload.codeflare.dev
    resources: ["*"]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpu-backstop-reader
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get]
