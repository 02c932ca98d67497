# It is a template, and not in crds/, since Helm never installs those in an upgrade.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuincidents.history.gpu-backstop
  {{- include "commonLabels" $ }}
  annotations:
    # Deleting it would delete the history.
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: history.gpu-backstop
  scope: Cluster
  names: {kind: GPUIncident, plural: gpuincidents, singular: gpuincident, shortNames: [gpui]}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Node, type: string, jsonPath: .spec.node}
        - {name: State, type: string, jsonPath: .spec.state}
        - {name: Fault, type: string, jsonPath: .spec.reason}
        - {name: Affected, type: integer, jsonPath: .spec.affectedJobs}
        - {name: Evicted, type: integer, jsonPath: .spec.evictedJobs}
        - {name: GPU-hours, type: number, jsonPath: .spec.gpuHours}
        - {name: Drill, type: boolean, jsonPath: .spec.drill}
        - {name: Started, type: date, jsonPath: .spec.startedAt}
        - {name: Ended, type: date, jsonPath: .spec.endedAt}
        - {name: Serial, type: string, jsonPath: ".spec.faults[0].serial", priority: 1}
        - {name: Message, type: string, jsonPath: ".spec.faults[0].message", priority: 1}
      schema:
        openAPIV3Schema:
          description: The record of one node's trouble, from its first fault to its return to service.
          type: object
          required: [spec]
          properties:
            spec:
              description: Written by the reconciler. docs/reference/history.md describes every field.
              type: object
              # So that nothing of a later release's is lost after a rollback.
              x-kubernetes-preserve-unknown-fields: true
              required: [version, node, startedAt]
              properties:
                version: {type: integer}
                node: {type: string}
                startedAt: {type: string, format: date-time}
                endedAt: {type: string, format: date-time}
