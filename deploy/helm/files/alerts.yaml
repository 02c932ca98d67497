# docs/runbook.md has a section for each alert. The chart's monitoring.runbookUrl completes the links to it.
# max_over_time bridges a change of leader, so that an alert's wait does not begin again.
# An alert about a job has that job's namespace, so that Alertmanager can route it to the job's owner.
groups:
  - name: gpu-backstop
    rules:
      - alert: GpuBackstopNoLeader
        expr: absent(gpu_backstop_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No reconciler leads, so no job is recovered."
          runbook_url: "docs/runbook.md#gpubackstopnoleader"
      - alert: GpuBackstopCannotAct
        expr: gpu_backstop_watches_current == 0 or gpu_backstop_scheduler_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A reconciler cannot read the cluster or its scheduler."
          runbook_url: "docs/runbook.md#gpubackstopcannotact"
      - alert: GpuBackstopPlanFailing
        expr: increase(gpu_backstop_plan_failures_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A bug stops the planning for {{ $labels.scheduler }}."
          runbook_url: "docs/runbook.md#gpubackstopplanfailing"
      - alert: GpuBackstopBreakerOpen
        expr: max(gpu_backstop_breaker_open) == 1
        labels: {severity: critical}
        annotations:
          summary: "Many GPU nodes failed at once, and recoveries have stopped."
          runbook_url: "docs/runbook.md#gpubackstopbreakeropen"
      - alert: GpuBackstopPaused
        expr: max(gpu_backstop_paused) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "All action is paused, so no node is fenced and no job is recovered."
          runbook_url: "docs/runbook.md#gpubackstoppaused"
      - alert: GpuBackstopWritesFailing
        expr: >-
          increase(gpu_backstop_writes_total{result="failed"}[5m]) > 3
          or increase(gpu_backstop_agent_node_writes_total{result="failed"}[5m]) > 3
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The API server refuses our writes."
          runbook_url: "docs/runbook.md#gpubackstopwritesfailing"
      - alert: GpuBackstopGuaranteedJobDown
        expr: >-
          label_replace(max by (workload, queue) (max_over_time(gpu_backstop_job_down{reason!="PossiblyAffected"}[1m])) == 1,
            "namespace", "$1", "workload", "(.+)/.+")
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The guaranteed job {{ $labels.workload }} of queue {{ $labels.queue }} is down."
          runbook_url: "docs/runbook.md#gpubackstopguaranteedjobdown"
      - alert: GpuBackstopJobWaiting
        expr: >-
          label_replace(
            label_replace(max by (workload, queue) (gpu_backstop_job_waiting and on (workload) gpu_backstop_job_down),
              "guaranteed", "true", "", "")
            or label_replace(max by (workload, queue) (gpu_backstop_job_waiting unless on (workload) gpu_backstop_job_down),
              "guaranteed", "false", "", ""),
            "namespace", "$1", "workload", "(.+)/.+")
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.workload }} of queue {{ $labels.queue }} lost a device or a node, and does not run again yet."
          runbook_url: "docs/runbook.md#gpubackstopjobwaiting"
      - alert: GpuBackstopJobLeftAlone
        expr: >-
          label_replace(max by (workload, queue, reason) (max_over_time(gpu_backstop_job_left_alone[15m])) == 1,
            "namespace", "$1", "workload", "(.+)/.+")
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.workload }} of queue {{ $labels.queue }} was not recovered: {{ $labels.reason }}."
          runbook_url: "docs/runbook.md#gpubackstopjobleftalone"
      - alert: GpuBackstopSuspectJob
        expr: >-
          label_replace(max by (workload, queue, xid) (max_over_time(gpu_backstop_job_suspect[2m])) == 1,
            "namespace", "$1", "workload", "(.+)/.+")
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.workload }} of queue {{ $labels.queue }} may be causing Xid {{ $labels.xid }} itself."
          runbook_url: "docs/runbook.md#gpubackstopsuspectjob"
      - alert: GpuBackstopJobStalled
        expr: >-
          label_replace(max by (workload, queue) (max_over_time(gpu_backstop_job_stalled[2m])) == 1,
            "namespace", "$1", "workload", "(.+)/.+")
        labels: {severity: warning}
        annotations:
          summary: "The GPUs of job {{ $labels.workload }} of queue {{ $labels.queue }} have stopped working."
          runbook_url: "docs/runbook.md#gpubackstopjobstalled"
      - alert: GpuBackstopJobOnDegradedGpu
        expr: >-
          label_replace(max by (workload, queue, node, reason) (max_over_time(gpu_backstop_job_on_degraded_gpu[2m])) == 1,
            "namespace", "$1", "workload", "(.+)/.+")
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.workload }} runs on a degraded GPU of node {{ $labels.node }}: {{ $labels.reason }}."
          runbook_url: "docs/runbook.md#gpubackstopjobondegradedgpu"
      - alert: GpuBackstopNodeDegraded
        expr: max by (node, reason) (max_over_time(gpu_backstop_node_degraded[2m])) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} still takes work, but is degraded: {{ $labels.reason }}."
          runbook_url: "docs/runbook.md#gpubackstopnodedegraded"
      - alert: GpuBackstopSuspectNode
        expr: max by (node) (max_over_time(gpu_backstop_node_suspect[2m])) == 1
        labels: {severity: warning}
        annotations:
          summary: "Jobs of several namespaces keep failing on node {{ $labels.node }}."
          runbook_url: "docs/runbook.md#gpubackstopsuspectnode"
      - alert: GpuBackstopUnqueuedPodHit
        expr: >-
          label_replace(max by (pod_name, node) (max_over_time(gpu_backstop_unqueued_pod_hit[2m])) == 1,
            "namespace", "$1", "pod_name", "(.+)/.+")
        labels: {severity: warning}
        annotations:
          summary: "Pod {{ $labels.pod_name }} holds a failed GPU on node {{ $labels.node }}, and belongs to no queue."
          runbook_url: "docs/runbook.md#gpubackstopunqueuedpodhit"
      - alert: GpuBackstopNodeDown
        expr: max by (node) (max_over_time(gpu_backstop_node_short{cause="NotReady"}[1m])) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GPU node {{ $labels.node }} is not ready."
          runbook_url: "docs/runbook.md#gpubackstopnodedown"
      - alert: GpuBackstopGpusNotOffered
        expr: max by (node, cause) (max_over_time(gpu_backstop_node_short{cause!="NotReady"}[1m])) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} offers fewer GPUs than it has. The cause: {{ $labels.cause }}."
          runbook_url: "docs/runbook.md#gpubackstopgpusnotoffered"
      - alert: GpuBackstopNodeFenced
        expr: max by (node, repair) (max_over_time(gpu_backstop_node_fenced[2m])) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} is fenced. The repair that it needs: {{ $labels.repair }}."
          runbook_url: "docs/runbook.md#gpubackstopnodefenced"
      - alert: GpuBackstopNodeNeedsPerson
        expr: max by (node) (max_over_time(gpu_backstop_node_repair{phase="needs-person"}[2m])) == 1
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} will not be repaired without a person."
          runbook_url: "docs/runbook.md#gpubackstopnodeneedsperson"
      - alert: GpuBackstopAgentsMissing
        expr: max by (node) (gpu_backstop_agent_missing) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} has no connected agent."
          runbook_url: "docs/runbook.md#gpubackstopagentsmissing"
      - alert: GpuBackstopAgentBlind
        expr: gpu_backstop_agent_blind == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The agent of node {{ $labels.node }} cannot read {{ $labels.source }}."
          runbook_url: "docs/runbook.md#gpubackstopagentblind"
      - alert: GpuBackstopHistoryNotRecorded
        expr: max(gpu_backstop_history_recording and gpu_backstop_leader == 1) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Incidents are not being recorded. Recovery goes on."
          runbook_url: "docs/runbook.md#gpubackstophistorynotrecorded"
      - alert: GpuBackstopSettingsRefused
        expr: min(gpu_backstop_settings_valid) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The ConfigMap gpu-backstop is invalid."
          runbook_url: "docs/runbook.md#gpubackstopsettingsrefused"
      - alert: GpuBackstopCertificateExpiring
        expr: (gpu_backstop_certificate_expiry_timestamp_seconds > 0) - time() < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The stream's certificate ends within a week."
          runbook_url: "docs/runbook.md#gpubackstopcertificateexpiring"
