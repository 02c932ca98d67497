"""Logs as collectors hand them over: wrapped, merged, or not logs at all."""

import io
import json
import random
import zipfile

import pytest

from backstop_agent.commands import scan
from backstop_core.errors import BackstopError
from backstop_core.settings import Detection

LOST = "NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."
LOADED = "NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  570.172.08  Release Build"
ACTION = "NVRM: Xid (PCI:0000:3b:00): 154, GPU recovery action changed from 0x9 (Some) to 0x{} (Other)"
BOOT = "Linux version 6.8.0-52-generic"


@pytest.fixture
def judge(tmp_path):
    async def run(*lines, data=None):
        (tmp_path / "log").write_bytes("\n".join(lines).encode() if data is None else data)
        return await scan.scan(tmp_path / "log", None, Detection())

    return run


def as_journal(message, transport="kernel"):
    fields = {"__REALTIME_TIMESTAMP": "1772438414395582", "_HOSTNAME": "n7", "_TRANSPORT": transport}
    return json.dumps(fields | {"SYSLOG_IDENTIFIER": "kernel", "MESSAGE": message})


WRAPPED = {
    "talosctl": (
        f"192.0.2.15: kern:     err: [2026-03-02T09:41:06.64Z]: {LOST}",
        "192.0.2.15",
        "2026-03-02T09:41:06.64Z",
    ),
    "kubectl logs": (
        f"[pod/debug-n7/main] 2026-03-02T09:41:06Z [91243.1] {LOST}",
        "pod/debug-n7/main",
        "2026-03-02T09:41:06Z",
    ),
    "pdsh and journalctl": (f"n7: Mar 02 09:41:06 n7 kernel: {LOST}", "n7", "Mar 02 09:41:06"),
    "an Ansible list": (f'        "[91243.104233] {LOST}",', "", "91243 s after boot"),
    "the journal as JSON": (as_journal(LOST), "n7", "2026-03-02T08:00:14Z"),
    "a container's JSON log": (json.dumps({"log": f"[ 9.1] {LOST}\n"}), "", "9 s after boot"),
    "a repeated message": (
        f"Jan  7 10:00:00 n7 kernel: message repeated 3 times: [ [ 9.1] {LOST}]",
        "n7",
        "Jan 7 10:00:00",
    ),
}


@pytest.mark.parametrize(("line", "host", "time"), WRAPPED.values(), ids=WRAPPED)
async def test_the_fault_is_found_with_its_host_and_time(judge, line, host, time):
    found = await judge("a heading", line)
    assert (found.status, found.places) == ("failed", [(host, time, 2, False)])


async def test_what_a_vendor_asks_for_is_kept(judge):
    uuid = "GPU-12345678-1234-1234-1234-123456789abc"
    lines = LOADED, f"NVRM: GPU at PCI:0000:3b:00: {uuid}", "NVRM: GPU Board Serial Number: 1324021", LOST
    found = await judge(*lines, "usb 1-1: new device")
    assert [(fault.uuid, fault.serial, fault.driver) for fault in found.faults] == [(uuid, "1324021", "570.172.08")]
    assert "5 lines, and understood 4" in found.sources[0].detail


STORIES = {
    "a host recovers": ([f"n7: [ 5.0] {ACTION.format(1)}", f"n7: [ 9.0] {ACTION.format(0)}"], "healthy"),
    "another host recovers": ([f"n7: [ 5.0] {ACTION.format(1)}", f"n8: [ 9.0] {ACTION.format(0)}"], "failed"),
    "the newest line first": ([f"[ 9.0] {ACTION.format(1)}", f"[ 5.0] {ACTION.format(0)}"], "failed"),
    "a reboot since": ([f"Mar 02 09:41:06 n7 kernel: {LOST}", f"Mar 02 10:05:00 n7 kernel: {BOOT}"], "unknown"),
    "the journal's boot marker": ([f"Mar 02 09:41:06 n7 kernel: {LOST}", "-- Boot 02ab --"], "unknown"),
    "another host's reboot": ([f"Mar 02 09:41:06 n7 kernel: {LOST}", f"Mar 02 10:05:00 n8 kernel: {BOOT}"], "failed"),
    "a reboot before it": ([f"Mar 02 09:41:06 n7 kernel: {LOST}", f"Mar 02 08:00:00 n7 kernel: {BOOT}"], "failed"),
    "maybe the next machine": ([f"[ 9.0] {LOST}", f"[ 0.0] {BOOT}"], "failed"),
    "hosts in capitals": ([f"N7: [ 5.0] {ACTION.format(1)}", f"N8: [ 9.0] {ACTION.format(0)}"], "failed"),
    "hosts in headings": (
        [
            "n7 | CHANGED | rc=0 >>",
            f"[ 5.0] {ACTION.format(1)}",
            "n8 | CHANGED | rc=0 >>",
            f"[ 9.0] {ACTION.format(0)}",
        ],
        "failed",
    ),
    "an earlier boot below it": (
        [f"Mar 02 09:41:06 n7 kernel: {LOST}", "-- Boot 02ab --", f"Mar 01 10:00:00 n7 kernel: {LOADED}"],
        "failed",
    ),
    "a whole log in one string": ([json.dumps({"stdout": f"[ 1.0] {LOADED}\n[ 2.0] {LOST}"})], "failed"),
    "dmesg -H": (["[  +0.000012] eth0: up"], "healthy"),
    "dmesg -d": (["[ 1.000000 < 0.000010>] usb 1-1: new device"], "healthy"),
    "dmesg in ISO time": (["2026-01-05T10:00:00,123456+00:00 usb 1-1: new device"], "healthy"),
    "alarming but harmless": (
        [
            "[ 8.0] amdgpu 0000:03:00.0: vgaarb: VGA decodes changed to the default",
            "Mar 02 09:41:06 n7 kubelet[3]: Ignoring Xid 13,31",
            "[ 9.0] pcieport 0000:16:02.0: AER: Corrected error received: 0000:17:00.0",
            "[ 9.1] NVRM: nvAssertFailedNoLog: Assertion failed: pIOVAS != NULL @ io_vaspace.c:592",
            "[ 9.2] r8169 0000:02:00.0 eth0: RTL8168h/8111h, XID 541, PCIe",
            "[ 9.3] NVRM: Xid (PCI:0000:17:00): 43, pid=4242, name=trainer, Ch 00000008",
        ],
        "healthy",
    ),
}


