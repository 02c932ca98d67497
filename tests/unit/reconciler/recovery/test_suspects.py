"""A job is a suspect only if the same Xid that a program can cause hits it early in two runs in a row."""

import pytest
from msgspec.structs import replace

from backstop_sandbox.objects import queue
from tests.support.planner.build import Cluster

EARLY, LATE = 590, 610


def cluster_with(team, **settings):
    cluster = Cluster(
        *queue("own", 64), *queue("lend", 0), nodes=8, **{"breaker": {"nodes": 1, "window": "1h"}} | settings
    )
    cluster.job("job", team, ["n0"], age=0)
    return cluster


def hit(cluster, xid, after=5):
    """Returns whether the job was moved. If so, it then runs on the next node."""
    node = cluster.pods["job-0"].node
    cluster.now += after
    cluster.fail(node, "job-0", xid=xid, reason=f"Xid{xid}")
    cluster.step()
    if is_moved := "job" in cluster.stopped:
        cluster.evict("job")
        cluster.step(1)
        cluster.admit("job", [f"n{int(node[1:]) + 1}"])
        cluster.step(1)
    return is_moved


@pytest.mark.parametrize("xid", [62, 119, 120])
def test_a_suspect_borrower_stays_and_its_faults_do_not_count_for_the_breaker(xid):
    cluster = cluster_with("lend")
    assert [hit(cluster, xid, EARLY), hit(cluster, xid, EARLY)] == [True, False]
    plan = cluster.step(7200)
    assert ([job.status.code for job in plan.down], cluster.state.breaker_from) == (["Suspect"], None)
    assert not {"BreakerOpen", "BreakerOpened", "BreakerClosed"} & {notice.reason for notice in cluster.notices}


@pytest.mark.parametrize(
    "hits",
    [
        [(79, 5), (79, 5)],
        [(48, 5), (48, 5)],
        [(74, 5), (74, 5)],
        [(119, 5), (120, 5)],
        [(119, LATE), (119, 5)],
        [(119, 5), (119, LATE)],
        [(119, 5), (79, 5), (119, 5)],
    ],
    ids=str,
)
def test_anything_else_makes_no_suspect(hits):
    cluster = cluster_with("lend", breaker={"nodes": 99})
    assert all(hit(cluster, *one) for one in hits)
    assert "Suspect" not in cluster.told("job")


def test_nor_does_a_hit_after_a_run_in_which_all_was_well():
    cluster = cluster_with("lend", breaker={"nodes": 99})
    hit(cluster, 119)
    cluster.evict("job", by="another")
    cluster.now += 60
    cluster.admit("job", ["n5"])
    assert hit(cluster, 119)


def test_nor_do_two_nodes_in_one_run():
    cluster = Cluster(*queue("own", 64), *queue("lend", 0), nodes=8, recovery={"maxRequeuesPerHour": 0})
    cluster.job("job", "lend", ["n0", "n1"], age=0)
    for node in (0, 1):
        cluster.fail(f"n{node}", f"job-{node}", xid=119, reason="Xid119")
        cluster.step(5)
    assert set(cluster.told("job")) == {"RequeueLimit"}


def test_a_guaranteed_suspect_is_named_and_recovered_up_to_the_cap():
    cluster = cluster_with("own", breaker={"nodes": 99})
    assert [hit(cluster, 119) for _ in range(4)] == [True, True, True, False]
    assert {"Suspect", "RequeueLimit"} <= cluster.told("job").keys()


def test_hardware_that_fails_beside_a_suspects_faults_still_counts_for_the_breaker():
    cluster = cluster_with("lend")
    hit(cluster, 119)
    hit(cluster, 119)
    for node in ("n0", "n1"):
        record = cluster.nodes[node].record
        lost = replace(record.faults[0], device="other", xid=79, reason="GpuLost")
        cluster.node(node, record=replace(record, faults=(*record.faults, lost)))
    cluster.step()
    assert cluster.state.breaker_from is not None
