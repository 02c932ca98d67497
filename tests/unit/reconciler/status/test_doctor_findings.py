"""What the doctor says about files."""

import json
import time

import pytest

from backstop_core.settings import Settings
from backstop_reconciler.cluster.inputs import files
from backstop_reconciler.model import findings
from backstop_reconciler.status import doctor
from backstop_sandbox.objects import flavor, job, kueue_object, queue
from tests.support.doctor import cases
from tests.support.doctor.cases import FLAVORS, GPU, node, pod, running, workload


@pytest.fixture
def examine(tmp_path):
    def run(items, **settings):
        (tmp_path / "dump.json").write_text(json.dumps({"kind": "List", "items": items}))
        subject = files.collect([tmp_path / "dump.json"], "default").subject(live=False)
        return doctor.examine(subject, Settings.model_validate(settings), time.time())

    return run


def problems(report):
    return {finding.code: finding for finding in report.findings if finding.severity != "info"}


@pytest.mark.parametrize("name", cases.BLOCKED)
def test_a_block_is_found_with_its_cause(examine, name):
    case = cases.BLOCKED[name]
    report = examine(case.dump())
    assert [entry.outcome for entry in report.pending] == ["blocked"]
    assert list(problems(report)) == [case.code]


@pytest.mark.parametrize("name", ["spare", "tight", "vcuda"])
def test_cpu_and_memory_are_named_and_gpus_are_not(examine, name):
    report = examine(cases.BLOCKED[name].dump())
    reasons, fix = " ".join(report.pending[0].reasons), problems(report)["owner-borrows"].fix
    for text in (reasons, fix):
        assert " cpu " in text
        assert " memory " in text
        assert ".com/" not in text
    assert ("from 660 to 676900m" if name == "vcuda" else f"cpu (gpu) in {name}-team1 from 0 to 2") in fix


def test_parking_gets_a_cpu_borrower_through_a_failure(examine):
    queues = [*queue("owner", 16, cpu=0), *queue("lend", 0)]
    jobs = [cases.admitted(workload(name, name, {GPU: 8, "cpu": 1})) for name in ("owner", "lend")]
    [guarantee] = examine([*FLAVORS, *queues, *jobs]).guarantees
    assert "default/lend must go as a last resort" in guarantee.message
    [guarantee] = examine([*FLAVORS, *queues, jobs[0], running("b", "lend", ["n1"])[1]]).guarantees
    assert (guarantee.outcome, guarantee.victims) == ("recovers", ("default/b",))
    assert "parking" in guarantee.message


@pytest.mark.parametrize(
    ("section", "outcome"),
    [
        ({"fairSharing": {}}, "reclaims"),
        ({"resources": {"excludeResourcePrefixes": ["cpu", "memory"]}}, "reclaims"),
        ({}, "blocked"),
    ],
)
def test_kueues_own_configuration_counts(examine, section, outcome):
    config = {"apiVersion": "config.kueue.x-k8s.io/v1beta2", "kind": "Configuration", **section}
    assert examine([config, *cases.BLOCKED["vcuda"].dump()]).pending[0].outcome == outcome


def test_quota_on_a_child_cohort_reclaims(examine):
    report = examine(cases.CHILD_COHORT)
    assert (report.pending[0].outcome, report.pending[0].victims, problems(report)) == (
        "reclaims",
        ("default/borrower",),
        {},
    )


def test_a_sound_set_up_gives_no_warning_and_names_who_would_pay(examine):
    report = examine(cases.sound())
    [guarantee] = report.guarantees
    assert report.findings == ()
    assert (guarantee.outcome, guarantee.workload, guarantee.node) == ("recovers", "default/gang", "n0")
    assert [victim[:-1].rstrip("1") for victim in guarantee.victims] == ["default/b"]
    assert [entry.outcome for entry in report.pending] == ["blocked"]


def test_two_full_queues_would_wait(examine):
    jobs = [*running("a", "a", ["n0"]), *running("b", "b", ["n1"])]
    report = examine([*FLAVORS, *queue("a", 8), *queue("b", 8), node("n0"), node("n1"), *jobs])
    assert [(g.outcome, g.victims) for g in report.guarantees] == [("waits", ())] * 2
    assert [finding.code for finding in report.findings] == ["would-not-come-back"] * 2


