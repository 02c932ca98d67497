"""One rule says that a guaranteed job is down, and `status`, `doctor`, the metrics and the history all follow it."""

import pytest

from backstop_reconciler.history import recording
from backstop_reconciler.history.archive import Archive
from backstop_reconciler.metrics import ReconcilerMetrics
from backstop_reconciler.model.findings import Subject
from backstop_reconciler.model.view import ClusterView
from backstop_reconciler.status import doctor, overview
from backstop_sandbox.objects import queue
from tests.support.planner.scenes import failed

NO_RECLAIM = (*queue("own", 32, reclaim="Never"), *queue("lend", 0))


def sightings(cluster, archive):
    """Whether each of them shows the gang as down."""
    plan, snapshot = cluster.plan(), cluster.take()
    view, subject, metrics = (
        ClusterView(snapshot, cluster.settings, cluster.now),
        Subject(snapshot, live=True),
        ReconcilerMetrics(),
    )
    metrics.show(snapshot, plan, cluster.settings, (), with_names=True)
    samples = [sample for family in metrics.registry.collect() for sample in family.samples]
    for _, incident in list(recording.changes(view, plan, archive)):
        archive.draft(incident)
    stopped = [job for incident in archive.unsettled() for job in incident.affected]
    return {
        "status": any(job["job"] == "default/gang" and job["guaranteed"] for job in overview.status(view)["down"]),
        "doctor": any(finding.object == "Workload/default/gang" for finding in doctor.present_faults(view, subject)),
        "metrics": any(sample.name == "gpu_backstop_job_down" for sample in samples),
        "history": any(job.job == "default/gang" and not job.until for job in stopped),
    }


@pytest.mark.parametrize("case", ["a budget", "an unreadable owner", "opted out", "not known to hold it", "no room"])
def test_it_is_in_sight_until_it_runs_again(case):
    cluster, archive = failed(*NO_RECLAIM), Archive()
    if case == "a budget":
        cluster.budget("gang", at_least=2)
    elif case == "an unreadable owner":
        del cluster.owners["Job gang"]
    elif case == "opted out":
        cluster.edit("gang", ignored=True)
    elif case == "not known to hold it":
        cluster.edit_pod("gang-0", requests={"nvidia.com/gpu": 4})
        cluster.fail("n0", named=False)
    for seconds in (0, 10, cluster.settings.recovery.max_wait, 86400):
        cluster.step(seconds)
        cluster.evict_stopped()
        assert set(sightings(cluster, archive).values()) == {True}, seconds

    cluster.repair("n0")
    cluster.step(10)
    if case == "no room":
        assert set(sightings(cluster, archive).values()) == {True}, "the repair of its node does not start it"
        cluster.admit("gang", ["n0", "n1"])
        cluster.step(10)
    assert set(sightings(cluster, archive).values()) == {False}


def test_a_borrower_that_is_down_is_no_guaranteed_job():
    cluster = failed()
    cluster.fail("n2", "old-0")
    cluster.step()
    cluster.evict_stopped()
    assert {job.uid: job.guaranteed for job in cluster.plan().down} == {"gang": True, "old": False}
