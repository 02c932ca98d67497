"""What release deb8ea0 stored opens whole, and so does what a later release may store."""

import ast
import json
import random
from pathlib import Path

import pytest
from msgspec.structs import replace

import backstop_reconciler
from backstop_agent import health
from backstop_agent.node import patch as node_patch
from backstop_core import faults, names, stored
from backstop_core.settings import Settings
from backstop_reconciler.model import decode
from backstop_reconciler.model.queueing import FlavorResource
from backstop_reconciler.model.stored import STATE_CONFIGMAP, Recovery, State, Unfit
from backstop_reconciler.schedulers.kueue import decode as kueue
from tests.support.planner.build import GPU, NOW, raw
from tests.support.planner.scenes import CPU_BORROWER, failed, standard, withdraw

# Written by that release's own planner, state machine and encoders.
WRITTEN = json.loads(Path(__file__).with_name("stored-by-deb8ea0.json").read_text())
KINDS = {"recovery": Recovery, "state": State, "unfit": Unfit, "health": faults.HealthRecord, "drill": faults.Drill}
DOCUMENTS = {name: KINDS[kind] for name in WRITTEN if (kind := name.partition(":")[0]) != "hold"}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_it_opens_whole(name):
    found = stored.read(WRITTEN[name], DOCUMENTS[name])
    assert (stored.write(found), list(stored.not_understood(found))) == (WRITTEN[name], [])


@pytest.mark.parametrize(("name", "gpus", "kept_for"), [("lost", 8, ""), ("earmark", 16, "gang")])
def test_its_holds_open_whole(name, gpus, kept_for):
    metadata = {"name": "h", "namespace": names.NAMESPACE, "labels": {names.HOLD_LABEL: name}}
    metadata["annotations"] = {kueue.HOLD_ANNOTATION: WRITTEN[f"hold: {name}"]}
    hold = kueue.workload(raw({"metadata": metadata, "spec": {"queueName": "own", "podSets": [{}]}})).hold
    assert (hold.usage[FlavorResource("gpu", GPU)], hold.earmark_for) == (gpus, kept_for)


@pytest.mark.parametrize("phase", ["requeuing", "queued"])
def test_a_recovery_that_it_began_is_finished(phase):
    cluster = failed(*CPU_BORROWER)
    cluster.edit("gang", recovery=stored.read(WRITTEN[f"recovery: {phase}"], Recovery), active=phase == "queued")
    cluster.edit("young", recovery=stored.read(WRITTEN["recovery: parked"], Recovery), active=False)
    for name in ("gang", "young"):
        cluster.evict(name)
    cluster.step(2)
    assert cluster.stopped == ["young"]
    cluster.admit("gang", ["n1", "n3"])
    cluster.step(1)
    assert (cluster.stopped, cluster.workloads["gang"].recovery.outcome) == ([], "Recovered")


