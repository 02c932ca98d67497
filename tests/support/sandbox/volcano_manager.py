"""Runs the real Volcano outside the cluster: its scheduler, controllers and webhooks."""

from pathlib import Path

from backstop_core.api import Json
from backstop_core.kube import Kube
from backstop_sandbox import manifests
from backstop_sandbox.control_plane import ControlPlane, child_env
from backstop_sandbox.ports import free_port, listens

NAMESPACE = "volcano-system"
WEBHOOKS = {
    "/jobs/mutate": ("batch.volcano.sh", ["CREATE"]),
    "/jobs/validate": ("batch.volcano.sh", ["CREATE", "UPDATE"]),
    "/queues/mutate": ("scheduling.volcano.sh", ["CREATE"]),
    "/queues/validate": ("scheduling.volcano.sh", ["CREATE"]),
    "/podgroups/validate": ("scheduling.volcano.sh", ["CREATE"]),
}


class VolcanoManager:
    """`folder` is what `tools.build(tools.VOLCANO)` gives."""

    def __init__(self, plane: ControlPlane, kube: Kube, folder: Path) -> None:
        self._plane, self._kube, self._folder, self._port = plane, kube, folder, free_port()

    async def install(self) -> None:
        await manifests.apply(self._kube, {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}})
        for file in sorted(self._folder.glob("components/*/bases/*.yaml")):
            await manifests.apply(self._kube, *manifests.read(file))
        await manifests.apply(self._kube, *(self._webhook(path, *rule) for path, rule in WEBHOOKS.items()))
        keys = self._plane.keys
        await self._run(
            "webhook-manager",
            f"--enabled-admission={','.join(WEBHOOKS)}",
            "--listen-address=127.0.0.1",
            f"--port={self._port}",
            f"--webhook-url=https://127.0.0.1:{self._port}",
            f"--ca-cert-file={keys / 'ca.crt'}",
            f"--tls-cert-file={keys / 'tls.crt'}",
            f"--tls-private-key-file={keys / 'tls.key'}",
        )
        await self._plane.until("Volcano's webhooks", lambda: listens(self._port))

    async def start(self, configuration: str) -> None:
        await self._run("controller-manager", "--leader-elect=false", "--kube-api-qps=500")
        await self.schedule(configuration)

    async def stop(self) -> None:
        """All but the webhooks. A running controller can make pods for a job that was just deleted."""
        for program in ("controller-manager", "scheduler"):
            await self._plane.processes.stop(f"volcano-{program}")

    async def schedule(self, configuration: str) -> None:
        """Starts or restarts the scheduler."""
        name, file = "volcano-scheduler.conf", self._plane.folder / "volcano" / "scheduler.conf"
        metadata = {"name": "volcano-scheduler-configmap", "namespace": NAMESPACE}
        await manifests.apply(
            self._kube, {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {name: configuration}}
        )
        file.parent.mkdir(exist_ok=True)
        file.write_text(configuration)
        await self._run(
            "scheduler",
            "--leader-elect=false",
            f"--scheduler-conf={file}",
            "--schedule-period=200ms",
            "--cache-dumper=false",
        )

    def _webhook(self, path: str, group: str, operations: list[str]) -> Json:
        _, plural, verb = path.split("/")
        hook = {
            "name": f"{verb}{plural}.volcano.sh",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "NoneOnDryRun",
            "clientConfig": {"url": f"https://127.0.0.1:{self._port}{path}", "caBundle": self._plane.ca_bundle},
            "rules": [{"apiGroups": [group], "apiVersions": ["*"], "operations": operations, "resources": [plural]}],
        }
        kind = f"{'Mutating' if verb == 'mutate' else 'Validating'}WebhookConfiguration"
        metadata = {"name": f"volcano-admission-service-{plural}-{verb}"}
        return {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": metadata, "webhooks": [hook]}

    async def _run(self, program: str, *flags: str) -> None:
        command = [str(self._folder / program), f"--kubeconfig={self._plane.kubeconfig}", *flags]
        await self._plane.processes.start(f"volcano-{program}", command, child_env())
