{{- if include "verifies" . }}
{{- $shipped := include "dcgmTemplate" . | fromYaml }}
{{- $pod := mergeOverwrite (dict "spec" (dict "restartPolicy" "Never" "automountServiceAccountToken" false)) (deepCopy (.Values.verification.podTemplate | default $shipped)) }}
apiVersion: v1
kind: PodTemplate
metadata:
  name: gpu-backstop-verify
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
template: {{ toJson $pod }}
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
# The template is written into the policy. As a parameter it would not be found again after an uninstall, until the API
# server restarts (kubernetes/kubernetes#130887).
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-backstop-verify
  {{- include "commonLabels" $ }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [batch], apiVersions: ["*"], operations: [CREATE], resources: [jobs]}
  matchConditions:
    - name: reconciler
      expression: request.userInfo.username == 'system:serviceaccount:gpu-backstop:gpu-backstop-reconciler'
  variables:
    - name: pod
      expression: "dyn(object).spec.template.spec"
    - name: labels
      expression: {{ ($pod.metadata).labels | default dict | toJson | quote }}
    # What a field may hold that the template leaves out: the API server's defaults, and the Job's node.
    - name: defaults
      expression: >-
        {
          'nodeName': [dyn(object.spec.template.spec.?nodeName.orValue(''))],
          'serviceAccount': [dyn({{ $pod.spec.serviceAccountName | default "" | toJson }})],
          'serviceAccountName': [dyn({{ $pod.spec.serviceAccount | default "" | toJson }})],
          'resources': [dyn({})], 'securityContext': [dyn({})], 'metadata': [dyn({})], 'creationTimestamp': [dyn(null)],
          'dnsPolicy': [dyn('ClusterFirst')], 'schedulerName': [dyn('default-scheduler')],
          'terminationGracePeriodSeconds': [dyn(30)], 'terminationMessagePolicy': [dyn('File')],
          'terminationMessagePath': [dyn('/dev/termination-log')],
          'imagePullPolicy': [dyn('Always'), dyn('IfNotPresent')], 'pullPolicy': [dyn('Always'), dyn('IfNotPresent')],
          'protocol': [dyn('TCP')], 'apiVersion': [dyn('v1')], 'divisor': [dyn('0')], 'type': [dyn('')],
          'defaultMode': [dyn(420)], 'expirationSeconds': [dyn(3600)], 'volumeMode': [dyn('Filesystem')],
          'emptyDir': [dyn({})], 'path': [dyn('/')], 'scheme': [dyn('HTTP')], 'service': [dyn('')],
          'timeoutSeconds': [dyn(1)], 'periodSeconds': [dyn(10)], 'successThreshold': [dyn(1)], 'failureThreshold': [dyn(3)]
        }
  validations:
    - message: a verification Job must run the installed pod template once, and may change only its node
      reason: Forbidden
      expression: >-
          object.spec.parallelism == 1 && object.spec.?completions.orValue(0) == 1 && object.spec.backoffLimit == 0
          && !object.spec.?manualSelector.orValue(false) && !has(object.spec.podFailurePolicy)
          && object.spec.template.metadata.labels.all(k, k in dyn(variables.labels)
            || k in ['job-name', 'controller-uid', 'batch.kubernetes.io/job-name', 'batch.kubernetes.io/controller-uid'])
          && dyn(variables.labels).all(k, dyn(variables.labels)[k] == object.spec.template.metadata.labels[?k].orValue(''))
          && dyn(object).spec.template.metadata.?annotations.orValue({}) == {{ ($pod.metadata).annotations | default dict | toJson }}
          {{- include "sameAs" (list "variables.pod" $pod.spec "spec") | replace "\n" "\n          " }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpu-backstop-verify
  {{- include "commonLabels" $ }}
spec:
  policyName: gpu-backstop-verify
  validationActions: [Deny]
{{- end }}
