import errno
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backstop_agent.kernel_log import formats, kmsg, parse
from backstop_agent.nvidia import log as nvidia_log
from backstop_core import repairs
from backstop_core.faults import Fault
from backstop_core.settings import Detection
from tests.support.agent.rig import Rig

GPU = "0000:3b:00"
XID = f"NVRM: Xid (PCI:{GPU}): "
CODES = "(0x04084507 0x00000004 0x00000000 0x00000000 0x00000000 0x00000000"
OFF_THE_BUS = [
    "NVRM: The NVIDIA GPU 0000:4c:00.0",
    "NVRM: (PCI ID: 10de:26b5) installed in this system has",
    "NVRM: fallen off the bus and is not responding to commands.",
    "NVRM: The NVIDIA probe routine failed for 1 device(s).",
]
MLX5 = "mlx5_core 0000:5e:00.1 eth2: poll_health:839:(pid 0): "


def outcome(*lines, **detection):
    rig = Rig(**detection)
    rig.log(*lines)
    return [(f.device, f.severity, f.xid) for f in rig.health.faults], rig.fence


CASES = {
    "off the bus at probe, as lines": (OFF_THE_BUS, [("0000:4c:00", "failed", None)], "gpu"),
    "off the bus at probe, as one record": (["\\x0a".join(OFF_THE_BUS[:3])], [("0000:4c:00", "failed", None)], "gpu"),
    "off the bus with its Xid is one fault": (
        [*OFF_THE_BUS, "NVRM: Xid (PCI:0000:4c:00): 79, GPU has fallen off the bus"],
        [("0000:4c:00", "failed", 79)],
        "gpu",
    ),
    "a running GPU's two lines are one fault": (
        [XID + "79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.", f"NVRM: GPU {GPU}.0: GPU has fallen off the bus."],
        [(GPU, "failed", 79)],
        "gpu",
    ),
    "an unsupported GPU starts the same way": (
        [OFF_THE_BUS[0], "NVRM: (PCI ID: 10de:26b5) installed in this system is not", "NVRM: supported", OFF_THE_BUS[2]],
        [("node", "degraded", None)],
        None,
    ),
    "1,200 of Xid 45": ([XID + f"45, pid=4101, name=trainer, Ch {n:08x}" for n in range(1200)], [(GPU, "info", 45)], None),
    "45 that blames 95": ([XID + "45, pid=1, name=t, Ch 00000011 caused by previous Xid 95"], [(GPU, "info", 45)], None),
    "Nonfatal 145 warns": ([XID + f"145, RLW_SRC_TRACK Nonfatal XC1 i0 Link 17 {CODES}"], [(GPU, "degraded", 145)], None),
    "Fatal 149 keeps its domain": (
        [f"NVRM: Xid (PCI:0018:01:00): 149, NETIR Fatal XC0 i0 Link -1 {CODES})"],
        [("0018:01:00", "failed", 149)],
        "gpu",
    ),
    "a process named Fatal": ([XID + "145, pid=7, name=a, Fatal XC0, RLW Nonfatal XC1 i0"], [(GPU, "degraded", 145)], None),
    "contained 94": (
        [XID + "94, pid='<unknown>', name=<unknown>, Contained: SM (0x1). RST: No, D-RST: No"],
        [(GPU, "info", 94)],
        None,
    ),
    "94 that asks to drain": ([XID + "94, Contained: SM (0x1). RST: No, D-RST: Yes"], [(GPU, "degraded", 94)], "gpu"),
    "94 that asks for a reset": ([XID + "94, Contained: SM (0x1). RST: Yes, D-RST: No"], [(GPU, "failed", 94)], "gpu"),
    "MIG form": (
        ["NVRM: Xid (PCI:0000:41:00 GPU-I:05 GPU-CI:01): 95, pid=4300, Uncontained: FBHUB. RST: Yes, D-RST: No"],
        [("0000:41:00", "failed", 95)],
        "gpu",
    ),
    "GSP timeouts are one fault": (
        [XID + f"119, pid=5200, name=probe, Timeout waiting for RPC from GSP! Expected function {n}" for n in (76, 103)],
        [(GPU, "failed", 119)],
        "gpu",
    ),
    "154 takes the action after 'to'": (
        [XID + "154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x4 (Drain and Reset)"],
        [(GPU, "degraded", 154)],
        "gpu",
    ),
    "154 to none is no fault": ([XID + "154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"], [], None),
    "one broken GPU makes all ask for a reboot": (
        [
            "NVRM: Xid (PCI:0000:01:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)",
            XID + "79, GPU has fallen off the bus.",
        ],
        [("0000:01:00", "degraded", 154), (GPU, "failed", 79)],
        "gpu",
    ),
    "an unknown number": ([XID + "999, whatever"], [(GPU, "degraded", 999)], None),
    "an old driver omits PCI": (["NVRM: Xid (0000:3B:00): 48, DBE"], [(GPU, "failed", 48)], "gpu"),
    "a GPU that would not start": ([f"NVRM: GPU {GPU}.0: RmInitAdapter failed! (0x11:0x22:1234)"], [(GPU, "failed", None)], "gpu"),
    "a fatal SXid names the switch": (
        [
            "nvidia-nvswitch1: SXid (PCI:0000:c4:00.0): 20034, Fatal, Link 12 LTSSM Fault Up",
            "nvidia-nvswitch1: SXid (PCI:0000:c4:00.0): 20034, Severity 1 Engine instance 12",
        ],
        [("0000:c4:00", "failed", 20034)],
        "gpu",
    ),
    "a disputed SXid goes by its word": (
        ["nvidia-nvswitch0: SXid (PCI:0000:c4:00.0): 12028, Non-fatal, Link 32 egress error"],
        [("0000:c4:00", "degraded", 12028)],
        None,
    ),
    "NIC firmware that may recover": ([MLX5 + "device's health compromised - reached miss count"], [("0000:5e:00", "failed", None)], None),
    "a NIC whose recovery failed": ([MLX5 + "health recovery failed"], [("0000:5e:00", "failed", None)], "nic"),
    "a NIC whose driver unloads": ([MLX5 + "Driver is in error state. Unloading"], [("0000:5e:00", "failed", None)], "nic"),
    "an EFA that does not answer": (["efa 0000:10:1b.0 rdmap16s27: Admin queue is closed"], [("0000:10:1b", "failed", None)], "nic"),
    "a Broadcom NIC that gave up": (["bnxt_en 0000:21:00.1 eth3: Firmware reset aborted"], [("0000:21:00", "failed", None)], "nic"),
    "a Broadcom NIC that resets": (["bnxt_en 0000:21:00.1 eth3: Non-fatal firmware reset event"], [("0000:21:00", "info", None)], None),
    "a PCIe error that is not fatal": (["nvidia 0000:17:00.0: AER: can't recover (no error_detected callback)"], [("0000:17:00", "degraded", None)], None),
    "a NIC's power note at boot": ([MLX5 + "Detected insufficient power on the PCIe slot (27W)."], [("0000:5e:00", "info", None)], None),
    "a restricted NIC counter": ([MLX5 + "ACCESS_REG(0x805) op_mod(0x1) failed, status bad operation"], [], None),
    "a driver upgrade": (["NVRM: API mismatch: the client has the version 595.45.04"], [("node", "degraded", None)], None),
    "a path that quotes an Xid": ([f'audit: apparmor="DENIED" name="/tmp/{XID}79, x"'], [], None),
}  # fmt: skip


