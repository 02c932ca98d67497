{{- if .Values.volcano.enabled }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-backstop-volcano
  {{- include "commonLabels" $ }}
rules:
  # With the right to list PodGroups, the policy gpu-backstop-reconciler-pods lets it delete their pods.
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups, queues], verbs: [list, watch]}
  - {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [list, watch]}
  # To say why reclaim is blocked.
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ quote .Values.volcano.configMap }}], verbs: [list, watch]}
---
{{ include "binding" (list "ClusterRole" "" "gpu-backstop-volcano" "reconciler" $) }}
{{- end }}
