{{- define "hook" -}}
name: gpu-backstop-cleanup
annotations:
  # After the deletion, when neither service can undo it.
  helm.sh/hook: post-delete
  helm.sh/hook-weight: {{ quote . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- if or (include "installedByHelm" .) .Values.renderUninstallHook }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "hook" 0 | nindent 2 }}
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "hook" 0 | nindent 2 }}
  {{- include "commonLabels" $ }}
rules:
  - {apiGroups: [""], resources: [nodes, nodes/status], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [get, list, patch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [clusterqueues], verbs: [list, delete]}
  - {apiGroups: [kueue.x-k8s.io], resources: [admissionchecks], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [list, delete]}
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [nonroot-v2], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "hook" 0 | nindent 2 }}
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpu-backstop-state, gpu-backstop-pause], verbs: [list, delete]}
  - {apiGroups: [""], resources: [pods], resourceNames: [gpu-backstop-probe], verbs: [delete]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads, localqueues], verbs: [list, delete]}
{{- range list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}Binding
metadata:
  {{- include "hook" 1 | nindent 2 }}
  {{- include "commonLabels" $ }}
  {{- if eq . "Role" }}
  namespace: gpu-backstop
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ . }}, name: gpu-backstop-cleanup}
subjects:
  - {kind: ServiceAccount, name: gpu-backstop-cleanup, namespace: gpu-backstop}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "hook" 2 | nindent 2 }}
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
spec:
  backoffLimit: 3
  template:
    metadata:
      {{- include "podMetadata" (list . "cleanup") | nindent 6 }}
    spec:
      serviceAccountName: gpu-backstop-cleanup
      restartPolicy: Never
      {{- include "pullSecrets" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.reconciler.nodeSelector }}
      tolerations: {{ append .Values.reconciler.tolerations (dict "key" "gpu-backstop/unhealthy" "operator" "Exists") | toJson }}
      containers:
        - name: cleanup
          {{- include "image" (list . "reconciler") | nindent 10 }}
          command: [gpu-backstop, cleanup, --wait=2m]
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          {{- include "unprivileged" . | nindent 10 }}
{{- end }}
