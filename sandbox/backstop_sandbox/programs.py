"""Real processes for sandbox pods, so that a real trainer can meet a simulated fault.

Each is PID 1 in a namespace of its own, as in a container. The pods of one job share a folder, and a network that has
only loopback, since PyTorch listens on every address.
"""

import asyncio
import contextlib
import os
import re
import signal
from asyncio.subprocess import Process
from pathlib import Path

from backstop_core.api import Json
from backstop_sandbox import waiting
from backstop_sandbox.control_plane import child_env
from backstop_sandbox.processes import ProcessGroup

RUNS = "sandbox.gpu-backstop/runs"
"""The command of a pod with this annotation is really run."""
_FIELD = re.compile(r"metadata\.(labels|annotations)\['(.+)'\]")
_OWN_NETWORK = (
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    "ip link set lo up && echo up && exec sleep infinity",
)
_OWN_SHARED_MEMORY = ("sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh")
"""OpenMP names a file there after its PID, which other pods have too."""


class Programs:
    def __init__(self, processes: ProcessGroup, path: Path) -> None:
        """Commands are sought in `path` first. Each pod's output goes to a log with the pod's name."""
        self._processes, self._path = processes, path
        self._networks: dict[str, asyncio.Task[int]] = {}
        self._running: dict[str, Process] = {}

    def folder(self, job: str) -> Path:
        """The working directory of this job's pods."""
        (found := self._processes.logs / job).mkdir(exist_ok=True)
        return found

    def log(self, pod: str) -> Path:
        return self._processes.log(pod)

    async def run(self, pod: Json) -> int:
        """Runs the first container's command, and returns its exit code."""
        meta, container = pod["metadata"], pod["spec"]["containers"][0]
        job, env = meta.get("ownerReferences", [meta])[0]["name"], _environment(pod)
        if job not in self._networks:
            self._networks[job] = asyncio.create_task(self._network(job))
        network = await asyncio.shield(self._networks[job])
        enter = ["nsenter", f"--target={network}", "--user", "--net", "--preserve-credentials"]
        enter += ["unshare", "--pid", "--mount-proc", "--kill-child", *_OWN_SHARED_MEMORY]
        words = (*container.get("command", ()), *container.get("args", ()))
        command = [re.sub(r"\$\((\w+)\)", lambda name: env.get(name[1], name[0]), word) for word in words]
        env = child_env() | {"PATH": f"{self._path}:{os.environ['PATH']}", "TMPDIR": str(self.folder(job))} | env
        process = await self._processes.start(meta["name"], [*enter, *command], env, self.folder(job))
        self._running[meta["uid"]] = process
        code = await process.wait()
        return code if code >= 0 else 128 - code

    async def _network(self, job: str) -> int:
        name = f"network-{job}"
        holder = await self._processes.start(name, _OWN_NETWORK, child_env())
        await waiting.until(
            f"a network namespace, as {self.log(name)} tells", lambda: self._processes.tail(name) == "up", 10
        )
        return holder.pid

    def terminate(self, uid: str) -> None:
        """As a kubelet does, it signals PID 1 alone."""
        _signal(self._generations(uid)[:1], signal.SIGTERM)

    def freeze_workers(self, uid: str) -> None:
        """A rank whose GPU has failed hangs in the driver, while its launcher goes on."""
        _signal(self._generations(uid)[1:], signal.SIGSTOP)

    def freeze(self, uid: str) -> None:
        """A dead machine closes no connection."""
        _signal(self._generations(uid), signal.SIGSTOP)

    def kill(self, uid: str) -> None:
        if (process := self._running.pop(uid, None)) and process.returncode is None:
            process.kill()

    def _generations(self, uid: str) -> list[list[int]]:
        """The pod's PID 1, then its children, and so on."""
        if not (process := self._running.get(uid)) or process.returncode is not None:
            return []
        parents = {}
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
        found = [[process.pid]]
        while children := [pid for pid, parent in parents.items() if parent in found[-1]]:
            found.append(children)
        return found[1:]


def _signal(generations: list[list[int]], number: signal.Signals) -> None:
    for pid in (pid for pids in generations for pid in pids):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def _environment(pod: Json) -> dict[str, str]:
    """Of the downward API it knows labels and annotations, by which a Job gives a pod its index."""
    found = {}
    for entry in pod["spec"]["containers"][0].get("env", ()):
        field = _FIELD.fullmatch(entry.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", ""))
        found[entry["name"]] = pod["metadata"].get(field[1], {}).get(field[2], "") if field else entry.get("value", "")
    return found
