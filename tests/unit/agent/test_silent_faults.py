"""Faults that log no Xid, in a saved log and in the live agent alike. The lines follow public reports."""

import re
from pathlib import Path

import pytest

from backstop_agent.commands import scan
from backstop_agent.host import source as host
from backstop_agent.host.log import Disks
from backstop_core import ratings
from backstop_core.errors import BackstopError
from backstop_core.settings import Detection
from backstop_core.settings_file import parse
from backstop_sandbox.hardware import HOT, LOADS, write
from tests.support.agent import cards, noise
from tests.support.agent.rig import Rig
from tests.support.project import ROOT

NIC = "mlx5_core 0000:7c:00.0"
RESET = "nvAssertOkFailedNoLog: Assertion failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062)"
LOCKED = ["RIP: 0010:mlx5e_poll_ico_cq+0x11/0x1a0 [mlx5_core]", "Call Trace:", " <IRQ>"]
FLAP = [f"{NIC} eth2: Link down", f"{NIC} eth2: Link up"]


def blocked(seconds, module="nvidia"):
    frames = [" schedule+0x33/0x110", f" os_acquire_rwlock_write+0x35/0x60 [{module}]", " </TASK>"]
    return [f"INFO: task python:4711 blocked for more than {seconds} seconds.", "Call Trace:", *frames]


def stuck(seconds):
    return [f"watchdog: BUG: soft lockup - CPU#7 stuck for {seconds}s! [swapper/7:0]", *LOCKED]


CASES = {
    **{
        f"the prefix {prefix!r}": ([f"NVRM: {prefix}{RESET}"], "degraded", ["ResetDemanded"], True)
        for prefix in ("GPU5 ", "GPU 5: ", "[GPU 5] ", "GPU5 [pid 9] ", "0000:3b:00.0: ")
    },
    "an Xid behind a prefix": (["NVRM: GPU1 Xid (PCI:0000:3b:00): 79, off the bus"], "failed", ["GpuLost"], True),
    "a reboot is demanded": (
        ["NVRM: GPU0 nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60, requiring os reboot to recover."],
        "degraded", ["RebootDemanded"], True,
    ),
    "a GPU's grave line": (["NVRM: _scrubWaitAndSave: Timed out when waiting"], "degraded", ["UnknownGpuError"], False),
    "a display driver's": (
        ["nvidia-modeset: ERROR: GPU:2: Error while waiting for GPU progress"], "degraded", ["UnknownGpuError"], False,
    ),
    "a NIC's grave line": (["ice 0000:7c:00.0: PF reset failed"], "degraded", ["UnknownNicError"], False),
    "another version": (["NVRM: API mismatch: the client has the version 1"], "degraded", ["DriverMismatch"], False),
    "blocked once": (blocked(122), "degraded", ["DriverBlocked"], False),
    "blocked for long": (blocked(122) + blocked(245, "nvidia_uvm"), "degraded", ["DriverBlocked"], True),
    "an oops in the driver": (
        ["BUG: unable to handle page fault for address: 18", "RIP: 0010:mutex_lock+0x1/0x30", "Call Trace:",
         " uvm_release+0x9a/0x120 [nvidia_uvm 0123abcd]"],
        "degraded", ["DriverCrashed"], True,
    ),
    "an oops on Arm": (
        ["Unable to handle kernel paging request at 0", "pc : _nv0123rm+0x10/0x40 [nvidia]"],
        "degraded", ["DriverCrashed"], True,
    ),
    "one TX timeout": ([f"{NIC} eth2: TX timeout detected"], "degraded", ["NicTimeout"], False),
    "a wedged NIC": (
        [f"{NIC} eth2: TX timeout detected", *stuck(23), *stuck(49)], "failed", ["NicDriverBlocked", "NicTimeout"], True,
    ),
    "a wedged NIC with no name": (stuck(49), "degraded", ["NicDriverBlocked"], True),
    "a flapping link": (FLAP * 4, "degraded", ["LinkFlapping"], False),
    "one flap": (FLAP * 2, "healthy", [], False),
    "a card that never starts": (
        [f"{NIC}: probe_one:1:(pid 9): mlx5_init_one failed with error code -110"], "degraded", ["NicProbeFailed"], False,
    ),
    "another card's probe": (["bnxt_en: probe of 0000:7c:00.0 failed with error -5"], "degraded", ["NicProbeFailed"], False),
    "a narrow NIC": (
        [f"{NIC}: 63 Gb/s available PCIe bandwidth, limited by 16 GT/s PCIe x4 link at 0000:7b:00.0 "
         "(capable of 252 Gb/s with 16 GT/s PCIe x16 link)"],
        "degraded", ["NicPcieNarrow"], False,
    ),
    "a switch": (
        ["nvidia-nvswitch1: SXid (PCI:0000:c4:00.0): 20034, Fatal, Link 3 LTSSM Fault Up"], "failed", ["SXid20034"], True,
    ),
    "bad memory": (["EDAC MC3: 1 UE memory read error on DIMM_B2 (page:0x7)"], "degraded", ["HostMemoryError"], True),
    "a poisoned page": (
        ["Memory failure: 0x7: Sending SIGBUS to python:9 due to hardware memory corruption"],
        "degraded", ["HostMemoryError"], True,
    ),
    "a fatal record": (["{1}[Hardware Error]: event severity: fatal"], "degraded", ["HostHardwareError"], True),
    "the last boot's record": (["[Hardware Error]: event severity: fatal"], "degraded", ["HostHardwareError"], False),
    "a dead drive": (["nvme nvme2: Disabling device after reset failure: -19"], "degraded", ["DriveDead"], True),
    "a disk of unknown use": (["EXT4-fs (sdb1): Remounting filesystem read-only"], "degraded", ["VolumeTrouble"], False),
    "a noisy host": (
        [line for lines in noise.NOISY_HOST for line in lines], "healthy", ["HostCorrectedError", "VolumeTrouble"], False,
    ),
}  # fmt: skip


