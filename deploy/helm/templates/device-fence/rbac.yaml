{{- if eq (.Values.settings.fence | default "") "device" }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-backstop-device-fence
  {{- include "commonLabels" $ }}
rules:
  # The policy gpu-backstop-reconciler allows only rules of our own, which evict no one.
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [create]}
---
{{ include "binding" (list "ClusterRole" "" "gpu-backstop-device-fence" "reconciler" $) }}
{{- end }}
