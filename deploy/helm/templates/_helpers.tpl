{{- define "labels" -}}
{app.kubernetes.io/name: gpu-backstop, app.kubernetes.io/component: {{ . }}}
{{- end }}

{{/* The line that gives an object the common labels, if there are any. */}}
{{- define "commonLabels" }}
{{- with .Values.commonLabels }}
  labels: {{ toJson . }}
{{- end }}
{{- end }}

{{/* The metadata of a component's pods. Our own labels win, since selectors depend on them. */}}
{{- define "podMetadata" -}}
{{- $values := (index . 0).Values }}
{{- $its := get $values (index . 1) | default dict }}
{{- $ours := dict "app.kubernetes.io/name" "gpu-backstop" "app.kubernetes.io/component" (index . 1) -}}
labels: {{ merge $ours ($its.podLabels | default dict) ($values.podLabels | default dict) ($values.commonLabels | default dict) | toJson }}
{{- with merge (dict) ($its.podAnnotations | default dict) ($values.podAnnotations | default dict) }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* More items for a service's list of variables. */}}
{{- define "extraEnv" }}
{{- $values := (index . 0).Values }}
{{- range concat ($values.extraEnv | default list) ((get $values (index . 1)).extraEnv | default list) }}
            - {{ toJson . }}
{{- end }}
{{- end }}

{{/* Helm can look nothing up under `helm template`, as Argo CD runs it. kubectl would then run a hook at once. */}}
{{- define "installedByHelm" }}
{{- if lookup "v1" "Namespace" "" "kube-system" }}true{{ end }}
{{- end }}

{{/* There is no default: with either one, a forgotten flag would start or stop all action. */}}
{{- define "mode" }}
{{- $mode := .Values.settings.mode }}
{{- if not $mode }}
{{- with lookup "v1" "ConfigMap" "gpu-backstop" "gpu-backstop" }}
{{- $live := dig "data" "config.yaml" "" . | fromYaml }}
{{- /* The services enforce if their settings state no mode. */}}
{{- $mode = ternary "" (dig "mode" "enforce" $live | toString) (hasKey $live "Error") }}
{{- end }}
{{- end }}
{{- if not (has $mode (list "observe" "enforce")) }}
{{- fail "settings.mode is not set, and no installed mode could be looked up. Add --set settings.mode=observe, which only reports, or --set settings.mode=enforce" }}
{{- end }}
{{- $mode }}
{{- end }}

{{/* A policy's binding: its name, and the root context. */}}
{{- define "policyBinding" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ index . 0 }}
  {{- include "commonLabels" (index . 1) }}
spec:
  policyName: {{ index . 0 }}
  validationActions: [Deny]
{{- end }}

{{- define "image" -}}
{{- $image := (index . 0).Values.image }}
{{- $registry := $image.registry | default "" | trimSuffix "/" }}
{{- $tag := $image.tag | default (index . 0).Chart.AppVersion }}
{{- $digest := get ($image.digests | default dict) (index . 1) }}
{{- if and (not $registry) (eq $image.pullPolicy "Always") }}
{{- fail "image.pullPolicy is Always, but image.registry is empty and no images are published. Run 'make images', push both, and set image.registry" }}
{{- end }}
{{- if and $registry (not (regexMatch `^([A-Za-z0-9._-]+|\[[0-9a-fA-F:]+\])(:[0-9]+)?(/[a-z0-9]+([._-]+[a-z0-9]+)*)*$` $registry)) }}
{{- fail (printf "image.registry %q cannot be pulled from. Give a host and a lower-case path with no scheme or tag, such as registry.example.com/infra" $registry) }}
{{- end }}
{{- if not (regexMatch `^\w[\w.-]{0,127}(@sha256:[0-9a-f]{64})?$` $tag) }}
{{- fail (printf "image.tag %q is not a tag. A digest goes in image.digests" $tag) }}
{{- end }}
{{- $version := (index . 0).Chart.AppVersion }}
{{- if and (regexMatch `^\d+\.\d+\.\d+-[0-9a-f]{12}$` $tag) (not (hasPrefix (printf "%s-" $version) $tag)) }}
{{- fail (printf "image.tag %q is of another release than this chart, %s, so the old code would go on running. Run 'make images push', and add --set image.tag=$(make -s tag)" $tag $version) }}
{{- end }}
{{- if and $digest (not (regexMatch `^sha256:[0-9a-f]{64}$` $digest)) }}
{{- fail (printf "image.digests.%s %q should be sha256: and 64 hex digits" (index . 1) $digest) }}
{{- end -}}
image: {{ printf "%s%sgpu-backstop-%s:%s%s%s" $registry (ternary "/" "" (ne $registry "")) (index . 1) $tag (ternary "@" "" (ne $digest "")) $digest | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{- define "pullSecrets" -}}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
{{- end }}

{{- define "probes" -}}
# The port opens only after Python's imports, which are slow on a busy node. This allows 10 minutes.
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 120
# Liveness asks only whether the process answers. Neither a sick GPU nor an absent API server fails it.
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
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

{{/* A binding of a role to an account: kind, namespace of a Role, name, account, and the root context. */}}
{{- define "binding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ index . 0 }}Binding
metadata:
  name: {{ index . 2 }}
  {{- include "commonLabels" (index . 4) }}
  {{- with index . 1 }}
  namespace: {{ . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ index . 0 }}, name: {{ index . 2 }}}
subjects:
  - {kind: ServiceAccount, name: gpu-backstop-{{ index . 3 }}, namespace: gpu-backstop}
{{- end }}
