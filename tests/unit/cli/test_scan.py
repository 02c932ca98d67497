import gzip
import json
import subprocess
import sys

import pytest

from backstop_agent.commands import scan
from backstop_core.settings import Detection
from backstop_sandbox import tools
from backstop_sandbox.hardware import Hardware

LOG = """\
[  912.104233] NVRM: The NVIDIA GPU 0000:4c:00.0
               NVRM: (PCI ID: 10de:26b5) installed in this system has
               NVRM: fallen off the bus and is not responding to commands.
[  912.300000] usb 1-1: café
[  913.000000] NVRM: Xid (PCI:0000:3b:00): 94, pid=1, name=a, [red]\x1b[2J, Contained: SM (0x1). RST: No, D-RST: Yes
[  914.000000] NVRM: Xid (PCI:0000:5d:00): 13, pid=4242, name=train, Graphics Exception"""
FORMS = {
    "CRLF": LOG.replace("\n", "\r\n").encode(),
    "CR": LOG.replace("\n", "\r").encode(),
    "BOM": LOG.encode("utf-8-sig"),
    "UTF-16": LOG.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian with no mark": LOG.encode("utf-16-be"),
    "Latin-1": LOG.encode("latin-1"),
    "stray bytes": b"\x80\xfe junk \xc3\n" + LOG.encode().replace(b"usb", b"\xff\xfe\xc0"),
    "zeros left by a crash": b"old line" + bytes(500) + LOG.encode(),
}


@pytest.mark.parametrize("data", FORMS.values(), ids=FORMS)
async def test_every_encoding_gives_the_same_result(tmp_path, data):
    (tmp_path / "plain").write_text(LOG, encoding="utf-8")
    (tmp_path / "variant").write_bytes(data)
    plain, variant = [await scan.scan(tmp_path / name, None, Detection()) for name in ("plain", "variant")]
    assert [fault.severity for fault in plain.faults] == ["failed", "degraded", "info"]
    assert (variant.status, variant.faults) == (plain.status, plain.faults)


def test_json_and_text(cli):
    result = cli("scan", "--kmsg", "-", "-o", "json", input=LOG)
    found = json.loads(result.stdout)
    assert (result.returncode, found["status"]) == (1, "failed")
    assert found["faults"][0] == {
        "device": "0000:4c:00",
        "kind": "gpu",
        "severity": "failed",
        "reason": "GpuLost",
        "xid": None,
        "message": "The GPU has fallen off the bus",
        "repair": "reboot",
        "line": found["faults"][0]["line"],
        "index": None,
        "host": "",
        "time": "912 s after boot",
        "lineNumber": 3,
        "earlierBoot": False,
        **dict.fromkeys(("uuid", "serial", "model", "driver"), ""),
    }
    assert found["faults"][0]["line"] in LOG
    text = cli("scan", "--kmsg", "-", input=LOG).stdout
    assert text.startswith("Status: failed\n")
    assert "([red]" in text
    assert "\x1b" not in text


def test_degraded_exits_0_unless_settings_say_failed(cli, tmp_path):
    line = "NVRM: Xid (PCI:0000:3b:00): 109, pid=1, name=t, Ch 00000001, errorString CTX SWITCH TIMEOUT"
    (tmp_path / "settings").write_text("detection: {xids: {109: failed}}")
    assert cli("scan", "--kmsg", "-", input=line).returncode == 0
    assert cli("scan", "--kmsg", "-", "--config", tmp_path / "settings", input=line).returncode == 1


XID_79 = "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus."


def test_a_second_log_does_not_silently_replace_the_first(cli):
    result = cli("scan", "--kmsg", "-", "--kmsg", "/dev/null", input=XID_79)
    assert (result.returncode, "takes one log" in result.stderr) == (2, True)


async def test_sysfs_alone(tmp_path):
    hardware = Hardware(tmp_path, "test")
    hardware.close()
    hardware.fail_nic(1)
    assert (await scan.scan(None, hardware.sysfs, Detection())).status == "healthy"
    found = await scan.scan(None, hardware.sysfs, Detection(expectedPorts=["mlx5_1"]))
    assert [(f.device, f.kind, f.severity) for f in found.faults] == [("0000:2c:00", "nic", "failed")]
    assert (await scan.scan(None, hardware.proc, Detection())).status == "unknown"


async def test_this_machine(cli, tmp_path):
    hardware = Hardware(tmp_path, "test")
    hardware.close()
    env = {"LD_LIBRARY_PATH": str(await tools.build_nvml()), "SIMULATED_NVML": str(hardware.nvml)}
    hardware.set_gpu(5, {"field.230": 1})
    found = json.loads(cli("scan", "-o", "json", env=env).stdout)
    assert ("0000:6a:00", "ResetRequired") in [(fault["device"], fault["reason"]) for fault in found["faults"]]
    assert {"name": "NVML", "read": True, "detail": "8 GPUs"} in found["sources"]


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), (".", "Is a directory"), ("log.gz", "zcat")])
def test_bad_input_gets_one_message(cli, tmp_path, name, cause):
    (tmp_path / "log.gz").write_bytes(gzip.compress(LOG.encode()))
    result = cli("scan", "--kmsg", tmp_path / name)
    [message] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert str(tmp_path) in message
    assert cause in message


def peak_mib_of_scan(megabytes):
    """Half ordinary lines with some Xids among them, half one endless line, and then a fatal Xid."""
    lines = b"[ 1.0] systemd[1]: Started Session 4242 of user trainer, or something as long.\n" * 200
    block = ((lines + b"[ 1.0] NVRM: Xid (PCI:0000:3b:00): 45, pid=1, name=t, Ch 1\n") * 70)[: 1 << 20]
    command = [sys.executable, "-m", "backstop_cli", "scan", "--kmsg", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for index in range(megabytes):
            process.stdin.write(block if index % 2 else b"x" * (1 << 20))
        with open(f"/proc/{process.pid}/status") as status:
            peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        output, _ = process.communicate(b"\nNVRM: Xid (PCI:0000:3b:00): 79, x\n")
    assert (process.returncode, b"Xid 79" in output) == (1, True)
    return peak / 1024


def test_a_large_log_streams_in_constant_memory():
    assert peak_mib_of_scan(128) < peak_mib_of_scan(4) + 5


def test_unknown_exits_1(cli, tmp_path):
    result = cli("scan", "--sysfs", tmp_path)
    assert ("Status: unknown" in result.stdout, result.returncode) == (True, 1)