@pytest.mark.parametrize(
    "stamp", ["[ 4000.100000] ", "Mar 03 01:02:03 h7 kernel: ", ""], ids=["dmesg", "syslog", "bare"]
)
@pytest.mark.parametrize(("lines", "status", "reasons", "fences"), CASES.values(), ids=CASES)
async def test_a_saved_log_and_the_agent_agree(tmp_path, stamp, lines, status, reasons, fences):
    (tmp_path / "log").write_text("".join(f"{stamp}{line}\n" for line in lines))
    found, rig = await scan.scan(tmp_path / "log", None, Detection()), Rig()
    rig.log(*lines)
    rig.grant()

    assert (found.status, sorted(fault.reason for fault in found.faults)) == (status, reasons)
    assert (sorted(fault.reason for fault in rig.health.faults), bool(rig.fence)) == (reasons, fences)


@pytest.mark.parametrize(
    ("apart", "ends", "reasons"), [(30, "up", ["LinkFlapping"]), (900, "up", []), (900, "down", ["LinkLost"])]
)
async def test_a_saved_log_is_a_links_history(tmp_path, apart, ends, reasons):
    states = [*["up", "down"] * 3, ends]
    (tmp_path / "log").write_text(
        "".join(f"[{9 + at * apart}.0] {NIC} eth2: Link {s}\n" for at, s in enumerate(states))
    )
    assert [fault.reason for fault in (await scan.scan(tmp_path / "log", None, Detection())).faults] == reasons


@pytest.mark.parametrize("lines", noise.TENANTS, ids=lambda lines: lines[0][:15])
def test_a_tenant_cannot_make_the_kernel_fence_a_node(lines):
    rig = Rig()
    rig.disks = Disks(frozenset({"nvme0n1"}))
    rig.log(*lines)
    rig.grant()
    assert rig.fence is None


