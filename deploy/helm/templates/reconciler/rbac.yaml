apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-backstop-reconciler
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-backstop-reconciler
  {{- include "commonLabels" $ }}
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  # To fence for other monitors' faults, to label a fence, for repairs and for maintenance. The second policy below narrows this.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [history.gpu-backstop]
    resources: [gpuincidents]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [history.gpu-backstop]
    resources: [gpujobincidents]
    verbs: [create, patch]
  # On OpenShift, a pod with a fixed user needs this.
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [nonroot-v2]
    verbs: [use]
  # For their labels, which a ClusterQueue's namespaceSelector tests, and which can opt their jobs out.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  # To know which nodes can use a job's volumes.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch]
  # To mark a pod DisruptionTarget, so that its Job spends no retry, and to abandon a pod that cannot end.
  # The patch of a pod takes a Job's finalizer off it. The policy gpu-backstop-reconciler-pods narrows these rights.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch, delete]
  # To know whose pods our taint keeps off a fenced node.
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list, watch]
  # To count the GPUs that DRA offers, and who uses them.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceslices, resourceclaims, resourceclaimtemplates]
    verbs: [list, watch]
  # To take back the rules of `fence: device`, also once that is turned off. Only that setting grants `create`.
  - apiGroups: [resource.k8s.io]
    resources: [devicetaintrules]
    verbs: [list, watch, delete]
  # So that no healthy pod is taken down against a budget.
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # To check the tokens of agents and of scrapers.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  {{- if .Values.kueue.enabled }}
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads, clusterqueues, localqueues, cohorts, resourceflavors, admissionchecks, topologies]
    verbs: [list, watch]
  # To replace only the broken pod of a job.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # To requeue and park.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [patch]
  # For the zero-quota queues through which a Cohort's own quota is held. There is no update or patch.
  - apiGroups: [kueue.x-k8s.io]
    resources: [clusterqueues]
    verbs: [create, delete]
  {{- if ne (dig "recovery" "requeueBy" "" .Values.settings) "deactivation" }}
  # To requeue by the condition Evicted.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads/status]
    verbs: [patch]
  {{- end }}
  {{- if .Values.kueue.nodeFit }}
  # For the node-fit admission check.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads/status, admissionchecks/status]
    verbs: [patch]
  {{- end }}
  {{- end }}
  # The owners of pods and Workloads, for their opt-out label and failure policy.
  - {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets], verbs: [list, watch]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list, watch]}
  - {apiGroups: [kubeflow.org], resources: [jaxjobs, mpijobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs], verbs: [list, watch]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [list, watch]}
  - {apiGroups: [ray.io], resources: [rayclusters, rayjobs, rayservices], verbs: [list, watch]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list, watch]}
  - {apiGroups: [workload.codeflare.dev], resources: [appwrappers], verbs: [list, watch]}
  {{- range .Values.reconciler.ownerKinds }}
  - {apiGroups: {{ toJson .apiGroups }}, resources: {{ toJson .resources }}, verbs: [list, watch]}
  {{- end }}
