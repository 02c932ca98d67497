{{- if .Values.volcano.enabled }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-backstop-volcano
  {{- include "commonLabels" $ }}
rules:
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups, queues], verbs: [list, watch]}
  - {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [list, watch]}
  # To say why reclaim is blocked.
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ quote .Values.volcano.configMap }}], verbs: [list, watch]}
  # To restart a gang. The policy below narrows this to Volcano's pods.
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
---
{{ include "binding" (list "ClusterRole" "" "gpu-backstop-volcano" "reconciler" $) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-backstop-volcano
  {{- include "commonLabels" $ }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
  matchConditions:
    - name: reconciler
      expression: request.userInfo.username == 'system:serviceaccount:gpu-backstop:gpu-backstop-reconciler'
  validations:
    - message: the reconciler may delete only the pods of a PodGroup, and its probe pod
      reason: Forbidden
      expression: >-
        'scheduling.k8s.io/group-name' in oldObject.metadata.?annotations.orValue({}) ||
        (request.namespace == 'gpu-backstop' && request.name == 'gpu-backstop-probe')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpu-backstop-volcano
  {{- include "commonLabels" $ }}
spec:
  policyName: gpu-backstop-volcano
  validationActions: [Deny]
{{- end }}
