"""Each alert's labels and words, by promtool."""

import yaml

from backstop_sandbox import tools
from tests.support.chart import ALERTS, RULES, run

STEADY, RISING = "1x120", "0+9x120"
JOB = {"workload": "ml/train", "queue": "research"}
SHORT_NODES = {
    'node_short{node="a",cause="NotReady"}': STEADY,
    'node_short{node="b",cause="Unknown"}': STEADY,
    'node_short{node="c",cause="PluginAway"}': "_x88 1x30",
}
CASES = {
    "NoLeader": ({"leader": "0x120"}, [{}]),
    "CannotAct": ({'scheduler_ready{scheduler="kueue"}': "0x120"}, [{"scheduler": "kueue"}]),
    "PlanFailing": ({'plan_failures_total{scheduler="fleet"}': RISING}, [{"scheduler": "fleet"}]),
    "BreakerOpen": ({"breaker_open": STEADY}, [{}]),
    "WritesFailing": (
        {'agent_node_writes_total{result="failed",node="a"}': RISING},
        [{"result": "failed", "node": "a"}],
    ),
    # Its wait does not begin again when the reason changes.
    "GuaranteedJobDown": (
        {
            'job_down{workload="ml/train",queue="research",reason="Overdue"}': "_x80 1x7 stale",
            'job_down{workload="ml/train",queue="research",reason="RecoveryTimedOut"}': "_x88 1x30",
            'job_down{workload="ml/other",queue="research",reason="PossiblyAffected"}': STEADY,
        },
        [JOB],
    ),
    "UnqueuedPodHit": ({'unqueued_pod_hit{pod_name="ml/web",node="a"}': STEADY}, [{"pod_name": "ml/web", "node": "a"}]),
    "NodeDown": (SHORT_NODES, [{"node": "a"}]),
    "GpusNotOffered": (SHORT_NODES, [{"node": "b", "cause": "Unknown"}]),
    "JobWaiting": (
        {
            'job_waiting{workload="ml/train",queue="research",pod="x"}': STEADY,
            'job_down{workload="ml/train",queue="research",reason="Overdue",pod="x"}': STEADY,
            'job_waiting{workload="ml/sweep",queue="spot",pod="x"}': STEADY,
        },
        [JOB | {"guaranteed": "true"}, {"workload": "ml/sweep", "queue": "spot", "guaranteed": "false"}],
    ),
    "SuspectJob": ({'job_suspect{workload="ml/train",queue="research",xid="119"}': STEADY}, [JOB | {"xid": "119"}]),
    "JobStalled": ({'job_stalled{workload="ml/train",queue="research"}': "_x89 1 stale"}, [JOB]),
    "JobOnDegradedGpu": (
        {'job_on_degraded_gpu{workload="ml/train",queue="research",node="a",reason="Slowdown"}': STEADY},
        [JOB | {"node": "a", "reason": "Slowdown"}],
    ),
    "NodeDegraded": (
        {'node_degraded{node="a",reason="Slowdown"}': STEADY, 'node_degraded{node="b",reason="Xid63"}': "_x80 1x40"},
        [{"node": "a", "reason": "Slowdown"}],
    ),
    "SuspectNode": ({'node_suspect{node="a"}': STEADY}, [{"node": "a"}]),
    "Paused": ({"paused": STEADY}, [{}]),
    "JobLeftAlone": (
        {'job_left_alone{workload="ml/train",queue="research",reason="RequeueLimit"}': "_x79 1 stale"},
        [JOB | {"reason": "RequeueLimit"}],
    ),
    # The first does not hide the second, which outlasts a change of leader. The third has not waited long enough.
    "NodeFenced": (
        {
            'node_fenced{node="a",repair="service",pod="x"}': STEADY,
            'node_fenced{node="b",repair="reset",pod="x"}': "_x50 1x20 stale",
            'node_fenced{node="b",repair="reset",pod="y"}': "_x72 1x48",
            'node_fenced{node="c",repair="reset",pod="y"}': "_x80 1x40",
        },
        [{"node": "a", "repair": "service"}, {"node": "b", "repair": "reset"}],
    ),
    "NodeNeedsPerson": (
        {'node_repair{node="a",phase="needs-person"}': STEADY, 'node_repair{node="b",phase="waiting"}': STEADY},
        [{"node": "a"}],
    ),
    "AgentsMissing": (
        {'agent_missing{node="a"}': STEADY, 'agent_missing{node="b"}': STEADY},
        [{"node": "a"}, {"node": "b"}],
    ),
    "AgentBlind": ({'agent_blind{node="a",source="nvml"}': STEADY}, [{"node": "a", "source": "nvml"}]),
    "HistoryNotRecorded": (
        {
            'history_recording{pod="x"}': "0x120",
            'leader{pod="x"}': STEADY,
            'history_recording{pod="y"}': STEADY,
            'leader{pod="y"}': "0x120",
        },
        [{}],
    ),
    "SettingsRefused": ({"settings_valid": "0x120"}, [{}]),
    "CertificateExpiring": ({"certificate_expiry_timestamp_seconds": "86400x120"}, [{}]),
}
"""Series with a sample each minute, and the labels of each alert that fires after 90 minutes."""


def case_of(rule):
    series, firing = CASES[rule["alert"].removeprefix("GpuBackstop")]

    def expected(labels):
        summary = rule["annotations"]["summary"]
        for name, value in labels.items():
            summary = summary.replace(f"{{{{ $labels.{name} }}}}", value)
        annotations = {"summary": summary, "runbook_url": f"docs/runbook.md#{rule['alert'].lower()}"}
        labels = labels | ({"namespace": "ml"} if labels.keys() & {"workload", "pod_name"} else {})
        return {"exp_labels": labels | rule["labels"], "exp_annotations": annotations}

    return {
        "input_series": [{"series": f"gpu_backstop_{name}", "values": values} for name, values in series.items()],
        "alert_rule_test": [
            {"alertname": rule["alert"], "eval_time": "90m", "exp_alerts": list(map(expected, firing))}
        ],
    }


async def test_each_alert_fires_with_its_labels(tmp_path):
    (tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": list(map(case_of, RULES))})
    )
    result = await run(tools.promtool, "test", "rules", tmp_path / "test.yaml")
    assert (result.returncode, len(CASES)) == (0, len(RULES)), result.stdout + result.stderr