@pytest.mark.parametrize(
    ("line", "severity", "fences"),
    [
        ("EXT4-fs (dm-0): Remounting filesystem read-only", "failed", True),
        ("XFS (dm-0): Filesystem has been shut down due to log error (0x2).", "failed", True),
        ("EXT4-fs (nvme5n1): Remounting filesystem read-only", "info", False),
        ("nvme nvme1: Disabling device after reset failure: -19", "degraded", True),
        ("nvme nvme5: Disabling device after reset failure: -19", "info", False),
        ("I/O error, dev nvme1n1, sector 8 op 0x1:(WRITE)", "degraded", False),
    ],
)
def test_a_disks_line_is_judged_by_whose_it_is(tmp_path, line, severity, fences):
    """The kubelet has a logical volume on a cloud's volume. A tenant has another such volume."""
    volume, part = tmp_path / "devices/virtual/block/dm-0", tmp_path / "devices/pci/nvme/nvme1/nvme1n1/nvme1n1p3"
    for folder in (volume / "slaves", part, tmp_path / "dev/block"):
        folder.mkdir(parents=True)
    (volume / "slaves/nvme1n1p3").symlink_to(part)
    (tmp_path / "dev/block/253:0").symlink_to(volume)
    for drive in ("nvme1", "nvme5"):
        write(tmp_path / "class/nvme" / drive / "model", "Amazon Elastic Block Store\n")
    mounts = ["1 0 0:9 / / ro - overlay overlay rw", "2 1 253:0 /k /var/lib/kubelet ro - ext4 /dev/mapper/k rw"]
    write(
        tmp_path / "self/mountinfo",
        "\n".join([*mounts, "3 2 259:9 / /var/lib/kubelet/pods/x ro - ext4 /dev/nvme5n1 ro"]),
    )
    rig = Rig()
    rig.disks, findings = host.look(tmp_path, tmp_path, Path("/var/lib/kubelet/pod-resources/kubelet.sock"))
    rig.log(line)
    assert (findings, [fault.severity for fault in rig.health.faults], bool(rig.fence)) == ([], [severity], fences)


def test_the_host_shows_what_the_log_no_longer_holds(tmp_path):
    write(tmp_path / "self/mountinfo", "1 0 8:1 / / rw - ext4 /dev/sda1 ro,errors=remount-ro")
    write(tmp_path / "devices/system/edac/mc/mc1/ue_count", "2\n")
    findings = host.look(tmp_path, tmp_path, Path("/var/lib/kubelet"))[1]
    assert [(f.fault.reason, f.fault.wants_fence) for f in findings] == [
        ("HostMemoryError", True),
        ("HostFileSystem", True),
    ]


def rails(hardware, count=4, layer="InfiniBand"):
    for index in range(count):
        name, function = f"rail{index}", f"0000:{0xC0 + index:x}:00.0"
        cards.roce(hardware, name, function) if layer == "Ethernet" else hardware.add_port(name, function)
        for file, value in {"device": "0x1021", "current_link_width": 16, "max_link_width": 16}.items():
            write(hardware.pci_function(function) / file, value)
        if layer == "Ethernet":
            hardware.set_port(
                name, {"gids/1": "fe80:0000:0000:0000:0000:0000:0000:0001", "gids/3": "0000:ffff:0a00:0001"}
            )


DOWN = {"state": "1: DOWN", "phys_state": "2: Polling"}
NO_GID = ":".join(["0000"] * 8)
PORTS = {
    "all well": ({}, "InfiniBand", []),
    "one rail was never up": ({"rail1": DOWN}, "InfiniBand", ["PortDownAlone"]),
    "two have no cable": ({"rail1": DOWN, "rail2": DOWN}, "InfiniBand", []),
    "one of those two was in use": ({"rail1": DOWN, "rail2": DOWN | {"counters/link_downed": "1"}}, "InfiniBand", ["PortDownAlone"]),
    "every RoCE port has an address": ({}, "Ethernet", []),
    "one has lost its address": ({"rail0": {"gids/3": NO_GID}}, "Ethernet", ["PortLacksAddress"]),
    "one has only version 1": ({"rail0": {"gid_attrs/types/3": "IB/RoCE v1"}}, "Ethernet", ["PortLacksAddress"]),
    "none has an address": ({f"rail{n}": {"gids/3": NO_GID} for n in range(4)}, "Ethernet", []),
    "a narrow card": ({"rail3": {"../../device/current_link_width": "8"}}, "InfiniBand", ["NicPcieNarrow"]),
    "half the lanes for all": ({f"rail{n}": {"../../device/current_link_width": "8"} for n in range(4)}, "InfiniBand", []),
}  # fmt: skip


