apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpu-backstop-reconciler
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
spec:
  replicas: {{ .Values.reconciler.replicas }}
  selector:
    matchLabels: {{ include "labels" "reconciler" }}
  template:
    metadata:
      {{- include "podMetadata" (list . "reconciler") | nindent 6 }}
    spec:
      serviceAccountName: gpu-backstop-reconciler
      priorityClassName: {{ quote .Values.reconciler.priorityClassName }}
      {{- include "pullSecrets" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.reconciler.nodeSelector }}
      tolerations: {{ toJson .Values.reconciler.tolerations }}
      {{- with .Values.reconciler.affinity }}
      affinity: {{ toJson . }}
      {{- else }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{ include "labels" "reconciler" }}
      {{- end }}
      containers:
        - name: reconciler
          {{- include "image" (list . "reconciler") | nindent 10 }}
          args:
            - --config=/etc/gpu-backstop/settings/config.yaml
            - --last-good=/etc/gpu-backstop/published/last-good.yaml
            - --listen=[::]:9440
            - --metrics=:9441
            - --volcano-configmap={{ .Values.volcano.configMap }}
            {{- with .Values.volcano.namespace }}
            - --volcano-namespace={{ . }}
            {{- end }}
            {{- if .Values.reconciler.tlsSecret }}
            - --tls-dir=/etc/gpu-backstop/tls
            {{- end }}
            {{- with .Values.reconciler.rebootBy }}
            - --reboot-by={{ . }}
            {{- end }}
            {{- if include "verifies" . }}
            - --verify
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- include "extraEnv" (list . "reconciler") }}
          ports:
            - {name: grpc, containerPort: 9440}
            - {name: metrics, containerPort: 9441}
          {{- include "probes" . | nindent 10 }}
          resources: {{ toJson .Values.reconciler.resources }}
          {{- include "unprivileged" . | nindent 10 }}
          volumeMounts:
            {{- include "settingsMounts" . | nindent 12 }}
            {{- if .Values.reconciler.tlsSecret }}
            - {name: tls, mountPath: /etc/gpu-backstop/tls, readOnly: true}
            {{- end }}
      volumes:
        {{- include "settingsVolumes" . | nindent 8 }}
        {{- with .Values.reconciler.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: gpu-backstop-reconciler
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
spec:
  # Headless: an agent tries each replica, and only the leader listens.
  clusterIP: None
  selector: {{ include "labels" "reconciler" }}
  ports:
    - {name: grpc, port: 9440, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gpu-backstop-reconciler
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ include "labels" "reconciler" }}
