"""Runs the real Kueue outside the cluster, with its CRDs and webhooks pointed at loopback."""

import json

from backstop_core.api import Json
from backstop_core.kube import Kube
from backstop_sandbox import dra, manifests
from backstop_sandbox.control_plane import ControlPlane, child_env
from backstop_sandbox.ports import free_port, listens

NAMESPACE = "kueue-system"
CONVERTED = {"localqueues", "clusterqueues", "workloads", "cohorts", "multikueueclusters"}
FRAMEWORKS = {"batch/job": "jobs", "pod": "pods", "deployment": "deployments", "statefulset": "statefulsets"}
"""The integrations whose controllers are part of Kubernetes, with the resource of each."""


class KueueManager:
    def __init__(self, plane: ControlPlane, kube: Kube) -> None:
        self._plane, self._kube = plane, kube
        self._port = free_port()

    async def install(self) -> None:
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}
        secret = {"name": "kueue-webhook-server-cert", "namespace": NAMESPACE}
        keys = {name: (self._plane.keys / name).read_text() for name in ("ca.crt", "ca.key", "tls.crt", "tls.key")}
        await manifests.apply(
            self._kube, namespace, {"apiVersion": "v1", "kind": "Secret", "metadata": secret, "stringData": keys}
        )
        for file in sorted(self._plane.tools.kueue_components.glob("crd/bases/*.yaml")):
            for crd in manifests.read(file):
                # Kueue hangs at start-up unless these have a conversion webhook.
                if crd["spec"]["names"]["plural"] in CONVERTED:
                    webhook = {"clientConfig": self._client("/convert"), "conversionReviewVersions": ["v1"]}
                    crd["spec"]["conversion"] = {"strategy": "Webhook", "webhook": webhook}
                await manifests.apply(self._kube, crd)

    async def start(self, overrides: Json) -> None:
        """Starts or restarts Kueue with these parts of a Configuration, less those that bind ports."""
        if self._plane.dra:
            overrides = self._with_dra(overrides)
        config = {
            "apiVersion": "config.kueue.x-k8s.io/v1beta2",
            "kind": "Configuration",
            "clientConnection": {"qps": 500, "burst": 1000},
            "controller": {"groupKindConcurrency": {"Job.batch": 5, "Pod": 5, "Workload.kueue.x-k8s.io": 5}},
            "integrations": {"frameworks": list(FRAMEWORKS)},
            **overrides,
            "featureGates": {**overrides.get("featureGates", {}), "VisibilityOnDemand": False},
            "namespace": NAMESPACE,
            "health": {"healthProbeBindAddress": f"127.0.0.1:{free_port()}"},
            "metrics": {"bindAddress": "0"},
            "webhook": {"host": "127.0.0.1", "port": self._port, "certDir": str(self._plane.keys)},
            "leaderElection": {"leaderElect": False},
            "internalCertManagement": {"enable": True},
        }
        config.pop("pprofBindAddress", None)
        file = self._plane.folder / "kueue.json"
        file.write_text(json.dumps(config))
        env = child_env(NAMESPACE=NAMESPACE, KUBECONFIG=str(self._plane.kubeconfig))
        await self._plane.processes.start("kueue", [self._plane.tools.kueue, f"--config={file}"], env)
        await self._plane.until("Kueue's webhooks", lambda: listens(self._port))
        await self._register_webhooks(config["integrations"].get("frameworks", []))
        await self._plane.until("Kueue's controllers", self._reconciles)

    def _with_dra(self, overrides: Json) -> Json:
        """Kueue refuses a gate that it does not know, and 0.18 dropped the one that DRA needed before."""
        gates = {"DynamicResourceAllocation": True} if "kueue-0.17" in str(self._plane.tools.kueue) else {}
        return {**dra.KUEUE_CONFIG, **overrides, "featureGates": gates | overrides.get("featureGates", {})}

    async def _reconciles(self) -> bool:
        """Kueue is at work once it has put its finalizer on a new flavor."""
        flavor: Json = {"apiVersion": manifests.KUEUE, "kind": "ResourceFlavor", "metadata": {"name": "probe"}}
        await manifests.apply(self._kube, flavor)
        if not (await self._kube.get(manifests.path_of(flavor)))["metadata"].get("finalizers"):
            return False
        await self._kube.request("DELETE", manifests.path_of(flavor))
        return True

    async def _register_webhooks(self, frameworks: list[str]) -> None:
        served = {FRAMEWORKS.get(name, f"{name.rpartition('/')[2]}s") for name in frameworks}
        for config in manifests.read(self._plane.tools.kueue_components / "webhook" / "manifests.yaml"):
            # Kueue overwrites the CA of configurations whose names start with "kueue-"; these do not.
            config["webhooks"] = [
                {**hook, "clientConfig": self._client(hook["clientConfig"]["service"]["path"])}
                for hook in config["webhooks"]
                if hook["rules"][0]["apiGroups"] == ["kueue.x-k8s.io"] or served & {*hook["rules"][0]["resources"]}
            ]
            await manifests.apply(self._kube, config)

    def _client(self, path: str) -> Json:
        return {"url": f"https://127.0.0.1:{self._port}{path}", "caBundle": self._plane.ca_bundle}
