import csv
import io
from datetime import timedelta

import pytest
from msgspec.structs import replace

from backstop_cli import printing
from backstop_core import names, stored
from backstop_core.faults import Declaration, HealthRecord, RepeatFailure, declared
from backstop_core.repairs import RepairRecord
from backstop_core.settings import History
from backstop_reconciler.history import recording, tenants
from backstop_reconciler.model.incidents import moment
from backstop_reconciler.status import alert_labels, history
from bench import history as bench
from bench import trace
from tests.support.planner.build import NOW, Cluster
from tests.support.planner.recorded import Recorded
from tests.support.planner.scenes import CPU_BORROWER, QUEUES, failed, standard, withdraw

HOUR = 3600


def jobs(entries):
    return [(job["job"], job["queue"], job["how"], job["outcome"], job["gpuHours"]) for job in entries]


@pytest.mark.parametrize("looks_away", [False, True], ids=["watched", "first seen once the gang is back"])
@pytest.mark.parametrize("how", ["Preempted", "Parked"])
def test_a_fault_its_recovery_and_its_repair(how, looks_away):
    cluster = standard(*(CPU_BORROWER if how == "Parked" else QUEUES))
    cluster.fail("n0", "gang-0", xid=79, serial="S1")
    kept = Recorded(cluster)
    step = cluster.step if looks_away else kept.step
    step()
    cluster.evict_stopped()
    if how == "Preempted":
        cluster.evict("young", by="gang")
    step()
    cluster.now += 36
    cluster.admit("gang", ["n1", "n3"])
    step()
    step()
    kept.step()
    cluster.now += HOUR - 36
    cluster.repair("n0")
    kept.step()
    cluster.admit("young", ["n0"], at=cluster.now + 9)
    kept.step(10)

    [incident] = kept.described()
    assert (incident["node"], incident["state"], incident["gpuHours"]) == ("n0", "Returned", 8)
    assert [(fault["xid"], fault["serial"], fault["repair"]) for fault in incident["faults"]] == [(79, "S1", "reboot")]
    assert jobs(incident["recoveries"]) == [("default/gang", "own", "Requeued", "Recovered", 0.16)]
    assert jobs(incident["evictions"]) == [("default/young", "lend", how, "", 8)]
    assert [(hold["queue"], hold["amount"]) for hold in incident["holds"]] == [("own", 8)]


@pytest.mark.parametrize("how", ["Preempted", "Parked"])
def test_a_recovery_that_is_first_seen_once_the_node_is_back(how):
    cluster = standard(*(CPU_BORROWER if how == "Parked" else QUEUES))
    cluster.fail("n0", "gang-0")
    (kept := Recorded(cluster)).note()
    cluster.step()
    cluster.evict_stopped()
    if how == "Preempted":
        cluster.evict("young", by="gang")
    cluster.step()
    cluster.admit("gang", ["n1", "n3"], at=cluster.now + 1)
    cluster.step(2)
    cluster.step()
    cluster.repair("n0")
    kept.step(1)
    [incident] = kept.described()
    assert [incident[key] for key in ("state", "affected", "evicted")] == [
        "Returned",
        ["default/gang"],
        ["default/young"],
    ]


def test_a_declared_fault_is_listed_once_though_the_reconciler_and_the_agent_both_report_it():
    cluster = standard()
    kept = Recorded(cluster)
    ours, agents = (replace(declared(Declaration("slow")), since=NOW - ago) for ago in (1, 2))
    other = replace(declared(Declaration("noisy")), since=NOW)
    for seen in ((ours,), (agents, ours), (agents,), (other,)):
        cluster.node("n0", record=HealthRecord(1, faults=seen))
        kept.note()
    [incident] = kept.described()
    assert [fault["message"] for fault in incident["faults"]] == ["Declared by hand: slow", "Declared by hand: noisy"]


def test_observe_mode_records_what_enforce_would_have_done():
    cluster = standard(mode="observe")
    cluster.fail("n0", "gang-0", fenced=False)
    kept = Recorded(cluster)
    kept.step()
    cluster.evict("young")
    cluster.job("newer", "lend", ["n3"], age=0)
    kept.step(HOUR)

    [incident] = kept.described()
    assert (incident["observed"], incident["evicted"], incident["wouldEvict"]) == (True, [], ["default/young"])
    assert jobs(incident["recoveries"]) == [("default/gang", "own", "WouldRequeue", "", 16)]
    assert incident["holds"] == [{"queue": "own", "resource": "nvidia.com/gpu", "amount": 8, "observed": True}]
    assert kept.summary()["enforceWouldHave"] == {"fenced": 1, "requeued": 1, "evicted": 1}


def test_a_job_that_is_left_alone_and_later_requeued_has_one_entry_from_the_fault_on():
    cluster = failed()
    cluster.edit("gang", ignored=True)
    kept = Recorded(cluster)
    kept.step()
    assert jobs(kept.described()[0]["recoveries"]) == [("default/gang", "own", "LeftAlone", "OptedOut", 0)]
    cluster.edit("gang", ignored=False)
    kept.step(HOUR)
    assert jobs(kept.described()[0]["recoveries"]) == [("default/gang", "own", "Requeued", "", 16)]


