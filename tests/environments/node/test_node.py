"""The shipped images and chart under a real kubelet and kernel. Its GPUs are simulated, and its NICs are QEMU's."""

import json
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from backstop_core import names
from backstop_sandbox import sandbox, tools, waiting
from backstop_sandbox.kubelet import GPU, pod_path
from backstop_sandbox.objects import flavor, job, queue
from backstop_sandbox.observer import condition, observing
from tests.environments.node import building
from tests.environments.node.guest import NAME, NICS, Guest
from tests.support.project import ROOT
from tests.support.sandbox.jobs import preferring
from tests.support.sandbox.world import CHART, World, helm

PATIENCE = 900
"""For any one step. Under emulation on a busy machine, a pod takes minutes to start."""
SETTINGS = {
    "detection": {"bootGrace": "0s", "clearAfter": "1h", "probeTimeout": "2m"},
    "reconciler": {"leaseDuration": "60s"},
}
VALUES = {
    "image": {"pullPolicy": "Never"},
    "settings": SETTINGS | {"mode": "enforce"},
    "reconciler": {
        "replicas": 1,
        "nodeSelector": {"kubernetes.io/hostname": NAME},
        "tolerations": [{"key": names.TAINT, "operator": "Exists"}],
    },
}
LOGS = "journalctl --no-pager --lines 400; tail --lines 200 /var/log/pods/*/*/* || true"


@pytest.fixture(scope="module")
async def images():
    assert not building.missing(), f"make test-node needs {', '.join(building.missing())}"
    return {"old": await building.images(released=True), "new": await building.images()}


@pytest.mark.parametrize("service", building.SERVICES)
def test_an_image_whose_base_lacks_libstdcxx_does_not_build(images, service):
    """The last step of its Dockerfile, on the image's files without that library."""
    step = re.findall(r"^RUN (.*)", (ROOT / f"Dockerfile.{service}").read_text(), re.M)[-1]
    with tempfile.TemporaryDirectory(dir=tools.cache_dir()) as folder:
        subprocess.run(["cp", "-al", images["new"] / service, f"{folder}/root"], check=True)
        for library in Path(folder).glob("root/usr/lib/*/libstdc++*"):
            library.unlink()
        command = [shutil.which("chroot"), f"{folder}/root", "/bin/sh", "-c", step]
        result = subprocess.run(command, env={"PATH": "/opt/gpu-backstop/bin"}, capture_output=True, text=True)
    assert (result.returncode, "libstdc++" in result.stderr) == (1, True), result.stderr


