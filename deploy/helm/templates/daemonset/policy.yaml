apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-backstop-agent
  {{- include "commonLabels" $ }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:gpu-backstop:gpu-backstop-agent'
  variables:
    # Each is a pair: as it was, and as it would be.
    - name: both
      expression: "[dyn(oldObject), dyn(object)]"
    - name: annotations
      expression: "variables.both.map(n, n.metadata.?annotations.orValue({}))"
    - name: taints
      expression: "variables.both.map(n, n.spec.?taints.orValue([]).filter(t, t.key != 'gpu-backstop/unhealthy'))"
    - name: conditions
      expression: >-
        variables.both.map(n, n.status.?conditions.orValue([]).filter(c, !(c.type in ['GPUUnhealthy', 'NICUnhealthy'])))
  validations:
    - message: an agent may change only its own Node
      reason: Forbidden
      expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
    - message: an agent may change only its health annotation, and end a drill
      reason: Forbidden
      expression: >-
        variables.annotations[0].all(k, k in variables.annotations[1] || k in ['gpu-backstop/health', 'gpu-backstop/drill'])
        && variables.annotations[1].all(k,
          k == 'gpu-backstop/health' || variables.annotations[0][?k] == variables.annotations[1][?k])
    - message: an agent may change no label, finalizer or owner
      reason: Forbidden
      expression: >-
        ['labels', 'finalizers', 'ownerReferences'].all(k, variables.both[0].metadata[?k] == variables.both[1].metadata[?k])
    - message: an agent may change only the taint gpu-backstop/unhealthy, and only as NoSchedule
      reason: Forbidden
      expression: >-
        variables.taints[0] == variables.taints[1]
        && object.spec.?taints.orValue([]).all(t, t.key != 'gpu-backstop/unhealthy' || t.effect == 'NoSchedule')
        && variables.both.all(n, n.spec.all(k, k == 'taints' || variables.both[0].spec[?k] == variables.both[1].spec[?k]))
    - message: an agent may change only the conditions GPUUnhealthy and NICUnhealthy
      reason: Forbidden
      expression: >-
        size(variables.conditions[0]) == size(variables.conditions[1])
        && variables.conditions[0].all(c, c in variables.conditions[1])
        && variables.both.all(n, n.status.all(k,
          k == 'conditions' || variables.both[0].status[?k] == variables.both[1].status[?k]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpu-backstop-agent
  {{- include "commonLabels" $ }}
spec:
  policyName: gpu-backstop-agent
  validationActions: [Deny]
