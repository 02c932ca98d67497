"""No agent can reach a program or a socket that is not below its host root."""

import asyncio
import shutil

import pytest
from msgspec.structs import replace

from backstop_agent.node import patch as node_patch
from backstop_agent.readings import Allocation
from backstop_agent.repair import requests
from backstop_agent.repair.host import SYSTEM_BUS, Host, RepairError
from backstop_core import names, stored
from backstop_core.errors import BackstopError
from backstop_core.faults import Attempt, Gpu, HealthRecord, Inventory
from backstop_core.repairs import RepairRecord
from backstop_core.settings import Settings
from backstop_sandbox import tools

UUID = "GPU-00000000-0000-0000-0000-000000000000"


def program(path, record):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\necho "$@" "[$LD_PRELOAD]" "[$SECRET]" > {record}\n')
    path.chmod(0o755)


@pytest.mark.parametrize("root", ["/", "/proc/self/root", "/usr/..", "/nonexistent", "link"])
def test_the_machines_own_root_is_refused(root, tmp_path):
    (tmp_path / "link").symlink_to("/")
    with pytest.raises(BackstopError, match="--repair-root"):
        Host(tmp_path / root)


@pytest.mark.parametrize(
    "links", [(), ("usr", "run"), ("usr/bin/nvidia-smi", SYSTEM_BUS)], ids=["none", "folders", "files"]
)
async def test_neither_path_nor_a_link_leads_out_of_it(links, tmp_path_factory, monkeypatch):
    outside, root, reached = tmp_path_factory.mktemp("o"), tmp_path_factory.mktemp("r"), []
    program(outside / "usr/bin/nvidia-smi", outside / "ran")
    (bus := outside / SYSTEM_BUS).parent.mkdir(parents=True)
    monkeypatch.setenv("PATH", str(outside / "usr/bin"))
    monkeypatch.setenv("DBUS_SYSTEM_BUS_ADDRESS", f"unix:path={bus}")
    for link in links:
        (root / link).parent.mkdir(parents=True, exist_ok=True)
        (root / link).symlink_to(outside / link)
    async with await asyncio.start_unix_server(lambda _, writer: reached.append(writer.close()), bus):
        with pytest.raises(RepairError, match="no nvidia-smi below"):
            await Host(root).reset([UUID], 60)
        with pytest.raises(RepairError, match="no D-Bus socket"):
            await Host(root).reboot()
    assert (reached, (outside / "ran").exists()) == ([], False)


async def test_nvidia_smi_gets_only_uuids_and_its_own_drivers_library(tmp_path, monkeypatch):
    program(tmp_path / "run/nvidia/driver/usr/bin/nvidia-smi", tmp_path / "ran")
    (library := tmp_path / "run/nvidia/driver/usr/lib64/libnvidia-ml.so.1").parent.mkdir()
    library.symlink_to(shutil.copy(await tools.build_nvml() / library.name, library.with_name("libnvidia-ml.so.570")))
    monkeypatch.setenv("SECRET", "x")
    for wrong in ("", "0", f"{UUID} -pm 0"):
        with pytest.raises(RepairError, match="not a GPU's UUID"):
            await Host(tmp_path).reset([wrong], 60)
    await Host(tmp_path).reset([UUID], 60)
    assert (tmp_path / "ran").read_text() == f"--gpu-reset --id={UUID} [{library.resolve()}] []\n"


ASKED = RepairRecord(1, "repairing", 1, 1, action="reset", gpus=("a",), by="auto", boot_id="this")
RECORD = HealthRecord(1, "this", inventory=Inventory((Gpu("a", "GPU-a"), Gpu("b", "GPU-b"))))
DOUBTS = {
    "": {},
    "another boot": {"asked": replace(ASKED, boot_id="last")},
    "no grant": {"granted": ()},
    "a grant for another action": {"asked": replace(ASKED, action="reboot"), "granted": {ASKED.request}},
    "an unknown action": {"asked": replace(ASKED, action="/bin/sh")},
    "for a remediator": {"asked": replace(ASKED, by="request")},
    "withdrawn": {"asked": replace(ASKED, phase="waiting")},
    "done already": {"record": replace(RECORD, attempt=Attempt(ASKED.request, "done"))},
    "advise mode": {"mode": "advise"},
    "observed": {"labels": {names.MODE_LABEL: "observe"}},
    "ignored": {"labels": {names.IGNORE_LABEL: "true"}},
    "not fenced": {"taints": []},
}


@pytest.mark.parametrize(("doubt", "given"), DOUBTS.items(), ids=DOUBTS)
def test_it_acts_only_on_a_granted_request_for_this_boot(doubt, given):
    asked = given.get("asked", ASKED)
    meta = node_patch.Meta(
        "n", labels=given.get("labels", {}), annotations={names.REPAIR_ANNOTATION: stored.write(asked)}
    )
    node = node_patch.Node(meta, node_patch.Spec(given.get("taints", [{"key": names.TAINT, "value": "gpu"}])))
    settings = Settings.model_validate({"repair": {"mode": given.get("mode", "auto")}})
    due = requests.due(node, given.get("record", RECORD), given.get("granted", {asked.request}), settings)
    assert due == (None if doubt else ASKED)


@pytest.mark.parametrize(("gpus", "pods"), [(("a",), ["on-a", "unknown"]), ((), ["on-a", "on-b", "unknown"])])
def test_it_asks_the_kubelet_who_is_on_the_gpus(gpus, pods):
    held = {"on-a": "GPU-a", "on-b": "GPU-b", "unknown": "GPU-c"}
    listed = {pod: frozenset({("nvidia.com/gpu", id_)}) for pod, id_ in held.items()} | {
        "nic": frozenset({("rdma/ib", "0")})
    }
    assert requests.in_the_way(replace(ASKED, gpus=gpus), Allocation(listed, None), RECORD, Settings()) == pods
