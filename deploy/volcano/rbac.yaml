# Rendered from the chart in deploy/helm by `make manifests`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-backstop-volcano
rules:
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups, queues], verbs: [list, watch]}
  - {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [list, watch]}
  # To say why reclaim is blocked.
  - {apiGroups: [""], resources: [configmaps], resourceNames: ["volcano-scheduler-configmap"], verbs: [list, watch]}
  # To restart a gang. The policy below narrows this to Volcano's pods.
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpu-backstop-volcano
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpu-backstop-volcano}
subjects:
  - {kind: ServiceAccount, name: gpu-backstop-reconciler, namespace: gpu-backstop}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-backstop-volcano
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
  matchConditions:
    - name: reconciler
      expression: request.userInfo.username == 'system:serviceaccount:gpu-backstop:gpu-backstop-reconciler'
  validations:
    - message: the reconciler may delete only the pods of a PodGroup, and its probe pod
      reason: Forbidden
      expression: >-
        'scheduling.k8s.io/group-name' in oldObject.metadata.?annotations.orValue({}) ||
        (request.namespace == 'gpu-backstop' && request.name == 'gpu-backstop-probe')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpu-backstop-volcano
spec:
  policyName: gpu-backstop-volcano
  validationActions: [Deny]
