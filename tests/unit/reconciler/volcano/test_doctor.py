"""The public report, its suggested fixes, and the other things that block Volcano's reclaim."""

import json
import time

import pytest

from backstop_core.settings import Settings
from backstop_reconciler.cluster.inputs import files
from backstop_reconciler.status import doctor
from tests.support.doctor.cases import node
from tests.support.planner import volcano_objects
from tests.support.planner.volcano_objects import GPU, REST, configmap, configuration, queue, running, vcjob

OLD, NEW = "v1.12.1", "v1.15.1"
ONE = {GPU: 1}
OWNER = queue("proj2-gpu", deserved=ONE, capability=ONE, reclaimable=False)
LENDER = queue("reclaimable-gpu", capability=ONE)


def report(text, claimant_queue="proj2-gpu", queues=(OWNER, LENDER), cpu=0):
    jobs = [*running("borrower", "reclaimable-gpu", ["n0"], cpu=cpu), *running("claim", claimant_queue, [""], cpu=cpu)]
    return [configmap(text), *queues, node("n0", 1), *jobs]


@pytest.fixture
def examine(tmp_path):
    def run(items, version=NEW):
        (tmp_path / "dump.json").write_text(json.dumps(items))
        subject = files.collect([tmp_path / "dump.json"], "default").subject(live=False)
        found = doctor.examine(subject, Settings.model_validate({"volcano": {"version": version}}), time.time())
        codes = sorted(f.code.removeprefix("volcano-") for f in found.findings if f.severity != "info")
        doomed = [g for g in found.guarantees if g.node and g.outcome in ("waits", "left-alone")]
        assert codes.count("would-not-come-back") == len(doomed)
        codes = [code for code in codes if code != "would-not-come-back"]
        return [entry.outcome for entry in found.pending], codes, found

    return run


HALF_LENT = [
    queue("own", deserved={GPU: 2}),
    queue("lend"),
    node("n0", 1),
    node("n1", 1),
    *running("gang", "own", ["n0"]),
    *running("borrower", "lend", ["n1"]),
]
WITH_MEM = queue("proj2-gpu", deserved={**ONE, "cpu": 100, "mem": "100Ti"})
GATED = report(configuration(["conformance", volcano_objects.GANG_OFF], ["overcommit", "capacity"]))
GATED[-2] = {**GATED[-2], "status": {"phase": "Pending"}}
CASES = {
    "as reported": (
        report(volcano_objects.REPORTED, "proj1-gpu"),
        ["queue-missing", "victim-deserved-hole"],
        ["queue-missing"],
    ),
    "names fixed": (report(volcano_objects.REPORTED), ["victim-deserved-hole"], None),
    "first suggestion": (
        report(volcano_objects.FIRST_SUGGESTION),
        ["gang-veto", "victim-deserved-hole", "wrong-switch"],
        ["gang-veto", "wrong-switch"],
    ),
    "second suggestion": (report(volcano_objects.SECOND_SUGGESTION), ["config-invalid"], ["config-invalid"]),
    "no reclaim action": (
        report(volcano_objects.SOUND.replace(" reclaim,", "")),
        ["no-reclaim-action"],
        ["no-reclaim-action"],
    ),
    "pods that ask for cpu": (report(volcano_objects.REPORTED, cpu=1), ["deserved-hole"], None),
    "the overcommit gate": (GATED[:-1], ["overcommit-gate"], ["overcommit-gate"]),
    "a misspelt action": (
        report(volcano_objects.SOUND.replace("backfill", "gangReclaim")),
        ["victim-deserved-hole"],
        ["config-invalid"],
    ),
    "a misspelt switch": (
        report(volcano_objects.SOUND.replace("enableReclaimable", "enabledReclaimable")),
        ["gang-veto", "unknown-switch", "victim-deserved-hole"],
        ["gang-veto", "unknown-switch"],
    ),
    "a closed queue": (
        report(volcano_objects.SOUND, queues=({**OWNER, "status": {"state": "Closed"}}, LENDER)),
        ["queue-closed"],
        ["queue-closed"],
    ),
    "a lender that is not reclaimable": (
        report(volcano_objects.SOUND, queues=(OWNER, queue("reclaimable-gpu", reclaimable=False))),
        ["not-reclaimable"],
        ["not-reclaimable"],
    ),
    "a lender that is within its share": (
        report(volcano_objects.SOUND, queues=(OWNER, queue("reclaimable-gpu", deserved=ONE, reclaimable=False))),
        [],
        [],
    ),
    "no one to call it starving": (
        report(configuration(["conformance", "capacity"])),
        ["never-starves"],
        ["never-starves"],
    ),
}