@pytest.mark.parametrize("kind", ["Workload", "Node"])
def test_a_job_that_the_ignore_label_leaves_alone_gives_no_warning(examine, kind):
    items = [*FLAVORS, *queue("a", 8), node("n0"), *running("a", "a", ["n0"])]
    for item in items:
        if item["kind"] == kind:
            item["metadata"].setdefault("labels", {})["gpu-backstop/ignore"] = "true"
    report = examine(items)
    assert [(g.outcome, g.by_label) for g in report.guarantees] == [("left-alone", True)]
    assert "would-not-come-back" not in [finding.code for finding in report.findings]


def test_a_smaller_guaranteed_job_is_rehearsed_too(examine):
    jobs = [*running("large", "a", ["n0", "n1"]), *running("small", "a", ["n2"])]
    report = examine([*FLAVORS, *queue("a", 24), node("n0"), node("n1"), node("n2"), *jobs])
    assert [finding.object for finding in report.findings] == ["Workload/default/large", "Workload/default/small"]


def test_100_wanted_and_92_left(examine):
    report = examine([*cases.hundred_gpus(offered=0), workload("gang", "standard", {GPU: 4}, count=25)])
    found = problems(report)
    assert report.pending[0].outcome == "fits"
    assert "have 100 nvidia.com/gpu of quota, and healthy nodes have 92" in found["quota-unbacked"].message
    assert "room for 23 of its 25 pods" in found["no-room-on-nodes"].message


def test_a_pod_that_fits_no_node_and_one_that_has_no_room(examine):
    queues = [*FLAVORS, *queue("q", 8, cpu=8)]
    report = examine([*queues, node("n0", 4), node("n1", 4), workload("big", "q", {GPU: 8})])
    assert list(problems(report)) == ["pod-fits-no-node"]
    names = [f"n{i}" for i in range(4)]
    busy = [
        *(node(n, 2, cpu=4) for n in names),
        *(pod(f"ds-{n}", n, gpus=0) for n in names),
        *running("j", "q", names, 0),
    ]
    assert list(problems(examine([*queues, *busy, workload("big", "q", {"cpu": 3})]))) == ["no-room-on-nodes"]


def test_job_manifests_are_admitted_in_the_order_given(examine):
    report = examine([*queue("own", 8), *queue("lend", 0), job("first", "lend"), job("second", "own")])
    assert report.pending == (findings.Pending("default/second", "reclaims", ("default/first",)),)


def test_strict_fifo_and_partial_admission(examine):
    big, small = workload("big", "q", {GPU: 4}, 1, count=3), workload("small", "q", {GPU: 1})
    strict = queue("q", 8, queueingStrategy="StrictFIFO")
    assert "behind default/big" in examine([*strict, big, small]).pending[1].reasons[0]
    big["spec"]["podSets"][0]["minCount"] = 1
    assert [entry.outcome for entry in examine([*strict, big, small]).pending] == ["fits", "fits"]


def edited(items, **spec):
    return [{**items[0], "spec": {k: v for k, v in (items[0]["spec"] | spec).items() if v is not None}}, *items[1:]]


def evicted_long_ago():
    job_, item = running("stuck", "q", ["n0"])[:2]
    item["status"]["conditions"].append(
        {"type": "Evicted", "status": "True", "lastTransitionTime": "2025-01-01T00:00:00Z"}
    )
    return [job_, item]