---
{{ include "binding" (list "ClusterRole" "" "gpu-backstop-reconciler" "reconciler" $) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpu-backstop-reconciler
  {{- include "commonLabels" $ }}
  namespace: gpu-backstop
rules:
  {{- if .Values.kueue.enabled }}
  # Holds and their LocalQueues.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads, localqueues]
    verbs: [create, delete]
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads/status]
    verbs: [patch]
  {{- end }}
  # The pod that shows whether kube-scheduler has seen a fence. The policy below allows no other.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create]
  # What must survive a restart and fits on no other object, and what every pod mounts.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [gpu-backstop-state, gpu-backstop-published]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [gpu-backstop-pause]
    verbs: [list, watch]
  {{- if not .Values.reconciler.tlsSecret }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [gpu-backstop-tls]
    verbs: [get, create, patch]
  {{- end }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gpu-backstop-reconciler]
    verbs: [get, create, patch]
---
{{ include "binding" (list "Role" "gpu-backstop" "gpu-backstop-reconciler" "reconciler" $) }}
---
# RBAC cannot say "only its own", so this does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-backstop-reconciler
  {{- include "commonLabels" $ }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [kueue.x-k8s.io], apiVersions: ["*"], operations: [CREATE, DELETE], resources: [clusterqueues]}
      - {apiGroups: [""], apiVersions: ["*"], operations: [CREATE], resources: [pods]}
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, DELETE], resources: [devicetaintrules]}
      - {apiGroups: [batch], apiVersions: ["*"], operations: [CREATE, DELETE], resources: [jobs]}
  matchConditions:
    - name: reconciler
      expression: request.userInfo.username == 'system:serviceaccount:gpu-backstop:gpu-backstop-reconciler'
  validations:
    - message: the reconciler may create and delete only its own ClusterQueues
      reason: Forbidden
      expression: >-
        request.resource.resource != 'clusterqueues' ||
        'gpu-backstop/hold' in (object == null ? oldObject : object).metadata.?labels.orValue({})
    - message: the reconciler may create and delete only its own DeviceTaintRules, each for one device and NoSchedule
      reason: Forbidden
      expression: >-
        request.resource.resource != 'devicetaintrules' || [object == null ? oldObject : object].all(rule,
          'gpu-backstop/device-fence' in rule.metadata.?labels.orValue({}) && rule.spec.taint.effect == 'NoSchedule' &&
          has(rule.spec.deviceSelector.pool) && has(rule.spec.deviceSelector.device))
    # It has a right to Jobs only with a verification. The policy gpu-backstop-verify then checks those with this label.
    - message: the reconciler may create and delete only its verification Jobs
      reason: Forbidden
      expression: >-
        request.resource.resource != 'jobs' || [object == null ? oldObject : object].all(job,
          job.metadata.name.startsWith('gpu-backstop-verify-') && job.metadata.?labels[?'gpu-backstop/verify'].orValue('') == 'true')
    # No registry can serve an image from the domain .invalid, so this pod never runs.
    - message: the reconciler may create only its probe pod
      reason: Forbidden
      expression: >-
        request.resource.resource != 'pods' || (
          object.metadata.name == 'gpu-backstop-probe' &&
          object.spec.serviceAccountName == 'default' &&
          object.spec.containers.all(c, c.image == 'gpu-backstop.invalid/probe') &&
          !has(object.spec.initContainers) && !has(object.spec.volumes))
