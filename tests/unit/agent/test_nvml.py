"""Every case goes through the real pynvml, in the agent's child process."""

import asyncio
import shutil

import pytest

from backstop_agent.nvidia import nvml_child
from backstop_agent.nvidia.nvml import Prober
from backstop_sandbox import waiting
from backstop_sandbox.hardware import HEALTHY_GPU, Hardware, write
from tests.support.agent.rig import Rig

A = Hardware.gpu_address


@pytest.fixture
async def rig(hardware, prober):
    """An agent that has seen the node healthy."""
    made = Rig(hardware, prober, slowdownFor="12s")
    await made.probe()
    assert len(made.health.record.inventory.gpus) == 8
    return made


HARMLESS = {
    "everything unsupported": dict.fromkeys(HEALTHY_GPU),
    "a narrow, slow link at idle": {"pcie_width": 1, "pcie_generation": 1},
    "a slow link under load": {"pcie_generation": 3, "utilization": 90},
    "lifetime and corrected ECC counts": {"ecc": "500 9000 0 4"},
    "repaired rows": {"remap": "3 2 0 0"},
    "a few retired pages": {"retired.0": 3, "retired.1": 1},
    "idle and the software power cap": {"clocks": "0x5"},
    "no fabric": {"fabric": "0 0 0"},
    "a non-zero health mask": {"fabric": "3 0 0xaa"},
    "a field that fails": {"field.230": "!3"},
    "links that sleep": {"nvlink.0": 0, "field.165.0": 2},
    "links that MIG switched off": {"mig_mode": 1, "remap": None, **{f"nvlink.{n}": 0 for n in range(4)}},
    "a passing timeout": {"ecc": "!10"},
    "a version mismatch in one call": {"fabric": "!25"},
}


@pytest.mark.parametrize("values", HARMLESS.values(), ids=HARMLESS)
async def test_false_positives(rig, values):
    rig.hardware.set_gpu(2, values)
    await rig.probe(5)
    assert rig.faults == []


HARMFUL = {
    "lost": ({"error": "!15"}, "failed", "GpuLost", "at once"),
    "unknown error on one handle": ({"error": "!999"}, "failed", "GpuLost", "confirmed"),
    "lost half-way through its queries": ({"clocks": "!15"}, "failed", "GpuLost", "at once"),
    "reset required, by error": ({"error": "!16"}, "failed", "ResetRequired", "at once"),
    "reset required, by field alone": ({"field.230": 1}, "failed", "ResetRequired", "at once"),
    "drain and reset": ({"field.230": 4}, "degraded", "DrainAndReset", "at once"),
    "new uncorrectable ECC": ({"ecc": "0 0 1 1"}, "failed", "UncorrectableEcc", "confirmed"),
    "failed remap": ({"remap": "0 1 0 1"}, "failed", "RemapFailed", "at once"),
    "pending remap": ({"remap": "0 1 1 0"}, "degraded", "RemapPending", "never"),
    "pending retirement": ({"remap": None, "retire_pending": 1}, "degraded", "RemapPending", "never"),
    "many retired pages": ({"retired.0": 60, "retired.1": 4}, "degraded", "MemoryWorn", "never"),
    "SRAM threshold": ({"sram_exceeded": 1}, "degraded", "SramErrors", "at once"),
    "a link down": ({"nvlink.3": 0}, "failed", "NvLinkDown", "granted"),
    "fabric stuck": ({"fabric": "2 0 0"}, "failed", "FabricDown", "granted"),
    "fabric refused": ({"fabric": "3 999 0"}, "failed", "FabricDown", "granted"),
    "fabric slow": ({"fabric": "3 0 1"}, "degraded", "FabricDegraded", "never"),
    "sustained power brake": ({"clocks": "0x80"}, "degraded", "Slowdown", "never"),
    "narrow under load": ({"pcie_width": 4, "utilization": 80}, "degraded", "PcieNarrow", "never"),
    "replays": ({"pcie_replays": 500}, "degraded", "PcieReplays", "never"),
    "corrupted InfoROM": ({"ecc": "!14"}, "degraded", "PlatformError", "never"),
}


@pytest.mark.parametrize(("values", "severity", "reason", "fenced"), HARMFUL.values(), ids=HARMFUL)
async def test_faults(rig, values, severity, reason, fenced):
    rig.hardware.set_gpu(2, values)
    await rig.probe()
    fences = {"at once": rig.fence}
    await rig.probe(3)
    fences["confirmed"] = rig.fence
    rig.grant()
    fences["granted"] = rig.fence
    assert rig.faults == [(A(2), severity, reason)]
    assert next((when for when, fence in fences.items() if fence), "never") == fenced


