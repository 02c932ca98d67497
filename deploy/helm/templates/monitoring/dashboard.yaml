{{- if .Values.monitoring.dashboard }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpu-backstop-dashboard
  namespace: gpu-backstop
  labels: {{ merge (dict "grafana_dashboard" "1") (.Values.monitoring.labels | default dict) (.Values.commonLabels | default dict) | toJson }}
data:
  gpu-backstop.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