@pytest.mark.parametrize(("lines", "faults", "fence"), CASES.values(), ids=CASES)
def test_lines(lines, faults, fence):
    assert outcome(*lines) == (faults, fence)


@pytest.mark.parametrize("xid", [13, 31, 32, 43, 45, 61, 63, 68, 69, 92, 93, 94, 109, 121, 137, 147, 156, 157, 160])
def test_mild_xids_never_fence(xid):
    assert outcome(XID + f"{xid}, pid=1, name=t, x")[1] is None


@pytest.mark.parametrize("xid", [46, 48, 54, 62, 64, 74, 79, 81, 95, 110, 119, 120, 136, 140, 143, 150, 155, 158])
def test_fatal_xids_fence_at_once(xid):
    assert outcome(XID + f"{xid}, pid=1, name=t, x") == ([(GPU, "failed", xid)], "gpu")


def test_settings_override_the_table_and_the_default():
    assert outcome(XID + "109, x", xids={109: "failed"})[1] == "gpu"
    assert outcome(XID + "79, x", f"NVRM: GPU {GPU}.0: GPU has fallen off the bus.", xids={79: "info"})[1] is None
    assert outcome(XID + "999, x", unknownXid="failed")[1] == "gpu"


def test_a_later_45_does_not_hide_a_62():
    assert outcome(XID + "62, x", XID + "45, x") == ([(GPU, "failed", 62), (GPU, "info", 45)], "gpu")


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "4,9001,812345678,-;",
        "3,9001,812345678,-,caller=T12;",
        "[  912.104233] ",
        "[  912.104233] [ T1234] ",
        "<4>[  912.104233] ",
        "[Tue Jan  7 10:00:00 2025] ",
        "kern  :warn  : [  912.104233] ",
        "2025-01-07T10:00:00,123456+00:00 ",
        "Jan  7 10:00:00 node-1 kernel: [  912.104233] ",
        "Jan 07 10:00:00 node-1 kernel: ",
        "2025-01-07T10:00:00.123456+00:00 node-1 kernel: ",
        "[  912.104233] node-1 kernel: ",
        "logs/dmesg.txt:12:[  912.104233] ",
        "gpu-17: [Tue Jan  7 10:00:00 2025] ",
        "10.5.0.2: kern: warning: [2025-01-07T10:00:00.123456Z]: ",
        "\x1b[32m[  912.104233] \x1b[0m",
    ],
)
def test_every_log_format_gives_the_message(prefix):
    assert formats.read(f"{prefix}{XID}79, x").message == f"{XID}79, x"


