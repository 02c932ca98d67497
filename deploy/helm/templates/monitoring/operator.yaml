{{- if .Values.monitoring.prometheusOperator }}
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
    - port: metrics
      # So that the reconciler's label `node` goes on naming the node that it is about.
      honorLabels: true
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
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
