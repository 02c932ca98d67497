# The reconciler fills these. They are made here so that an uninstall removes them.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpu-backstop-published
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: gpu-backstop-reconciler
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
{{- if not .Values.reconciler.tlsSecret }}
---
apiVersion: v1
kind: Secret
metadata:
  name: gpu-backstop-tls
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
{{- end }}