async def test_a_blip_of_slowdown_is_not_sustained(rig):
    for clocks in ("0x8", "0x48", "0x8", "0", "0x8"):
        rig.hardware.set_gpu(0, {"clocks": clocks})
        await rig.probe()
    assert rig.faults == []


async def test_inactive_links_on_unbridged_cards(hardware, prober):
    for gpu in range(2, 8):
        hardware.set_gpu(gpu, {f"nvlink.{link}": 0 for link in range(4)})
    rig = Rig(hardware, prober)
    await rig.probe(4)
    assert rig.faults == []


async def test_fewer_links_than_its_siblings_from_the_start(hardware, prober):
    hardware.set_gpu(1, {"nvlink.0": 0})
    rig = Rig(hardware, prober)
    await rig.probe(3)
    assert rig.faults == [(A(1), "degraded", "NvLinksFew")]


async def test_a_link_that_appears_is_found_and_hides_no_link_that_drops(rig):
    for gpu in range(8):
        rig.hardware.set_gpu(gpu, {"nvlink.9": 1})
    await rig.probe(nvml_child.RESCAN_EVERY)
    assert ({gpu.nvlinks for gpu in rig.health.record.inventory.gpus}, rig.faults) == ({5}, [])
    rig.hardware.set_gpu(0, {"nvlink.9": None})
    await rig.probe(3)
    assert rig.faults == [(A(0), "failed", "NvLinkDown")]


async def test_a_link_that_is_absent_for_one_probe_is_no_fault(rig):
    rig.hardware.set_gpu(0, {"nvlink.1": None})
    await rig.probe()
    rig.hardware.set_gpu(0, {"nvlink.1": 1})
    await rig.probe(4)
    assert rig.faults == []


async def test_a_reset_also_repairs_an_xid_that_was_logged_after_it_became_due(rig):
    rig.hardware.set_gpu(0, {"field.230": 1})
    await rig.probe()
    rig.log(f"NVRM: Xid (PCI:{A(0)}): 119, Timeout waiting for RPC from GSP!")
    await rig.probe(2)
    assert len(rig.faults) == 2
    rig.hardware.mend()
    await rig.probe(26)
    assert rig.faults == []


async def test_links_may_train_after_boot(rig):
    rig.restart(reboot=True)
    rig.hardware.set_gpu(0, {"nvlink.0": 0, "fabric": "2 0 0"})
    await rig.probe(10)
    assert rig.faults == []
    rig.now += 300
    await rig.probe(3)
    assert [reason for _, _, reason in rig.faults] == ["FabricDown", "NvLinkDown"]


async def test_the_ecc_count_of_a_contained_error_does_not_fence(rig):
    rig.log(f"NVRM: Xid (PCI:{A(0)}): 94, Contained: SM (0x1). RST: No, D-RST: No")
    rig.hardware.set_gpu(0, {"ecc": "0 0 1 1", "field.230": None})
    rig.restart()
    await rig.probe(4)
    assert rig.faults == [(A(0), "degraded", "UncorrectableEcc")]
    assert rig.fence is None


async def test_one_lost_gpu_is_named_from_the_inventory_and_its_peers_are_spared(rig):
    rig.hardware.set_gpu(2, {"error": "!15"})
    rig.hardware.set_gpu(3, {"nvlink.1": 0})
    rig.restart()
    await rig.probe(4)
    assert rig.faults == [(A(2), "failed", "GpuLost")]


async def test_a_vanished_gpu_shifts_the_indexes_and_no_reboot_clears_it(rig):
    rig.hardware.enumerate([0, 1, 3, 4, 5, 6, 7])
    await rig.probe(3)
    assert rig.faults == [(A(2), "failed", "GpuLost")]
    rig.restart(reboot=True)
    await rig.probe()
    rig.now += 3600
    await rig.probe(4)
    assert rig.fence == "gpu"


async def test_a_gpu_that_never_enumerated(hardware, prober):
    hardware.enumerate([0, 1, 2])
    rig = Rig(hardware, prober, expectedGpus=4)
    await rig.probe(3)
    assert rig.faults == [("node", "failed", "GpuMissing")]


