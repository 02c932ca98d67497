"""The Grafana dashboard. `make manifests` writes it into the chart."""

from collections.abc import Iterator
from typing import Any, NamedTuple

SOURCE = {"type": "prometheus", "uid": "${datasource}"}
GPUS, NODES, JOBS, SECONDS = "suffix: GPUs", "suffix: nodes", "suffix: jobs", "s"


class Query(NamedTuple):
    title: str
    expr: str
    unit: str
    legend: str = ""


STATS = [
    Query("Fenced nodes", "max(gpu_backstop_fenced_nodes)", NODES),
    Query("Lost GPUs", "sum(gpu_backstop_lost_gpus) or vector(0)", GPUS),
    Query("Breaker open", "max(gpu_backstop_breaker_open)", "bool_yes_no"),
    Query("Agents missing", "max(gpu_backstop_agents_missing)", NODES),
]
TABLES = {
    "Nodes that are out": [
        Query("Out for", "time() - min by (node, reason) (gpu_backstop_node_out_since_timestamp_seconds)", SECONDS),
        Query("Idle", "max by (node, reason) (gpu_backstop_node_idle_gpus)", GPUS),
    ],
    "Jobs that are down": [
        Query(
            "Down for",
            "time() - min by (workload, queue, how) (gpu_backstop_job_stopped_since_timestamp_seconds)",
            SECONDS,
        ),
        Query("Size", "max by (workload, queue, how) (gpu_backstop_job_stopped_gpus)", GPUS),
    ],
}
"""Each query is a column. Grafana joins their rows by the labels."""
GRAPHS = [
    Query("Open incidents", "max(gpu_backstop_open_incidents)", NODES, "open"),
    Query("Incidents a day", "sum by (kind) (increase(gpu_backstop_incidents_total[1d]))", "suffix: a day", "{{kind}}"),
    Query(
        "Time to recover by queue, 90th percentile",
        "histogram_quantile(0.9, sum by (le, queue) (rate(gpu_backstop_queue_recovery_seconds_bucket[1d]))) >= 0",
        SECONDS,
        "{{queue}}",
    ),
    Query(
        "GPU-hours lost a day by queue",
        "sum by (queue, cause) (increase(gpu_backstop_queue_lost_gpu_seconds_total[1d])) / 3600",
        "suffix: GPU-hours",
        "{{queue}} {{cause}}",
    ),
    Query("Nodes in repair", "sum by (phase) (gpu_backstop_node_repair)", NODES, "{{phase}}"),
    Query("Repairs a day", "sum by (step) (increase(gpu_backstop_repairs_total[1d]))", "suffix: a day", "{{step}}"),
    Query("Faults", "sum by (kind, severity) (gpu_backstop_faults)", "suffix: faults", "{{kind}} {{severity}}"),
    Query("Held GPUs", "sum by (queue) (gpu_backstop_held_gpus)", GPUS, "{{queue}}"),
    Query("Waiting jobs", "max by (state) (gpu_backstop_waiting_jobs)", JOBS, "{{state}}"),
    Query("Evictions an hour", "sum by (cause) (increase(gpu_backstop_evictions_total[1h]))", JOBS, "{{cause}}"),
    Query(
        "Time in each phase of a recovery, 90th percentile",
        "histogram_quantile(0.9, sum by (le, phase) (rate(gpu_backstop_recovery_seconds_bucket[1h]))) >= 0",
        SECONDS,
        "{{phase}}",
    ),
    Query("Faults by reason", "sum by (reason) (gpu_backstop_agent_faults)", "suffix: faults", "{{reason}}"),
    Query("Agents that cannot see", "sum by (source) (gpu_backstop_agent_blind)", NODES, "{{source}}"),
    Query("Writes a second", "sum by (result) (rate(gpu_backstop_writes_total[5m]))", "wps", "{{result}}"),
]
"""A quantile of no recoveries is NaN, and `>= 0` leaves that out."""


def _plain(kind: str, query: Query) -> dict[str, Any]:
    target = {"refId": "A", "expr": query.expr, "legendFormat": query.legend, "instant": kind == "stat"}
    units = {"defaults": {"unit": query.unit}, "overrides": []}
    return {"type": kind, "title": query.title, "targets": [target], "fieldConfig": units}


def _table(title: str, queries: list[Query]) -> dict[str, Any]:
    columns = dict(zip("AB", queries, strict=True))
    names = {f"Value #{ref}": query.title for ref, query in columns.items()}
    units = [
        {"matcher": {"id": "byName", "options": query.title}, "properties": [{"id": "unit", "value": query.unit}]}
        for query in queries
    ]
    return {
        "type": "table",
        "title": title,
        "targets": [{"refId": ref, "expr": q.expr, "instant": True, "format": "table"} for ref, q in columns.items()],
        "transformations": [
            {"id": "merge", "options": {}},
            {"id": "organize", "options": {"excludeByName": {"Time": True}, "renameByName": names}},
        ],
        "fieldConfig": {"defaults": {"noValue": "None"}, "overrides": units},
    }


def _panels() -> Iterator[dict[str, Any]]:
    for at, query in enumerate(STATS):
        yield _plain("stat", query) | {"gridPos": {"x": 6 * at, "y": 0, "w": 6, "h": 4}}
    halves = [*(_table(*table) for table in TABLES.items()), *(_plain("timeseries", query) for query in GRAPHS)]
    for at, panel in enumerate(halves):
        yield panel | {"gridPos": {"x": at % 2 * 12, "y": 4 + at // 2 * 8, "w": 12, "h": 8}}


def model() -> dict[str, Any]:
    return {
        "uid": "gpu-backstop",
        "title": "gpu-backstop",
        "schemaVersion": 39,
        "time": {"from": "now-24h", "to": "now"},
        "templating": {"list": [{"name": "datasource", "type": "datasource", "query": "prometheus"}]},
        "panels": [{"id": at, "datasource": SOURCE} | panel for at, panel in enumerate(_panels(), 1)],
    }
