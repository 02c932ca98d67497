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
        - {{ .Files.Get "files/dcgm.sh" | toJson }}
        - sh
        - /host
        - /results
        - {{ .Values.verification.dcgmLevel | default 2 | quote }}
      # Nodes differ in their number of GPUs, so it asks the device plugin for none.
      env: [{name: NVIDIA_VISIBLE_DEVICES, value: all}]
      securityContext: {privileged: true}
      volumeMounts:
        - {name: results, mountPath: /results}
        - {name: operator-driver, mountPath: /host/run/nvidia, readOnly: true, mountPropagation: HostToContainer}
        - {name: host-driver, mountPath: /host/usr, readOnly: true}
        {{- if .Values.agent.driverRoot }}
        - {name: driver, mountPath: /host/driver, readOnly: true}
        {{- end }}
  containers:
    - name: verdict
      {{- include "image" (list . "reconciler") | nindent 6 }}
      command:
        - sh
        - -c
        - >-
          exec > "$1" 2>&1; cd "$0"; if [ -e skipped ]; then cat skipped; exit; fi;
          read status < status; gpu-backstop dcgm-verdict diag.json --exit-code $status
        - /results
        - /dev/termination-log
      {{- include "unprivileged" . | nindent 6 }}
      volumeMounts: [{name: results, mountPath: /results, readOnly: true}]
  volumes:
    - {name: results, emptyDir: {}}
    - {name: operator-driver, hostPath: {path: /run/nvidia, type: DirectoryOrCreate}}
    - {name: host-driver, hostPath: {path: /usr}}
    {{- with .Values.agent.driverRoot }}
    - {name: driver, hostPath: {path: {{ quote . }}}}
    {{- end }}
{{- end }}
