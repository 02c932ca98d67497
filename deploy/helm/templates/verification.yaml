{{- if include "verifies" . }}
{{- $shipped := include "dcgmTemplate" . | fromYaml }}
apiVersion: v1
kind: PodTemplate
metadata:
  name: gpu-backstop-verify
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
template: {{ mergeOverwrite (dict "spec" (dict "restartPolicy" "Never" "automountServiceAccountToken" false)) (deepCopy (.Values.verification.podTemplate | default $shipped)) | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpu-backstop-verify
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
rules:
  - {apiGroups: [""], resources: [podtemplates], resourceNames: [gpu-backstop-verify], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [create, delete]}
---
{{ include "binding" (list "Role" "gpu-backstop" "gpu-backstop-verify" "reconciler" $) }}
---
# The right to create a Job is otherwise the right to run anything, on any node, as any account of this namespace.
# The policy and its binding outlast an uninstall. An API server that has once lost the last binding with this kind of
# parameter finds no such parameter again until it restarts (kubernetes/kubernetes#130887).
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-backstop-verify
  {{- include "commonLabels" $ }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: PodTemplate}
  matchConstraints:
    resourceRules:
      - {apiGroups: [batch], apiVersions: ["*"], operations: [CREATE], resources: [jobs]}
  matchConditions:
    - name: reconciler
      expression: request.userInfo.username == 'system:serviceaccount:gpu-backstop:gpu-backstop-reconciler'
  variables:
    # A pair: as it was installed, and as the Job has it.
    - name: pods
      expression: "[dyn(params).template, dyn(object).spec.template]"
    - name: labels
      expression: "variables.pods.map(p, p.?metadata.?labels.orValue({}))"
  validations:
    - message: a verification Job must run the installed pod template once, and may change only its node
      reason: Forbidden
      expression: >-
          object.spec.parallelism == 1 && object.spec.?completions.orValue(0) == 1 && object.spec.backoffLimit == 0
          && !object.spec.?manualSelector.orValue(false) && !has(object.spec.podFailurePolicy)
          && variables.pods.all(p, p.spec.all(k, k == 'nodeName' || variables.pods[0].spec[?k] == variables.pods[1].spec[?k]))
          && variables.pods[0].?metadata.?annotations == variables.pods[1].?metadata.?annotations
          && variables.labels.all(labels, labels.all(k, variables.labels[0][?k] == variables.labels[1][?k]
            || k in ['job-name', 'controller-uid', 'batch.kubernetes.io/job-name', 'batch.kubernetes.io/controller-uid']))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpu-backstop-verify
  {{- include "commonLabels" $ }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  policyName: gpu-backstop-verify
  paramRef: {name: gpu-backstop-verify, namespace: gpu-backstop, parameterNotFoundAction: Deny}
  # Without the template, this denies everyone. So it is kept to the label that the policy gpu-backstop-reconciler
  # requires of the reconciler's Jobs.
  matchResources:
    objectSelector:
      matchLabels: {gpu-backstop/verify: "true"}
  validationActions: [Deny]
{{- end }}
