"""The sandbox's commands and the demo, as a user runs them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from backstop_sandbox import waiting
from backstop_sandbox.ports import free_port

PROGRAM = [sys.executable, "-m", "backstop_cli"]


def descendants(pid):
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in task.joinpath("children").read_text().split():
                yield int(child)
                yield from descendants(child)


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.long
async def test_up_fail_repair_and_ctrl_c(cli, tmp_path, installed, pytestconfig):
    folder, settings = tmp_path / "box", tmp_path / "settings.yaml"
    settings.write_text("detection: {pollInterval: 200ms, clearAfter: 200ms}\nrepair: {mode: auto, startAfter: 0s}")
    kubeconfig = folder / "kubeconfig"

    def taints():
        command = [installed.bin / "kubectl", f"--kubeconfig={kubeconfig}", "get", "node", "gpu-1", "-o", "json"]
        node = json.loads(subprocess.run(command, capture_output=True, check=True, env={"HOME": str(tmp_path)}).stdout)
        return [taint["key"] for taint in node["spec"].get("taints", ())]

    flags = [f"--dir={folder}", "--nodes=2", f"--config={settings}"]
    flags.append(f"--kueue-version={pytestconfig.getoption('--kueue-version')}")
    with subprocess.Popen([*PROGRAM, "sandbox", "up", *flags], stdout=subprocess.DEVNULL) as up:
        try:
            await waiting.until("the kubeconfig", lambda: kubeconfig.exists() or up.poll() is not None, 180)
            assert "already running" in cli("sandbox", "up", *flags, env=dict(os.environ)).stderr
            wrong = cli("sandbox", "fail", flags[0], "gpu-9")
            assert (wrong.returncode, wrong.stderr.count("\n")) == (2, 1)

            assert cli("sandbox", "behave", flags[0], "gpu-1", "--reboot", "hangs").returncode == 0
            assert cli("sandbox", "fail", flags[0], "gpu-1", "--gpu", 3, "--xid", 79).returncode == 0
            await waiting.until("the fence", lambda: taints() == ["gpu-backstop/unhealthy"])
            assert cli("sandbox", "repair", flags[0], "gpu-1").returncode == 0
            await waiting.until("the fence to lift", lambda: not taints())
            assert cli("sandbox", "fail", flags[0], "gpu-0", "--how=withdraw", "--all-gpus").returncode == 0
            assert "offers only 0 of 8" in cli("status", f"--kubeconfig={kubeconfig}").stdout
            for how in ("plugin-down", "die"):
                assert cli("sandbox", "fail", flags[0], "gpu-0", f"--how={how}", "--unkillable").returncode == 0
            assert cli("sandbox", "repair", flags[0], "gpu-0").returncode == 0
            await waiting.until("all to be well", lambda: not cli("status", f"--kubeconfig={kubeconfig}").returncode)
            children = list(descendants(up.pid))
        finally:
            up.send_signal(signal.SIGINT)

    assert len(children) >= 8
    await waiting.until("every process to end", lambda: not any(map(alive, children)), 10)
    assert (up.returncode, kubeconfig.exists()) == (0, False)
    assert "no sandbox is running" in cli("sandbox", "repair", flags[0], "gpu-1").stderr


@pytest.mark.parametrize("flags", ["--gpu=1 --all-gpus", "--how=die --xid=79", "--nic=0 --unkillable"])
def test_ways_of_failing_that_do_not_go_together_are_refused(cli, tmp_path, flags):
    result = cli("sandbox", "fail", f"--dir={tmp_path}", "gpu-0", *flags.split())
    assert (result.returncode, flags.split()[-1].partition("=")[0] in result.stderr) == (2, True)


def test_a_kueue_that_the_sandbox_cannot_build_is_refused(cli, tmp_path):
    result = cli("sandbox", "up", f"--dir={tmp_path}", "--kueue-version=0.1.0")
    assert (result.returncode, "choose 0.19.2 or 0.17.8" in result.stderr) == (2, True)


@pytest.mark.cluster
def test_the_demo_recovers(cli):
    result = cli("demo", env=dict(os.environ))

    assert result.returncode == 0, result.stderr
    assert "Kueue preempts borrower-" in result.stdout
    assert "its agent reboots it" in result.stdout
    assert "with no Job retry spent" in result.stdout


@pytest.mark.long
def test_the_demo_of_a_withdrawal_recovers(cli):
    result = cli("demo", "--scenario=withdraw", env=dict(os.environ))

    assert result.returncode == 0, result.stderr
    assert "The guaranteed queue has its 50 GPUs again, and the borrowers have 42" in result.stdout


def test_offline_is_one_clear_error(cli, tmp_path):
    dead_end = f"http://127.0.0.1:{free_port()}"
    env = {"PATH": os.environ["PATH"], "XDG_CACHE_HOME": str(tmp_path), "HTTPS_PROXY": dead_end, "HTTP_PROXY": dead_end}

    result = cli("demo", env=env)

    assert result.returncode == 2
    assert result.stderr.index("kueue-0.19.2") < result.stderr.index("Installing"), "it says first what it will build"
    assert "the first run needs the network" in result.stderr
    assert "Traceback" not in result.stderr
