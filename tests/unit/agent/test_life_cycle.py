import random

import msgspec
import pytest

from backstop_agent import health
from backstop_agent.node import patch as node_patch
from backstop_agent.node.patch import Meta, Node, Spec, Status
from backstop_agent.readings import Allocation, Finding, GpuReading, Poll, Probe
from backstop_core import faults, names
from backstop_core.settings import Detection, Settings
from tests.support.agent.rig import Rig

GPUS = ("0000:3b:00", "0000:5d:00")
BLIND = Probe(error=999)
OURS = {"key": names.TAINT, "value": "gpu", "effect": "NoSchedule"}
THEIRS = {"key": "example.com/maintenance", "effect": "NoSchedule", "timeAdded": "2025-01-07T10:00:00Z"}


def probe(**first):
    return Probe((GpuReading(GPUS[0], "GPU-a", **first), GpuReading(GPUS[1], "GPU-b")))


def xid(number, device=GPUS[0], text="x"):
    return f"NVRM: Xid (PCI:{device}): {number}, {text}"


@pytest.fixture
def rig():
    made = Rig()
    made.judge(probe())
    return made


def seconds_to_clear(rig, reading):
    start = rig.now
    while rig.fence and rig.now - start < 10_000:
        at = rig.now
        rig.judge(reading)
    return None if rig.fence else at - start


def test_a_fatal_xid_outlasts_healthy_probes_and_restarts(rig):
    rig.log(xid(48))
    rig.restart()
    assert seconds_to_clear(rig, probe(recovery_action=0)) is None


def test_a_reboot_then_health_clears_and_a_repeat_offender_waits_longer(rig):
    waits = []
    for pause in (0, 0, 0, 2 * 86400):
        rig.now += pause
        rig.log(xid(48))
        rig.restart(reboot=True)
        waits.append(seconds_to_clear(rig, probe()))
    assert waits == [120, 240, 480, 120]


def test_a_reset_is_evidence_of_repair(rig):
    rig.log(xid(120))
    rig.judge(probe(recovery_action=1))
    rig.restart()
    assert seconds_to_clear(rig, probe(recovery_action=0)) == 120


def test_a_driver_that_stops_saying_is_no_evidence(rig):
    rig.log(xid(120))
    rig.judge(probe(recovery_action=1))
    assert seconds_to_clear(rig, probe(recovery_action=None)) is None


def test_a_gpu_that_is_back_on_the_bus(rig):
    rig.log(xid(79))
    rig.judge(probe(error=15))
    assert seconds_to_clear(rig, probe()) == 120


def test_failing_again_voids_the_evidence(rig):
    rig.log(xid(48))
    rig.restart(reboot=True)
    rig.judge(probe(), times=20)
    rig.log(xid(62))
    assert seconds_to_clear(rig, probe()) is None


def test_blindness_restarts_the_healthy_time(rig):
    rig.log(xid(48))
    rig.restart(reboot=True)
    rig.judge(probe(), times=20)
    rig.judge(BLIND)
    assert seconds_to_clear(rig, probe()) == 120


def test_a_degraded_line_is_forgotten_once_quiet(rig):
    rig.log(xid(63))
    rig.judge(probe())
    assert (len(rig.faults), rig.fence) == (1, None)
    rig.now += 3600
    rig.judge(probe())
    assert rig.faults == []


def test_a_fatal_line_from_weeks_ago_moves_no_job_and_yields_to_the_driver(rig):
    rig.log(xid(48), xid(63), age=30 * 86400)
    assert (rig.faults, rig.fence) == ([(GPUS[0], "degraded", "Xid48")], "gpu")
    assert seconds_to_clear(rig, probe(recovery_action=0)) == 120


def test_a_fence_with_a_damaged_record_stays():
    for text in (None, "{", '{"version": 2}'):
        state = health.start(faults.decode_record(text), True, "boot", 0)
        assert [fault.reason for fault in state.faults if fault.fences] == ["UnexplainedFence"]


def test_version_1_of_the_annotation_opens_whole():
    text = (
        '{"bootId":"b","clearedAt":5.0,"contained":["0000:3b:00"],"cursor":7,"faults":[{"clears":"passing",'
        '"device":"0000:3b:00","drain":true,"fabric":true,"kind":"gpu","message":"m","needsGrant":true,'
        '"reason":"GpuLost","repair":"awaited","severity":"failed","since":1.5,"xid":79}],"holders":{"0000:3b:00":'
        '[{"at":1.0,"certain":false,"pod":"ns/p"}]},"inventory":{"gpus":[{"device":"0000:3b:00","mig":["MIG-a"],'
        '"minor":0,"nvlinks":18,"pcieWidth":16,"uuid":"GPU-a"}],"ports":[{"device":"0000:1c:00","name":"mlx5_0",'
        '"port":"0/1"}],"resources":{"nvidia.com/gpu":8}},"offences":{"0000:3b:00":{"clearedAt":2.0,"count":1}},'
        '"version":1,"withheld":true}'
    )
    assert msgspec.json.decode(faults.decode_record(text).encode()) == msgspec.json.decode(text)