def places(value):
    """Each container in a document, with each of its keys."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places(item)


def in_any_order(value):
    if isinstance(value, list):
        return sorted(map(in_any_order, value), key=repr)
    return sorted((key, in_any_order(item)) for key, item in value.items()) if isinstance(value, dict) else value


@pytest.mark.parametrize("name", DOCUMENTS)
def test_whatever_a_later_release_changes_is_written_back(name):
    chance, opened = random.Random(name), 0
    for _ in range(100):
        document = json.loads(WRITTEN[name])
        container, key = chance.choice(list(places(document)))
        key = chance.choice([key, "later"]) if isinstance(container, dict) else key
        container[key] = chance.choice(["Later", {"later": [1]}, [{"later": 1}]])
        if found := stored.read(json.dumps(document), DOCUMENTS[name]):
            opened += 1
            assert in_any_order(json.loads(stored.write(found))) == in_any_order(document)
        else:
            assert (container is document, key in ("version", "phase", "waiting", "until")) == (True, True)
    assert opened > 40


@pytest.mark.parametrize("odd", [{"_unread": "1"}, {"_unread": "x"}, {"charges": {"_unread": {"cpu": 1}}}])
def test_our_own_name_for_the_unread_part_is_just_another_key(odd):
    document = {"version": 1, "phase": "done", **odd}
    assert json.loads(stored.write(stored.read(json.dumps(document, separators=(",", ":")), Recovery))) == document


def test_an_agent_that_replaces_an_unreadable_value_writes_once():
    record = replace(faults.decode_record(later("health: healthy", withheld="partly")), withheld=True)
    node = node_patch.Node(node_patch.Meta("n", annotations={names.HEALTH_ANNOTATION: record.encode()}))
    assert node_patch.main_patch(node, record, Settings(), NOW) is None


def later(name, **changes):
    return json.dumps(json.loads(WRITTEN[name]) | changes)


@pytest.mark.parametrize("version", [1, 2])
def test_a_job_stopped_in_an_unknown_phase_is_reactivated_and_reported(version):
    cluster = standard()
    text = later("recovery: requeuing", phase="replacing", budget={"pods": 1}, version=version)
    metadata = {"name": "gang", "annotations": {names.RECOVERY_ANNOTATION: text}}
    workload = kueue.workload(raw({"metadata": metadata, "spec": {"active": False}}))
    assert workload.deactivated_by_us, "cleanup goes by this"
    cluster.edit("gang", recovery=workload.recovery, active=False)
    cluster.step()
    assert cluster.stopped == []
    assert "phase: replacing" in cluster.told("gang")["NotUnderstood"]
    assert json.loads(stored.write(cluster.workloads["gang"].recovery))["budget"] == {"pods": 1}


def test_an_unknown_field_outlives_a_new_recovery_and_a_parking():
    cluster = failed(*CPU_BORROWER)
    for name in ("gang", "young"):
        cluster.edit(name, recovery=stored.read(later("recovery: done after parking", note=name), Recovery))
    cluster.step()
    found = [json.loads(stored.write(cluster.workloads[name].recovery)) for name in ("gang", "young")]
    assert [(record["phase"], record["note"]) for record in found] == [("queued", "gang"), ("parked", "young")]


def test_the_state_keeps_an_unknown_cause_and_field_and_acts_on_neither():
    cluster, drop = standard(), {"node": "n1", "cause": "Overheated", "since": 1.0, "inventory": {GPU: 8}, "heat": 9}
    text = json.dumps({"version": 1, "gaps": [drop], "repairs": {"n1": 2}})
    cluster.state = decode.state(json.dumps({"data": {"state.json": text}}).encode())
    withdraw(cluster, "n0", 7)
    cluster.step()
    saved = json.loads(stored.write(cluster.state))
    assert (saved["gaps"][1:], saved["repairs"], len(saved["gaps"]), cluster.held) == ([drop], {"n1": 2}, 2, {})
    assert "gaps.cause: Overheated" in cluster.told(STATE_CONFIGMAP)["NotUnderstood"]


FAULT = {"device": "0000:3b:00", "kind": "gpu", "severity": "failed", "reason": "R", "message": "m"}
LATER_FAULTS = {
    "kind": [{**FAULT, "kind": "tpu"}],
    "severity": [{**FAULT, "severity": "fatal"}],
    "shape": [{"devices": ["0000:3b:00"]}],
    "container": {"0000:3b:00": FAULT},
}


@pytest.mark.parametrize("found", LATER_FAULTS.values(), ids=LATER_FAULTS)
def test_an_agent_keeps_the_fence_and_the_fault_that_it_does_not_know(found):
    text = later("health: healthy", faults=found, repairs=3)
    meta = node_patch.Meta("n", annotations={names.HEALTH_ANNOTATION: text})
    node = node_patch.Node(meta, node_patch.Spec([{"key": names.TAINT, "value": "gpu"}]))
    state = health.start(node.record, True, "boot-1", NOW).with_blindness("nvml", "")
    assert node_patch.main_patch(node, state.stored(), Settings(), NOW) is None
    assert json.loads(replace(state.stored(), cursor=9).encode()) == json.loads(text) | {"cursor": 9}
    assert node_patch.status_patch(node, state, NOW)["status"]["conditions"][0]["status"] in ("True", "Unknown")
    assert "faults" in state.blind[health.OWN_RECORD]
    cleared = faults.cleared(state.stored(), NOW)
    assert (node_patch.wanted_fence(node, cleared, Settings()), json.loads(cleared.encode())["repairs"]) == (None, 3)


def test_only_the_state_machine_sets_a_phase():
    def sets_a_phase(call):
        made = getattr(call.func, "id", "") == "Recovery"
        return made or (getattr(call.func, "id", "") == "replace" and any(k.arg == "phase" for k in call.keywords))

    files = Path(backstop_reconciler.__file__).parent.rglob("*.py")
    calls = ((file.name, node) for file in files for node in ast.walk(ast.parse(file.read_text())))
    assert {name for name, node in calls if isinstance(node, ast.Call) and sets_a_phase(node)} == {"machine.py"}
