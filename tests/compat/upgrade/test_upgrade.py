"""The last release's own code and chart, taken from git, beside this one's."""

import json
import subprocess
import sys

import pytest

from backstop_core import stored
from backstop_reconciler.model.incidents import Incident
from backstop_sandbox import sandbox
from backstop_sandbox.objects import job, queue
from tests.support.project import ROOT
from tests.support.sandbox import documented
from tests.support.sandbox.jobs import on, prioritised, replicated
from tests.support.sandbox.lending import new_world
from tests.support.sandbox.world import helm

RELEASE = "e89250b"
FOLDERS = ("agent", "cli", "core", "proto", "reconciler")
CURRENT = sandbox.PROGRAM
# A node that is being verified stays so until the settings change.
UNDER_WAY = {"repair": {"mode": "auto", "startAfter": "0s"}, "detection": {"clearAfter": "1h"}}


@pytest.fixture
def released(tmp_path):
    """The command that runs that release. Its agent lacks a flag that the sandbox passes."""
    command = ["git", "archive", RELEASE, *FOLDERS, "deploy/helm"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"this needs a clone with the commit {RELEASE}: {archive.stderr}"
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    paths = [str(tmp_path / folder) for folder in FOLDERS]
    arguments = "[a for a in sys.argv if not a.startswith('--device-plugins')]"
    return (
        sys.executable,
        "-c",
        f"import sys; sys.path[:0] = {paths}; sys.argv = {arguments}; import backstop_cli.__main__",
    )


async def restart_services(world, monkeypatch, program):
    monkeypatch.setattr(sandbox, "PROGRAM", program)
    await world.box.start_reconciler()
    for name in world.box.machines:
        await world.box.start_agent(name)
    await world.until("the agents", lambda: world.measures("agents_connected", len(world.box.machines)))
    assert (await world.box.measure("paused") is None) == (program != CURRENT), "only this release has that metric"


@pytest.mark.parametrize("direction", ["upgrade", "rollback"])
async def test_a_recovery_a_replacement_and_a_repair_are_finished_by_the_other_release(
    installed, released, direction, monkeypatch, tmp_path
):
    async def install(box):
        values = "--set=reconciler.replicas=0,settings.mode=enforce,image.registry=registry.example.com/infra"
        await helm(box, "install", "gpu-backstop", tmp_path / "deploy/helm", "--create-namespace", values)

    async def upgrade():
        images = ["get", "daemonset,deployment", "-ngpu-backstop", "-ojsonpath={..image}"]
        before = (await world.kubectl(*images)).split()
        # The sandbox has edited the ConfigMap directly.
        settings = tmp_path / "values.json"
        settings.write_text(f'{{"settings": {world.settings_text(UNDER_WAY)}}}')
        await documented.run(world.box, "Upgrade", "helm upgrade", f"--force-conflicts --values={settings}")
        assert set(before).isdisjoint((await world.kubectl(*images)).split())

    monkeypatch.setattr(sandbox, "PROGRAM", released)
    async with new_world(installed, tmp_path / "logs", install=install) as world:
        await world.reset()
        await world.start(*queue("standard", 56, cpu=0), *queue("besteffort", 0), nodes=7, settings=UNDER_WAY)
        if direction == "rollback":
            await upgrade()
            await restart_services(world, monkeypatch, CURRENT)
        await world.run(job("small", "standard", gpus=2, pod=on("gpu-0")))
        await world.run(job("gang", "standard", pods=2))
        await world.apply(replicated("StatefulSet", "app"))
        await world.runs("app", 2)
        await world.run(*(prioritised(job(f"b{i}", "besteffort"), i) for i in (1, 2)))
        kept = world.uids("app", "small")

        # The last release makes no client let go of the GPU.
        machine = world.box.machines["gpu-0"]
        machine.hardware.set_gpu(7, {"persistent": 0})
        await machine.kubelet.plugin.stop()
        await world.box.fail("gpu-0", 7, 119)
        await world.until("the reset", lambda: (record := world.repair("gpu-0")) and record.phase == "verifying")
        await machine.kubelet.plugin.start()
        await machine.kubelet.publish()
        # With no controller to stop or make a pod, neither recovery can get past its first step.
        await world.box.processes.stop("kube-controller-manager")
        await world.fail_under("gang")
        await world.fail_under("app")
        await world.until("the parking", lambda: world.evicted() == ["b1", "b2", "gang"])
        await world.until("the replacement", lambda: world.recovery("app").get("replaces"))

        async def are_recorded():
            return len(await world.incidents()) == 3

        await world.until("three incidents", are_recorded)
        if direction == "upgrade":
            await upgrade()
        await restart_services(world, monkeypatch, CURRENT if direction == "upgrade" else released)
        await world.box.plane.start_controllers()

        for name in ("gang", "app"):
            await world.told(name, "Recovered")
        await world.box.configure(world.settings_text({"repair": UNDER_WAY["repair"]}))
        await world.until(
            "all three repairs", lambda: not (world.seen.fenced() or world.seen.holds() or world.inactive()), 120
        )
        assert (world.evicted(), len(world.uids("app", "small") & kept)) == (["b1", "b2", "gang"], 2)
        assert world.box.machines["gpu-0"].host.asked == ["reset"]
        found = [stored.read(json.dumps(spec), Incident) for spec in await world.incidents()]
        assert [list(stored.not_understood(incident)) for incident in found] == [[]] * 3
        moved = (job for incident in found for job in incident.affected if job.how != "LeftAlone")
        hit = sorted((job.job, job.how, job.outcome) for job in moved)
        assert hit == [("default/app", "Replaced", "Recovered"), ("default/gang", "Requeued", "Recovered")]
