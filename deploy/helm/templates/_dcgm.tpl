{{/* Not empty if a repaired node is verified. */}}
{{- define "verifies" -}}
{{- if or (.Values.verification).dcgmImage (.Values.verification).podTemplate }}yes{{ end }}
{{- end }}

{{/* The shipped verification. DCGM's image runs the tests, and ours reads their results. */}}
{{- define "dcgmTemplate" -}}
spec:
  {{- include "pullSecrets" . | nindent 2 }}
  {{- with .Values.verification.runtimeClassName }}
  runtimeClassName: {{ quote . }}
  {{- end }}
  tolerations: [{operator: Exists}]
  initContainers:
    - name: dcgmi
      image: {{ quote .Values.verification.dcgmImage }}
      command:
        - sh
        - -c
        - nv-hostengine; dcgmi diag --run {{ .Values.verification.dcgmLevel | default 2 }} --json > /results/diag.json; echo $? > /results/status
      # Nodes differ in their number of GPUs, so it asks the device plugin for none.
      env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}]
      securityContext: {privileged: true}
      volumeMounts: [{name: results, mountPath: /results}]
  containers:
    - name: verdict
      {{- include "image" (list . "reconciler") | nindent 6 }}
      command:
        - sh
        - -c
        - read status < /results/status; gpu-backstop dcgm-verdict /results/diag.json --exit-code $status > /dev/termination-log 2>&1
      {{- include "unprivileged" . | nindent 6 }}
      volumeMounts: [{name: results, mountPath: /results, readOnly: true}]
  volumes: [{name: results, emptyDir: {}}]
{{- end }}