class Story:
    def __init__(self, world, guest):
        self.world, self.guest, self.seen, self._began = world, guest, world.seen, time.monotonic()

    async def until(self, what, check):
        await waiting.until(what, lambda: self.world.box.plane.check_processes() or check(), PATIENCE, every=0.25)
        tools.say(f"{time.monotonic() - self._began:5.0f} s  {what}")

    def pods(self, service):
        found = self.world.box.pods.items.values()
        return [pod for pod in found if pod["metadata"].get("labels", {}).get("app.kubernetes.io/component") == service]

    def faults(self):
        return {fault.reason: fault for fault in record.faults} if (record := self.world.record(NAME)) else {}

    async def install(self, chart, tag, *flags):
        (values := self.world.folder / "values.json").write_text(json.dumps(VALUES))
        flags += (f"--values={values}", f"--set=image.tag={tag}", "--install", "--create-namespace")
        await helm(self.world.box, "upgrade", "gpu-backstop", chart, *flags)

        def is_ready(service):
            pods = self.pods(service)
            return [(pod["spec"]["containers"][0]["image"], bool(condition(pod, "Ready"))) for pod in pods] == [
                (f"gpu-backstop-{service}:{tag}", True)
            ]

        await self.until(f"both {tag} images are Ready", lambda: all(map(is_ready, building.SERVICES)))

    async def clear(self):
        await self.world.cli("clear", NAME, "--force")
        await self.until("it is cleared, and has a new inventory", self.is_well)

    def is_well(self):
        record = self.world.record(NAME)
        has_all = record and len(record.inventory.gpus) == 8 and record.inventory.resources
        return has_all and not (record.faults or self.seen.fenced() or self.seen.holds())

    async def upgrade_with_a_fault_open(self):
        old = shutil.copytree(await building.released_source() / "deploy/helm", self.world.folder / "old-chart")
        # That release has no startup probe, and under emulation its liveness probe would kill it as it starts.
        helpers = old / "templates/_helpers.tpl"
        helpers.write_text(helpers.read_text().replace("initialDelaySeconds: 15", "initialDelaySeconds: 600"))
        await self.install(old, "old")
        await self.world.box.add_machines({f"gpu-{number}": 8 for number in range(3)}, agents=False)
        await self.until("the old agent has seen 8 GPUs", self.is_well)
        await self.guest.lose_gpu(0)
        await self.until("the old release has fenced and holds", lambda: self.seen.fenced() and self.seen.held())
        fault, [hold] = self.faults()["GpuLost"], self.seen.holds()

        await self.install(CHART, "new", "--set=agent.allowRepair=true")

        await self.until("the new agent has written", lambda: self.world.record(NAME).may_repair)
        await self.until("the new reconciler has recorded the open fault", self.world.incidents)
        assert (self.faults()["GpuLost"].id, self.seen.fenced()) == (fault.id, {NAME})
        assert [found["metadata"]["uid"] for found in self.seen.holds()] == [hold["metadata"]["uid"]]
        assert not await self.world.events("Unfenced")
        await self.clear()

    async def link_down_and_an_edit(self):
        await self.until("its three NICs are known", lambda: len(self.world.record(NAME).inventory.ports) == 3)
        await self.guest.hardware("set_link", name=NICS[0], up=False)
        await self.until("a link that is down fences it, on a grant", self.seen.fenced)
        assert list(self.faults()) == ["PortDown"]
        await self.guest.hardware("set_link", name=NICS[0], up=True)
        await self.until("the link is seen up, for an hour to come", lambda: self.faults()["PortDown"].ends_at)

        edited = SETTINGS | {"detection": SETTINGS["detection"] | {"clearAfter": "10s"}, "repair": {"mode": "auto"}}
        await self.world.box.volumes.configure(json.dumps(edited))

        await self.until("an edit of clearAfter in the ConfigMap lifts the fence", self.is_well)

    async def nic_unplugged(self):
        await self.guest.hardware("device_del", id=NICS[1])
        await self.until("an unplugged NIC fences it", lambda: self.seen.fenced() and "PortVanished" in self.faults())
        await self.clear()

    async def main_job_and_reboot(self):
        jobs = [job(f"b{n}", "besteffort", pod={"cpu": "100m", **preferring(f"gpu-{n}")}) for n in (1, 2)]
        jobs.append(job("gang", "standard", 2, pod={"cpu": "100m"}))
        for item in jobs:
            item["spec"]["template"]["spec"]["containers"][0]["image"] = "idle:1"
        await self.world.run(*jobs[:2])
        await self.world.apply(jobs[2])
        await self.until("the gang has a pod on it", lambda: self.seen.nodes_of("gang") == ["gpu-0", NAME])
        boot = await self.guest.run("cat /proc/sys/kernel/random/boot_id")

        await self.guest.lose_gpu(3)

        await self.until("the kernel's Xid 79 fences it", self.seen.fenced)
        await self.until("the hold", lambda: self.seen.held() == {"standard": 8})
        await self.until("the gang runs again", lambda: len(set(self.seen.nodes_of("gang")) - {NAME}) == 2)
        assert len(self.world.evicted("Preempted")) == 1
        await self.until("it has rebooted", lambda: self.seen.node(NAME)["status"]["nodeInfo"]["bootID"] != boot)
        await self.until("it is back in service", self.is_well)

        async def has_ended():
            return all(incident.get("endedAt") for incident in await self.world.incidents())

        await self.until("its incident has ended", has_ended)
        incident = (await self.world.json("history", NAME))["incidents"][-1]
        assert (incident["affected"], len(incident["evicted"])) == (["default/gang"], 1)
        assert [step["action"] for step in incident["repairs"] if step["phase"] == "repairing"] == ["reboot"]
        await self.until("the borrower runs again", lambda: self.seen.pods("b1") and self.seen.pods("b2"))

    async def deleted_as_it_starts(self):
        async def delete(pod):
            await self.world.kube.request("DELETE", pod_path(pod), {"gracePeriodSeconds": 3 * PATIENCE})

        def successor():
            found = (pod for pod in self.pods("agent") if pod["metadata"]["uid"] != first["metadata"]["uid"])
            return next((pod for pod in found if pod["status"]["phase"] == "Running"), None)

        [first] = self.pods("agent")
        await delete(first)
        await self.until("a new agent is starting", successor)
        await delete(second := successor())
        # With the signal ignored, it would stay for its whole grace period.
        await self.until(
            "it stops when it is deleted", lambda: second["metadata"]["uid"] not in self.world.box.pods.items
        )


async def test_from_an_upgrade_to_a_reboot(images, installed, tmp_path):
    async def nothing(box):
        pass

    root = await building.debian("guest", building.GUEST)
    tools.say(f"The logs are in {tmp_path}")
    async with (
        sandbox.running(installed, tmp_path, install=nothing, kueue=False, reconciler=False) as box,
        Guest(box, root, images).running() as guest,
        observing(box) as seen,
    ):
        story = Story(World(box, seen, tmp_path), guest)
        await box.kueue.install()
        await box.kueue.start({})
        await story.world.apply(flavor(), *queue("standard", 32), *queue("besteffort", 0, reclaim="Never"))
        try:
            await story.until(
                "the guest offers 8 GPUs",
                lambda: any(n["status"]["allocatable"].get(GPU) == "8" for n in seen.nodes.items.values()),
            )
            await story.upgrade_with_a_fault_open()
            await story.link_down_and_an_edit()
            await story.nic_unplugged()
            await story.main_job_and_reboot()
            await story.deleted_as_it_starts()
        finally:
            (tmp_path / "guest.log").write_text(await guest.run(LOGS))
