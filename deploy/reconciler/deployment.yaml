apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpu-backstop-reconciler
  namespace: gpu-backstop
spec:
  # There is no leader election, so two must never run at once.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: gpu-backstop, app.kubernetes.io/component: reconciler}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpu-backstop, app.kubernetes.io/component: reconciler}
    spec:
      serviceAccountName: gpu-backstop-reconciler
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: reconciler
          image: gpu-backstop-reconciler:0.1.0
          args: [--config=/etc/gpu-backstop/config.yaml, "--listen=[::]:9440"]
          ports:
            - {name: grpc, containerPort: 9440}
          readinessProbe:
            tcpSocket: {port: grpc}
          resources:
            requests: {cpu: 200m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/gpu-backstop, readOnly: true}
      volumes:
        - name: settings
          configMap: {name: gpu-backstop}
---
apiVersion: v1
kind: Service
metadata:
  name: gpu-backstop-reconciler
  namespace: gpu-backstop
spec:
  selector: {app.kubernetes.io/name: gpu-backstop, app.kubernetes.io/component: reconciler}
  ports:
    - {name: grpc, port: 9440, targetPort: grpc}
