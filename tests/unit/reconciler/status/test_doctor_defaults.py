"""The defaults and refusals of Kueue and Volcano that the doctor applies to manifests, mostly from public reports."""

import json

import pytest

from backstop_sandbox.objects import QUEUE_LABEL, flavor, job, kueue_object, pod_spec, queue
from tests.support.doctor.cases import node, running, workload
from tests.support.doctor.manifests import priority_class, shrinking, unlabelled, with_capacity
from tests.support.planner import volcano_objects as volcano
from tests.support.planner.volcano_objects import GPU, vcjob

RACK = "example.com/rack"


@pytest.fixture
def examine(cli, tmp_path):
    def run(*items, nodes=2):
        made = [node(f"n{index}") for index in range(nodes)]
        (tmp_path / "all.json").write_text(json.dumps([*made, *items]))
        result = cli("doctor", "-f", tmp_path / "all.json", "--volcano-version=v1.14.1", "-o", "json")
        report = json.loads(result.stdout)
        outcomes = dict.fromkeys(report["admitted"], "admitted") | {
            p["workload"]: p["outcome"] for p in report["pending"]
        }
        faults = {f["code"]: f["message"] for f in report["findings"] if f["severity"] != "info"}
        assert result.returncode == bool(faults)
        return {name.removeprefix("default/"): outcome for name, outcome in outcomes.items()}, faults, report

    return run


@pytest.mark.parametrize(("local_queue", "outcomes"), [("default", {"big": "blocked"}), ("main", {})])
def test_a_job_with_no_label_goes_only_to_a_local_queue_named_default(examine, local_queue, outcomes):
    assert examine(flavor(), *queue(local_queue, 8), unlabelled(job("big", "", pods=2)))[0] == outcomes


@pytest.mark.parametrize(("is_default", "outcome"), [(True, "reclaims"), (False, "blocked")])
def test_a_job_with_no_class_has_the_global_default(examine, is_default, outcome):
    classes = [priority_class("low", 10), priority_class("usual", 100, is_default)]
    queues = queue("q", 8, preemption={"withinClusterQueue": "LowerPriority"})
    jobs = [job("first", "q", pod={"priorityClassName": "low"}), job("second", "q")]
    assert examine(flavor(), *classes, *queues, *jobs)[0] == {"first": "admitted", "second": outcome}


@pytest.mark.parametrize(("strategy", "outcome"), [("StrictFIFO", "blocked"), ("BestEffortFIFO", "admitted")])
def test_a_small_job_passes_a_blocked_one_unless_the_order_is_strict(examine, strategy, outcome):
    jobs = [job("first", "q"), job("big", "q", pods=2), job("small", "q", gpus=1)]
    outcomes = examine(flavor(), *queue("q", 16, queueingStrategy=strategy), *jobs)[0]
    assert outcomes == {"first": "admitted", "big": "blocked", "small": outcome}


@pytest.mark.parametrize(("fewest", "outcome"), [(2, "admitted"), (3, "blocked")])
def test_a_job_that_accepts_fewer_pods_is_admitted_if_its_fewest_fit(examine, fewest, outcome):
    outcomes, faults, _ = examine(flavor(), *queue("q", 8), shrinking(job("sweep", "q", 5, 4), fewest))
    assert (outcomes, "exceeds-quota" in faults) == ({"sweep": outcome}, outcome == "blocked")


def racks(*levels):
    topology = {"levels": [{"nodeLabel": level} for level in (*levels, "kubernetes.io/hostname")]}
    return [kueue_object("Topology", "racks", topology), flavor(topologyName="racks"), *queue("q", 16)]


def in_rack(name, has_label=True):
    item = node(name)
    item["metadata"]["labels"] |= {"kubernetes.io/hostname": name, **({RACK: "r1"} if has_label else {})}
    return item


@pytest.mark.parametrize(("has_label", "outcome"), [(True, "fits"), (False, "blocked")])
def test_kueue_uses_no_node_that_lacks_a_level_of_the_topology(examine, has_label, outcome):
    nodes = [in_rack("n0"), in_rack("n1", has_label)]
    assert examine(*racks(RACK), *nodes, workload("w", "q", {GPU: 8}, count=2), nodes=0)[0] == {"w": outcome}


@pytest.mark.parametrize(("has_label", "outcome"), [(True, "recovers"), (False, "waits")])
def test_a_spare_node_that_lacks_a_level_is_no_room_in_a_rehearsal(examine, has_label, outcome):
    nodes = [in_rack("n0"), in_rack("n1", has_label)]
    report = examine(*racks(RACK), *nodes, *running("w", "q", ["n0"]), nodes=0)[2]
    assert [guarantee["outcome"] for guarantee in report["guarantees"]] == [outcome]


