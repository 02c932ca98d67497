"""Stalled gangs, jobs on degraded GPUs and nodes that keep failing jobs."""

import dataclasses
import random

import pytest
from msgspec.structs import replace

from backstop_core.faults import VERSION, Activity, Fault, HealthRecord
from backstop_reconciler.fleet import mishaps
from backstop_reconciler.model import decode
from backstop_reconciler.model.kubernetes import Pod
from backstop_reconciler.model.stored import Mishap
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.status import overview
from backstop_sandbox.objects import pod_spec
from tests.support.planner.build import DEVICE, GPU, NOW, raw
from tests.support.planner.recorded import Recorded
from tests.support.planner.scenes import standard


def stall(cluster, states=("spins", "spins"), gpus=8):
    for rank, state in enumerate(states):
        doing = {f"gpu{at}": Activity(f"default/gang-{rank}", state, cluster.now, True) for at in range(gpus)}
        cluster.node(f"n{rank}", record=HealthRecord(VERSION, activity=doing))
    cluster.now += 600
    return cluster


def status(cluster):
    return overview.status(ClusterView(cluster.take(), cluster.settings, cluster.now))


@pytest.mark.parametrize(
    ("setting", "annotation", "moved"),
    [
        ("report", "", False),
        ("requeue", "", True),
        ("report", "requeue", True),
        ("requeue", "report", False),
        ("requeue", "Yes", False),
    ],
)
def test_a_stalled_gang_is_requeued_only_by_choice(setting, annotation, moved):
    cluster = stall(standard(recovery={"whenStalled": setting}))
    cluster.owner("Job", "gang", when_stalled=annotation)
    assert [job["job"] for job in status(cluster)["stalled"]] == ["default/gang"]
    cluster.step()
    assert (cluster.stopped, cluster.held, "Stalled" in cluster.told("gang")) == (["gang"] * moved, {}, True)
    assert not any(node.fenced for node in cluster.nodes.values())


@pytest.mark.parametrize("why", ["one works", "all idle", "a GPU is not measured", "an agent has stopped", "new pods"])
def test_what_is_no_stall(why):
    states = {"one works": ("spins", "works"), "all idle": ("idles", "idles")}.get(why, ("spins", "spins"))
    cluster = stall(standard(), states, gpus=7 if why == "a GPU is not measured" else 8)
    if why == "an agent has stopped":
        cluster.state = replace(cluster.state, stopped_agents=("n1",))
    if why == "new pods":
        cluster.admit("gang", ["n0", "n1"])
    assert cluster.plan().stalls == ()


def test_a_stall_is_recorded_and_requeued_once():
    cluster = stall(standard(recovery={"whenStalled": "requeue"}), ("idles", "spins"))
    kept = Recorded(cluster)
    kept.step()
    cluster.evict_stopped()
    kept.step(10)
    cluster.admit("gang", ["n0", "n1"])
    for _ in range(3):
        kept.step(1)
    kept.step(3600)

    [incident] = kept.described()
    [job] = incident["recoveries"]
    assert (incident["stall"], incident["state"], job["how"], job["outcome"]) == (True, "Over", "Requeued", "Recovered")
    assert "pod gang-0 on node n0" in job["why"]
    assert (cluster.stopped, len(cluster.workloads["gang"].recovery.requeues)) == ([], 1)


def crashed(message, code=1, **status):
    ended = {"exitCode": code, "finishedAt": "1970-01-12T13:46:40Z", "message": message}
    status = {"phase": "Running", "containerStatuses": [{"lastState": {"terminated": ended}}], **status}
    return decode.pod(raw({"metadata": {"name": "p"}, "spec": pod_spec(), "status": status}))


@pytest.mark.parametrize(
    ("reason", "message", "moved"),
    [
        ("RemapPending", "RuntimeError: CUDA error: uncorrectable ECC error encountered", True),
        ("NvLinkUnstable", "CUDA_ERROR_NVLINK_UNCORRECTABLE", True),
        ("Slowdown", "CUDA error: uncorrectable ECC error encountered", False),
        ("RemapPending", "CUDA error: out of memory", False),
        (None, "CUDA error: uncorrectable ECC error encountered", False),
    ],
)
def test_a_termination_message_only_confirms(reason, message, moved):
    cluster, pod = standard(), crashed(message)
    found = (Fault(DEVICE, "gpu", "degraded", reason, "seen", NOW - 50),) if reason else ()
    cluster.node("n0", record=HealthRecord(VERSION, faults=found))
    cluster.edit_pod("gang-0", crashed_at=pod.crashed_at, blames=pod.blames)
    cluster.step()
    assert (cluster.stopped, cluster.nodes["n0"].fenced) == (["gang"] * moved, False)
    assert ("OnDegradedGPU" in cluster.told("gang")) == bool(reason)