def test_a_recovery_that_outlasts_the_trouble_is_followed_to_its_end():
    cluster = Cluster(*QUEUES)
    cluster.job("gang", "own", ["n0", "n1", "n2", "n3"])
    cluster.fail("n0", "gang-0")
    kept = Recorded(cluster)
    kept.step()
    cluster.evict_stopped()
    cluster.repair("n0")
    kept.step(60)
    cluster.admit("gang", ["n0", "n1", "n2", "n3"], at=cluster.now + 1)
    kept.step(2)
    assert kept.summary()["secondsToRecover"] == {"count": 1, "median": 62, "p90": 62, "max": 62}


def test_a_job_that_two_nodes_hit_is_in_both_incidents_and_counts_once():
    cluster = failed()
    cluster.fail("n1", "gang-1")
    kept = Recorded(cluster)
    kept.step()
    assert [incident["affected"] for incident in kept.described()] == [["default/gang"]] * 2
    assert [row["affected"] for row in kept.summary()["queues"]] == [1]


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_nor_does_it_count_twice_if_they_return_at_different_times(mode):
    kept = Recorded(cluster := standard(mode=mode))
    for node, pod in (("n0", "gang-0"), ("n1", "gang-1")):
        cluster.fail(node, pod, fenced=mode == "enforce")
    kept.step()
    for name in ("old", "young") if mode == "enforce" else ():
        cluster.evict(name, by="gang")
    for node in ("n0", "n1"):
        kept.step(60)
        cluster.repair(node)
        kept.step(60)
    summary = kept.summary()
    assert summary["enforceWouldHave"] == {"fenced": 2, "requeued": 1, "evicted": 2} or mode == "enforce"
    assert sum(row["evicted"] for row in summary["queues"]) == 2 * (mode == "enforce")


def test_a_fault_during_the_verification_is_the_same_incident():
    kept = Recorded(cluster := Cluster())
    cluster.fail("n0")
    kept.note()
    cluster.now += 600
    cluster.fail("n0")
    record = replace(cluster.nodes["n0"].record, offences={"gpu": RepeatFailure(1, NOW + 300)})
    cluster.node("n0", record=record, repair=RepairRecord(1, "verifying", NOW, NOW + 200, keeps_fence=True))
    kept.note()
    assert [(incident.state, len(incident.faults)) for incident in kept.incidents()] == [("Open", 2)]


def flap(kept, times, apart):
    for _ in range(times):
        kept.cluster.fail("n0", serial="S1")
        kept.note()
        kept.cluster.now += apart / 2
        kept.cluster.repair("n0")
        kept.note()
        kept.cluster.now += apart / 2


def test_a_flapping_node_cannot_flood_it():
    kept = Recorded(Cluster())
    flap(kept, 200, 60)
    found = kept.incidents()
    assert (len(found), found[-1].repeats, found[-1].cut, len(found[-1].faults)) == (
        10,
        190,
        True,
        recording.MAX_LISTED,
    )
    assert kept.summary()["repeatNodes"] == [{"node": "n0", "incidents": 200}]
    assert kept.summary()["repeatGpus"] == [{"serial": "S1", "incidents": 10, "nodes": ["n0"]}]


def test_a_return_and_a_new_fault_that_no_reconciler_saw_are_two_incidents():
    kept = Recorded(cluster := Cluster())
    cluster.fail("n0")
    kept.note()
    cluster.now += 2 * HOUR
    cluster.fail("n0")
    cluster.node("n0", record=replace(cluster.nodes["n0"].record, cleared_at=NOW + HOUR))
    kept.note()
    assert [(incident.ended_at, incident.gpu_hours) for incident in kept.incidents()] == [
        (moment(NOW + HOUR), 8),
        (None, 0),
    ]


@pytest.mark.parametrize(
    ("change", "states"),
    [
        (lambda c: c.nodes.pop("n0"), ["NodeDeleted"]),
        (lambda c: c.node("n0", labels={names.IGNORE_LABEL: "true"}), ["Ignored"]),
        (lambda c: c.node("n0", record=HealthRecord(1)), ["Open"]),
        (lambda c: c.fail("n0", reason="Another"), ["Open"]),
    ],
    ids=["deleted", "ignored", "still fenced", "a second fault"],
)
def test_how_an_incident_ends(change, states):
    kept = Recorded(cluster := Cluster())
    cluster.fail("n0")
    kept.note()
    cluster.now += 60
    change(cluster)
    kept.note()
    assert [incident.state for incident in kept.incidents()] == states


