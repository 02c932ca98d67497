"""Our state fits its ConfigMap, and what is cut from it evicts no one."""

import dataclasses

from backstop_core import stored as core_stored
from backstop_reconciler.fleet import state_size
from backstop_reconciler.model.stored import STATE_CONFIGMAP, Backoff, CapacityDrop, Recovery, State
from tests.support.planner.build import GPU, NOW, Cluster
from tests.support.planner.scenes import withdraw

CAUSES = ["NotReady", "Cordoned"]


def test_10000_nodes_that_are_withdrawn_not_ready_and_cordoned():
    cluster = Cluster(nodes=10_000, recovery={"lostNodes": CAUSES}, breaker={"percent": 90})
    cluster.snapshot = dataclasses.replace(cluster.snapshot, parts={})
    cluster.state = State(1, tuple(CapacityDrop(name, "Withdrawn", NOW - 5, {GPU: 8}) for name in cluster.nodes))
    for number, (name, node) in enumerate(cluster.nodes.items()):
        cluster.nodes[name] = dataclasses.replace(node, ready=False, cordoned=number < 500, allocatable={})
    [save] = cluster.plan().actions
    cluster.state, cluster.now = save.state, NOW + 60
    plan = cluster.plan()
    state = plan.actions[0].state if plan.actions else cluster.state
    assert (len(core_stored.write(state)) <= state_size.DROPS + 100, state.gaps) == (True, save.state.gaps)
    assert state.breaker_from is not None
    assert any(notice.reason == "StateFull" and "are left out" in notice.message for notice in plan.notices)


def test_cordons_give_way_to_a_real_loss_and_do_not_open_the_breaker(monkeypatch):
    monkeypatch.setattr(state_size, "DROPS", 1000)
    cluster = Cluster(nodes=40, recovery={"lostNodes": CAUSES})
    for index in range(1, 40):
        cluster.node(f"n{index}", cordoned=True)
    cluster.step()
    withdraw(cluster, "n0", 7)
    cluster.step(600)
    assert (cluster.state.gaps[0].cause, cluster.state.breaker_from) == ("Withdrawn", None)
    assert "such as Cordoned" in cluster.told(STATE_CONFIGMAP)["StateFull"]


def test_every_other_part_keeps_to_its_share():
    keys = [f"{index:036}" for index in range(3000)]
    restarts = {key: Recovery(1, "done", phase_since=at, cause="x" * 300) for at, key in enumerate(keys)}
    restarts["open"] = Recovery(1, "requeuing", pods=("x" * 12,) * 1000)
    full = State(
        1,
        restarts=restarts,
        requeues={key: {key: NOW + at} for at, key in enumerate(keys)},
        evicted_holds={key: Backoff(1, NOW) for key in keys},
        first_seen=dict.fromkeys(keys, NOW),
    )
    state, notices = state_size.trimmed(full)
    assert len(core_stored.write(state)) + state_size.DROPS <= 1000 * 1024
    assert ([notice.reason for notice in notices], state_size.trimmed(state)) == (["StateFull"] * 4, (state, ()))
    assert [key in state.restarts for key in ("open", keys[-1], keys[0])] == [True, True, False]
    assert [key in state.requeues for key in (keys[-1], keys[0])] == [True, False]
