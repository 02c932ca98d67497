"""Builds and runs the real operators of the kinds of job that are not part of Kubernetes."""

import json
from pathlib import Path

from backstop_sandbox import manifests
from backstop_sandbox.control_plane import child_env
from backstop_sandbox.ports import free_port, listens
from backstop_sandbox.tools import GoBuild, GoFiles

JOBSET, LWS = "sigs.k8s.io/jobset", "sigs.k8s.io/lws"
RAY, APPWRAPPER = "github.com/ray-project/kuberay/ray-operator", "github.com/project-codeflare/appwrapper"
CRDS, WEBHOOKS = "crd/bases/*.yaml", "webhook/manifests.yaml"
BUILD = GoBuild(
    Path(__file__).parent / "operators",
    {"jobset": JOBSET, "lws": f"{LWS}/cmd", "ray": RAY, "appwrapper": f"{APPWRAPPER}/cmd", "pytorch": "./pytorch"},
    (
        GoFiles(JOBSET, "config/components", (CRDS, WEBHOOKS), "files/jobset"),
        GoFiles(LWS, "config", (CRDS, WEBHOOKS), "files/lws"),
        GoFiles(RAY, "config", (CRDS,), "files/ray"),
        GoFiles(APPWRAPPER, "config", (CRDS,), "files/appwrapper"),
        GoFiles("github.com/kubeflow/training-operator", "manifests/base/crds", ("*_pytorchjobs.yaml",), "files/kf"),
    ),
)
FRAMEWORKS = [
    "jobset.x-k8s.io/jobset",
    "leaderworkerset.x-k8s.io/leaderworkerset",
    "ray.io/raycluster",
    "workload.codeflare.dev/appwrapper",
    "kubeflow.org/pytorchjob",
]
"""Kueue's names for them."""


class Operators:
    """`folder` is what `tools.build(BUILD)` gives."""

    def __init__(self, box, folder):
        self._plane, self._kube, self._folder = box.plane, box.kube, folder

    async def start(self):
        for file in sorted(self._folder.glob("files/**/*_*.yaml")):
            for crd in manifests.read(file):
                await manifests.apply(self._kube, crd)
                spec = crd["spec"]
                served = f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}"
                await self._plane.until(file.name, lambda served=served: self._kube.get(served))
        await self._with_webhooks("jobset")
        await self._with_webhooks("lws")
        await self._run("ray", "--metrics-addr=0", "--health-probe-bind-address=0", "--enable-leader-election=false")
        await self._run("pytorch")
        off = {"bindAddress": "0"}
        config = json.dumps({"webhooksEnabled": False, "controllerManager": {"metrics": off, "health": off}})
        metadata = {"name": "appwrapper", "namespace": "default"}
        await manifests.apply(
            self._kube, {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"config.yaml": config}}
        )
        await self._run("appwrapper", "--config=appwrapper")

    async def _with_webhooks(self, name):
        port, file = free_port(), self._plane.folder / f"{name}.json"
        config = {
            "apiVersion": f"config.{name}.x-k8s.io/v1alpha1",
            "kind": "Configuration",
            "health": {"healthProbeBindAddress": "0"},
            "metrics": {"bindAddress": "0"},
            "webhook": {"host": "127.0.0.1", "port": port, "certDir": str(self._plane.keys)},
            "leaderElection": {"leaderElect": False},
            "internalCertManagement": {"enable": False},
        }
        file.write_text(json.dumps(config))
        await self._run(name, f"--config={file}")
        await self._plane.until(f"the webhooks of {name}", lambda: listens(port))
        for item in manifests.read(self._folder / "files" / name / WEBHOOKS):
            item["metadata"]["name"] = name
            for hook in item["webhooks"]:
                url = f"https://127.0.0.1:{port}{hook['clientConfig']['service']['path']}"
                hook["clientConfig"] = {"url": url, "caBundle": self._plane.ca_bundle}
            await manifests.apply(self._kube, item)

    async def _run(self, program, *flags):
        env = child_env(NAMESPACE="default", KUBECONFIG=str(self._plane.kubeconfig))
        await self._plane.processes.start(program, [self._folder / program, *flags], env)
