{{- if ne .Release.Namespace "gpu-backstop" }}
{{- fail "gpu-backstop lives in its own namespace: add --namespace gpu-backstop --create-namespace" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpu-backstop
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
data:
  # Both services reload this while they run. docs/reference/settings.md lists every key.
  config.yaml: |
    {{- set (deepCopy .Values.settings) "mode" (include "mode" .) | toYaml | nindent 4 }}