def test_what_opens_one():
    kept = Recorded(cluster := Cluster(*QUEUES))
    cluster.fail("n0", reason="Drill", device="node")
    cluster.fail("n1", severity="degraded", fenced=False)
    withdraw(cluster, "n2", 7)
    kept.step()
    kept.step(60)
    assert [(i.node, i.reason, i.drill) for i in kept.incidents()] == [
        ("n0", "Drill", True),
        ("n2", "Withdrawn", False),
    ]
    assert (kept.summary()["incidents"], kept.summary()["drills"]) == (1, 1)


def test_retention_by_age_and_count_spares_what_is_open():
    kept = Recorded(Cluster())
    kept.cluster.fail("n1")
    flap(kept, 5, 86400)

    def expired(**limits):
        return [round((e.started - NOW) / 86400) for e in kept.archive.expired(History(**limits), kept.cluster.now)]

    assert (expired(), expired(keepFor="3d"), expired(maxIncidents=3)) == ([], [0, 1], [0, 1, 2])
    assert expired(maxIncidents=1, keepFor="1s") == [0, 1, 2, 3, 4]


def test_selecting():
    kept = Recorded(failed())
    kept.step()
    kept.cluster.repair("n0")
    kept.note()
    asked = [{}, {"node": "n1"}, {"since": moment(NOW + 1)}, {"namespace": "default"}, {"namespace": "def"}]
    assert [len(kept.incidents(**narrowing)) for narrowing in asked] == [1, 0, 0, 1, 0]


def test_a_later_releases_fields_are_written_back():
    kept = Recorded(cluster := Cluster())
    cluster.fail("n0")
    kept.note()
    [incident] = kept.incidents()
    kept.archive.draft(replace(incident, unread='{"later": 1}'))
    cluster.repair("n0")
    kept.note()
    kept.archive.drafts.clear()
    assert [(found.state, found.unread_fields()) for found in kept.incidents()] == [("Returned", {"later": 1})]


def test_a_replayed_trace_has_the_counts_of_a_direct_count():
    events = trace.synthetic(seed=1, faults=150)
    direct = bench.counted_directly(events)
    assert bench.counted_by_history(events) == direct
    assert direct["incidents"] < sum(direct["faultsByReason"].values()) == 150


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "a;=1", 'a";"=1', "a\r=1,=2", "a,-1"])
def test_no_text_becomes_a_formula(text, capsys):
    printing.as_csv([("first", text, -1)])
    written = capsys.readouterr().out
    assert next(csv.reader(io.StringIO(written)))[::2] == ["first", "-1"]
    for delimiter in ",;":
        cells = [
            cell for row in csv.reader(io.StringIO(written.removesuffix(",-1\n")), delimiter=delimiter) for cell in row
        ]
        assert [cell for cell in cells if cell.strip(' "')[:1] in tuple("=+-@")] == []


def test_a_pause_does_not_turn_a_real_fence_into_a_forecast():
    kept = Recorded(cluster := failed())
    kept.step()
    cluster.settings = cluster.settings.model_copy(update={"mode": "observe"})
    kept.step(1)
    assert (kept.described()[0]["observed"], kept.summary()["enforceWouldHave"]["fenced"]) == (False, 0)


def test_a_namespaces_copy_names_nothing_of_any_other_even_one_that_is_gone():
    kept = Recorded(failed())
    kept.step()
    [incident] = kept.incidents()
    own = replace(incident.affected[0], why="it waits for gone/secret and default/sibling, on port 0/1")
    copies = tenants.copies(replace(incident, affected=(own,), evicted=(replace(own, job="other/sweep"),)))
    assert (
        copies["default"].affected[0].why
        == "it waits for an object in another namespace and default/sibling, on port 0/1"
    )
    assert [word for word in ("default/", "secret") if word in stored.write(copies["other"])] == []
    assert "sweep" not in stored.write(copies["default"])


@pytest.mark.parametrize(
    ("owners", "named", "not_named"),
    [
        ((), ["db", "default/db", "job/db", "vcjob/db"], ["other/db", "d"]),
        (("StatefulSet/db",), ["db", "sts/db", "statefulsets.apps/db", "default/db"], ["job/db", "s/db", "other/db"]),
        (("JobSet/db", "Job/db-0"), ["jobset/db", "job/db-0"], ["job/db"]),
    ],
)
def test_a_job_is_named_as_for_kubectl(owners, named, not_named):
    kept = Recorded(failed())
    kept.step()
    job = replace(kept.incidents()[0].affected[0], job="default/db", owners=owners)
    assert [word for word in (*named, *not_named) if history.is_named(job, word)] == named


def test_a_node_whose_incident_was_opened_again_is_out_since_its_latest_fault():
    kept = Recorded(failed())
    kept.step()
    [incident] = kept.incidents()
    again = replace(incident.faults[0], reason="NicDead", since=incident.started_at + timedelta(hours=5))
    both = replace(incident, faults=(*incident.faults, again))
    assert alert_labels.present_fault(both).since == incident.started_at
    assert alert_labels.present_fault(replace(both, repeats=1)) == again