@pytest.mark.parametrize("version", [OLD, NEW])
@pytest.mark.parametrize("name", CASES)
def test_what_blocks_reclaim(examine, name, version):
    """None means that it reclaims, with nothing to report."""
    items, old, new = CASES[name]
    expected = old if version == OLD else new
    assert examine(items, version)[:2] == ((["reclaims"], []) if expected is None else (["blocked"], expected))


@pytest.mark.parametrize("version", [OLD, NEW])
def test_the_second_suggestion_works_once_mended_by_letting_conformance_decide(examine, version):
    outcomes, codes, found = examine(report(volcano_objects.SECOND_MENDED), version)
    assert (outcomes, codes, found.pending[0].victims) == (["reclaims"], ["deserved-bypassed"], ("default/borrower",))


def test_an_invalid_configuration_is_placed(examine):
    [finding] = examine(report(volcano_objects.SECOND_SUGGESTION))[2].findings
    assert "volcano-scheduler.conf:6:" in finding.message


def test_mem_is_dropped_so_pods_that_ask_for_memory_are_still_barred(examine):
    items = report(volcano_objects.REPORTED, queues=(WITH_MEM, LENDER), cpu=1)
    items[-1]["spec"]["containers"][0]["resources"]["limits"]["memory"] = "1Gi"
    next(item for item in items if item["kind"] == "Node")["status"]["allocatable"]["memory"] = "64Gi"
    outcomes, codes, found = examine(items, OLD)
    assert (outcomes, codes) == (["blocked"], ["deserved-hole", "unknown-resource"])
    assert [finding.fix for finding in found.findings] == [
        "Add to deserved at least memory: 1Gi",
        "Write memory for mem",
    ]


@pytest.mark.parametrize(("version", "outcome"), [("v1.12.1", "blocked"), ("v1.12.3", "reclaims")])
def test_an_explicit_zero_works_from_1_12_3(examine, version, outcome):
    assert examine(
        report(volcano_objects.REPORTED, queues=(OWNER, queue("reclaimable-gpu", deserved={GPU: 0}))), version
    )[0] == [outcome]


def test_proportion_ignores_deserved(examine):
    assert "deserved-ignored" in examine(report(configuration([volcano_objects.GANG_OFF, "proportion"], REST)))[1]


def test_bare_manifests_and_the_version_in_an_image(cli, tmp_path):
    container = {"name": "s", "image": "example.com:5000/volcanosh/vc-scheduler:v1.12.1"}
    scheduler = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "volcano-scheduler"}}
    scheduler["spec"] = {"template": {"spec": {"containers": [container]}}}
    jobs = [vcjob("borrower", "reclaimable-gpu", gpus=1, cpu=0), vcjob("claim", "proj2-gpu", gpus=1, cpu=0)]
    (tmp_path / "all.json").write_text(json.dumps([scheduler, OWNER, LENDER, *jobs]))
    (tmp_path / "scheduler.yaml").write_text(volcano_objects.REPORTED)

    old, new = (cli("doctor", "-f", tmp_path, "-o", "json", *flags) for flags in ([], ["--volcano-version", NEW]))

    codes = [finding["code"] for finding in json.loads(old.stdout)["findings"]]
    assert codes == ["volcano-victim-deserved-hole", "not-checked"]
    assert (old.returncode, new.returncode, json.loads(new.stdout)["pending"][0]["outcome"]) == (1, 0, "reclaims")


