"""A sandbox with real Volcano."""

from backstop_core.kube import ApiError
from backstop_sandbox import manifests, tools
from tests.support.planner import volcano_objects
from tests.support.planner.volcano_objects import GPU, queue, vcjob
from tests.support.sandbox.volcano_manager import VolcanoManager
from tests.support.sandbox.world import CHART, World, helm

JOBS = "/apis/batch.volcano.sh/v1alpha1/namespaces/default/jobs"
IDLE_IGNORED = "volcano-idle-ignored"
SETTINGS = {"recovery": {"maxRequeuesPerHour": 99}, "volcano": {"version": "v1.14.1"}}


async def chart(box, kueue, volcano):
    values = (
        f"--set=reconciler.replicas=0,kueue.enabled={kueue},volcano.enabled={volcano},settings.mode=enforce".lower()
    )
    (box.plane.folder / "values.json").write_text(f'{{"settings": {World.settings_text(SETTINGS)}}}')
    flags = ["--install", "--create-namespace", "--force-conflicts", values, f"--values={box.plane.folder}/values.json"]
    await helm(box, "upgrade", "gpu-backstop", CHART, *flags)


class VolcanoWorld(World):
    """It starts with no scheduler."""

    volcano = None

    async def reset(self):
        if not self.box.machines:
            await self.box.add_machines({f"gpu-{index}": 8 for index in range(4)})

    async def with_volcano(self, configuration, in_steps=True, nodes=4):
        if not self.volcano:
            await chart(self.box, kueue=False, volcano=True)
            self.volcano = VolcanoManager(self.box.plane, self.kube, await tools.build(tools.VOLCANO))
            await self.volcano.install()
        await self.mend(*{*self.seen.fenced(), *self._faulty()})
        await self.volcano.stop()
        # The garbage collector may not know Volcano's kinds yet.
        kinds = [("batch.volcano.sh/v1alpha1", "Job"), (volcano_objects.SCHEDULING, "PodGroup"), ("v1", "Pod")]
        await self._purge_all([(*kind, "default") for kind in kinds])
        await self.until("the pods to go", lambda: not self.box.pods.items)
        await self.purge_events()
        for name in self.box.machines.keys() - (wanted := {f"gpu-{index}" for index in range(nodes)}):
            await self.box.remove_machine(name)
        await self.configure({**SETTINGS, "recovery": {**SETTINGS["recovery"], "replacePods": in_steps}})
        await self.box.add_machines(dict.fromkeys(wanted - self.box.machines.keys(), 8))
        await self.volcano.start(configuration)
        await self.apply(queue("own", deserved={GPU: 32}, reclaimable=False), queue("lend"))

        async def is_open():
            queues = (await self.kube.get(manifests.path(volcano_objects.SCHEDULING, "Queue")))["items"]
            return all(item.get("status", {}).get("state") == "Open" for item in queues)

        await self.until("the queues to open", is_open)
        await self.until("the reconciler to see it", lambda: self.measures('scheduler_ready{scheduler="volcano"}', 1))

    async def fill(self, b2_queue="lend", pods=2, **gang):
        for item in (vcjob("gang", "own", pods, grace=1, **gang), vcjob("b1", "lend"), vcjob("b2", b2_queue)):
            await self.until("the webhook to know the queue", lambda item=item: self.submitted(item))
            await self.runs(item["metadata"]["name"], item["spec"]["minAvailable"])

    async def offer_queue(self, item):
        """Creates a Queue unless the webhook refuses it, and waits until it is open."""
        try:
            await self.kube.request("POST", manifests.path(item["apiVersion"], "Queue"), item)
        except ApiError as error:
            if "denied the request" not in str(error):
                raise
            return

        async def is_open():
            return (await self.kube.get(manifests.path_of(item))).get("status", {}).get("state") == "Open"

        await self.until("the queue to open", is_open)

    async def submitted(self, item):
        return await self.kube.request("POST", JOBS, item)

    async def status(self, name):
        found = (await self.kube.get(f"{JOBS}/{name}"))["status"]
        return found["state"]["phase"], found.get("retryCount", 0), found.get("version", 0)