Q = queue("q", 8)
FAIL_ON_ERROR = {"rules": [{"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}}]}
WITH_AGENT = node("n0", 4)
WITH_AGENT["metadata"]["annotations"] = {"gpu-backstop/health": '{"version":1}'}
SETTINGS = {
    "apiVersion": "v1",
    "kind": "ConfigMap",
    "metadata": {"name": "gpu-backstop"},
    "data": {"config.yaml": "a: 1"},
}
ONE_EACH = {
    "cohort-field-ignored": edited(Q, cohortName=None, cohort="all"),
    "old-field-value": edited(Q, flavorFungibility={"whenCanBorrow": "Borrow"}),
    "invalid-field": edited(Q, preemption={"reclaimWithinCohort": "any"}),
    "queue-missing": [*Q, workload("w", "nowhere", {GPU: 1})],
    "flavor-missing": [*Q, flavor("other")],
    "queue-admits-nothing": edited(Q, namespaceSelector=None),
    "exceeds-quota": [*Q, workload("w", "q", {GPU: 9})],
    "reclaim-disabled": [*queue("q", 8, reclaim="Never"), *queue("lend", 0)],
    "reclaim-defeated-by-priority": [
        *queue("q", 16, reclaim="LowerPriority"),
        *queue("lend", 0),
        *running("mine", "q", ["n0"]),
        *running("theirs", "lend", ["n1"]),
    ],
    "owner-borrows": [*queue("q", 8, cpu=0), *queue("lend", 0)],
    "quota-unbacked": [*queue("a", 4), *queue("b", 4), *queue("c", 4), node("n0")],
    "quota-not-released": [*Q, *evicted_long_ago()],
    "would-not-survive": [*Q, *running("fragile", "q", ["n0"], podFailurePolicy=FAIL_ON_ERROR)],
    "flavor-tolerates-fence": [*Q, flavor(tolerations=[{"operator": "Exists"}])],
    "agent-missing": [*Q, WITH_AGENT, node("n1", 4)],
    "bad-settings": [*Q, SETTINGS],
}


@pytest.mark.parametrize("code", ONE_EACH)
def test_each_flaw_gives_its_code_alone(examine, code):
    assert list(problems(examine(ONE_EACH[code]))) == [code]


@pytest.mark.parametrize(
    "items",
    [
        queue("alone", 8, reclaim="Never"),
        [*queue("q", {"nominalQuota": 8, "lendingLimit": 0}, reclaim="Never"), *queue("lend", 0)],
        [queue("pool", 8, reclaim="Never")[0], *queue("lend", 0)],
        [*queue("q", 8, reclaim="LowerPriority"), *queue("lend", 0)],
        [*Q, flavor(tolerations=[{"key": GPU, "operator": "Exists"}]), kueue_object("Topology", "t", {})],
    ],
    ids=["no one to lend to", "lends nothing", "a pool with no jobs", "no borrower yet", "an ordinary toleration"],
)
def test_no_false_alarm(examine, items):
    assert examine([*FLAVORS, *items]).findings == ()


@pytest.mark.parametrize(
    ("right", "wrong", "fix"),
    [
        ("nominalQuota", "nominalquota", "Write 'nominalQuota'"),
        ("reclaimWithinCohort", "reclaimWithCohort", "Write 'reclaimWithinCohort'"),
        ('"Any"', '"Always"', "Never or LowerPriority or Any"),
        ('["cpu", "nvidia.com/gpu"]', '["cpu"]', "coveredResources: [cpu, nvidia.com/gpu]"),
    ],
)
def test_a_field_that_the_api_server_would_refuse(examine, right, wrong, fix):
    assert fix in problems(examine(json.loads(json.dumps(Q).replace(right, wrong))))["invalid-field"].fix


def test_the_new_name_of_the_cohort_field_in_an_old_manifest_joins_no_cohort(examine):
    owner, local = queue("q", 8)
    items = [
        {**owner, "apiVersion": "kueue.x-k8s.io/v1beta1"},
        local,
        *queue("lend", 0),
        workload("w", "lend", {GPU: 1}),
    ]
    report = examine(items)
    assert problems(report)["cohort-field-ignored"].fix == "Write 'spec.cohort: all'"
    assert report.pending[0].outcome == "blocked"


def unchecked(report):
    return [finding.object for finding in report.findings if finding.code == "not-checked"]


def test_what_is_missing_from_the_files_is_named(examine):
    urgent = job("urgent", "q")
    urgent["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] = "high"
    other_kind = {**job("train", "q"), "apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob"}
    assert unchecked(examine([*FLAVORS, node("n0"), node("n1"), *Q, urgent, other_kind])) == [
        "TrainJob/default/train",
        "Workload/default/urgent",
        "WorkloadPriorityClass/high",
    ]
    assert unchecked(examine([Q[0], workload("w", "main", {GPU: 1})])) == ["LocalQueue", "Node", "ResourceFlavor"]


def test_with_no_local_queues_admitted_workloads_show_the_way(examine):
    admitted = running("first", "q", ["n0"])
    admitted[1]["spec"]["queueName"] = "main"
    report = examine([queue("q", 16)[0], *admitted, workload("second", "main", {GPU: 1})])
    assert ([entry.outcome for entry in report.pending], problems(report)) == (["fits"], {})


def test_a_job_is_judged_although_another_namespace_has_one_of_its_name(examine):
    namesake = job("sweep", "q")
    namesake["metadata"]["namespace"] = "other"
    report = examine([*Q, *running("sweep", "q", ["n0"]), namesake])
    assert [entry.workload for entry in report.pending] == ["other/sweep"]


def test_a_kustomization_is_said_not_to_be_followed(tmp_path):
    (tmp_path / "kustomization.yaml").write_text("resources: [queues.yaml]")
    assert [note.code for note in files.collect([tmp_path], "default").notes] == ["not-checked"]
