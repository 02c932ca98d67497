# Rendered from the chart in deploy/helm by `make manifests`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-backstop-scraper
  namespace: gpu-backstop
---
# A scraper that shows a token with this right gets the names of jobs. Any other gets their UIDs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-backstop-scraper
rules:
  - {nonResourceURLs: [/metrics], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpu-backstop-scraper
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpu-backstop-scraper}
subjects:
  - {kind: ServiceAccount, name: gpu-backstop-scraper, namespace: gpu-backstop}
