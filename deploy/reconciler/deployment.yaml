# Rendered from the chart in deploy/helm by `make manifests`.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gpu-backstop-reconciler
  namespace: gpu-backstop
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: gpu-backstop, app.kubernetes.io/component: reconciler}
---
apiVersion: v1
kind: Service
metadata:
  name: gpu-backstop-reconciler
  namespace: gpu-backstop
spec:
  # Headless: an agent tries each replica, and only the leader listens.
  clusterIP: None
  selector: {app.kubernetes.io/name: gpu-backstop, app.kubernetes.io/component: reconciler}
  ports:
    - {name: grpc, port: 9440, targetPort: grpc}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpu-backstop-reconciler
  namespace: gpu-backstop
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: gpu-backstop, app.kubernetes.io/component: reconciler}
  template:
    metadata:
      labels: {"app.kubernetes.io/component":"reconciler","app.kubernetes.io/name":"gpu-backstop"}
    spec:
      serviceAccountName: gpu-backstop-reconciler
      priorityClassName: "system-cluster-critical"
      imagePullSecrets: []
      nodeSelector: {}
      tolerations: []
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: gpu-backstop, app.kubernetes.io/component: reconciler}
      containers:
        - name: reconciler
          image: "gpu-backstop-reconciler:0.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - --config=/etc/gpu-backstop/settings/config.yaml
            - --last-good=/etc/gpu-backstop/published/last-good.yaml
            - --listen=[::]:9440
            - --metrics=:9441
            - --volcano-configmap=volcano-scheduler-configmap
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: grpc, containerPort: 9440}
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
          resources: {"limits":{"memory":"2Gi"},"requests":{"cpu":"200m","memory":"256Mi"}}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: settings, mountPath: /etc/gpu-backstop/settings, readOnly: true}
            - {name: published, mountPath: /etc/gpu-backstop/published, readOnly: true}
      volumes:
        - name: settings
          configMap: {name: gpu-backstop}
        - name: published
          configMap: {name: gpu-backstop-published}