@pytest.mark.parametrize(
    "prefix",
    [
        "12,9001,8123,-;",
        "<12>[ 9.1] ",
        "Jan  7 10:00:00 node-1 prank[7]: ",
        "Jan  7 10:00:00 node-1 me: kernel: ",
        "Jan  7 10:00:00 node-1 me: [ 9.1] ",
        "me: ",
    ],
)
def test_only_the_kernel_is_believed(prefix):
    assert outcome(formats.read(f"{prefix}{XID}79, x").message) == ([], None)


async def test_an_overrun_is_read_past(monkeypatch):
    reader, writer = os.pipe2(os.O_NONBLOCK)
    os.write(writer, f"4,900,1,-;{XID}79, x\n SUBSYSTEM=pci\n".encode())
    errors, read = [BrokenPipeError(errno.EPIPE, "overrun")], os.read

    def overrunning(descriptor, size):
        if descriptor == reader and errors:
            raise errors.pop()
        return read(descriptor, size)

    monkeypatch.setattr(os, "read", overrunning)
    records = kmsg.follow(reader)
    assert [record.sequence for record in await anext(records)] == [900]
    await records.aclose()
    os.close(reader)
    os.close(writer)


FRAGMENTS = [line.encode() for lines, _, _ in CASES.values() for line in lines[:4]]
FRAGMENTS += [b"\n", b"\r\n", b"4,1,1,-;", XID.encode(), b"9" * 30, b"\x1b[2J", b"\\x0a", b"x" * 9000]


def read_all(text, cuts):
    found, rest, reader = [], "", parse.Reader(Detection())
    for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
        lines, rest = formats.split(rest, text[start:end])
        assert len(rest) <= formats.MAX_LINE
        for line in lines:
            found.append(reader.read(formats.read(line).message))
    return found


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.one_of(st.sampled_from(FRAGMENTS), st.binary(max_size=30)), max_size=25), st.data())
def test_any_bytes_in_any_chunks_give_the_same_clean_faults(parts, data):
    text = b"".join(parts).decode("latin-1") + "\n"
    found = read_all(text, sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=10))))
    assert found == read_all(text, [])
    assert all(item.message.isprintable() and len(item.message) <= 200 for item in found if isinstance(item, Fault))


@pytest.mark.parametrize(
    ("number", "severity"),
    [
        (175, "failed"),
        (162, "info"),
        (174, "info"),
        *((n, "degraded") for n in (159, 163, 164, 165, 166, 168, 170, 176)),
    ],
)
def test_the_newer_xids_are_in_the_table(number, severity):
    fault = nvidia_log.from_xid(GPU, number, "", Detection(unknownXid="info" if severity == "failed" else "failed"))
    assert (fault.severity, repairs.needed(fault)) == (severity, "reset" if number == 175 else "none")