@pytest.mark.parametrize(("changes", "layer", "reasons"), PORTS.values(), ids=PORTS)
async def test_ports_at_first_sight(rig, changes, layer, reasons):
    rails(rig.hardware, layer=layer)
    for name, values in changes.items():
        rig.hardware.set_port(name, values)
    rig.read_ports(3)
    rig.grant()
    scanned = await scan.scan(None, rig.hardware.sysfs, Detection())
    assert ([reason for *_, reason in rig.faults], [fault.reason for fault in scanned.faults]) == (reasons, reasons)
    assert rig.fence is None


@pytest.mark.parametrize(("model", "status"), [("MT4119", "healthy"), ("MT4129", "degraded")])
async def test_a_copy_of_sysfs_without_links_still_tells_models_apart(tmp_path, model, status):
    for name, (kind, rate) in enumerate([("MT4129", 400), ("MT4129", 400), (model, 100)]):
        write(tmp_path / f"class/infiniband/mlx5_{name}/hca_type", kind)
        write(tmp_path / f"class/infiniband/mlx5_{name}/ports/1/state", "4: ACTIVE")
        write(tmp_path / f"class/infiniband/mlx5_{name}/ports/1/rate", f"{rate} Gb/sec")
    assert (await scan.scan(None, tmp_path, Detection())).status == status


@pytest.mark.parametrize(
    ("widths", "narrow"), [([8] + [16] * 7, 1), ([8] * 8, 0), ([4] * 8, 8), ([8] * 4 + [16] * 4, 0)]
)
async def test_a_gpus_link_that_was_narrow_from_the_start(rig, widths, narrow):
    for index, width in enumerate(widths):
        rig.hardware.set_gpu(index, {**LOADS["works"], "pcie_width": width})
    await rig.probe(3)
    assert [reason for *_, reason in rig.faults] == ["PcieNarrow"] * narrow


@pytest.mark.parametrize(
    ("rating", "stored", "fences", "moves"),
    [("info", 0, False, False), ("degraded", 1, False, False), ("fence", 1, True, False), ("failed", 1, True, True)],
)
async def test_a_reason_is_rated_by_the_settings(rig, rating, stored, fences, moves):
    rig.settings = parse(f"detection: {{slowdownFor: 0s, reasons: {{Slowdown: {rating}, Xid48: {rating}}}}}", "test")
    logged = Rig(reasons={"Xid48": rating})
    rig.hardware.set_gpu(0, {"clocks": HOT})
    await rig.probe(3)
    logged.log("NVRM: Xid (PCI:0000:1a:00): 48, DBE")
    assert rig.fence is None, "heat may be a whole room's, so it waits for a grant"

    for each in (rig, logged):
        each.grant()
        assert (len(each.faults), bool(each.fence), each.health.faults[0].moves_jobs) == (stored, fences, moves)
    rig.hardware.mend()
    await rig.probe()
    rig.now += rig.settings.detection.clear_after
    await rig.probe()
    assert (rig.health.faults, rig.fence) == ((), None)


def test_a_misspelt_reason_is_refused():
    with pytest.raises(BackstopError, match=r"detection\.reasons\.SlowDown: .*such as Slowdown"):
        parse("detection: {reasons: {SlowDown: fence}}", "test")


def test_every_reason_that_a_check_gives_can_be_rated():
    source = "\n".join(path.read_text() for path in ROOT.glob("agent/backstop_agent/**/*.py"))
    given = set(
        re.findall(r"""(?:(?:"(?:info|degraded|fence|failed)"|severity),\s+|Action\(|fault\()"([A-Z]\w+)",""", source)
    )
    assert len(given) > 40
    assert given - ratings.REASONS == set()
