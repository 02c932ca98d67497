"""Watches are not in step, and anything may be deleted at any moment. No such view may crash the planner."""

import dataclasses
import random

import pytest

from backstop_reconciler.planning import planner
from tests.support.planner import volcano_objects
from tests.support.planner.trials import Trial
from tests.support.planner.volcano_gangs import RESTART, Gangs

GONE = "2025-01-01T00:00:00Z"
WORKLOAD_CHANGES = [
    {"deleting": True},
    {"finished": "succeeded"},
    {"finished": "failed"},
    {"active": False},
    {"active": True},
    {"admitted": False},
    {"evicted_at": 1.0},
    {"queue": "absent"},
    {"local_queue": "absent"},
    {"owners": ()},
]
POD_CHANGES = [{"state": state} for state in ("gated", "terminating", "succeeded", "failed")] + [{"node": "absent"}]
PAUSES = (0, 0, 1, 10, 400, 4000)


def tear_kueue(cluster, chance):
    unusual = sorted(name for name, w in cluster.workloads.items() if w.hold or w.recovery)
    workload = chance.choice(unusual * 20 + sorted(cluster.workloads))
    table = chance.choice([cluster.pods, cluster.nodes, cluster.owners])
    match chance.randrange(6):
        case 0 | 1:
            cluster.edit(workload, **chance.choice(WORKLOAD_CHANGES))
        case 2:
            del cluster.workloads[workload]
        case 3 if cluster.pods:
            cluster.edit_pod(chance.choice(sorted(cluster.pods)), **chance.choice(POD_CHANGES))
        case 4 if table:
            del table[chance.choice(sorted(table))]
        case 5:
            part = chance.choice(["queues", "local_queues", "flavors"])
            kept = [item for item in getattr(cluster.kueue, part) if chance.random() < 0.6]
            cluster.edit_kueue(**{part: kept})


def tear_volcano(cluster, chance):
    item = chance.choice(cluster.items)
    match chance.randrange(5):
        case 0:
            cluster.items.remove(item)
        case 1:
            item["metadata"] = {**item["metadata"], "deletionTimestamp": GONE}
        case 2 if item["kind"] == "PodGroup":
            item["status"] = {"phase": chance.choice(["Pending", "Completed", "Unknown"])}
        case 2 | 3 if item["kind"] == "Pod":
            item["metadata"] = {**item["metadata"], "uid": str(chance.random())}
            item["spec"]["nodeName"] = chance.choice(["", "", "n0", "absent"])
        case 4 if cluster.nodes and chance.random() < 0.3:
            del cluster.nodes[chance.choice(sorted(cluster.nodes))]


def kueue_story(seed):
    trial = Trial(seed)
    trial.fail()
    for _ in range(8):
        yield trial.cluster.step(trial.chance.choice(PAUSES))
        if trial.chance.random() < 0.5:
            trial.cluster.evict_stopped()
        if trial.cluster.workloads:
            tear_kueue(trial.cluster, trial.chance)


def volcano_story(seed):
    chance = random.Random(seed)
    gang, queues = (
        Gangs.gang(policies=[RESTART] * chance.randrange(2)),
        [volcano_objects.queue("own"), volcano_objects.queue("lend")],
    )
    queues[0]["spec"]["deserved"] = {volcano_objects.GPU: 32}
    cluster = Gangs(gang, queues, chance.choice([volcano_objects.SOUND, volcano_objects.FIRST_SUGGESTION]))
    if chance.random() < 0.5:
        cluster.run()
        if cluster.done and not gang[0]["spec"]["policies"]:
            cluster.replace_pods("", "")
    for _ in range(6):
        tear_volcano(cluster, chance)
        yield cluster.step(chance.choice(PAUSES))


@pytest.mark.parametrize("story", [kueue_story, volcano_story])
def test_every_torn_view_gets_a_plan(story):
    busy = 0
    for seed in range(150):
        try:
            busy += sum(bool(plan.actions) for plan in story(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert busy > 150


def test_a_bug_in_one_schedulers_part_spares_the_others(monkeypatch):
    cluster, told = Gangs(), []
    whole = cluster.plan()
    broken = dataclasses.replace(planner.SCHEDULERS["kueue"], plan=lambda *_: {}["bug"])
    monkeypatch.setitem(planner.SCHEDULERS, "kueue", broken)

    plan = planner.plan(cluster.take(), cluster.settings, cluster.now, lambda *failure: told.append(failure))

    assert plan.actions == whole.actions != []
    assert [(name, type(error)) for name, error in told] == [("kueue", KeyError)]
    with pytest.raises(KeyError):
        cluster.plan()