def test_only_the_job_on_the_degraded_gpu_is_told():
    cluster = standard()
    cluster.node("n9")
    for name in ("holder", "neighbour"):
        cluster.job(name, "lend", ["n9"], gpus=4)
    fault = Fault(DEVICE, "gpu", "degraded", "Slowdown", "hot", NOW)
    cluster.node("n9", record=HealthRecord(VERSION, faults=(fault,), on_degraded={DEVICE: ("default/holder-0",)}))
    assert [(job.workload.uid, job.reason) for job in cluster.step().on_degraded] == [("holder", "Slowdown")]
    assert ("OnDegradedGPU" in cluster.told("holder"), cluster.told("neighbour")) == (True, {})


def test_a_pod_that_the_kubelet_ended_has_not_crashed():
    assert [crashed("", **more).crashed_at for more in ({}, {"code": 0}, {"reason": "Evicted"})] == [NOW, 0, 0]


def fail_pods(cluster, node, namespaces, how, gpus=1):
    for namespace in namespaces:
        name, at = f"{len(cluster.pods)}-{cluster.now}", cluster.now
        cluster.pods[name] = Pod(namespace, name, name, {GPU: gpus}, node, at, at, "failed", **{how: at})
        cluster.step(1)


def settle(cluster):
    for seconds in (30, 5, 1, 1):
        cluster.step(seconds)


@pytest.mark.parametrize(
    ("namespaces", "how", "fenced", "suspect"),
    [
        ("ababa", "refused_at", True, True),
        ("abab", "refused_at", False, True),
        ("a" * 20, "refused_at", False, False),
        ("abc" * 7, "crashed_at", False, True),
        ("a" * 20, "crashed_at", False, False),
    ],
)
def test_a_node_that_keeps_failing_jobs(namespaces, how, fenced, suspect):
    cluster = standard()
    cluster.node("n9", boot_id="first")
    fail_pods(cluster, "n9", namespaces, how)
    settle(cluster)
    assert (cluster.nodes["n9"].fenced, bool(status(cluster)["suspectNodes"]), cluster.stopped) == (fenced, suspect, [])
    cluster.node("n9", boot_id="second")
    settle(cluster)
    assert not cluster.nodes["n9"].fenced


@pytest.mark.parametrize("why", ["it is full", "it took a pod since", "its plugin was away", "it has rebooted"])
def test_refusals_that_have_another_cause_fence_nothing(why):
    cluster = standard()
    cluster.node("n9")
    if why == "it is full":
        cluster.job("big", "lend", ["n9"])
    fail_pods(cluster, "n9", "ababab", "refused_at")
    if why == "it took a pod since":
        cluster.job("late", "lend", ["n9"], gpus=1, age=0)
    elif why == "its plugin was away":
        whole = cluster.nodes["n9"].allocatable
        cluster.node("n9", allocatable={**whole, GPU: 0})
        cluster.step(1)
        cluster.node("n9", allocatable=whole)
    elif why == "it has rebooted":
        cluster.state = replace(cluster.state, mishaps={})
        for name, pod in list(cluster.pods.items()):
            cluster.pods[name] = dataclasses.replace(pod, refused_at=pod.refused_at and NOW - 3600)
    settle(cluster)
    assert not cluster.nodes["n9"].fenced


def test_a_fleet_that_refuses_pods_opens_the_breaker():
    cluster = standard()
    for node in (nodes := [f"m{index}" for index in range(5)]):
        cluster.node(node)
        cluster.state = replace(
            cluster.state,
            mishaps=cluster.state.mishaps
            | {f"{node}{at}": Mishap(node, "ab"[at % 2], NOW, f"job{at}") for at in range(5)},
        )
    settle(cluster)
    assert (cluster.state.breaker_from is not None, [node for node in nodes if cluster.nodes[node].fenced]) == (
        True,
        [],
    )


@pytest.mark.parametrize(("later", "blamed"), [(600, "n0"), (0, "")])
def test_only_a_gangs_first_crash_counts(later, blamed):
    cluster = standard()
    cluster.edit_pod("gang-0", crashed_at=NOW)
    cluster.step()
    del cluster.pods["gang-0"]
    cluster.edit_pod("gang-1", crashed_at=NOW + later)
    cluster.step(later)
    assert [mishap.node for mishap in cluster.state.mishaps.values()] == [blamed]


@pytest.mark.parametrize("fleet", [10, 100, 1000])
def test_crashes_that_fall_evenly_seldom_make_a_suspect(fleet):
    def suspects(seed, lemon):
        rng = random.Random(seed)
        nodes = ["lemon"] * lemon + [f"n{rng.randrange(fleet)}" for _ in range(mishaps.MAX_KEPT - lemon)]
        found = {str(at): Mishap(node, f"ns{at % 9}", NOW) for at, node in enumerate(nodes)}
        return [suspect.node for suspect in mishaps.suspects(found, fleet, NOW)]

    assert sum(bool(suspects(seed, 0)) for seed in range(100)) <= 10
    assert all("lemon" in suspects(seed, 50) for seed in range(10))
