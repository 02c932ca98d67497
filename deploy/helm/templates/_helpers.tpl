{{- define "labels" -}}
{app.kubernetes.io/name: gpu-backstop, app.kubernetes.io/component: {{ . }}}
{{- end }}

{{- define "image" -}}
{{- $top := index . 0 -}}
image: {{ with $top.Values.image.registry }}{{ trimSuffix "/" . }}/{{ end }}gpu-backstop-{{ index . 1 }}:{{ $top.Values.image.tag | default $top.Chart.AppVersion }}
imagePullPolicy: {{ $top.Values.image.pullPolicy }}
{{- end }}

{{- define "pullSecrets" -}}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
{{- end }}

{{- define "probes" -}}
# Liveness asks only whether the process answers. Neither a sick GPU nor an absent API server fails it.
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  initialDelaySeconds: 15
  periodSeconds: 20
  timeoutSeconds: 10
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 10
  timeoutSeconds: 5
{{- end }}

{{- define "settingsMounts" -}}
- {name: settings, mountPath: /etc/gpu-backstop/settings, readOnly: true}
- {name: published, mountPath: /etc/gpu-backstop/published, readOnly: true}
{{- end }}

{{- define "settingsVolumes" -}}
- name: settings
  configMap: {name: gpu-backstop}
- name: published
  configMap: {name: gpu-backstop-published}
{{- end }}

{{- define "unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A binding of a role to an account: kind, namespace of a Role, name, account. */}}
{{- define "binding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ index . 0 }}Binding
metadata:
  name: {{ index . 2 }}
  {{- with index . 1 }}
  namespace: {{ . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ index . 0 }}, name: {{ index . 2 }}}
subjects:
  - {kind: ServiceAccount, name: gpu-backstop-{{ index . 3 }}, namespace: gpu-backstop}
{{- end }}