---
{{ include "policyBinding" (list "gpu-backstop-reconciler" $) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-backstop-reconciler-nodes
  {{- include "commonLabels" $ }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: reconciler
      expression: request.userInfo.username == 'system:serviceaccount:gpu-backstop:gpu-backstop-reconciler'
  variables:
    # Each is a pair: as it was, and as it would be.
    - name: both
      expression: "[dyn(oldObject), dyn(object)]"
    - name: annotations
      expression: "variables.both.map(n, n.metadata.?annotations.orValue({}))"
    - name: labels
      expression: "variables.both.map(n, n.metadata.?labels.orValue({}))"
    - name: conditions
      expression: "variables.both.map(n, n.status.?conditions.orValue([]).filter(c, c.type != 'GPURepairRequested'))"
    - name: taints
      expression: "variables.both.map(n, n.spec.?taints.orValue([]).filter(t, t.key != 'gpu-backstop/unhealthy'))"
    # The values between which a repair may switch each of other programs' labels. An absent label counts as empty.
    - name: switches
      expression: >-
        {
        {{- range list "client" "dcgm" "dcgm-dra" "dcgm-exporter" "dcgm-exporter-dra" "device-plugin" "gpu-feature-discovery" }}
          'nvidia.com/gpu.deploy.{{ . }}': ['true', 'off-for-gpu-backstop-reset'],
        {{- end }}
        {{- if eq (.Values.reconciler.rebootBy | default "") "gke" }}
          'cloud.google.com/perform-reboot': ['', 'true'],
        {{- else if eq (.Values.reconciler.rebootBy | default "") "hyperpod" }}
          'sagemaker.amazonaws.com/node-health-status': ['', 'Schedulable', 'UnschedulablePendingReboot'],
        {{- end }}
        }
    # A request for a reboot may always be taken back, also once the leave to make one has ended.
    - name: withdrawals
      expression: >-
        {'cloud.google.com/perform-reboot': ['true', ''],
        'sagemaker.amazonaws.com/node-health-status': ['UnschedulablePendingReboot', 'Schedulable']}
    - name: cordoned
      expression: "variables.both.map(n, n.spec.?unschedulable.orValue(false))"
  validations:
    - message: the reconciler may cordon a node only in place of our taint or for maintenance, and uncordon only such a node
      reason: Forbidden
      expression: >-
        variables.cordoned[0] == variables.cordoned[1]
        || variables.annotations[variables.cordoned[1] ? 1 : 0][?'gpu-backstop/maintaining'].orValue('').contains('"hasCordon":true')
        || (variables.cordoned[1]
          ? 'gpu-backstop/cordon' in variables.annotations[1] && oldObject.spec.?taints.orValue([]).exists(t, t.key == 'gpu-backstop/unhealthy')
          : variables.annotations[0][?'gpu-backstop/cordon'].orValue('').contains('"isOurs":true'))
    - message: the reconciler may change only its own annotations and label, a repair's labels, and our taint as NoSchedule
      reason: Forbidden
      expression: >-
        variables.annotations.all(notes, notes.all(k,
          k in ['gpu-backstop/reported', 'gpu-backstop/repair', 'gpu-backstop/cordon', 'gpu-backstop/maintaining']
          || variables.annotations[0][?k] == variables.annotations[1][?k]))
        && variables.labels.all(labels, labels.all(k,
          k == 'gpu-backstop/fenced' || variables.labels[0][?k] == variables.labels[1][?k]
          || (k in variables.switches && variables.labels.all(side, side[?k].orValue('') in variables.switches[k]))
          || (k in variables.withdrawals && variables.labels.map(side, side[?k].orValue('')) == variables.withdrawals[k])))
        && ['finalizers', 'ownerReferences'].all(k, variables.both[0].metadata[?k] == variables.both[1].metadata[?k])
        && variables.taints[0] == variables.taints[1]
        && object.spec.?taints.orValue([]).all(t, t.key != 'gpu-backstop/unhealthy' || t.effect == 'NoSchedule')
        && variables.both.all(n, n.spec.all(k, k in ['taints', 'unschedulable'] || variables.both[0].spec[?k] == variables.both[1].spec[?k]))
    - message: the reconciler may change only the condition GPURepairRequested
      reason: Forbidden
      expression: >-
        size(variables.conditions[0]) == size(variables.conditions[1])
        && variables.conditions[0].all(c, c in variables.conditions[1])
        && variables.both.all(n, n.status.all(k,
          k == 'conditions' || variables.both[0].status[?k] == variables.both[1].status[?k]))
---
{{ include "policyBinding" (list "gpu-backstop-reconciler-nodes" $) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-backstop-reconciler-pods
  {{- include "commonLabels" $ }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}
  matchConditions:
    - name: reconciler
      expression: request.userInfo.username == 'system:serviceaccount:gpu-backstop:gpu-backstop-reconciler'
  variables:
    - name: ending
      expression: "has(oldObject.metadata.deletionTimestamp)"
    - name: probe
      expression: "request.operation == 'DELETE' && request.namespace == 'gpu-backstop' && request.name == 'gpu-backstop-probe'"
    # Each is a pair: as it was, and as it would be.
    - name: both
      expression: "[dyn(oldObject), dyn(object)]"
    - name: annotations
      expression: "variables.both.map(p, p.metadata.?annotations.orValue({}))"
    - name: conditions
      expression: "variables.both.map(p, p.status.?conditions.orValue([]).filter(c, c.type != 'DisruptionTarget'))"
    - name: finalizers
      expression: "variables.both.map(p, p.metadata.?finalizers.orValue([]).filter(f, f != 'batch.kubernetes.io/job-tracking'))"
  validations:
    - message: the reconciler may not touch the pods of the cluster's own services
      reason: Forbidden
      expression: >-
        variables.probe || !(request.namespace.matches('^(kube|openshift)-') || request.namespace in
          ['gpu-backstop', 'kueue-system', 'volcano-system', 'gpu-operator', 'nvidia-gpu-operator'])
    # It may list PodGroups only where it was installed for Volcano.
    - message: the reconciler may delete only pods that are already being deleted, Volcano's pods and its probe pod
      reason: Forbidden
      expression: >-
        request.operation != 'DELETE' || variables.ending || variables.probe ||
        ('scheduling.k8s.io/group-name' in oldObject.metadata.?annotations.orValue({}) &&
          authorizer.group('scheduling.volcano.sh').resource('podgroups').check('list').allowed())
    - message: the reconciler may change only the condition DisruptionTarget, a Job's finalizer, and the phase of a pod that is being deleted
      reason: Forbidden
      expression: >-
        request.operation != 'UPDATE' || (
          size(variables.conditions[0]) == size(variables.conditions[1])
          && variables.conditions[0].all(c, c in variables.conditions[1])
          && (object.status.phase == oldObject.status.phase || (object.status.phase == 'Failed' && variables.ending))
          && variables.both.all(p, p.status.all(k,
            k in ['conditions', 'phase'] || variables.both[0].status[?k] == variables.both[1].status[?k]))
          && variables.annotations.all(notes, notes.all(k,
            k == 'volcano.sh/controller-out-of-sync' || variables.annotations[0][?k] == variables.annotations[1][?k]))
          && ['labels', 'ownerReferences'].all(k, variables.both[0].metadata[?k] == variables.both[1].metadata[?k])
          && variables.finalizers[0] == variables.finalizers[1]
          && variables.both[0].spec == variables.both[1].spec)
---
{{ include "policyBinding" (list "gpu-backstop-reconciler-pods" $) }}
{{- if .Values.kueue.enabled }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-backstop-reconciler-workloads
  {{- include "commonLabels" $ }}
spec:
  failurePolicy: Fail
  matchConstraints:
    # Our own namespace has the holds, which the reconciler makes and admits itself.
    namespaceSelector:
      matchExpressions: [{key: kubernetes.io/metadata.name, operator: NotIn, values: [gpu-backstop]}]
    resourceRules:
      - {apiGroups: [kueue.x-k8s.io], apiVersions: ["*"], operations: [UPDATE], resources: [workloads, workloads/status, admissionchecks/status]}
  matchConditions:
    - name: reconciler
      expression: request.userInfo.username == 'system:serviceaccount:gpu-backstop:gpu-backstop-reconciler'
  variables:
    - name: workload
      expression: "request.resource.resource == 'workloads'"
    # Each is a pair: as it was, and as it would be.
    - name: both
      expression: "[dyn(oldObject), dyn(object)]"
    - name: annotations
      expression: "variables.both.map(w, w.metadata.?annotations.orValue({}))"
    - name: statuses
      expression: "variables.both.map(w, w.?status.orValue({}))"
    - name: conditions
      expression: "variables.statuses.map(s, s.?conditions.orValue([]).filter(c, !(c.type in ['Evicted', 'Requeued'])))"
  validations:
    - message: the reconciler may write only to its own AdmissionChecks
      reason: Forbidden
      expression: "variables.workload || variables.both[0].spec.controllerName == 'gpu-backstop/node-fit'"
    - message: the reconciler may change only its own annotations and spec.active
      reason: Forbidden
      expression: >-
        variables.annotations.all(notes, notes.all(k,
          k in ['gpu-backstop/recovery', 'gpu-backstop/unfit'] || variables.annotations[0][?k] == variables.annotations[1][?k]))
        && ['labels', 'finalizers', 'ownerReferences'].all(k, variables.both[0].metadata[?k] == variables.both[1].metadata[?k])
        && variables.both.all(w, w.spec.all(k, k == 'active' || variables.both[0].spec[?k] == variables.both[1].spec[?k]))
    - message: the reconciler may set only the conditions Evicted and Requeued, the time of a requeue and the states of checks
      reason: Forbidden
      expression: >-
        !variables.workload || (
          size(variables.conditions[0]) == size(variables.conditions[1])
          && variables.conditions[0].all(c, c in variables.conditions[1])
          && variables.statuses.all(s, s.all(k,
            k in ['conditions', 'admissionChecks', 'requeueState'] || variables.statuses[0][?k] == variables.statuses[1][?k])))
---
{{ include "policyBinding" (list "gpu-backstop-reconciler-workloads" $) }}
{{- end }}
