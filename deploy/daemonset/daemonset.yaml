apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpu-backstop-agent
  namespace: gpu-backstop
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpu-backstop, app.kubernetes.io/component: agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpu-backstop, app.kubernetes.io/component: agent}
    spec:
      serviceAccountName: gpu-backstop-agent
      # The GPU Operator sets this label. Set it yourself on GPU nodes that it does not manage.
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: gpu-backstop/unhealthy, operator: Exists}
        - {key: nvidia.com/gpu, operator: Exists}
      containers:
        - name: agent
          image: gpu-backstop-agent:0.1.0
          args:
            - --config=/etc/gpu-backstop/config.yaml
            - --node=$(NODE_NAME)
            - --reconciler=gpu-backstop-reconciler.gpu-backstop.svc:9440
            - --sysfs=/host/sys
            - --driver-root=/host/run/nvidia/driver
            - --driver-root=/host
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources:
            requests: {cpu: 20m, memory: 128Mi}
            limits: {memory: 256Mi}
          securityContext:
            # Opening /dev/kmsg and /dev/nvidia* needs device access that a hostPath alone does not give.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: settings, mountPath: /etc/gpu-backstop, readOnly: true}
            # The host's sysfs, and the NVML library that matches its kernel module.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            # The folder, not the socket: the kubelet makes a new socket when it restarts.
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources}
      volumes:
        - name: settings
          configMap: {name: gpu-backstop}
        - name: host
          hostPath: {path: /}
        - name: pod-resources
          hostPath: {path: /var/lib/kubelet/pod-resources}
