# A scraper that shows a token with this right gets the names of jobs. Any other gets their UIDs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-backstop-scraper
  {{- include "commonLabels" $ }}
rules:
  - {nonResourceURLs: [/metrics], verbs: [get]}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-backstop-scraper
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
---
{{ include "binding" (list "ClusterRole" "" "gpu-backstop-scraper" "scraper" $) }}
