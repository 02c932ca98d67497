apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [namespace.yaml, settings.yaml, stores.yaml, rbac.yaml, scraper.yaml, reader.yaml, network.yaml, deployment.yaml]
