"""Manifests after public reports, for which `doctor -f` must not reassure."""

import gc
import json

import pytest
import yaml
from typer.testing import CliRunner

from backstop_cli.main import app
from backstop_sandbox.objects import GPU, QUEUE_LABEL, flavor, group, job, kueue_object, pod_spec, queue
from tests.support.doctor.cases import admitted, workload

CONFIGURATION = {"apiVersion": "config.kueue.x-k8s.io/v1beta2", "kind": "Configuration"}
BASE = [flavor(), *queue("q", 8)]


def doctor(*arguments):
    try:
        return CliRunner().invoke(app, ["doctor", *map(str, arguments)], catch_exceptions=False)
    finally:
        gc.enable()


def node(name, gpus=8, cpu=64):
    size = {GPU: gpus, "cpu": cpu, "pods": 110}
    status = {"capacity": size, "allocatable": size, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": {"pool": "gpu"}}, "status": status}


def pod(name, gpus=1, labels=None, annotations=None, **spec):
    metadata = {"name": name, "labels": labels, "annotations": annotations}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod_spec(gpus, **spec)}


def limited(cohort="all", **limits):
    found = group({GPU: 8})
    found["flavors"][0]["resources"][0] |= limits
    return [flavor(), *queue("q", 0, cohort=cohort, resourceGroups=[found])]


def checked(name, controller="example.com/capacity"):
    check = kueue_object("AdmissionCheck", "capacity", {"controllerName": controller})
    check["status"] = {"conditions": [{"type": "Active", "status": "True"}]}
    return [flavor(), check, *queue("q", 64, admissionChecksStrategy={"admissionChecks": [{"name": name}]})]


def on_volcano(claimants_queue):
    plugins = [[{"name": name} for name in tier.split()] for tier in ("gang conformance", "predicates capacity")]
    conf = {"actions": "enqueue, allocate, reclaim", "tiers": [{"plugins": tier} for tier in plugins]}
    queues = [
        {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "Queue", "metadata": {"name": name}, "spec": spec}
        for name, spec in (("lab", {"deserved": {GPU: 1, "cpu": 8}}), ("spare", {"capability": {GPU: 1}}))
    ]
    pods = [
        pod(name, annotations={"scheduling.volcano.sh/queue-name": its}, cpu=0, schedulerName="volcano")
        for name, its in (("filler", "spare"), ("claimant", claimants_queue))
    ]
    return [conf, node("n0", 1), *queues, *pods]


def in_use(**totals):
    usage = [{"name": "gpu", "resources": [{"name": name, "total": total} for name, total in totals.items()]}]
    return queue("q", 8, cpu=200)[0] | {"status": {"flavorsUsage": usage}}


RESIDENTS = [pod(f"old-{n}", 0, cpu=2, nodeName=f"n{n}") | {"status": {"phase": "Running"}} for n in range(2)]
FINDINGS = {
    "usage in a queue's status": ([in_use(cpu="206500m")], "owner-borrows ClusterQueue/q"),
    "a Pod for a Volcano queue that is not there": (on_volcano("absent"), "volcano-queue-missing"),
    "a Pod whose borrower is protected": (on_volcano("lab"), "volcano-victim-deserved-hole"),
    "a Job too large for any node": ([*BASE, node("n0", 4), node("n1", 4), job("big", "q")], "pod-fits-no-node"),
    "a Job among scattered cores": (
        [*BASE, node("n0", 4, 4), node("n1", 4, 4), *RESIDENTS, job("three", "q", gpus=0, pod={"cpu": 3})],
        "pod-fits-no-node Workload/default/three",
    ),
    "a Job after others have split the nodes": (
        [flavor(), *queue("q", 16), node("n0"), node("n1"), job("a", "q", 2, 5), job("b", "q", gpus=6)],
        "no-room-on-nodes Workload/default/b",
    ),
    "a plain Pod in a queue": ([*BASE, pod("big", 9, {QUEUE_LABEL: "q"})], "exceeds-quota Workload/default/big"),
    "a plain Pod in no queue": ([node("n0"), pod("big", 9)], "pod-fits-no-node Pod/default/big"),
    "lending more than it owns": (limited(lendingLimit=9), "invalid-field ClusterQueue/q"),
    "a limit with no cohort": (limited("", borrowingLimit=1), "invalid-field ClusterQueue/q"),
    "an absent check": (checked("capacity-first"), "check-missing ClusterQueue/q"),
    "a lender's misnamed flavor": (
        [*BASE, queue("lender", 0, resourceGroups=[group({GPU: 8}, "h-100")])[0]],
        "flavor-missing ClusterQueue/lender",
    ),
}
NOTES = {
    "a MultiKueue manager": ([*checked("capacity", "kueue.x-k8s.io/multikueue"), node("n0", 0)], "ClusterQueue/q"),
    "someone else's check": (checked("capacity"), "ClusterQueue/q"),
    "an unknown field": ([flavor(), *queue("q", 8, laterFeature=True)], "ClusterQueue/q"),
    "a setting of Kueue's": ([*BASE, CONFIGURATION | {"waitForPodsReady": {"blockAdmission": True}}], "Configuration"),
    "a ResourceQuota": (
        [*BASE, {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "a"}}],
        "ResourceQuota",
    ),
    "a pod group": (
        [*BASE, node("n0"), pod("p", 64, {QUEUE_LABEL: "q", "kueue.x-k8s.io/pod-group-name": "g"})],
        "Pod/default/p",
    ),
    "a submitted Job with no Workload": (
        [
            *BASE,
            node("n0"),
            job("j", "q", gpus=64) | {"metadata": {"name": "j", "resourceVersion": "1", "labels": {QUEUE_LABEL: "q"}}},
        ],
        "Job/default/j",
    ),
    "a kind that Kueue is not set to manage": (
        [*BASE, node("n0"), node("n1"), job("j", "q"), CONFIGURATION | {"integrations": {"frameworks": ["pod"]}}],
        "Job/default/j",
    ),
    "no nodes": ([*BASE, job("small", "q")], "Node"),
}


