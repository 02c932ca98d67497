{{- if .Values.networkPolicy.enabled }}
# Egress stays open, since no portable rule names the API server.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gpu-backstop
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: gpu-backstop}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9440}]
      from:
        - podSelector:
            matchLabels: {{ include "labels" "agent" }}
    - ports: [{port: 9441}]
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
