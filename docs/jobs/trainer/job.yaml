# A gang of two nodes that runs train.py. Build an image that has PyTorch, and train.py in /app.
apiVersion: v1
kind: Service
metadata: {name: trainer}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: trainer}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
  labels: {kueue.x-k8s.io/queue-name: guaranteed}
spec:
  completionMode: Indexed
  parallelism: 2
  completions: 2
  template:
    spec:
      subdomain: trainer
      restartPolicy: Never
      # Long enough for one step and one save.
      terminationGracePeriodSeconds: 120
      containers:
        - name: main
          image: trainer
          workingDir: /app
          # torchrun itself is PID 1. A shell in its place might not pass SIGTERM on.
          command: [torchrun, --nnodes=2, "--node-rank=$(JOB_COMPLETION_INDEX)", "--master-addr=$(FIRST_POD)", train.py]
          env:
            - {name: FIRST_POD, value: trainer-0.trainer}
            # Without this, torchrun kills its workers after 30 s, whatever the pod's grace period.
            - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "120"}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: checkpoints, mountPath: /app/checkpoints}
      volumes:
        # It must be ReadWriteMany, so that every node can mount it.
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
