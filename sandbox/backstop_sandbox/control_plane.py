"""Real etcd, kube-apiserver, kube-controller-manager and kube-scheduler, on loopback."""

import base64
import json
import os
import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path

from backstop_core import names
from backstop_core.api import Json
from backstop_core.errors import BackstopError
from backstop_core.kube import Kube
from backstop_sandbox import pki, waiting
from backstop_sandbox.ports import free_port
from backstop_sandbox.processes import ProcessGroup
from backstop_sandbox.tools import Tools


def child_env(**extra: str) -> dict[str, str]:
    """Nothing ambient that could lead a child to another cluster or through a proxy."""
    kept = {key: os.environ[key] for key in ("PATH", "LANG", "LD_LIBRARY_PATH") if key in os.environ}
    # Go's servers spend much of a small machine on collecting garbage.
    return {**kept, "GOGC": "400", "GOMEMLIMIT": "1500MiB", **extra}


class ControlPlane:
    def __init__(self, tools: Tools, processes: ProcessGroup, folder: Path, dra: bool = False) -> None:
        self.dra = dra
        """Its nodes offer their GPUs through DRA, and DeviceTaintRules are served."""
        self.tools, self.processes, self.folder = tools, processes, folder
        self.keys = folder / "keys"
        pki.write_keys(self.keys)
        self.ca_bundle = base64.b64encode((self.keys / "ca.crt").read_bytes()).decode()
        self._port, self._etcd = free_port(), f"https://127.0.0.1:{free_port()}"
        self.server = f"https://127.0.0.1:{self._port}"
        token = secrets.token_hex(16)
        (self.keys / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self.kubeconfig = self.write_kubeconfig("admin", token)

    def write_kubeconfig(self, user: str, token: str) -> Path:
        cluster = {"server": self.server, "certificate-authority-data": self.ca_bundle}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": user}}],
            "current-context": "sandbox",
        }
        file = self.folder / f"{user}.kubeconfig"
        file.write_text(json.dumps(config, indent=2))
        return file

    async def token(self, kube: Kube, account: str, node: str = "", audience: str = "") -> str:
        """One that is bound to a Node names it, as a pod's does."""
        spec: Json = {"expirationSeconds": 365 * 86400, "audiences": [audience] if audience else []}
        if node:
            spec["boundObjectRef"] = {"apiVersion": "v1", "kind": "Node", "name": node}
        path = f"/api/v1/namespaces/{names.NAMESPACE}/serviceaccounts/gpu-backstop-{account}/token"
        return str(json.loads(await kube.request("POST", path, {"spec": spec}))["status"]["token"])

    async def account_kubeconfig(self, kube: Kube, account: str, node: str = "") -> Path:
        return self.write_kubeconfig(f"{account}-{node}", await self.token(kube, account, node))

    async def start(self, kube: Kube) -> None:
        # Client certificates keep the machine's other users out of etcd.
        peer = f"https://127.0.0.1:{free_port()}"
        tls = {"cert-file": "tls.crt", "key-file": "tls.key", "trusted-ca-file": "ca.crt"}
        await self._run(
            "etcd",
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={self._etcd}",
            f"--advertise-client-urls={self._etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--heartbeat-interval=20",
            "--election-timeout=100",
            *(f"--{side}{flag}={self.keys / file}" for side in ("", "peer-") for flag, file in tls.items()),
            "--client-cert-auth",
            "--peer-client-cert-auth",
        )
        await self.start_api_server(kube)
        await self.start_controllers()
        await self.start_scheduler()

    async def start_scheduler(self, kubeconfig: Path | None = None) -> None:
        await self._run_client("kube-scheduler", f"--kubeconfig={kubeconfig or self.kubeconfig}")

    async def start_controllers(self) -> None:
        await self._run_client("kube-controller-manager", "--controllers=*,-serviceaccount-token")

    async def _run_client(self, program: str, *flags: str) -> None:
        common = (f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0")
        await self._run(program, *common, "--kube-api-qps=500", "--kube-api-burst=1000", *flags)

    async def start_api_server(self, kube: Kube) -> None:
        certificate, key = self.keys / "tls.crt", self.keys / "tls.key"
        await self._run(
            "kube-apiserver",
            f"--etcd-servers={self._etcd}",
            f"--etcd-cafile={self.keys / 'ca.crt'}",
            f"--etcd-certfile={certificate}",
            f"--etcd-keyfile={key}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self._port}",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={self.keys / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--enable-admission-plugins=ExtendedResourceToleration",
            "--enable-priority-and-fairness=false",
            # Our etcd is too old for it, and a watch with no resourceVersion would then fail.
            "--feature-gates=WatchList=false",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--service-account-issuer={self.server}",
            "--service-cluster-ip-range=10.96.0.0/24",
            f"--runtime-config=resource.k8s.io/v1alpha3={str(self.dra).lower()}",
        )
        await self.until("the API server", lambda: kube.request("GET", "/readyz"))

    async def until(self, what: str, condition: Callable[[], Awaitable[object] | object]) -> None:
        """Waits for a condition, but not for one that a dead process will never meet."""

        def checked() -> object:
            self.check_processes()
            return condition()

        await waiting.until(what, checked, seconds=180, every=0.1)

    def check_processes(self) -> None:
        for name in self.processes.crashed():
            raise BackstopError(f"{name} stopped. The end of its log:\n{self.processes.tail(name)}")

    async def _run(self, program: str, *flags: str) -> None:
        if self.dra and program != "etcd":
            flags += ("--feature-gates=DRADeviceTaints=true,DRAExtendedResource=true",)
        await self.processes.start(program, [self.tools.bin / program, *flags], child_env())
