# Rendered from the chart in deploy/helm by `make manifests`.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpu-backstop-agent
  namespace: gpu-backstop
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpu-backstop, app.kubernetes.io/component: agent}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {"app.kubernetes.io/component":"agent","app.kubernetes.io/name":"gpu-backstop"}
    spec:
      serviceAccountName: gpu-backstop-agent
      priorityClassName: "system-node-critical"
      imagePullSecrets: []
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{"key":"nvidia.com/gpu.present","operator":"In","values":["true"]}]
              - matchExpressions: [{"key":"feature.node.kubernetes.io/pci-10de.present","operator":"In","values":["true"]}]
              - matchExpressions: [{"key":"feature.node.kubernetes.io/pci-0302_10de.present","operator":"In","values":["true"]}]
              - matchExpressions: [{"key":"feature.node.kubernetes.io/pci-0300_10de.present","operator":"In","values":["true"]}]
              - matchExpressions: [{"key":"cloud.google.com/gke-accelerator","operator":"Exists"}]
              - matchExpressions: [{"key":"kubernetes.azure.com/accelerator","operator":"In","values":["nvidia"]}]
              - matchExpressions: [{"key":"karpenter.k8s.aws/instance-gpu-manufacturer","operator":"In","values":["nvidia"]}]
      tolerations:
        - {key: gpu-backstop/unhealthy, operator: Exists}
        - {key: nvidia.com/gpu, operator: Exists}
        # medik8s keeps this taint on until we say that the node is well, which only an agent there can tell.
        - {key: remediation.medik8s.io/self-node-remediation, operator: Exists, effect: NoSchedule}
      containers:
        - name: agent
          image: "gpu-backstop-agent:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - --config=/etc/gpu-backstop/settings/config.yaml
            - --last-good=/etc/gpu-backstop/published/last-good.yaml
            - --reconciler=gpu-backstop-reconciler.gpu-backstop.svc:9440
            - --metrics=:9441
            - --sysfs=/host/sys
            - --driver-root=/host/run/nvidia/driver
            - --driver-root=/host
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # It takes no GPU, and must start even when a lost one makes the NVIDIA runtime fail.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          ports:
            - {name: metrics, containerPort: 9441}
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
          resources: {"limits":{"memory":"256Mi"},"requests":{"cpu":"20m","memory":"128Mi"}}
          securityContext:
            # /dev/kmsg and /dev/nvidia* need device access, which Kubernetes gives in no narrower way.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: settings, mountPath: /etc/gpu-backstop/settings, readOnly: true}
            - {name: published, mountPath: /etc/gpu-backstop/published, readOnly: true}
            - {name: token, mountPath: /var/run/secrets/gpu-backstop, readOnly: true}
            # The host's network ports. The pod's own sysfs shows only its own.
            - {name: sys, mountPath: /host/sys, readOnly: true}
            # The NVML library must match the kernel module: the GPU Operator's, which comes and goes, or the host's.
            - {name: operator-driver, mountPath: /host/run/nvidia, readOnly: true, mountPropagation: HostToContainer}
            - {name: host-driver, mountPath: /host/usr, readOnly: true}
            # Which pod holds which device. The folder, since the kubelet makes a new socket when it restarts.
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            # Whether the device plugin is running.
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins, readOnly: true}
      volumes:
        - name: settings
          configMap: {name: gpu-backstop}
        - name: published
          configMap: {name: gpu-backstop-published}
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
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources"}
        # The kubelet keeps these sockets here whatever its root is.
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins}