async def test_a_gpu_passed_through_to_a_vm_is_not_missing(rig):
    function = rig.hardware.pci_function(f"{A(7)}.0")
    write(function / "vendor", "0x10de\n")
    write(function / "class", "0x030200\n")
    (function / "driver").symlink_to("../../drivers/vfio-pci")
    rig.hardware.enumerate(list(range(7)))
    await rig.probe(4)
    assert rig.faults == []


async def test_blindness_neither_adds_nor_lifts_a_fence(rig):
    write(rig.hardware.nvml / "init", "!999")
    await rig.probe(5)
    assert rig.faults == []
    assert "recreate the agent's pod" in rig.health.blind["nvml"]

    rig.log(f"NVRM: Xid (PCI:{A(0)}): 79, GPU has fallen off the bus.")
    rig.restart(reboot=True)
    await rig.probe()
    rig.now += 3600
    await rig.probe()
    assert rig.fence == "gpu"


async def test_a_passing_outage_ends_without_a_restart(rig):
    write(rig.hardware.nvml / "init", "!999")
    await rig.probe(18)
    write(rig.hardware.nvml / "init", 0)
    await rig.probe()
    assert (rig.faults, rig.health.blind["nvml"]) == ([], "")


async def test_the_driver_is_not_held_and_may_be_reloaded(rig):
    assert (rig.hardware.nvml / "sessions").read_text() == "0"
    write(rig.hardware.nvml / "init", "!9")
    await rig.probe(3)
    assert "not loaded" in rig.health.blind["nvml"]
    write(rig.hardware.nvml / "init", 0)
    rig.hardware.set_gpu(0, {"fabric": "2 0 0"})
    await rig.probe(4)
    assert (rig.faults, rig.health.blind["nvml"]) == ([], "")


async def test_a_library_that_is_installed_later_is_picked_up(hardware, nvml_library, tmp_path):
    write(hardware.nvml / "init", "!12")
    prober = Prober([tmp_path / "driver"])
    await prober.probe(20)
    await prober.stop()
    write(hardware.nvml / "init", 0)
    shutil.copytree(nvml_library, tmp_path / "driver/usr/lib64")
    assert [gpu.uuid for gpu in (await prober.probe(20)).gpus] == hardware.uuids
    await prober.stop()


async def test_a_hang_is_survived_and_is_a_fault_when_it_repeats(rig):
    rig.hardware.set_gpu(5, {"ecc": "hang"})
    await rig.probe(deadline=0.5)
    assert rig.faults == []
    rig.hardware.mend()
    await rig.probe()
    assert rig.health.blind["nvml"] == ""

    write(rig.hardware.nvml / "init", "hang")
    await rig.probe(3, deadline=0.2)
    assert (rig.faults, rig.fence) == ([("node", "failed", "NvmlHung")], None)
    rig.grant()
    assert rig.fence == "gpu"


async def test_a_child_that_cannot_be_killed_gets_no_company(rig, monkeypatch):
    rig.hardware.set_gpu(5, {"ecc": "hang"})
    with monkeypatch.context() as patch:
        patch.setattr(asyncio.subprocess.Process, "kill", lambda self: None)
        await rig.probe(deadline=1)
        patch.setattr(asyncio, "create_subprocess_exec", lambda *a, **k: pytest.fail("a second child"))
        await rig.probe(5)
    assert rig.faults == [(A(5), "failed", "NvmlHung")]


async def test_mig_parents_are_remembered(rig):
    rig.hardware.set_gpu(1, {"mig_mode": 1, "mig_slots": 7, "mig.0": "MIG-a", "mig.4": "MIG-b"})
    await rig.probe()
    rig.hardware.set_gpu(1, {"error": "!15"})
    await rig.probe()
    assert rig.health.record.inventory.gpus[1].mig == ("MIG-a", "MIG-b")


async def test_xid_events_name_a_gpu_that_is_already_lost(hardware, nvml_library):
    heard = []
    prober = Prober([nvml_library], lambda *event: heard.append(event))
    await prober.probe(20, listen=True)
    hardware.fail_gpu(3, 79)
    hardware.fail_gpu(0, 999)
    await waiting.until("the events", lambda: len(heard) == 2)
    assert heard == [(A(3), 79), (A(0), 999)]
    await prober.probe(20, listen=False)
    assert (hardware.nvml / "sessions").read_text() == "0"
    await prober.stop()
