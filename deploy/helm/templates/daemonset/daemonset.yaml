apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpu-backstop-agent
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
spec:
  selector:
    matchLabels: {{ include "labels" "agent" }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      {{- include "podMetadata" (list . "agent") | nindent 6 }}
    spec:
      serviceAccountName: gpu-backstop-agent
      priorityClassName: {{ quote .Values.agent.priorityClassName }}
      {{- include "pullSecrets" . | nindent 6 }}
      {{- with .Values.agent.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- if .Values.agent.affinity }}
      affinity: {{ toJson .Values.agent.affinity }}
      {{- else if not .Values.agent.nodeSelector }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range .Values.agent.nodeLabels }}
              - matchExpressions: [{{ toJson . }}]
              {{- end }}
      {{- end }}
      tolerations:
        - {key: gpu-backstop/unhealthy, operator: Exists}
        - {key: nvidia.com/gpu, operator: Exists}
        # medik8s keeps this taint on until we say that the node is well, which only an agent there can tell.
        - {key: remediation.medik8s.io/self-node-remediation, operator: Exists, effect: NoSchedule}
        {{- range .Values.agent.tolerations }}
        - {{ toJson . }}
        {{- end }}
      containers:
        - name: agent
          {{- include "image" (list . "agent") | nindent 10 }}
          args:
            - --config=/etc/gpu-backstop/settings/config.yaml
            - --last-good=/etc/gpu-backstop/published/last-good.yaml
            - --reconciler=gpu-backstop-reconciler.gpu-backstop.svc:9440
            - --metrics=:9441
            - --sysfs=/host/sys
            {{- if .Values.agent.driverRoot }}
            - --driver-root=/host/driver
            {{- end }}
            - --driver-root=/host/run/nvidia/driver
            - --driver-root=/host
            {{- if .Values.agent.allowRepair }}
            - --repair-root=/host
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # It takes no GPU, and must start even when a lost one makes the NVIDIA runtime fail.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- include "extraEnv" (list . "agent") }}
          ports:
            - {name: metrics, containerPort: 9441}
          {{- include "probes" . | nindent 10 }}
          resources: {{ toJson .Values.agent.resources }}
          securityContext:
            # /dev/kmsg and /dev/nvidia* need device access, which Kubernetes gives in no narrower way.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            {{- include "settingsMounts" . | nindent 12 }}
            - {name: token, mountPath: /var/run/secrets/gpu-backstop, readOnly: true}
            # The host's network ports. The pod's own sysfs shows only its own.
            - {name: sys, mountPath: /host/sys, readOnly: true}
            # The NVML library must match the kernel module: the GPU Operator's, which comes and goes, or the host's.
            - {name: operator-driver, mountPath: /host/run/nvidia, readOnly: true, mountPropagation: HostToContainer}
            - {name: host-driver, mountPath: /host/usr, readOnly: true}
            {{- if .Values.agent.driverRoot }}
            - {name: driver, mountPath: /host/driver, readOnly: true}
            {{- end }}
            {{- if .Values.agent.allowRepair }}
            # To ask systemd for a reboot.
            - {name: dbus, mountPath: /host/run/dbus, readOnly: true}
            {{- end }}
            # Which pod holds which device. The folder, since the kubelet makes a new socket when it restarts.
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            # Whether the device plugin is running.
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins, readOnly: true}
      volumes:
        {{- include "settingsVolumes" . | nindent 8 }}
        # Good for the reconciler alone, and it names this node.
        - name: token
          projected:
            sources:
              - serviceAccountToken: {audience: gpu-backstop, expirationSeconds: 3600, path: token}
        - name: sys
          hostPath: {path: /sys}
        - name: operator-driver
          hostPath: {path: /run/nvidia, type: DirectoryOrCreate}
        - name: host-driver
          hostPath: {path: /usr}
        {{- with .Values.agent.driverRoot }}
        - name: driver
          hostPath: {path: {{ quote . }}}
        {{- end }}
        {{- if .Values.agent.allowRepair }}
        - name: dbus
          hostPath: {path: /run/dbus, type: DirectoryOrCreate}
        {{- end }}
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" .Values.agent.kubeletRoot | quote }}}
        # The kubelet keeps these sockets here whatever its root is.
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins}