def test_a_running_owner_is_rehearsed_with_no_one_waiting(examine):
    jobs = [*running("owner", "proj2-gpu", ["n0"]), *running("borrower", "reclaimable-gpu", ["n1"])]
    cluster = [OWNER, LENDER, node("n0", 1), node("n1", 1), *jobs]
    _, codes, found = examine([configmap(volcano_objects.SOUND), *cluster])
    assert (codes, found.guarantees[0].outcome, found.guarantees[0].victims) == ([], "recovers", ("default/borrower",))
    assert examine([configmap(volcano_objects.FIRST_SUGGESTION), *cluster])[1] == ["gang-veto", "wrong-switch"]


def one_node_is_idle(*borrowers, gpus=2, lent=0):
    """A gang of two pods of 2 GPUs waits. n0 is empty, and each borrower is a name and a node."""
    queues = [queue("own", deserved={GPU: 8}), queue("lend", deserved={GPU: lent})]
    jobs = [item for name, on in borrowers for item in running(name, "lend", [on], 2)]
    nodes = [node("n0", 2), *(node(name, gpus) for name in sorted({on for _, on in borrowers}))]
    return [configmap(volcano_objects.SOUND), *queues, *nodes, *jobs, *running("gang", "own", ["", ""], 2)]


A, B = ("a", "n1"), ("b", "n2")
ROOM_BESIDE = [*one_node_is_idle(A), *running("b", "lend", ["n0"], 1)]
ROOM_BESIDE[ROOM_BESIDE.index(node("n0", 2))] = node("n0", 3)
WALKS = {
    "a victim for each pod": (one_node_is_idle(A, B), "v1.14.1", "ab"),
    "too few victims": (one_node_is_idle(A), "v1.14.1", None),
    "too few victims, later": (one_node_is_idle(A), NEW, None),
    "too few, but evicted one by one": (one_node_is_idle(A), "v1.13.0", "a"),
    "the lender deserves the second": (one_node_is_idle(A, B, lent=2), "v1.14.1", None),
    "two victims on a node": (one_node_is_idle(A, ("b", "n1"), gpus=4), "v1.14.1", "ab"),
    "a CPU job opens the idle node": ([*one_node_is_idle(A), *running("c", "lend", ["n0"], 0, 1)], NEW, "a"),
    "evicted although the pod fits": (ROOM_BESIDE, "v1.14.1", "ab"),
    "spared since the pod fits": (ROOM_BESIDE, NEW, "a"),
}


@pytest.mark.parametrize("name", WALKS)
def test_reclaim_passes_over_idle_nodes(examine, name):
    """None means that it is blocked."""
    items, version, victims = WALKS[name]
    outcomes, codes, found = examine(items, version)
    assert (outcomes, codes) == ((["reclaims"], []) if victims else (["blocked"], ["idle-ignored"]))
    assert sorted(found.pending[0].victims) == [f"default/{victim}" for victim in victims or ""]


def test_another_makers_gpus_are_judged(examine):
    items = json.loads(
        json.dumps([configmap(volcano_objects.FIRST_SUGGESTION), *HALF_LENT]).replace(GPU, "amd.com/gpu")
    )
    assert "gang-veto" in examine(items)[1]


def test_a_manifest_with_an_abort_policy(examine):
    fragile = vcjob("gang", "own", policies=[{"event": "PodEvicted", "action": "AbortJob"}])
    assert examine([configmap(volcano_objects.SOUND), queue("own"), fragile])[1] == ["would-not-survive"]


def test_a_configuration_with_no_job_is_not_called_sound(examine):
    found = examine([configmap(volcano_objects.FIRST_SUGGESTION), OWNER])[2]
    assert [(finding.code, finding.object) for finding in found.findings] == [("not-checked", "PodGroup")]


@pytest.mark.parametrize("text", ["actions: enqueue, allocate", "tiers: [{plugins: [{name: gang}]}]"])
def test_the_schedulers_own_file_in_a_folder(tmp_path, text):
    (tmp_path / "volcano-scheduler.conf").write_text(text)
    (tmp_path / "nginx.conf").write_text("a: b: c")
    found = doctor.examine(
        files.collect([tmp_path], "default").subject(live=False), Settings(volcano={"version": OLD}), 0
    )
    assert "volcano-no-reclaim-action" in [finding.code for finding in found.findings]