def node_with(record=None, taints=(), labels=None, conditions=()):
    annotations = {names.HEALTH_ANNOTATION: record.encode()} if record else {}
    return Node(Meta("n", "u", "41", labels or {}, annotations), Spec(list(taints)), Status(list(conditions)))


def test_the_patch_keeps_other_taints_and_carries_the_version(rig):
    well = rig.health.stored()
    rig.log(xid(79))
    patch = node_patch.main_patch(node_with(well, [THEIRS]), rig.health.stored(), rig.settings, 0)
    assert (patch["spec"], patch["metadata"]["resourceVersion"]) == ({"taints": [THEIRS, OURS]}, "41")
    patch = node_patch.main_patch(node_with(rig.health.stored(), [OURS, THEIRS]), well, rig.settings, 0)
    assert patch["spec"] == {"taints": [THEIRS]}


def test_observe_mode_and_the_opt_out_label_add_no_taint(rig):
    rig.log(xid(79))
    record, observe = rig.health.stored(), Settings(mode="observe")
    assert node_patch.wanted_fence(node_with(), record, observe) is None
    assert node_patch.wanted_fence(node_with(taints=[OURS]), record, observe) == "gpu"
    assert (
        node_patch.wanted_fence(node_with(taints=[OURS], labels={names.IGNORE_LABEL: "true"}), record, rig.settings)
        is None
    )


def test_application_xids_and_the_cursor_cause_no_write(rig):
    node = node_with(rig.health.stored())
    rig.log(xid(13), xid(45))
    assert node_patch.main_patch(node, rig.health.with_record(cursor=99).stored(), rig.settings, 0) is None


def test_a_second_fault_keeps_the_transition_time(rig):
    rig.log(xid(48))
    [first] = node_patch.status_patch(node_with(), rig.health, 1000)["status"]["conditions"]
    rig.log(xid(62, GPUS[1]))
    [second] = node_patch.status_patch(node_with(conditions=[first]), rig.health, 2000)["status"]["conditions"]
    assert second["message"] != first["message"]
    assert second["lastTransitionTime"] == first["lastTransitionTime"]


def test_the_record_is_bounded_and_keeps_the_worst(rig):
    rig.log(*(xid(1000 + n, text="é" * 999) for n in range(500)), *(xid(79, f"0000:{n:02x}:00") for n in range(30)))
    pods = {f"{'n' * 63}/{'p' * 249}{n:04}": frozenset({("nvidia.com/gpu", "MIG-?")}) for n in range(900)}
    record = health.on_pods(rig.health, Allocation(pods, None), rig.now, rig.settings).stored()
    assert sum(fault.severity == "failed" for fault in record.faults) == 30
    assert len(record.encode().encode()) < 200 << 10


@pytest.mark.parametrize("seed", range(40))
def test_any_history_keeps_the_promises(seed):
    """Against an account kept beside it: a fence needs a fatal sign, and lifts only after evidence and time."""
    chance, rig = random.Random(seed), Rig(clearAfter="20s")
    rig.judge(probe())
    broken, evidence, well_since = False, False, None
    for _ in range(300):
        step = chance.choices(["fatal", "mild", "well", "blind", "restart", "reboot", "wait"], [1, 4, 20, 2, 2, 1, 2])[
            0
        ]
        was_fenced, at = bool(rig.fence), rig.now
        if step == "fatal":
            rig.log(xid(chance.choice([48, 62, 79, 119])))
            broken, evidence, well_since = True, False, None
        elif step == "mild":
            rig.log(xid(chance.choice([13, 31, 43, 45, 63, 94, 109, 999]), chance.choice(GPUS)))
        elif step == "well":
            well_since = at if well_since is None and evidence else well_since
            rig.judge(probe(recovery_action=chance.choice([0, None])))
        elif step == "blind":
            rig.judge(BLIND)
            well_since = None
        elif step == "wait":
            rig.now += chance.choice([1, 100, 5000])
        else:
            rig.restart(reboot=step == "reboot")
            evidence, well_since = evidence or step == "reboot", None
        if was_fenced and not rig.fence:
            assert step == "well"
            assert evidence
            assert at - well_since >= 20
            broken = False
        assert bool(rig.fence) == broken
        assert faults.decode_record(rig.health.stored().encode()) == rig.health.stored()
    rig.restart(reboot=True)
    assert not rig.fence or seconds_to_clear(rig, probe()) <= 20 << health.MAX_DOUBLINGS


@pytest.mark.parametrize(("reporter", "ends"), [("amdsmi", True), ("nvml", False)])
def test_a_fault_is_ended_by_the_source_that_raised_it(reporter, ends):
    settings, fault = Detection(), faults.Fault(GPUS[0], "gpu", "failed", "Hang", "it hangs")
    state = health.on_poll(health.start(None, False, "boot", 0), Poll("amdsmi", (Finding(fault),)), 0, settings)
    state = health.start(faults.decode_record(state.stored().encode()), True, "next boot", 10)
    for now in (20, 200):
        state = health.on_poll(state, Poll(reporter, answered=frozenset({GPUS[0]})), now, settings)
    assert (not state.faults) == ends
