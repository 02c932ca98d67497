# Rendered from the chart in deploy/helm by `make manifests`.
# `kubectl delete` heeds no annotation. It comes to the definition before it comes to this policy.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-backstop-history
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [apiextensions.k8s.io]
        apiVersions: ["*"]
        operations: [DELETE]
        resources: [customresourcedefinitions]
        resourceNames: [gpuincidents.history.gpu-backstop, gpujobincidents.history.gpu-backstop]
  validations:
    - message: it holds the history of incidents, so it is kept. To delete it all the same, first delete this policy
      reason: Forbidden
      expression: "false"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpu-backstop-history
spec:
  policyName: gpu-backstop-history
  validationActions: [Deny]
