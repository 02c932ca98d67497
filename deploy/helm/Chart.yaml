apiVersion: v2
name: gpu-backstop
description: Puts guaranteed jobs back on healthy hardware when a GPU or NIC fails
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
