# docs/runbook.md has a section for each alert.
groups:
  - name: gpu-backstop
    rules:
      - alert: GpuBackstopNoLeader
        expr: absent(gpu_backstop_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No reconciler leads, so no job is recovered."}
      - alert: GpuBackstopCannotAct
        expr: gpu_backstop_watches_current == 0 or gpu_backstop_scheduler_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "A reconciler cannot read the cluster or its scheduler."}
      - alert: GpuBackstopPlanFailing
        expr: increase(gpu_backstop_plan_failures_total[5m]) > 0
        labels: {severity: critical}
        annotations: {summary: "A bug stops the planning for {{ $labels.scheduler }}."}
      - alert: GpuBackstopBreakerOpen
        expr: max(gpu_backstop_breaker_open) == 1
        labels: {severity: critical}
        annotations: {summary: "Many GPU nodes failed at once, and recoveries have stopped."}
      - alert: GpuBackstopWritesFailing
        expr: >-
          increase(gpu_backstop_writes_total{result="failed"}[5m]) > 3
          or increase(gpu_backstop_agent_node_writes_total{result="failed"}[5m]) > 3
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "The API server refuses our writes."}
      - alert: GpuBackstopJobWaiting
        expr: max(gpu_backstop_waiting_jobs{state=~"requeuing|queued"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A job that lost a device has found no room."}
      - alert: GpuBackstopJobLeftAlone
        expr: >-
          sum(increase(gpu_backstop_events_total{reason=~"WouldNotSurvive|RequeueLimit|KilledByFault|FailedInRecovery"}[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "A job on a failed device was not recovered."}
      - alert: GpuBackstopNodeFenced
        expr: max(gpu_backstop_fenced_nodes) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} GPU nodes wait for repair."}
      - alert: GpuBackstopAgentsMissing
        expr: max(gpu_backstop_agents_missing) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} GPU nodes have no connected agent."}
      - alert: GpuBackstopAgentBlind
        expr: gpu_backstop_agent_blind == 1
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "An agent cannot read {{ $labels.source }}."}
      - alert: GpuBackstopSettingsRefused
        expr: min(gpu_backstop_settings_valid) == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The ConfigMap gpu-backstop is invalid."}
      - alert: GpuBackstopCertificateExpiring
        expr: (gpu_backstop_certificate_expiry_timestamp_seconds > 0) - time() < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "The stream's certificate ends within a week."}
