{{- if .Values.monitoring.prometheusOperator }}
# Kubernetes fills this with a token of that account.
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: gpu-backstop-scraper
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
  annotations: {kubernetes.io/service-account.name: gpu-backstop-scraper}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: gpu-backstop
  namespace: gpu-backstop
  labels: {{ merge (dict) (.Values.monitoring.labels | default dict) (.Values.commonLabels | default dict) | toJson }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpu-backstop}
  podMetricsEndpoints:
    {{- range list "reconciler" "agent" }}
    - port: metrics
      # So that the reconciler's label `node` goes on naming the node that it is about.
      honorLabels: true
      {{- if eq . "reconciler" }}
      authorization:
        credentials: {name: gpu-backstop-scraper, key: token}
      {{- end }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], regex: {{ . }}, action: keep}
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
    {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: gpu-backstop
  namespace: gpu-backstop
  labels: {{ merge (dict) (.Values.monitoring.labels | default dict) (.Values.commonLabels | default dict) | toJson }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "runbook_url: \"docs/runbook.md" (printf "runbook_url: \"%s" (.Values.monitoring.runbookUrl | default "docs/runbook.md")) | nindent 2 }}
{{- end }}