@pytest.mark.parametrize(("lines", "status"), STORIES.values(), ids=STORIES)
async def test_hosts_and_boots_are_kept_apart(judge, lines, status):
    found = await judge(*lines)
    assert (found.status, any(place.earlier_boot for place in found.places)) == (status, status == "unknown")


DOUBTFUL = {
    "a program's line": f"Mar 02 09:30:00 n7 rehearsal[4410]: {LOST}",
    "a program that calls itself kernel": as_journal(LOST, "syslog"),
    "an AMD GPU behind some prefix": "b: amdgpu 0000:03:00.0: amdgpu: GPU reset begin!",
    "a quoted path": f'[ 9.1] audit: name="/tmp/[ 1.0] {LOST}"',
    "a line that was wrapped": "[ 9.1] NVRM: Xid (PCI:0000:3b",
    "two run together": f"[ 9.0] NVRM: Xid (PCI:0000:17:00): 43, Ch 1 [ 9.1] {LOST}",
    "far out in an endless line": "x" * 200_000 + f" {LOST}",
}


@pytest.mark.parametrize("line", DOUBTFUL.values(), ids=DOUBTFUL)
async def test_a_fault_that_is_passed_over_is_named_by_its_line(judge, line):
    found = await judge(f"[ 1.0] {LOADED}", "", line)
    assert (found.status, set(found.passed_over)) == ("unknown", {3})
    assert not any(fault.wants_fence for fault in found.faults)


def zipped():
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("dmesg", LOST)
    return data.getvalue()


REFUSED = {
    "nothing": (b"", "it is empty"),
    "a complaint": (b"dmesg: read kernel buffer failed: Operation not permitted\n", "no line of the kernel's"),
    "the journal's verbose form": (f"    MESSAGE={LOST}".encode(), "at line 1.*-o short"),
    "a zip file": (zipped(), "compressed or binary"),
    "any bytes": (random.Random(1).randbytes(4000), "compressed or binary"),
}


@pytest.mark.parametrize(("data", "cause"), REFUSED.values(), ids=REFUSED)
async def test_what_is_no_kernel_log_is_refused(judge, data, cause):
    with pytest.raises(BackstopError, match=cause):
        await judge(data=data)


FATAL = [
    LOST,
    "NVRM: Xid (PCI:0000:3b:00): 48, pid=1, name=a, An uncorrectable double bit error",
    "NVRM: GPU 0000:2a:00.0: RmInitAdapter failed! (0x62:0x65:1859)",
    "nvidia-nvswitch0: SXid (PCI:0000:c4:00.0): 20034, Fatal, Link 30 LTSSM Fault Up",
    "mlx5_core 0000:5e:00.0: mlx5_health_try_recover:338:(pid 912): health recovery failed",
    "efa 0000:10:1b.0 rdmap16s27: Admin queue is closed",
    "bnxt_en 0000:21:00.1 eth3: Firmware reset aborted",
]
PREFIXES = ["n7:", "[ 91.1]", "kernel:", "Mar 02 09:41:06", "2026-03-02T09:41:06Z", "<4>", "<14>", "4,9,1,-;", "|", ">"]
PREFIXES += ["[pod/a/b]", "app[7]:", "MESSAGE=", "stdout F", "\x1b[31m", "- ", "17", "#", "kern :err :", "日志"]
QUOTING = [str, str, repr, json.dumps, as_journal, lambda text: json.dumps([text, 1]), "<td>{}</td>".format]


async def test_no_wrapping_makes_a_fatal_line_healthy(judge):
    failed = 0
    for seed in range(1500):
        rng = random.Random(seed)
        line = " ".join([*rng.choices(PREFIXES, k=rng.randrange(4)), rng.choice(FATAL)])
        line = rng.choice(QUOTING)(line.replace(" ", rng.choice([" ", " ", "  ", "\t", "\xa0", "\u2009"])))
        text = rng.choice(["\n", "\r\n", "\r"]).join([f"[ 1.0] {LOADED}", line, "[ 99.0] usb 1-1: new device"])
        found = await judge(data=text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
        assert found.status in ("failed", "unknown"), (seed, line)
        failed += found.status == "failed"
    # Many of these wrappings name a program or hide the kernel's marks, but not all.
    assert failed > 300
