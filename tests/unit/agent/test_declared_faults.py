"""Drills, declared faults and `clear`, beside faults that a check has found."""

import socket

import pytest
from msgspec.structs import replace

from backstop_agent import health, stream
from backstop_agent.node import patch as node_patch
from backstop_agent.readings import GpuReading, Probe
from backstop_agent.repair import requests
from backstop_core import names, stored
from backstop_core.faults import VERSION, Declaration, HealthRecord
from backstop_core.repairs import RepairRecord
from backstop_core.settings import Settings
from tests.support.agent.rig import Rig

DEVICE = "0000:1a:00"


def probe(**readings):
    return Probe((GpuReading(DEVICE, "GPU-a", index=0, **readings),))


def test_declaring_a_fault_does_not_undo_a_repair():
    rig = Rig()
    rig.judge(probe())
    rig.log(f"NVRM: Xid (PCI:{DEVICE}): 48, pid=1, name=x, An uncorrectable double bit error")
    rig.restart(reboot=True)
    rig.judge(probe())
    for declaration in (Declaration("a script", "0"), None):
        rig.health = health.on_declaration(rig.health, declaration, rig.now)
    rig.judge(probe(), times=25)
    assert (rig.faults, rig.fence) == ([], None)


def test_a_fault_shows_only_while_a_check_finds_it():
    rig = Rig()
    rig.judge(probe())
    rig.log(f"NVRM: Xid (PCI:{DEVICE}): 119, pid=1, name=x, Timeout")
    showing = []
    for readings in ({"clock_reasons": 0x40, "remap": (0, 0, 0, 1)}, {}):
        rig.judge(probe(**readings), times=70 if readings else 1)
        showing.append({fault.reason: fault.still_shows for fault in rig.health.faults})
    assert showing == [
        {"Xid119": False, "RemapFailed": True, "Slowdown": True},
        {"Xid119": False, "RemapFailed": False, "Slowdown": False},
    ]


def test_a_link_that_is_still_down_after_a_reboot_still_shows():
    rig = Rig()
    rig.judge(probe(nvlinks=18))
    rig.judge(probe(nvlinks=12), times=3)
    rig.restart(reboot=True)
    rig.judge(probe(nvlinks=12), times=3)
    assert [(fault.reason, fault.still_shows) for fault in rig.health.faults] == [("NvLinkDown", True)]


@pytest.mark.parametrize(("notes", "is_due"), [({}, True), ({names.FENCE_ANNOTATION: "technician at work"}, False)])
def test_the_agent_itself_declines_a_granted_reboot_once_a_fault_is_declared(notes, is_due):
    asked = RepairRecord(VERSION, "repairing", 1, 1, action="reboot", by="auto", boot_id="boot")
    meta = node_patch.Meta("n", annotations={names.REPAIR_ANNOTATION: stored.write(asked), **notes})
    node = replace(node_patch.Node(meta), spec=node_patch.Spec([{"key": names.TAINT, "value": "gpu"}]))
    settings = Settings.model_validate({"repair": {"mode": "auto"}})
    assert bool(requests.due(node, HealthRecord(VERSION, "boot"), [asked.request], settings)) == is_due


async def test_a_name_that_does_not_resolve_does_not_hide_the_next_reconciler(monkeypatch, tmp_path):
    resolve, tried = socket.getaddrinfo, []

    def without_dns(host, *arguments):
        if host == "absent":
            raise socket.gaierror(socket.EAI_NONAME, "not known")
        return resolve(host, *arguments)

    async def converse(address, *arguments):
        tried.append(address)

    monkeypatch.setattr(socket, "getaddrinfo", without_dns)
    link = stream.Stream(stream.Link(("absent:1", "127.0.0.1:2"), tmp_path, tmp_path))
    monkeypatch.setattr(link, "_converse", converse)
    await link._find_leader(None, None)
    assert tried == ["127.0.0.1:2"]