def test_a_level_that_the_flavor_does_not_offer_is_never_met(examine):
    item = workload("w", "q", {GPU: 8})
    item["spec"]["podSets"][0]["topologyRequest"] = {"required": RACK}
    assert examine(*racks(), in_rack("n0"), item, nodes=0)[0] == {"w": "blocked"}


def test_a_kind_in_the_wrong_case_is_an_error(examine):
    assert "invalid-field" in examine(flavor(), *queue("q", 8), queue("r", 8)[0] | {"kind": "Clusterqueue"})[1]


def template(gpus):
    return {"spec": pod_spec(gpus)}


def of_kind(api_version, kind, spec):
    metadata = {"name": "train", "namespace": "default", "labels": {QUEUE_LABEL: "q"}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


RAY = {
    "headGroupSpec": {"template": template(0)},
    "workerGroupSpecs": [{"groupName": "w", "replicas": 2, "numOfHosts": 2, "template": template(3)}],
}
REPLICAS = {"Master": {"template": template(4)}, "Worker": {"replicas": 2, "template": template(4)}}
REPLICATED = {"name": "w", "replicas": 2, "template": {"spec": {"parallelism": 3, "template": template(2)}}}
GROUP = {"size": 3, "leaderTemplate": template(0), "workerTemplate": template(6)}
TWELVE_GPUS = [
    of_kind("jobset.x-k8s.io/v1alpha2", "JobSet", {"replicatedJobs": [REPLICATED]}),
    of_kind("kubeflow.org/v1", "PyTorchJob", {"pytorchReplicaSpecs": REPLICAS}),
    of_kind("kubeflow.org/v1", "TFJob", {"tfReplicaSpecs": REPLICAS}),
    of_kind("kubeflow.org/v2beta1", "MPIJob", {"mpiReplicaSpecs": REPLICAS}),
    of_kind("ray.io/v1", "RayCluster", RAY),
    of_kind("ray.io/v1", "RayJob", {"rayClusterSpec": RAY, "shutdownAfterJobFinishes": True}),
    of_kind("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", {"leaderWorkerTemplate": GROUP}),
]


@pytest.mark.parametrize("item", TWELVE_GPUS, ids=lambda item: item["kind"])
@pytest.mark.parametrize(("quota", "outcome"), [(12, "admitted"), (11, "blocked")])
def test_each_kind_of_job_is_charged_for_all_its_pods(examine, item, quota, outcome):
    resources = [{"name": name, "nominalQuota": n} for name, n in {"cpu": 99, "memory": "9Gi", GPU: quota}.items()]
    groups = [{"coveredResources": ["cpu", "memory", GPU], "flavors": [{"name": "gpu", "resources": resources}]}]
    assert examine(flavor(), *queue("q", 0, resourceGroups=groups), item, nodes=0)[0] == {"train": outcome}


def test_each_group_of_a_leader_worker_set_is_admitted_by_itself(examine):
    item = of_kind("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", {"replicas": 2, "leaderWorkerTemplate": GROUP})
    assert examine(flavor(), *queue("q", 16), item)[0] == {"train-0": "admitted", "train-1": "blocked"}


@pytest.mark.parametrize(
    "items",
    [
        [*queue("q", 8), job("train", "q", pod={"runtimeClassName": "kata"})],
        [*queue("q", 8), job("train", "q", pod={"priorityClassName": "absent"})],
        [*queue("q", 8), of_kind("trainer.kubeflow.org/v1alpha1", "TrainJob", {})],
        [*queue("q", 8), job("train", "q"), of_kind("v1", "LimitRange", {})],
    ],
    ids=["runtime class", "unknown priority", "unknown pods", "limit range"],
)
def test_nothing_is_expected_to_run_while_something_that_bears_on_it_is_not_modelled(examine, items):
    assert examine(flavor(), *items)[0] == {"train": "unknown"}


FLAT, TREE = (volcano.configmap(with_capacity(tree)) for tree in (False, True))


def guaranteed(name, gpus, **spec):
    return volcano.queue(name, deserved={GPU: gpus}, guarantee={"resource": {GPU: gpus}}, **spec)


@pytest.mark.parametrize(("pods", "deserved", "outcome"), [(1, 8, "fits"), (2, 8, "blocked"), (2, 0, "blocked")])
def test_volcano_keeps_an_idle_queues_guarantee_free(examine, pods, deserved, outcome):
    queues = [guaranteed("idle", 8), volcano.queue("q", deserved={GPU: deserved})]
    assert examine(FLAT, *queues, vcjob("gang", "q", pods))[0] == {"gang": outcome}


FAMILY = [volcano.queue("lab", capability={GPU: 8}), *(volcano.queue(name, parent="lab") for name in "ab")]


@pytest.mark.parametrize(("used", "outcome"), [(4, "fits"), (8, "blocked")])
def test_a_parent_queues_capability_counts_for_all_its_children(examine, used, outcome):
    sibling = volcano.running("sibling", "a", ["n0"], gpus=used)
    assert examine(TREE, *FAMILY, *sibling, vcjob("gang", "b", gpus=4))[0] == {"gang": outcome}


def test_a_hierarchy_is_not_judged_without_the_schedulers_configuration(examine):
    assert examine(*FAMILY, vcjob("gang", "b", gpus=4))[0] == {"gang": "unknown"}


def test_a_sound_tree_with_guarantees_has_no_fault(examine):
    queues = [guaranteed("lab", 16), guaranteed("a", 8, parent="lab"), guaranteed("b", 8, parent="lab")]
    outcomes, faults, _ = examine(TREE, *queues, vcjob("gang", "a"))
    assert (outcomes, "invalid-field" in faults) == ({"gang": "fits"}, False)


@pytest.mark.parametrize(
    ("items", "code", "words"),
    [
        ([*FAMILY, vcjob("gang", "lab")], "invalid-field", "only a leaf queue"),
        ([*FAMILY, vcjob("gang", "a", minAvailable=2)], "invalid-field", "minAvailable"),
        ([volcano.queue("q"), vcjob("gang", "q", gpus=16)], "pod-fits-no-node", "No healthy node"),
        ([guaranteed("q", 8, capability={GPU: 4}), vcjob("gang", "q", gpus=1)], "invalid-field", "capability"),
        ([guaranteed("a", 12), guaranteed("b", 12), vcjob("gang", "a", 2)], "quota-unbacked", "guaranteed 24"),
    ],
)
def test_what_volcano_would_refuse_or_never_run_is_a_fault(examine, items, code, words):
    outcomes, faults, _ = examine(TREE, *items)
    assert outcomes == {"gang": "blocked"}
    assert words in faults[code]


def test_volcanos_preempt_action_leaves_the_outcome_open(examine):
    configuration = volcano.configmap(with_capacity(False).replace("allocate", "allocate, preempt"))
    neighbour = volcano.running("neighbour", "q", ["n0", "n1"], gpus=8)
    assert examine(configuration, volcano.queue("q"), *neighbour, vcjob("gang", "q"))[0] == {"gang": "unknown"}


def test_jobs_of_two_kinds_with_one_name_are_both_judged(examine):
    items = [TWELVE_GPUS[1], job("train", "q", gpus=64), job("train", "q", gpus=1)]
    assert examine(flavor(), *queue("q", 8), *items)[0] == {"train": "blocked", "job-train": "admitted"}


def asking(**resources):
    return {"containers": [{"name": "c", "resources": {key: {GPU: n} for key, n in resources.items()}}]}


@pytest.mark.parametrize(
    "spec",
    [
        {},
        asking(requests=1),
        asking(requests=1, limits=16),
        asking(limits="500m"),
        pod_spec(1, schedulingGates=[{"name": "mine"}]),
        pod_spec(1, priorityClassName="absent"),
    ],
    ids=str,
)
def test_no_job_fits_whose_pods_would_be_refused_or_held_back(examine, spec):
    assert examine(flavor(), *queue("q", 8), job("j", "q", template={"spec": spec}))[0] == {"j": "unknown"}
    gang = vcjob("j", "q", tasks=[{"name": "w", "replicas": 1, "template": {"spec": spec}}])
    assert examine(FLAT, volcano.queue("q"), gang)[0] == {"j": "unknown"}


@pytest.mark.parametrize(
    ("spec", "outcome"),
    [
        ({"maxRetry": -1}, "blocked"),
        ({"minAvailable": -1}, "blocked"),
        ({"tasks": [{"name": "Worker_A", "template": template(1)}]}, "blocked"),
        ({"policies": [{"event": "Nope", "action": "RestartJob"}]}, "unknown"),
        ({"plugins": {"nope": []}}, "unknown"),
        ({"plugins": {"svc": []}, "policies": [{"event": "PodEvicted", "action": "RestartJob"}]}, "fits"),
    ],
    ids=str,
)
def test_volcanos_webhook_has_its_say_on_a_job(examine, spec, outcome):
    assert examine(FLAT, volcano.queue("q"), vcjob("j", "q", **spec))[0] == {"j": outcome}
