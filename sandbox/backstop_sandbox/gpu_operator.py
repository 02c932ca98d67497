"""A stand-in for NVIDIA's GPU Operator: real DaemonSets with its stock tolerations, and what their pods do to a node.

The driver's pod starts as the Operator's driver manager does up to 26.3 with upgrades off, which is the least kind:
it takes the other pods off the node by their labels, and uncordons the node.
"""

import asyncio
from collections.abc import Callable

from backstop_core.api import Json
from backstop_core.kube import Kube
from backstop_sandbox.kubelet import EXIT_ON_SIGTERM, GPU, Kubelet

NAMESPACE = "gpu-operator"
DEPLOY = "nvidia.com/gpu.deploy."
DRIVER, PLUGIN, EXPORTER = "driver", "device-plugin", "dcgm-exporter"
APPS = {
    DRIVER: "nvidia-driver-daemonset",
    "container-toolkit": "nvidia-container-toolkit-daemonset",
    "operator-validator": "nvidia-operator-validator",
    PLUGIN: "nvidia-device-plugin-daemonset",
    EXPORTER: "nvidia-dcgm-exporter",
}
"""The name of each DaemonSet, by the end of the node label that it selects."""
START_SECONDS = 1
"""From the binding of the plugin's pod until it offers GPUs. With its init container, a real one takes longer."""
LABELS = {"nvidia.com/gpu.present": "true", **{DEPLOY + part: "true" for part in APPS}}


def objects() -> list[Json]:
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}
    return [namespace, *(_daemon_set(part, app) for part, app in APPS.items())]


def _daemon_set(part: str, app: str) -> Json:
    pod: Json = {
        "nodeSelector": {DEPLOY + part: "true"},
        "tolerations": [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}],
        "priorityClassName": "system-node-critical",
        "containers": [{"name": "main", "image": app}],
    }
    if part == PLUGIN:
        pod["volumes"] = [{"name": "sockets", "hostPath": {"path": "/var/lib/kubelet/device-plugins"}}]
    template = {"metadata": {"labels": {"app": app}, "annotations": {EXIT_ON_SIGTERM: "0"}}, "spec": pod}
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": app, "namespace": NAMESPACE},
        "spec": {"selector": {"matchLabels": {"app": app}}, "template": template},
    }


class Operands:
    """The Operator's pods on one node."""

    def __init__(self, kube: Kube, kubelet: Kubelet) -> None:
        self._kube, self._kubelet, self._path = kube, kubelet, f"/api/v1/nodes/{kubelet.name}"
        self.changed = asyncio.Event()
        self._has_driver, self._plugin_pod = True, ""

    def pods(self) -> dict[str, str]:
        """The UID of each running pod, by the end of its DaemonSet's node label."""
        apps = {pod["metadata"].get("labels", {}).get("app"): uid for uid, (pod, _) in self._kubelet.running.items()}
        return {part: apps[app] for part, app in APPS.items() if app in apps}

    def lose_driver(self) -> None:
        self._has_driver = False
        self._kubelet.hardware.load_driver(False)
        self.changed.set()

    async def run(self) -> None:
        while True:
            await self._until(lambda: self._plugin_pod != self._due_plugin_pod() or self._is_driver_due())
            if self._is_driver_due():
                await self._start_driver()
            if self._due_plugin_pod():
                await asyncio.sleep(START_SECONDS)
            self._plugin_pod = self._due_plugin_pod()
            await (self._kubelet.plugin.start() if self._plugin_pod else self._kubelet.plugin.stop())
            await self._kubelet.publish()

    def _is_driver_due(self) -> bool:
        return not self._has_driver and DRIVER in self.pods()

    def _due_plugin_pod(self) -> str:
        """The plugin's init container waits for the validator, which waits for the driver and the toolkit."""
        pods = self.pods()
        return pods[PLUGIN] if self._has_driver and pods.keys() >= APPS.keys() - {EXPORTER} else ""

    async def _start_driver(self) -> None:
        labels = (await self._kube.get(self._path))["metadata"]["labels"]
        paused = [DEPLOY + part for part in APPS.keys() - {DRIVER} if labels[DEPLOY + part] == "true"]
        await self._kube.patch(self._path, {"metadata": {"labels": dict.fromkeys(paused, "paused-for-driver-upgrade")}})
        await self._until(lambda: self.pods().keys() <= {DRIVER})
        await self._kube.patch(self._path, {"spec": {"unschedulable": None}})
        await self._kube.patch(self._path, {"metadata": {"labels": dict.fromkeys(paused, "true")}})
        self._has_driver = True
        self._kubelet.hardware.load_driver(True)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self.changed.wait()
            self.changed.clear()
