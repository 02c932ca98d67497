apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [history, reconciler, daemonset]
# Point newName at the registry that you pushed to, and add a newTag with what `make -s tag` prints.
images:
  - {name: gpu-backstop-agent, newName: gpu-backstop-agent}
  - {name: gpu-backstop-reconciler, newName: gpu-backstop-reconciler}
