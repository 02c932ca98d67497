# Each object is one namespace's part of a GPUIncident, and is deleted with it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpujobincidents.history.gpu-backstop
  {{- include "commonLabels" $ }}
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: history.gpu-backstop
  scope: Namespaced
  names: {kind: GPUJobIncident, plural: gpujobincidents, singular: gpujobincident}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Node, type: string, jsonPath: .spec.node}
        - {name: Fault, type: string, jsonPath: .spec.reason}
        - {name: Hit, type: string, jsonPath: ".spec.affected[0].job"}
        - {name: Evicted, type: string, jsonPath: ".spec.evicted[0].job"}
        - {name: Started, type: date, jsonPath: .spec.startedAt}
      schema:
        openAPIV3Schema:
          description: What one incident did to the jobs of this namespace.
          type: object
          required: [spec]
          properties:
            spec:
              description: Written by the reconciler, with the fields of a GPUIncident that concern this namespace.
              type: object
              x-kubernetes-preserve-unknown-fields: true
---
# Whoever has view, edit or admin in a namespace may read its history.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-backstop-job-history
  labels: {{ merge (dict "rbac.authorization.k8s.io/aggregate-to-view" "true") (.Values.commonLabels | default dict) | toJson }}
rules:
  - apiGroups: [history.gpu-backstop]
    resources: [gpujobincidents]
    verbs: [get, list, watch]