@pytest.fixture
def judge(tmp_path):
    def run(items, *flags):
        (tmp_path / "file.yaml").write_text(yaml.safe_dump_all(json.loads(json.dumps(items))))
        return doctor("-f", tmp_path / "file.yaml", "--volcano-version=1.12.1", *flags)

    return run


def told(result):
    return [f"{finding['code']} {finding['object']}" for finding in json.loads(result.stdout)["findings"]]


@pytest.mark.parametrize(("items", "finding"), FINDINGS.values(), ids=FINDINGS)
def test_what_is_wrong_is_found(judge, items, finding):
    result = judge(items, "-o", "json")
    assert (result.exit_code, any(found.startswith(finding) for found in told(result))) == (1, True), told(result)


@pytest.mark.parametrize(("items", "about"), NOTES.values(), ids=NOTES)
def test_what_is_not_judged_is_listed(judge, items, about):
    result = judge(items)
    assert (result.exit_code, "No problem found" in result.stdout) == (0, False)
    assert f"not-checked  {about}\n" in result.stdout


def test_only_a_whole_and_sound_set_up_has_no_problem(judge):
    assert judge([*limited(borrowingLimit=8, lendingLimit=8), node("n0")]).stdout.startswith("No problem found")


def annotated(item, **annotations):
    return item | {"metadata": item["metadata"] | {"annotations": annotations}}


def with_past_use(name, gpus):
    status = {"fairSharing": {"admissionFairSharingStatus": {"consumedResources": {GPU: gpus}}}}
    return kueue_object("LocalQueue", name, {"clusterQueue": "q"}, "default") | {"status": status}


MIG, MEMORY = "nvidia.com/mig-1g.10gb", "example.com/gpu-memory"
BY_USE = {"queueingStrategy": "StrictFIFO", "admissionScope": {"admissionMode": "UsageBasedAdmissionFairSharing"}}
FITS = {
    "transformed requests": [
        CONFIGURATION
        | {"resources": {"transformations": [{"input": MIG, "strategy": "Replace", "outputs": {MEMORY: "10Gi"}}]}},
        *queue("q", 0, resourceGroups=[group({"cpu": 8, MEMORY: "20Gi"})]),
        job("it", "q", 2, 0, pod={"extra": {MIG: 1}}),
        job("one-more", "q", 1, 0, pod={"extra": {MIG: 1}}),
    ],
    "an elastic job's next slice": [
        *queue("q", 8),
        admitted(workload("old", "q", {GPU: 1}, count=4)),
        annotated(
            workload("it", "q", {GPU: 1}, count=6), **{"kueue.x-k8s.io/workload-slice-replacement-for": "default/old"}
        ),
    ],
    "the team that has used least": [
        queue("q", 8, **BY_USE)[0],
        *(with_past_use("q", 6), with_past_use("quiet", 0)),
        *(
            admitted(workload("long", "q", {GPU: 6})),
            workload("a-next", "q", {GPU: 4}),
            workload("it", "quiet", {GPU: 2}),
        ),
    ],
}


@pytest.mark.parametrize(("name", "blocked"), [*zip(FITS, (["one-more"], [], ["a-next"]), strict=True)], ids=FITS)
def test_kueues_features_change_who_is_blocked(judge, name, blocked):
    pending = json.loads(judge([flavor(), *FITS[name]], "-o", "json").stdout)["pending"]
    assert [entry["workload"].partition("/")[2] for entry in pending if entry["outcome"] == "blocked"] == blocked


def test_the_namespace_flag_is_the_default_for_manifests(judge):
    items = json.loads(json.dumps([*BASE, job("too-large", "q", pods=2)]))
    for item in items:
        item["metadata"].pop("namespace", None)
    assert "exceeds-quota Workload/team-a/too-large" in told(judge(items, "-n", "team-a", "-o", "json"))


def test_one_unreadable_file_in_a_folder_is_named_and_the_rest_is_judged(tmp_path):
    (tmp_path / "template.yaml").write_text('metadata:\n  name: {{ include "name" . }}\n  {{- end }}\n')
    (tmp_path / "queues.json").write_text(json.dumps([flavor(), *queue("a", 8, reclaim="Never"), *queue("b", 0)]))
    found = told(doctor("-f", tmp_path, "-o", "json"))
    assert {"reclaim-disabled ClusterQueue/a", f"file-unreadable File {tmp_path}/template.yaml"} <= set(found)


def test_a_pod_group_that_would_not_survive_is_not_said_to_recover(judge):
    gang = admitted(workload("gang", "q", {GPU: 8}))
    member = pod("gang-0", 8, {"kueue.x-k8s.io/pod-group-name": "gang"}) | {"status": {"phase": "Pending"}}
    report = json.loads(judge([*BASE, node("n0"), node("n1"), gang, member], "-o", "json").stdout)
    assert "would-not-survive" in [finding["code"] for finding in report["findings"]]
    assert [entry["outcome"] for entry in report["guarantees"]] == ["left-alone"]
